"""Requests that enter at one node, `rig`, and are served on another, `far`."""

import asyncio
import random
from collections import Counter
from time import monotonic

import pytest
from aiohttp import web

from berth.model.api.access import node_hostname
from berth.model.attempts import Address
from berth.model.link.messages import Endpoint
from tests.unit.router.authority import Authority
from tests.unit.router.rig import HOST, OK, Rig, limits, request, until

POST = request("POST /", "Content-Length: 2", body=b"hi")


@pytest.fixture
async def program(rig, far):
    rig.table.set_remote(HOST, [far.endpoint()])
    return await far.program()


@pytest.mark.parametrize("entry", ["here", "on another node"])
@pytest.mark.parametrize("ending", ["close", "reset", "withdrawn"])
async def test_a_request_that_a_suspend_ends_does_not_blame_the_program(rig, far, program, entry, ending):
    client = await (far if entry == "here" else rig).client(POST)
    await (connection := await program.accept()).message()
    far.table.hold(HOST, "a1", suspending=True)
    far.table.hold(HOST, "a1")
    {"close": connection.close, "reset": connection.reset, "withdrawn": lambda: far.table.close(HOST, "a1")}[ending]()
    assert (await client.message()).error == (502, "Suspended")


async def behind_a_cable(rig, far):
    """Route through a relay, and return an event that makes it swallow everything, as a partition does."""
    cut = asyncio.Event()

    async def carry(reader, writer):
        rig.callback(writer.transport.abort)
        while data := await reader.read(2**16):
            if not cut.is_set():
                writer.write(data)

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(far.peer.host, far.peer.port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer), return_exceptions=True)

    server = await asyncio.start_server(relay, sock=(sock := rig.bound_socket()))
    rig.callback(server.close)
    rig.table.set_remote(HOST, [Endpoint("a1", far.name, Address(*sock.getsockname()))])
    return cut


@limits(wait_s=0.3)
@pytest.mark.parametrize("revoked", ["entry", "last hop"])
async def test_a_revoked_certificate_ends_open_connections_and_opens_no_other(rig, far, program, revoked):
    client = await rig.client(POST)
    await (await program.accept()).message()

    judge, other = (far, rig) if revoked == "entry" else (rig, far)
    judge.tls.revoked.add(node_hostname(other.name))
    judge.router.drop_revoked_peers()

    assert (await client.message()).error == (502, "NodeLost")
    refusal = await rig.ask(POST)
    assert (refusal.error, len(program.peers)) == ((503, "NodeUnreachable"), 1)
    assert str(far.peer.port).encode() not in refusal.body


async def test_only_the_last_hop_counts_the_request_and_needs_its_lease(rig, far, program):
    rig.table.renew(0)
    client = await rig.client(POST)
    seen = await (await program.accept()).answer()
    assert (seen.body, seen.fields["x-forwarded-for"], (await client.message()).body) == (b"hi", "127.0.0.1", b"ok")
    await until(lambda: far.agent.calls == ["busy a1", "idle a1"])
    assert rig.agent.calls == []


@limits(pooled_s=60)
async def test_connection_to_the_program_is_reused_and_a_stale_one_is_replaced(rig, far, program):
    client, pooled = await rig.client(request()), await program.accept()
    await pooled.answer()
    await client.message()
    await until(lambda: not far.agent.attempts)
    client.send(request("GET /again"))
    await pooled.message()
    pooled.close()
    assert (await (await program.accept()).answer()).line == "GET /again HTTP/1.1"
    assert (await client.message()).status == 200


async def test_local_actor_outranks_remote_routes_even_while_held(rig, far, program):
    local = await rig.program("a2")
    rig.table.hold(HOST, "a2")
    client = await rig.waiter()
    rig.table.open(HOST, "a2", local.address)
    await (await local.accept()).answer()
    assert ((await client.message()).status, far.agent.calls) == (200, [])


@pytest.mark.parametrize("why", ["another attempt", "closed", "past its lease", "retired"])
async def test_misdirected_request_waits_at_the_entry_with_its_body(rig, far, why):
    stale = await far.program("a0" if why == "another attempt" else "a1", exclusive=why != "retired")
    far.table.set_remote(HOST, [rig.endpoint()])
    match why:
        case "closed":
            far.table.close(HOST, "a1")
        case "past its lease":
            far.table.renew(0)
        case "retired":
            far.table.hold(HOST, "a1")
    rig.table.set_remote(HOST, [far.endpoint()])
    body = random.Random(1).randbytes(2**21)
    client = await rig.client(request("POST /", f"Content-Length: {len(body)}", body=body))
    await until(lambda: rig.agent.hosts)

    assert (await (await (await rig.program("a2")).accept()).answer()).body == body
    assert ((await client.message()).status, stale.peers, far.agent.calls) == (200, [], [])


@limits(misdirected_s=0.05)
async def test_stale_endpoint_that_is_named_again_and_again_is_tried_at_a_pace(rig, far):
    def name_it_again(host):
        rig.table.set_remote(host, [])
        rig.table.set_remote(host, [far.endpoint()])

    rig.agent.on["wanted"] = name_it_again
    began, client = monotonic(), await rig.client(POST)
    await until(lambda: rig.agent.calls.count(f"wanted {HOST}") >= 6)
    assert monotonic() - began >= 3 * 0.05
    await (await (await far.program()).accept()).answer()
    assert (await client.message()).status == 200


@limits(connect_s=0.05)
@pytest.mark.parametrize("outcome", ["opened", "closed"])
async def test_request_waits_at_a_held_actor_without_waking_it(rig, far, program, outcome):
    far.table.hold(HOST, "a1")
    client = await rig.client(POST)
    await until(lambda: far.table._local(HOST, "a1").peer_requests)
    assert (rig.agent.calls, far.agent.calls) == ([], [])
    if outcome == "opened":
        far.table.open(HOST, "a1", program.address)
    else:
        far.table.close(HOST, "a1")
        await until(lambda: rig.agent.hosts)
        program = await rig.program("a2")
    assert ((await (await program.accept()).answer()).body, (await client.message()).status) == (b"hi", 200)


async def test_programs_own_error_is_passed_on_and_costs_no_route(rig, program):
    body = b"\x05\x00\x00"  # The frame MISDIRECTED, as it is sent between routers.
    for _ in range(2):
        client = await rig.client(POST)
        answer = b"HTTP/1.1 421 X\r\nConnection: close\r\nContent-Length: 3\r\n\r\n" + body
        await (await program.accept()).answer(answer)
        assert ((await client.message()).body, rig.agent.calls) == (body, [])


async def test_public_port_does_not_speak_the_routers_protocol(far, program):
    assert (await far.ask(b"\x02\x00\x10\x93\xaac1.default\xa2a1\xc2")).error == (400, "BadRequest")
    assert far.agent.calls == []


@limits(wait_s=1.5)
@pytest.mark.parametrize("fault", ["entry is a stranger", "peer is another node"])
async def test_routers_that_cannot_prove_who_they_are_pass_nothing(rig, far, program, authority, tmp_path, fault):
    if fault == "entry is a stranger":
        await rig.router.listen_peers("127.0.0.1", 0, Authority(tmp_path).node("near", trusting=authority))
    else:
        rig.table.set_remote(HOST, [Endpoint("a1", "other", far.peer)])
    assert ((await rig.ask(POST)).error, far.agent.calls) == ((503, "NodeUnreachable"), [])


@pytest.mark.parametrize("swallows", [False, True])
@pytest.mark.parametrize("dead", ["peer", "replica"])
async def test_request_leaves_what_is_dead_for_another_replica(rig, far, dead, swallows):
    dead_end = rig.dead_end(swallows=swallows)
    far.table.open(HOST, "a1", dead_end, exclusive=False)
    alive = await far.replica("a2")
    first = Endpoint("a1", "gone", dead_end) if dead == "peer" else far.endpoint("a1")
    rig.table.set_remote(HOST, [first, far.endpoint("a2")])
    client = await rig.client(POST)
    assert ((await (await alive.accept()).answer()).body, (await client.message()).status) == (b"hi", 200)


@limits(refused_s=0.1)
async def test_remote_program_that_keeps_refusing_gives_502(rig, far):
    far.table.open(HOST, "a1", far.dead_end(swallows=False))
    rig.table.set_remote(HOST, [far.endpoint()])
    assert (await rig.ask(POST)).error == (502, "ConnectFailed")


async def test_request_in_flight_outlives_its_endpoint(rig, program):
    client, peer = await rig.client(POST), await program.accept()
    await peer.message()
    rig.table.set_remote(HOST, [])
    await rig.waiter()
    peer.send(OK)
    assert (await client.message()).status == 200


@pytest.mark.parametrize("reason", ["Stopped", "NodeLost"])
async def test_delivered_request_is_never_sent_elsewhere(rig, far, program, reason):
    client = await rig.client(request())
    await (await program.accept()).message()
    spare = await rig.replica("a2")
    if reason == "Stopped":
        far.table.close(HOST, "a1")
    else:
        await far.router.close()
    assert ((await client.message()).error, spare.peers) == ((502, reason), [])


@limits(peer_silence_s=1)
async def test_partition_cuts_what_was_delivered_on_both_sides(rig, far, program):
    cut = await behind_a_cable(rig, far)
    client = await rig.client(POST)
    await (await program.accept()).message()
    cut.set()
    assert (await client.message()).error == (502, "NodeLost")
    await until(lambda: not far.agent.attempts)


async def test_partition_loses_no_request_to_a_pooled_connection(rig, far, program):
    cut = await behind_a_cable(rig, far)
    client = await rig.client(POST)
    await (await program.accept()).answer()
    await client.message()
    await until(lambda: not far.agent.attempts)
    cut.set()
    client.send(POST)
    await until(lambda: any(peer.acquiring or peer._queue for peer in rig.table.peers._peers.values()))
    assert (await (await (await rig.replica("a2")).accept()).answer()).body == b"hi"
    assert (await client.message()).status == 200


async def test_client_that_leaves_frees_the_remote_attempt(rig, far, program):
    client, peer = await rig.client(request()), await program.accept()
    await peer.answer(b"HTTP/1.1 200 OK\r\n\r\ndata: 1\n\n")
    await client.through(b"data: 1\n\n")
    client.close()
    assert (await peer.rest(), far.agent.attempts) == (b"", set())


async def test_websocket_and_a_large_echo_cross_the_hop(rig, far):
    async def echo(request):
        if request.method == "POST":
            response = web.StreamResponse()
            await response.prepare(request)
            async for piece in request.content.iter_any():
                await response.write(piece)
            return response
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for message in socket:
            await socket.send_bytes(message.data)
        return socket

    async def blocks():
        for _ in range(24):
            yield block

    await far.aiohttp_program(echo)
    rig.table.set_remote(HOST, [far.endpoint()])
    session, block = await rig.session(), random.Random(1).randbytes(2**20)
    async with session.ws_connect("/") as socket:
        await socket.send_bytes(block)
        assert await socket.receive_bytes() == block
    async with session.post("/", data=blocks()) as response:
        assert await response.read() == block * 24
    await until(lambda: not far.agent.attempts)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.slow
async def test_no_request_is_lost_or_doubled_while_routes_churn_on_both_nodes(authority, seed):
    chance, deliveries = random.Random(seed), Counter()

    async def program(request):
        deliveries[await request.text()] += 1
        return web.Response()

    def disturb(_=None):
        node, attempt = chance.choice([(near, "a0"), (far, "a1"), (far, "a2")])
        match chance.randrange(20):
            case 0:
                node.table.hold(HOST, attempt)
            case 1:
                node.table.close(HOST, attempt)
            case 2 | 3 | 4:
                node.table.open(HOST, attempt, chance.choice([alive, alive, dead]), chance.random() < 0.2)
            case 5 | 6 | 7:
                near.table.set_remote(HOST, [far.endpoint(a) for a in chance.sample(["a1", "a2", "a3"], 2)])
            case 8:
                node.table.renew(chance.choice([0, 1e18]))

    async with Rig(misdirected_s=0.005, refused_s=60) as near, Rig() as far:
        await near.join("near", authority)
        await far.join("far", authority)
        alive, dead = await far.aiohttp_program(program), far.dead_end(swallows=False)
        near.agent.on = far.agent.on = reactions = dict.fromkeys(["wanted", "unwanted", "busy", "idle"], disturb)
        clients = {}
        for number in range(100, 300):
            clients[str(number)] = await near.client(request("POST /", "Content-Length: 3", body=b"%d" % number))
            disturb()
            if chance.random() < 0.1:
                clients.pop(chance.choice(list(clients))).close()

        reactions.clear()
        near.table.close(HOST, "a0")
        far.table.open(HOST, "a9", alive, exclusive=False)
        near.table.set_remote(HOST, [far.endpoint("a9")])
        for body, client in clients.items():
            answer = await client.message()
            assert deliveries[body] == 1 if answer.status == 200 else answer.error == (502, "Stopped")
        await until(lambda: not (near.agent.hosts or near.agent.attempts or far.agent.attempts))
        assert set(deliveries.values()) == {1}
        assert not any(call.startswith("wanted") for call in far.agent.calls)
