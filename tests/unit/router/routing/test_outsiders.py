"""Who reaches a service or a stream with no token."""

from hashlib import sha256
from ipaddress import ip_network

import pytest

from berth.model.directory import Listing, listing_id
from berth.model.guards import Access, Guard, Origin
from berth.model.link.sites import Site, SitePath
from berth.model.names import Key, Kind
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from tests.unit.router.rig import HOST, request, until

TOKEN, SUBSCRIBER = "berth_actor_0123", "berth_actor_4567"
GLOBAL, PRIVATE, LOOPBACK = "8.8.8.8", "10.0.0.9", "127.0.0.2"
SITE = Site("default", (SitePath("/", "c1"),))


def origin(address, *fields, **sender):
    head = "\r\n".join(["GET / HTTP/1.1", "Host: a.b", *fields, "", ""]).encode()
    return RequestHead(head, Sender(address.encode(), **sender)).origin


@pytest.mark.parametrize(
    ("addresses", "plain", "behind_nat"),
    [
        (("127.0.0.1", "::1", "::ffff:127.0.0.1"), Origin.TRUSTED, Origin.TRUSTED),
        ((PRIVATE, "100.64.0.1", "fd00::1", "fe80::1%eth0", "::ffff:10.0.0.9"), Origin.PRIVATE, Origin.OUTSIDE),
        ((GLOBAL, "2600::1", "::ffff:8.8.8.8", "unknown"), Origin.OUTSIDE, Origin.OUTSIDE),
    ],
)
def test_a_client_is_placed_by_its_address_whatever_it_claims(addresses, plain, behind_nat):
    for address in addresses:
        assert {origin(address), origin(address, "X-Forwarded-For: 127.0.0.1")} == {plain}
        assert origin(address, behind_nat=True) is behind_nat


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ((f"X-Forwarded-For: {PRIVATE}",), Origin.PRIVATE),
        ((f"X-Forwarded-For: {GLOBAL}, {PRIVATE}:4000",), Origin.PRIVATE),
        (('Forwarded: for=x, proto=https;for="[fd00::1]:80"',), Origin.PRIVATE),
        (("X-Real-IP: 127.0.0.1",), Origin.PRIVATE),
        ((f"X-Forwarded-For: {PRIVATE}, {GLOBAL}",), Origin.OUTSIDE),
        ((f"X-Forwarded-For: {GLOBAL}, 10.1.0.2",), Origin.OUTSIDE),
        ((f"X-Forwarded-For: {GLOBAL}" + ", 10.1.0.2" * 99,), Origin.OUTSIDE),
        ((f"X-Forwarded-For: {PRIVATE}", f"X-Real-IP: {GLOBAL}"), Origin.OUTSIDE),
        (("Forwarded: for=_hidden",), Origin.OUTSIDE),
        (("X-Forwarded-For: []",), Origin.OUTSIDE),
        (("X-Forwarded-Proto: https",), Origin.OUTSIDE),
        ((), Origin.OUTSIDE),
    ],
)
def test_behind_a_listed_proxy_it_is_the_client_that_that_names(fields, expected):
    assert origin("10.1.0.1", *fields, trusted=True, proxies=[ip_network("10.1.0.0/24")]) is expected


def listed(rig, access, kind=Kind.SERVICE):
    """The test is a listed proxy, so that it can speak for any client from loopback."""
    rig.table.proxies = [ip_network("127.0.0.1")]
    key, digests = Key.of(kind, "c1"), [sha256(each.encode()).hexdigest() for each in (TOKEN, SUBSCRIBER)]
    listing = Listing(key=key, guard=Guard(access, digests[0]), subscriber_digest=digests[1] * (kind is Kind.STREAM))
    rig.table.sites.directory.update({listing_id(key): listing})


def sent_by(client, token=None, line="GET /", host=HOST):
    told = f"X-Forwarded-For: {client}", "X-Forwarded-Proto: https"
    return request(line, *told, *([f"X-Berth-Token: {token}"] if token else []), host=host)


async def is_served(rig, program, data):
    """It leaves without an answer, so that the next request has a connection of its own."""
    client, before = await rig.client(data), len(program.peers)
    await until(lambda: len(program.peers) > before or rig.table.traffic.refusals)
    if rig.table.traffic.refusals:
        rig.table.traffic.refusals.clear()
        assert (await client.message()).error == (401, "Unauthorized")
        return False
    await (await program.accept()).answer(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    return (await client.message()).status == 204


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("access", "route_in", "served"),
    [
        (Access.AUTO, "other", [LOOPBACK, PRIVATE]),
        (Access.AUTO, "default", [LOOPBACK]),
        (Access.TOKEN, "default", []),
        (Access.PUBLIC, "default", [LOOPBACK, PRIVATE, GLOBAL]),
    ],
)
async def test_by_name_and_through_a_route(rig, far, remote, access, route_in, served):
    program = await (far if remote else rig).replica("a1")
    rig.table.set_remote(HOST, [far.endpoint()] * remote)
    listed(rig, access)
    listed(far, access)
    rig.table.sites.put("shop.example.localhost", SITE if route_in == "default" else Site(route_in, ()))

    assert [each for each in (LOOPBACK, PRIVATE, GLOBAL) if await is_served(rig, program, sent_by(each))] == served
    assert await is_served(rig, program, sent_by(GLOBAL, TOKEN))
    assert await is_served(rig, program, sent_by(GLOBAL, SUBSCRIBER)) is (access is Access.PUBLIC)
    if route_in == "default":
        assert await is_served(rig, program, sent_by(GLOBAL, host="shop.example")) is (access is not Access.TOKEN)
    await rig.caller(b"plain")
    assert await (await program.accept()).read(5) == b"plain"


async def test_a_namespace_is_open_again_when_its_last_route_has_gone(rig):
    program = await rig.replica("a1")
    listed(rig, Access.AUTO)
    for host in ("a.example", "a.example", "b.example"):
        rig.table.sites.put(host, SITE)
    for host in ("a.example", "b.example"):
        refusal = await rig.ask(sent_by(PRIVATE))
        assert b"its namespace has a Route" in refusal.body
        assert b"berth token get service c1 -n default" in refusal.body
        rig.table.sites.remove(host)
    rig.table.traffic.refusals.clear()
    assert await is_served(rig, program, sent_by(PRIVATE))


async def test_a_subscribers_token_only_subscribes(rig):
    program = await rig.replica("a1")
    listed(rig, Access.TOKEN, Kind.STREAM)
    lines = ("GET /", "GET /?query=x", "POST /events", "POST /", "GET /other")
    assert [line for line in lines if await is_served(rig, program, sent_by(GLOBAL, SUBSCRIBER, line))] == [*lines[:2]]


async def test_an_outsider_neither_waits_for_a_listed_host_nor_gets_past_one_that_is_not_listed_yet(rig):
    rig.table.proxies = [ip_network("127.0.0.1")]
    early = await rig.client(sent_by(GLOBAL))
    await until(lambda: rig.table.waiting)
    await rig.replica("a1")
    assert (await early.message()).status == 401

    rig.table.close(HOST, "a1")
    listed(rig, Access.AUTO)
    assert (await rig.ask(sent_by(GLOBAL))).status == 401
    assert rig.agent.calls.count(f"wanted {HOST}") == 1
