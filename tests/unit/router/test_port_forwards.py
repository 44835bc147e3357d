"""The agent's TCP listeners, and what the next agent remembers of them."""

import asyncio
import socket

import pytest

from berth.agent.network import api_relay
from berth.agent.network import port_forwards as module
from berth.agent.network.port_forwards import API, Doors, variables_for
from berth.model.attempts import Address
from berth.model.link.messages import Endpoint
from berth.model.names import Key, Kind
from berth.net.addresses import ServerAddress
from tests.unit.router.rig import until

DB = Key.of(Kind.SERVICE, "my-db")


@pytest.fixture
def start(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "RETRY_S", 0.01)

    async def start(folder=tmp_path, api=None):
        doors = Doors(rig.router, api_relay.ApiRelay(lambda: api), folder, "127.0.0.1")
        rig.push_async_callback(doors.close)
        await doors.start()
        return doors

    return start


async def port_of(doors):
    return await doors.open(DB.host)


async def leads_to(rig, port, replica):
    await rig.client(b"hi", port=port)
    return await (await replica.accept()).read(2) == b"hi"


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def occupy(port=0):
    """A stranger's hold on a port, which takes no connections."""
    sock = socket.socket()
    sock.bind(("127.0.0.1", port))
    return sock


async def test_task_finds_its_dependency_at_the_same_port_under_the_next_agent(rig, start):
    replica, doors = await rig.program(host=DB.host, exclusive=False), await start()
    port = await port_of(doors)
    expected = {"MY_DB_HOST": "127.0.0.1", "MY_DB_PORT": str(port), "MY_DB_ADDR": f"127.0.0.1:{port}"}
    assert (variables_for(DB, port), await leads_to(rig, port, replica)) == (expected, True)
    await doors.close()
    doors.retain(set())
    assert not listens(port)

    doors = await start()
    assert (await leads_to(rig, port, replica), await port_of(doors)) == (True, port)


async def test_door_that_nobody_needs_closes_and_comes_back_in_the_same_place(start):
    doors = await start()
    port = await port_of(doors)
    doors.retain({DB.host})
    assert listens(port)
    doors.retain(set())
    assert not listens(port)
    assert await port_of(doors) == port


async def test_installations_keep_out_of_each_others_way_and_of_ephemeral_ports(start, tmp_path, monkeypatch):
    (tmp_path / "range").write_text("20100\t60999\n")
    monkeypatch.setattr(module, "_EPHEMERAL_PORTS", tmp_path / "range")
    ports = {await port_of(await start(tmp_path))}
    for name in "abcdefghijklmnopqrs":
        (tmp_path / name).mkdir()
        ports.add(await port_of(await start(tmp_path / name)))
    assert (len(ports), max(ports) < 20100) == (20, True)


async def test_port_lost_to_a_stranger_is_replaced_for_new_tasks_and_won_back_for_old_ones(start):
    doors = await start()
    port = await port_of(doors)
    await doors.close()
    with occupy(port):
        assert await port_of(await start()) != port
    await until(lambda: listens(port))


async def test_port_that_cannot_be_written_down_is_not_handed_out(start, tmp_path):
    with pytest.raises(FileNotFoundError):
        await port_of(await start(tmp_path / "missing"))


async def test_published_port_is_opened_once_it_is_free_and_is_remembered(rig, start, caplog):
    doors = await start()
    with occupy() as stranger:
        port = stranger.getsockname()[1]
        doors.publish({port: "old.default"})
        await until(lambda: caplog.records)
        await port_of(doors)  # Tries the port again.
    await until(lambda: listens(port))
    assert [f"127.0.0.1:{port}" in message for message in caplog.messages] == [True]

    doors.publish({port: DB.host})
    await doors.close()
    replica, doors = await rig.program(host=DB.host, exclusive=False), await start()
    assert await leads_to(rig, port, replica)
    doors.publish({})
    assert not listens(port)


async def test_damaged_file_is_reported_and_stops_nothing(start, tmp_path, caplog):
    (tmp_path / "doors.json").write_text("{")
    assert listens(await port_of(await start()))
    assert "doors.json" in caplog.text


async def test_the_next_agent_knows_the_remote_replicas_of_just_the_hosts_that_have_doors(start):
    first, second = ([Endpoint(attempt, "b", Address("127.0.0.1", 1))] for attempt in ("first", "second"))
    doors = await start()

    async def handed_over():
        nonlocal doors
        await doors.close()
        doors = await start()
        return doors.remote

    doors.note_remote(DB.host, first)
    doors.note_remote("doorless.default", first)
    await port_of(doors)
    assert await handed_over() == {DB.host: first}
    doors.note_remote(DB.host, second)
    assert await handed_over() == {DB.host: second}
    doors.retain(set())
    assert await handed_over() == {}


async def test_the_door_to_the_api_outlasts_its_agent_and_takes_only_so_many_callers(start, monkeypatch):
    async def echo(reader, writer):
        writer.write(await reader.read(9))
        await reader.read()
        writer.close()

    monkeypatch.setattr(api_relay, "MAX_CONNECTIONS", 1)
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        api = ServerAddress(*server.sockets[0].getsockname(), tls=True)
        doors = await start(api=api)
        port = await doors.open(API)
        await doors.close()
        doors = await start(api=api)

        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"hi")
        assert await reader.read(9) == b"hi"
        surplus, surplus_writer = await asyncio.open_connection("127.0.0.1", port)
        assert await surplus.read() == b""
        await doors.close()
        assert await reader.read() == b""
        writer.close()
        surplus_writer.close()
