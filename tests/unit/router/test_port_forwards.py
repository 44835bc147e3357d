"""The agent's TCP listeners, and what the next agent remembers of them."""

import asyncio
import socket

import msgspec
import pytest

from berth.agent.network import api_relay
from berth.agent.network import port_forwards as module
from berth.agent.network.port_forwards import API, PortForwards, variables_for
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
        port_forwards = PortForwards(rig.router, api_relay.ApiRelay(lambda: api), folder, "127.0.0.1")
        rig.push_async_callback(port_forwards.close)
        await port_forwards.start()
        return port_forwards

    return start


async def port_of(port_forwards):
    return await port_forwards.open(DB.host)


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
    replica, port_forwards = await rig.program(host=DB.host, exclusive=False), await start()
    port = await port_of(port_forwards)
    expected = {"MY_DB_HOST": "127.0.0.1", "MY_DB_PORT": str(port), "MY_DB_ADDR": f"127.0.0.1:{port}"}
    assert (variables_for(DB, port), await leads_to(rig, port, replica)) == (expected, True)
    await port_forwards.close()
    port_forwards.retain(set())
    assert not listens(port)

    port_forwards = await start()
    assert (await leads_to(rig, port, replica), await port_of(port_forwards)) == (True, port)


async def test_a_port_forward_that_nobody_needs_closes_and_comes_back_in_the_same_place(start):
    port_forwards = await start()
    port = await port_of(port_forwards)
    port_forwards.retain({DB.host})
    assert listens(port)
    port_forwards.retain(set())
    assert not listens(port)
    assert await port_of(port_forwards) == port


async def test_installations_keep_out_of_each_others_way_and_of_ephemeral_ports(start, tmp_path, monkeypatch):
    (tmp_path / "range").write_text("20100\t60999\n")
    monkeypatch.setattr(module, "_EPHEMERAL_PORTS", tmp_path / "range")
    ports = {await port_of(await start(tmp_path))}
    for name in "abcdefghijklmnopqrs":
        (tmp_path / name).mkdir()
        ports.add(await port_of(await start(tmp_path / name)))
    assert (len(ports), max(ports) < 20100) == (20, True)


async def test_port_lost_to_a_stranger_is_replaced_for_new_tasks_and_won_back_for_old_ones(start):
    port_forwards = await start()
    port = await port_of(port_forwards)
    await port_forwards.close()
    with occupy(port):
        assert await port_of(await start()) != port
    await until(lambda: listens(port))


async def test_port_that_cannot_be_written_down_is_not_handed_out(start, tmp_path):
    with pytest.raises(FileNotFoundError):
        await port_of(await start(tmp_path / "missing"))


async def test_published_port_is_opened_once_it_is_free_and_is_remembered(rig, start, caplog):
    port_forwards = await start()
    with occupy() as stranger:
        port = stranger.getsockname()[1]
        port_forwards.publish({port: "old.default"})
        await until(lambda: caplog.records)
        await port_of(port_forwards)  # Tries the port again.
    await until(lambda: listens(port))
    assert [f"127.0.0.1:{port}" in message for message in caplog.messages] == [True]

    port_forwards.publish({port: DB.host})
    await port_forwards.close()
    replica, port_forwards = await rig.program(host=DB.host, exclusive=False), await start()
    assert await leads_to(rig, port, replica)
    port_forwards.publish({})
    assert not listens(port)


async def test_damaged_file_is_reported_and_stops_nothing(start, tmp_path, caplog):
    (tmp_path / "doors.json").write_text("{")
    assert listens(await port_of(await start()))
    assert "doors.json" in caplog.text


async def test_the_next_agent_knows_the_remote_replicas_of_all_hosts(start):
    first, second = ([Endpoint(attempt, "b", Address("127.0.0.1", 1))] for attempt in ("first", "second"))
    port_forwards = await start()

    async def handed_over():
        nonlocal port_forwards
        await port_forwards.close()
        port_forwards = await start()
        return port_forwards.remote

    port_forwards.note_remote(DB.host, first)
    port_forwards.note_remote("unforwarded.default", first)
    await port_of(port_forwards)
    assert await handed_over() == {DB.host: first, "unforwarded.default": first}
    port_forwards.note_remote("unforwarded.default", [])
    port_forwards.note_remote(DB.host, second)
    assert await handed_over() == {DB.host: second}
    port_forwards.note_remote(DB.host, [])
    assert await handed_over() == {}


async def test_the_replicas_that_the_first_release_knew_are_kept_and_a_change_writes_one_hosts_file(start, tmp_path):
    places = {f"web{n}.default": [Endpoint(f"a{n}", "b", Address("127.0.0.1", 1))] for n in range(40)}
    (tmp_path / "endpoints.json").write_bytes(msgspec.json.encode(places))
    port_forwards = await start()
    assert (port_forwards.remote, (tmp_path / "endpoints.json").exists()) == (places, False)

    def files():
        return {(file.name, file.stat().st_ino) for file in (tmp_path / "endpoints").iterdir()}

    before = files()
    for host, endpoints in (places | {"web0.default": places["web1.default"]}).items():
        port_forwards.note_remote(host, endpoints)
    await until(lambda: files() != before)
    await port_forwards.close()
    assert len(files() - before) == 1

    port_forwards = await start()
    for host in places:
        port_forwards.note_remote(host, [])
    await until(lambda: not files())


async def test_the_port_forward_to_the_api_outlasts_its_agent_and_takes_only_so_many_callers(start, monkeypatch):
    async def echo(reader, writer):
        writer.write(await reader.readexactly(3))
        await reader.read()
        writer.close()

    monkeypatch.setattr(api_relay, "MAX_CONNECTIONS", 1)
    async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
        api = ServerAddress(*server.sockets[0].getsockname(), tls=True)
        port_forwards = await start(api=api)
        port = await port_forwards.open(API)
        await port_forwards.close()
        port_forwards = await start(api=api)

        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET")
        assert await reader.read() == b"", "Only TLS is passed on."
        writer.close()
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"\x16hi")
        assert await reader.read(9) == b"\x16hi"
        surplus, surplus_writer = await asyncio.open_connection("127.0.0.1", port)
        assert await surplus.read() == b""
        await port_forwards.close()
        assert await reader.read() == b""
        writer.close()
        surplus_writer.close()
