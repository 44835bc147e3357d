"""Lines, routes and leases: what the agent sees, and what it can do to requests."""

import asyncio
import json
import socket
from time import CLOCK_BOOTTIME, clock_gettime

import pytest

from berth.model.attempts import Address
from tests.unit.router.rig import HOST, OK, limits, request, until


async def test_waiters_share_one_wake_and_are_in_flight_when_open_returns(rig):
    clients = [await rig.waiter(), await rig.waiter()]
    program = await rig.program()
    assert rig.agent.calls == [f"wanted {HOST}", "busy a1", f"unwanted {HOST}"]
    for peer in [await program.accept(), await program.accept()]:
        await peer.answer()
    assert [(await client.message()).body for client in clients] == [b"ok", b"ok"]
    assert rig.agent.calls[3:] == ["idle a1"]


async def test_refusal_from_within_wanted_answers_a_long_pipeline(rig):
    rig.agent.on["wanted"] = lambda host: rig.table.refuse(host, 404, "NotFound", 'No "c1".')
    client = await rig.client(request() * 2000)
    for _ in range(2000):
        answer = await client.message()
    assert (answer.status, json.loads(answer.body)) == (404, {"reason": "NotFound", "message": 'No "c1".'})


async def test_route_closed_from_within_busy_sends_nothing(rig):
    dead = await rig.program("a1")
    rig.agent.on["busy"] = lambda attempt: rig.table.close(HOST, "a1")
    client = await rig.waiter()
    await (await (await rig.program("a2")).accept()).answer()
    assert ((await client.message()).status, dead.peers) == (200, [])


@limits(wait_s=0.3)
async def test_waiter_whose_time_runs_out_gets_the_explanation(rig):
    rig.agent.on["wanted"] = lambda host: rig.table.explain(host, "NoCapacity", "All workers are busy.")
    answer = await rig.ask(request())
    assert (answer.error, answer.fields["retry-after"]) == ((503, "NoCapacity"), "1")
    rig.agent.on.clear()
    assert (await rig.ask(request())).error == (503, "WaitTimeout")


@limits(waiting_per_host=3, waiting=2, waiting_hosts=5)
async def test_full_queues_refuse_at_once_and_harm_nobody_else(rig):
    running = await rig.program("a2", "running.default")
    await rig.program("a3", "held.default")
    rig.table.hold("held.default", "a3")

    for _ in range(3):
        await rig.waiter("a.default")
    assert (await rig.ask(request(host="a.default"))).error == (503, "TooManyWaiting")
    await rig.waiter("b.default")
    assert (await rig.ask(request(host="b.default"))).error == (503, "TooManyWaiting")
    await rig.waiter("c.default")
    await rig.waiter("d.default")
    assert (await rig.ask(request(host="e.default"))).error == (503, "TooManyWaiting")

    await rig.waiter("held.default")
    await rig.waiter("held.default")
    client = await rig.client(request(host="running.default"))
    await (await running.accept()).answer()
    assert (await client.message()).status == 200


@limits(waiting=8, waiting_hosts=4)
async def test_a_namespace_that_fills_its_share_of_the_queues_leaves_room_for_another(rig):
    for host in (*["a.noisy"] * 7, "b.noisy", "c.noisy"):
        await rig.waiter(host)
    for host in ("a.noisy", "d.noisy"):
        assert (await rig.ask(request(host=host))).error == (503, "TooManyWaiting")

    for _ in range(3):
        await rig.waiter("a.quiet")
    assert rig.table.waiting == 12


@limits(connections=8)
async def test_a_namespace_that_holds_its_share_of_the_connections_leaves_room_for_another(rig):
    noisy, quiet = await rig.program("a1", "a.noisy"), await rig.program("a2", "a.quiet")
    for _ in range(6):
        await rig.client(request(host="a.noisy"))
        held = await noisy.accept()
    assert (await rig.ask(request(host="a.noisy"))).error == (503, "TooManyConnections")

    client = await rig.client(request(host="a.quiet"))
    await (await quiet.accept()).answer()
    assert (await client.message()).status == 200
    await held.answer()
    await until(lambda: len(rig.table.route_of) == 5)
    rig.table.close("a.noisy", "a1")
    assert rig.table._in_hand.total == 0


async def test_waiter_that_disconnects_leaves_the_queue(rig):
    (await rig.waiter()).close()
    await until(lambda: not rig.agent.hosts)
    assert rig.table.waiting == 0


async def test_waiter_that_half_closes_is_answered_even_after_being_probed(rig):
    client = await rig.waiter()
    client.writer.write_eof()
    probe = await client.read(1)
    await (await (await rig.program()).accept()).answer()
    assert probe + await client.rest() == OK


@pytest.mark.parametrize("sent", [b"", b"HTTP/1.1 200 OK\r\n\r\ndata: 1\n\n"], ids=["unanswered", "stream"])
async def test_client_that_disconnects_frees_a_quiet_attempt(rig, sent):
    client, program = await rig.connected(request())
    await program.answer(sent)
    if sent:
        await client.through(b"data: 1\n\n\r\n")
    client.close()
    assert await program.rest() == b""
    assert rig.agent.calls == ["busy a1", "idle a1"]


async def test_waiting_body_is_left_unread_and_then_arrives_whole(rig):
    size = 48 * 2**20
    client = await rig.client(request("POST /", f"Content-Length: {size}"))
    sent = await client.flood(size)
    assert sent < size
    client.send(bytes(size - sent))
    assert len((await (await (await rig.program()).accept()).message()).body) == size


async def test_hold_lets_requests_finish_and_closes_their_connections(rig):
    program = await rig.program()
    slow_client, slow = await rig.client(request()), await program.accept()
    quick_client, pooled = await rig.client(request()), await program.accept()
    await pooled.answer()
    await quick_client.message()

    rig.table.hold(HOST, "a1")
    assert await pooled.rest() == b""
    waiter = await rig.waiter()
    await slow.answer()
    assert ((await slow_client.message()).status, await slow.rest()) == (200, b"")

    rig.table.open(HOST, "a1", program.address)
    await (await program.accept()).answer()
    assert (await waiter.message()).status == 200


async def test_close_cuts_what_is_in_flight(rig):
    program = await rig.program()
    unanswered, _ = await rig.client(request()), await (await program.accept()).message()
    streaming = await rig.client(request(version="1.0"))
    await (await program.accept()).answer(b"HTTP/1.1 200 OK\r\n\r\nsome")
    await streaming.through(b"some")

    rig.table.close(HOST, "another")
    assert rig.agent.attempts == {"a1"}
    rig.table.close(HOST, "a1")
    assert not rig.agent.attempts
    assert (await unanswered.message()).error == (502, "Stopped")
    with pytest.raises(ConnectionResetError):
        await streaming.rest()


async def test_requests_wait_past_the_lease_until_it_is_renewed(rig):
    program = await rig.program()
    rig.table.renew(clock_gettime(CLOCK_BOOTTIME))
    client = await rig.waiter()
    assert not rig.agent.attempts
    rig.table.renew(clock_gettime(CLOCK_BOOTTIME) + 60)
    await (await program.accept()).answer()
    assert (await client.message()).status == 200


async def test_lease_that_ends_while_connecting_stops_the_request(rig):
    program = await rig.program()
    rig.agent.on["busy"] = lambda attempt: setattr(rig.table, "lease_until", 0)
    await rig.waiter()
    assert await (await program.accept()).rest() == b""


async def test_request_is_delivered_once_the_program_listens(rig):
    sock = rig.bound_socket()
    rig.table.open(HOST, "a1", Address(*sock.getsockname()))
    client = await rig.client(request("POST /", "Content-Length: 2", body=b"hi"))
    await until(lambda: rig.agent.attempts)
    assert (await (await (await rig.program(sock=sock)).accept()).answer()).body == b"hi"
    assert (await client.message()).status == 200


@limits(refused_s=0.1)
async def test_route_that_keeps_refusing_gives_502(rig):
    rig.table.open(HOST, "a1", Address(*rig.bound_socket().getsockname()))
    assert (await rig.ask(request())).error == (502, "ConnectFailed")


@limits(refused_s=0)
async def test_an_actor_that_has_just_booted_is_given_time_to_listen(rig):
    sock = rig.bound_socket()
    rig.table.open(HOST, "a1", Address(*sock.getsockname()), booting=True)
    rig.table.open("restored.default", "a2", Address(*sock.getsockname()))
    client = await rig.client(request())
    await until(lambda: rig.agent.attempts)
    assert (await rig.ask(request(host="restored.default"))).error == (502, "ConnectFailed")

    await (await (await rig.program(sock=sock)).accept()).answer()

    assert (await client.message()).status == 200


@limits(refused_s=0, booting_s=0.05)
async def test_one_that_never_listens_gives_502_all_the_same(rig):
    rig.table.open(HOST, "a1", Address(*rig.bound_socket().getsockname()), booting=True)
    assert (await rig.ask(request())).error == (502, "ConnectFailed")


@pytest.mark.parametrize("end", ["hold", "close"])
@pytest.mark.parametrize("swallows_syns", [False, True])
async def test_undelivered_request_goes_to_the_next_route(rig, swallows_syns, end):
    dead = rig.bound_socket()
    if swallows_syns:
        dead.listen(0)
        rig.enter_context(socket.create_connection(dead.getsockname()))
    tasks = asyncio.all_tasks()
    rig.table.open(HOST, "a1", Address(*dead.getsockname()))
    client = await rig.client(request("POST /", "Content-Length: 2", body=b"hi"))
    await until(lambda: rig.agent.attempts)

    getattr(rig.table, end)(HOST, "a1")
    assert (rig.agent.hosts, rig.agent.attempts) == ({HOST}, set())
    await until(lambda: asyncio.all_tasks() <= tasks)
    assert (await (await (await rig.program("a2")).accept()).answer()).body == b"hi"
    assert (await client.message()).status == 200


async def test_closing_the_router_tells_those_who_wait(rig):
    client = await rig.waiter()
    await rig.router.close()
    assert (await client.message()).error == (503, "ShuttingDown")


async def test_closing_the_router_invites_no_repeat_of_a_delivered_request(rig):
    program = await rig.program("a1")
    client = await rig.client(request("POST /", "Content-Length: 2", body=b"hi"))
    assert (await (await program.accept()).message()).body == b"hi"
    await rig.router.close()
    assert (await client.message()).error == (502, "ShuttingDown")
