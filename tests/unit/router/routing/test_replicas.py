"""Several routes for one host: sharing the load, retiring, and passing over those that fail."""

import pytest

from tests.unit.router.rig import HOST, OK, limits, request, until

POST = request("POST /", "Content-Length: 2", body=b"hi")
LAST = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


async def served_by(rig, program):
    client = await rig.client(POST)
    seen = await (await program.accept()).answer(LAST)
    return (seen.body, (await client.message()).status) == (b"hi", 200)


async def test_equal_replicas_take_turns_wherever_they_are(rig, far):
    replicas = [await rig.replica("a1"), await rig.replica("a2"), await far.replica("a3")]
    rig.table.set_remote(HOST, [far.endpoint("a3")])
    for replica in replicas * 3:
        assert await served_by(rig, replica)


async def test_busy_replica_is_left_alone(rig):
    slow, quick = await rig.replica("a1"), await rig.replica("a2")
    await rig.client(request())
    await slow.accept()
    for _ in range(3):
        assert await served_by(rig, quick)


async def test_replicas_outlast_the_lease(rig):
    rig.table.renew(0)
    assert await served_by(rig, await rig.replica("a1"))


async def test_retired_replica_finishes_its_requests_and_can_come_back(rig):
    replica = await rig.replica("a1")
    client, peer = await rig.client(request()), await replica.accept()
    await peer.message()
    rig.table.hold(HOST, "a1")
    waiter = await rig.waiter()
    assert rig.agent.attempts == {"a1"}
    peer.send(OK)
    assert ((await client.message()).status, rig.agent.attempts) == (200, set())

    rig.table.open(HOST, "a1", replica.address, exclusive=False)
    await (await replica.accept()).answer()
    assert (await waiter.message()).status == 200


async def test_closing_one_replica_leaves_the_others(rig):
    first, second = await rig.replica("a1"), await rig.replica("a2")
    client = await rig.client(request())
    await (await first.accept()).message()
    rig.table.close(HOST, "a1")
    assert (await client.message()).error == (502, "Stopped")
    assert await served_by(rig, second)


@limits(ejected_s=60)
@pytest.mark.parametrize("swallows", [False, True])
async def test_replica_that_takes_no_connection_is_passed_over(rig, swallows):
    rig.table.open(HOST, "dead", rig.dead_end(swallows=swallows), exclusive=False)
    alive = await rig.replica("alive")
    for _ in range(3):
        assert await served_by(rig, alive)
    assert rig.agent.calls.count("busy dead") == 1


@limits(ejected_s=0.05)
async def test_replica_that_was_passed_over_gets_another_chance(rig):
    rig.table.open(HOST, "a1", rig.dead_end(swallows=False), exclusive=False)
    rig.table.open(HOST, "a2", rig.dead_end(swallows=False), exclusive=False)
    await rig.client(POST)
    await until(lambda: rig.agent.calls.count("busy a1") > 1)


@limits(refused_s=0.2, ejected_s=0.05)
async def test_replicas_that_all_refuse_give_502(rig):
    for attempt in ("a1", "a2", "a3"):
        rig.table.open(HOST, attempt, rig.dead_end(swallows=False), exclusive=False)
    assert (await rig.ask(POST)).error == (502, "ConnectFailed")
