"""A gateway's addresses and its DNS. `tests/programs/test_names.py` has them with real tasks."""

from ipaddress import IPv4Network

import dns.message
import dns.rcode
import dns.reversename
import dns.rrset
import pytest

from berth.agent.names import resolver
from berth.agent.names.addresses import AddressBook
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.names.gateway import Gateway
from berth.model.attempts import Address
from berth.model.directory import Caller, CallFault, FailedCall, listing_id
from tests.unit.model.test_directory import JOB, LISTINGS, MEMBER, service

OUTSIDE = {"example.org.": "203.0.113.7"}


@pytest.fixture
def asked(monkeypatch):
    async def look_up(name, kind):
        names.append(text := name.to_text())
        records = [dns.rrset.from_text(name, 5, "IN", "A", OUTSIDE[text])] if text in OUTSIDE else []
        return resolver.Found(dns.rcode.NOERROR if records else dns.rcode.NXDOMAIN, records)

    names = []
    monkeypatch.setattr(resolver, "look_up", look_up)
    return names


def gateway(folder, caller=JOB):
    names, listings = ClusterNames(folder), [*LISTINGS, service("example", "org", allow_from=("shop",))]
    names.directory.update({listing_id(each.key): each for each in listings})
    return Gateway(names, caller, folder, "240.1.0.2")


async def ask(its_gateway, name, kind="A"):
    wire = await resolver.Resolver(its_gateway).answer(dns.message.make_query(name, kind).to_wire(), by_tcp=True)
    response = dns.message.from_wire(wire)
    return dns.rcode.to_text(response.rcode()), [str(each) for records in response.answer for each in records]


def test_names_that_collide_keep_their_own_addresses_in_a_later_book():
    block, names = IPv4Network("248.0.0.0/28"), [f"name{number}.shop" for number in range(13)]
    book = AddressBook(block=block, most=13)
    given = {name: book.address_of(name) for name in names}
    later = AddressBook(book.record, block, most=13)

    assert len(set(given.values())) == len(names)
    assert {name: later.address_of(name) for name in reversed(names)} == given
    assert later.address_of("one-more.shop") not in given.values()
    assert [later.name_at(given[name]) for name in (names[0], names[-1])] == [names[0], None]


async def test_an_address_leads_to_its_name_after_a_restore_and_one_that_was_never_given_nowhere(tmp_path, asked):
    _, (address,) = await ask(gateway(tmp_path), "db")
    (restored := gateway(tmp_path)).read_addresses(tmp_path)

    assert [host for host, _ in restored.callees(Address(address, 5))] == ["db.shop"]
    assert await ask(restored, dns.reversename.from_address(address), "PTR") == (
        "NOERROR",
        ["db.shop.svc.cluster.local."],
    )
    assert gateway(tmp_path).callees(Address(address, 5)) == []
    assert asked == []


async def test_no_name_of_the_clusters_leaves_the_node(tmp_path, asked):
    member = gateway(tmp_path, MEMBER)
    assert await ask(member, "train-0") == ("NOERROR", ["240.1.0.1"])
    assert await ask(member, "db", "AAAA") == ("NOERROR", [])
    for name in ("shut.bank.svc.cluster.local", "db.shop.shop.svc", dns.reversename.from_address("240.1.0.9")):
        assert await ask(member, name) == ("NXDOMAIN", [])
    assert asked == []


async def test_another_namespace_cannot_take_over_a_name_of_the_worlds(tmp_path, asked):
    assert await ask(gateway(tmp_path), "example.org") == ("NOERROR", ["203.0.113.7"])
    listing = gateway(tmp_path, Caller(namespace="shop", calls=("example.org",)))
    for its_gateway, name in ((listing, "example.org"), (gateway(tmp_path), "open.bank")):
        _, (address,) = await ask(its_gateway, name)
        assert its_gateway.name_at(address) == name


async def test_a_name_that_is_closed_to_its_caller_is_reported_once_and_one_that_nobody_has_never(tmp_path, asked):
    names, reported = ClusterNames(tmp_path), []
    names.update({listing_id(each.key): each for each in (service("db", "shop"), service("db", "lab"))}, whole=True)
    names.failed_calls.report = reported.append
    actor = Gateway(names, Caller(namespace="shop", calls=("other",), only_listed=True), tmp_path, "240.1.0.2")

    for name in ("db.lab.svc", "db.lab", "db", "db", "nothing", "example.org"):
        await ask(actor, name)

    assert reported == [FailedCall("db.lab", CallFault.NOT_OPEN), FailedCall("db.shop", CallFault.NOT_LISTED)]
