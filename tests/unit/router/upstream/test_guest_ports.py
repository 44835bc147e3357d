"""Requests for any port of an actor, which go through its guest."""

import pytest

from berth.router.errors import HttpError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from berth.router.routing.routes import PORT_POOLS
from tests.unit.router.rig import HOST, limits, request, until

RELAYING = b"HTTP/1.1 200 OK\r\n\r\n"
P3000 = request(host=f"{HOST}.p3000")


@pytest.fixture(params=["here", "on another node"])
def home(request, rig, far):
    """The actor's node. Requests enter at `rig`."""
    if request.param == "here":
        return rig
    rig.table.set_remote(HOST, [far.endpoint()])
    return far


async def relay(guest, port=3000):
    connection = await guest.accept()
    assert (await connection.head()).line == f"CONNECT :{port} HTTP/1.1"
    connection.send(RELAYING)
    return connection


@pytest.mark.parametrize(
    ("authority", "host", "port"),
    [
        ("a.b.p3000", "a.b", 3000),
        ("A.b.P65535.localhost:7401", "a.b", 65535),
        ("a.b.p80:7401", "a.b", 80),
        ("a.b.p80x.example", "a.b", None),
        ("a.b.localhost.p80", "a.b", None),
        ("a.p80", "a.p80", None),
    ],
)
def test_the_third_label_may_be_a_port(authority, host, port):
    head = RequestHead(f"GET / HTTP/1.1\r\nHost: {authority}\r\n\r\n".encode(), Sender(b""))
    assert (head.host, head.port) == (host, port)


@pytest.mark.parametrize("label", ["p0", "p000", "p65536"])
async def test_a_number_that_is_no_port_reaches_nothing(rig, label):
    guest, program = await rig.guest(), await rig.program()
    assert (await rig.ask(request(host=f"{HOST}.{label}"))).error == (404, "NotFound")
    assert guest.peers == program.peers == []


@limits(pooled_s=60)
async def test_each_port_has_connections_of_its_own_which_are_reused(rig, home):
    guest, program = await home.guest(), await home.program()
    client, first = await rig.client(P3000), await relay(guest)
    await first.answer()
    await client.message()
    client.send(request())
    await (await program.accept()).answer()
    await client.message()
    client.send(request(host=f"{HOST}.p4000"))
    await (await relay(guest, 4000)).answer()
    await client.message()
    client.send(P3000)
    assert (await first.answer()).fields["host"] == f"{HOST}.p3000.localhost:7401"
    assert (await client.message()).body == b"ok"

    await until(lambda: not home.agent.attempts)
    home.table.hold(HOST, "a1")
    assert await first.rest() == b""


async def test_a_websocket_passes(rig, home):
    guest, upgrade = await home.guest(), ("Connection: Upgrade", "Upgrade: websocket")
    await home.program()
    client, server = await rig.client(request("GET /", *upgrade, host=f"{HOST}.p3000")), await relay(guest)
    await server.answer(b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhello")
    assert ((await client.head()).status, await client.read(5)) == (101, b"hello")
    client.send(b"hi")
    assert (await server.read(2), home.agent.attempts) == (b"hi", {"a1"})


async def test_a_request_for_a_port_wakes_the_actor(rig):
    guest, client = await rig.guest(), await rig.waiter(f"{HOST}.p3000")
    assert rig.agent.hosts == {HOST}
    await rig.program()
    await (await relay(guest)).answer()
    assert (await client.message()).status == 200


@limits(refused_s=0)
async def test_a_port_on_which_nothing_listens_is_named(rig, home):
    guest = await home.guest()
    await home.program()
    client = await rig.client(P3000)
    await (await guest.accept()).answer(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
    answer = await client.message()
    assert answer.error == (502, "ConnectFailed")
    assert b"Nothing listens on port 3000" in answer.body


async def test_a_server_that_is_still_starting_is_waited_for(rig):
    guest = await rig.guest()
    await rig.program()
    client = await rig.client(P3000)
    await (await guest.accept()).answer(b"HTTP/1.1 502 Bad Gateway\r\n\r\n")
    await (await relay(guest)).answer()
    assert (await client.message()).status == 200


async def test_a_guest_that_cannot_be_started_says_why(rig, home):
    async def call_guest(attempt):
        raise HttpError(502, "GuestFailed", "No room.")

    home.table.call_guest = call_guest
    await home.program()
    assert (await rig.ask(P3000)).error == (502, "GuestFailed")


async def test_a_service_has_no_other_ports(rig, home):
    guest = await home.guest()
    await home.replica("a1")
    assert (await rig.ask(P3000)).error == (404, "NotFound")
    assert guest.peers == home.agent.calls == []


@limits(refused_s=0)
async def test_a_scan_of_ports_leaves_little_behind(rig):
    async def call_guest(attempt):
        raise ConnectionRefusedError

    rig.table.call_guest = call_guest
    await rig.program()
    for port in range(1, 3 * PORT_POOLS):
        assert (await rig.ask(request(host=f"{HOST}.p{port}"))).status == 502
    assert len(rig.table._local(HOST, "a1").port_pools) <= PORT_POOLS


async def test_a_plain_process_has_no_other_ports(rig, home):
    guest = await home.guest()
    await home.program()
    client = await rig.client(P3000)
    await (await guest.accept()).answer(b"HTTP/1.1 400 Bad Request\r\n\r\n")
    assert (await client.message()).error == (404, "NotFound")
