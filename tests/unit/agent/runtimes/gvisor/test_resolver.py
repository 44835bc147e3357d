"""A sandbox's DNS server and its record of answers. `tests/contract` has them with real sandboxes and resolvers."""

import asyncio
import socket

import dns.message
import dns.rrset
import pytest
from dns.flags import TC
from dns.rcode import Rcode
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.agent.host import HostError
from berth.agent.names.resolver import MAX_MESSAGE_BYTES, Found
from berth.agent.runtimes.gvisor.network import resolver
from berth.agent.runtimes.gvisor.network.answers import MAX_ANSWERS, MIN_TTL_S, Answers
from berth.model.destinations import Destinations
from berth.model.spec.tasks import Outbound

ALLOWED = Destinations(Outbound(allow=("*.a.test",)))
A, B = "203.0.113.1", "203.0.113.2"


class Filter:
    def __init__(self):
        self.allowed, self.answers, self.open, self.is_broken = ALLOWED, Answers(), set(), False

    async def apply_filter(self):
        if self.is_broken:
            raise HostError("nft failed")
        self.open = self.answers.open_under(self.allowed).current
        return False


@pytest.fixture(autouse=True)
def asked(monkeypatch):
    """What would have left the node. Every name has a hundred addresses."""

    async def look_up(name, kind):
        names.append(name.to_text())
        records = dns.rrset.from_text_list(name, 5, "IN", "A", [f"203.0.113.{n}" for n in range(100)])
        return Found(Rcode.NOERROR, [records])

    names = []
    monkeypatch.setattr(resolver, "look_up", look_up)
    return names


def query(name, kind="A", **options):
    return dns.message.make_query(name, kind, **options).to_wire()


async def ask(its_filter, wire, by_tcp=True):
    return dns.message.from_wire(await resolver.SandboxResolver(its_filter).answer(wire, by_tcp=by_tcp))


async def test_an_answer_is_open_when_it_is_given_and_is_cut_to_fit_a_datagram(asked):
    assert (await ask(its_filter := Filter(), query("X.a.test"), by_tcp=False)).flags & TC
    assert {each.address for each in (await ask(its_filter, query("x.a.test"))).answer[0]} == its_filter.open
    assert asked == ["x.a.test."] * 2


async def test_an_address_that_cannot_be_opened_is_not_given():
    (its_filter := Filter()).is_broken = True
    response = await ask(its_filter, query("x.a.test"))
    assert (response.rcode(), response.answer) == (Rcode.SERVFAIL, [])


@pytest.mark.parametrize(
    ("wire", "code"),
    [
        (query("b.test"), Rcode.NXDOMAIN),
        (query("b.test", "TXT"), Rcode.NXDOMAIN),
        (query("x\\.a.test"), Rcode.NXDOMAIN),
        (query("."), Rcode.NXDOMAIN),
        (query("x.a.test", "AAAA"), Rcode.NOERROR),
        (query("x.a.test", "AXFR"), Rcode.NOTIMP),
        (query("x.a.test", "TXT", rdclass="CH"), Rcode.NOTIMP),
        (bytes(12), Rcode.NOTIMP),
    ],
    ids=range(8),
)
async def test_what_is_not_allowed_is_answered_on_the_node(asked, wire, code):
    response = await ask(Filter(), wire)
    assert (response.rcode(), response.answer, asked) == (code, [], [])


def test_a_damaged_query_is_answered_or_dropped_and_only_listed_names_leave(asked):
    @settings(derandomize=True, max_examples=300, deadline=None)
    @given(st.dictionaries(st.integers(0, 36), st.integers(0, 255), max_size=4), st.integers(0, 60))
    def damage(changes, length):
        wire = bytes(changes.get(at, byte) for at, byte in enumerate(query("x.a.test", use_edns=0)))[:length]
        answer = asyncio.run(resolver.SandboxResolver(Filter()).answer(wire, by_tcp=False))
        assert answer is None or (answer[:2] == wire[:2] and len(answer) <= MAX_MESSAGE_BYTES)

    damage()
    assert asked
    assert all(each.endswith(".a.test.") for each in asked)


async def test_a_flood_is_left_in_its_socket_once_its_allowance_is_spent(asked, monkeypatch):
    monkeypatch.setattr(resolver, "_LISTED_COST_S", 1000)
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        for _ in range(20):
            udp.sendto(query("x.a.test"), udp.getsockname())
        serving = asyncio.create_task(resolver.SandboxResolver(Filter()).serve(udp, tcp))
        for _ in range(200):
            await asyncio.sleep(0)
        serving.cancel()
        await asyncio.wait([serving])
    assert 1 <= len(asked) <= 2


def test_an_address_is_retired_only_by_a_later_answer_after_its_ttl():
    answers = Answers()
    answers.add("x.a.test", [A, "10.0.0.1"], 100, now=0)
    answers.add("x.a.test", [B], 0, now=99)
    assert answers.open_under(ALLOWED) == ({A, B}, set())
    assert [answers.overdue(ALLOWED, now) for now in (99, 100)] == [[], ["x.a.test"]]

    woken = Answers(answers.record, now=1000)
    woken.confirm("x.a.test", ["203.0.113.3"], now=1000 + MIN_TTL_S - 1)
    assert woken.open_under(ALLOWED) == ({A, B}, set())
    woken.confirm("x.a.test", ["203.0.113.3"], now=1000 + MIN_TTL_S)
    assert woken.open_under(ALLOWED) == ({A}, {B})


def test_the_record_is_bounded_and_forgets_the_oldest():
    answers = Answers()
    for number in range(MAX_ANSWERS + 1):
        answers.add(f"n{number}.a.test", [B if number else A], 60, now=number)
    assert (len(answers.record), answers.open_under(ALLOWED).current) == (MAX_ANSWERS, {B})
