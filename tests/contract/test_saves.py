"""Saving an actor that runs on: what it keeps, and what is left if the save or its agent comes to grief."""

import asyncio
import signal
import sys

import pytest

from berth.agent.host import HostError
from berth.agent.runtimes.base import WouldCutConnection
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from tests.contract.node import ask_over, eventually, small_disk

gvisor = pytest.mark.gvisor
on_gvisor = pytest.mark.parametrize("node", [pytest.param("gvisor", marks=gvisor)], indirect=True)

TICKER = "subprocess.Popen(['sh', '-c', 'while :; do echo tick; done']).pid"
CALL_ITSELF = "memory.append(socket.create_connection(('127.0.0.1', int(os.environ['PORT']))))"
ASK_ITSELF = r"memory[0].sendall(b'POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\n6*7') or memory[0].recv(99).split()[-1]"
DIES_IN_MID_SAVE = """
import asyncio, os, sys
from pathlib import Path
from types import SimpleNamespace
from berth.agent.runtimes.gvisor.checkpoint import rpc

async def main():
    async with rpc.paused(SimpleNamespace(folder=Path(sys.argv[1]), name=sys.argv[2])):
        os.kill(os.getpid(), 9)

asyncio.run(main())
"""


@pytest.fixture(params=["process", pytest.param("gvisor", marks=gvisor)])
async def node(request, new_node):
    return await new_node(request.param)


async def save(node, actor, name, *, freeze=False):
    async def written():
        if freeze:
            node.runtime.freeze(actor)
        return freeze

    return await node.runtime.save(actor, name, written)


async def test_a_saved_actor_runs_on_and_each_save_holds_its_own_moment(node):
    actor, saves = await node.actor(), []
    for number in range(2):
        await node.ask(actor, f"Path('note').write_text('{number}')")
        saves.append(await save(node, actor, f"{actor}-{number}"))
    await node.ask(actor, "Path('note').write_text('last')")

    for snapshot, note in zip([*saves, await node.suspend(actor)], ["0", "1", "last"], strict=True):
        assert await node.ask(await node.actor("a", snapshot), "Path('note').read_text()") == note


async def test_an_actor_that_is_frozen_as_its_save_is_written_takes_no_step_until_it_is_thawed(node):
    actor = await node.actor()
    await node.ask(actor, TICKER)
    await eventually(lambda: "tick" in node.log(actor))
    seen = []

    async def written():
        seen.append(node.log(actor))
        node.runtime.freeze(actor)
        return True

    await node.runtime.save(actor, f"{actor}-1", written)
    assert [node.log(actor)] == seen

    node.runtime.thaw(actor)
    await eventually(lambda: len(node.log(actor)) > len(seen[0]))


async def test_a_save_that_fails_or_is_cancelled_leaves_nothing_and_the_actor_runs_on(node):
    actor = await node.actor()
    await node.ask(actor, "memory.append(Path('big').write_bytes(os.urandom(2 << 20)))")
    with small_disk(node.home.snapshots, "1m") as disk:
        with pytest.raises(HostError, match=r"(?i)no space left|wrote only"):
            await save(node, actor, "too-big")
        assert [path for path in disk.rglob("*") if path.name != ".partial"] == []
    for delay_s in (0, 0.003, 0.03):
        saving = asyncio.create_task(save(node, actor, "abandoned"))
        await asyncio.sleep(delay_s)
        if not saving.cancel():
            break
        await asyncio.wait([saving])
        assert (list(node.snapshots.ids()), node.snapshots.partial_ids()) == ([], [])
        assert await node.ask(actor, "memory") == [2 << 20]


async def test_the_next_agent_finds_a_saved_and_frozen_actor_able_to_run(node):
    actor = await node.actor()
    await save(node, actor, f"{actor}-1", freeze=True)

    await node.restart()
    await node.runtime.adopt(node.launches[actor])

    assert await node.ask(actor, "1") == 1


@on_gvisor
async def test_a_sandbox_goes_on_when_its_agent_is_killed_during_the_pause(node):
    actor = await node.actor()
    sandbox = node.runtime._attempts[actor]

    command = (sys.executable, "-c", DIES_IN_MID_SAVE, sandbox.folder, sandbox.name)
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == -signal.SIGKILL

    assert await node.ask(actor, "1") == 1


@on_gvisor
async def test_no_save_cuts_a_connection(node):
    """One over the sandbox's own loopback stands in the way of no release."""
    actor = await node.actor()
    await node.ask(actor, CALL_ITSELF)
    async with node.connection(actor) as connection:
        await ask_over(connection, "1")
        if find_runsc().saves_open_connections:
            await save(node, actor, f"{actor}-1")
        else:
            with pytest.raises(WouldCutConnection, match="a request, a command or a WebSocket is open"):
                await save(node, actor, f"{actor}-1")
        assert await ask_over(connection, "2") == 2
        connection[1].transport.abort()
        await connection[1].wait_closed()

    snapshot = await save(node, actor, f"{actor}-2")

    assert await node.ask(actor, ASK_ITSELF) == b"42"
    assert await node.ask(await node.actor("a", snapshot), ASK_ITSELF) == b"42"
    assert "Traceback" not in node.log(actor)


@on_gvisor
async def test_a_durable_actor_is_saved_with_connections_open_and_its_folder_never_goes_back(node):
    actor = await node.actor("a", durable="/data")
    async with node.connection(actor) as connection:
        await ask_over(connection, "Path('/data/note').write_text('kept')")
        snapshot = await save(node, actor, f"{actor}-1")
        await ask_over(connection, "Path('/data/note').write_text('later')")

    await node.destroy(actor)
    await node.listening(restored := await node.actor("a", snapshot, durable="/data"))
    assert await node.ask(restored, "Path('/data/note').read_text()") == "later"
