"""Plain TCP, to a replica on the same node and to one behind a peer."""

import asyncio

import pytest

from tests.unit.router.rig import HOST, limits, request, until


@pytest.fixture(params=["local", "remote"])
def home(request, rig, far):
    """The node that runs the replica."""
    if request.param == "local":
        return rig
    rig.table.set_remote(HOST, [far.endpoint()])
    return far


@pytest.fixture
async def ends(rig, home):
    replica = await home.replica("a1")
    return await rig.caller(), await replica.accept()


async def test_program_may_speak_first(ends, home):
    client, program = ends
    program.send(b"220 hello\r\n")
    assert await client.through(b"\n") == b"220 hello\r\n"
    client.send(b"QUIT\r\n")
    assert (await program.through(b"\n"), home.agent.attempts) == (b"QUIT\r\n", {"a1"})


async def test_program_that_only_greets_and_closes_is_always_heard(rig, home):
    replica = await home.replica("a1")
    clients = [await rig.caller() for _ in range(20)]
    for _ in clients:
        program = await replica.accept()
        program.send(b"bye")
        program.close()
    assert [await client.rest() for client in clients] == [b"bye"] * 20


@pytest.mark.parametrize("order", [1, -1], ids=["client first", "program first"])
async def test_either_side_can_finish_sending_and_go_on_listening(ends, home, order):
    first, second = ends[::order]
    first.send(b"question")
    first.writer.write_eof()
    assert await second.rest() == b"question"
    second.send(bytes(2**23))
    second.writer.write_eof()
    assert await first.rest() == bytes(2**23)
    await until(lambda: not home.agent.attempts)


@pytest.mark.parametrize("order", [1, -1], ids=["upload", "download"])
async def test_slow_reader_slows_the_sender_and_loses_nothing(ends, order):
    sender, reader = ends[::order]
    sent = await sender.flood()
    assert sent < 128 * 2**20
    sender.writer.write_eof()
    assert len(await reader.rest()) == sent


async def test_connection_waits_for_a_replica_with_what_it_has_sent(rig, home):
    client = await rig.caller(bytes(2**20))
    client.writer.write_eof()
    await until(lambda: rig.agent.hosts)
    replica = await home.replica("a1")
    if home is not rig:
        rig.table.set_remote(HOST, [home.endpoint()])
    assert await (await replica.accept()).rest() == bytes(2**20)


@limits(wait_s=0.1)
async def test_connection_that_finds_no_replica_in_time_is_reset(rig):
    with pytest.raises(ConnectionResetError):
        await (await rig.caller()).rest()


async def test_stopped_replica_resets_its_connections(ends, home):
    client, program = ends
    program.send(b"x")
    await client.read(1)
    home.table.close(HOST, "a1")
    with pytest.raises(ConnectionResetError):
        await client.rest()


@limits(pooled_s=60)
async def test_connection_that_has_carried_http_is_not_given_to_a_stream(rig, home):
    replica = await home.replica("a1")
    client = await rig.client(request())
    await (await replica.accept()).answer()
    await client.message()
    await until(lambda: not home.agent.attempts)
    await rig.caller(b"raw")
    assert await (await replica.accept()).read(3) == b"raw"


@limits(peer_silence_s=0.5)
async def test_quiet_connection_outlasts_the_bound_on_a_peers_silence(ends):
    client, program = ends
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(client.reader.read(), 1)
    program.send(b"still here")
    assert await client.read(10) == b"still here"
