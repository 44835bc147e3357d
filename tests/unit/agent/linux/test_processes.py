import asyncio
import os
import subprocess
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from berth.agent.linux.groups import ProcessGroup, poll_until
from berth.agent.linux.processes import Identity, Process, become_reaper, is_alive
from berth.agent.linux.spawn import MAX_OUTPUT_BYTES, run, spawn
from berth.system.cancellation import in_thread


@pytest.fixture
def stranger():
    with subprocess.Popen(["sh", "-c", "read line; exit 9"], stdin=subprocess.PIPE, start_new_session=True) as it:
        yield it


async def test_an_orphan_is_reaped_but_a_strangers_exit_status_is_left_for_its_owner(stranger):
    become_reaper()
    stranger.stdin.close()
    assert await poll_until(lambda: not is_alive(stranger.pid), 60)
    orphan = int((await run("sh", "-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!")).output)
    os.kill(orphan, 9)
    assert await poll_until(lambda: not Path(f"/proc/{orphan}").exists(), 60)
    assert stranger.wait() == 9


async def test_a_reused_pid_is_neither_adopted_nor_killed(stranger):
    now = Identity.of(stranger.pid)
    for earlier in (replace(now, started_ticks=now.started_ticks - 1), replace(now, boot="another")):
        assert Process.find(earlier) is None
        await ProcessGroup(earlier).destroy()
    stranger.stdin.close()
    assert stranger.wait() == 9


def test_a_process_counts_as_dead_as_soon_as_it_is_killed(stranger):
    assert is_alive(stranger.pid)
    stranger.kill()
    assert not is_alive(stranger.pid)


async def test_a_child_whose_agent_goes_before_releasing_it_runs_nothing(tmp_path):
    child = spawn(["touch", tmp_path / "ran"])
    child.close_pipes()
    assert await child.wait() == 125
    assert not (tmp_path / "ran").exists()


async def test_only_the_end_of_a_long_output_is_kept():
    outcome = await run("seq", "100000")
    assert (outcome.code, len(outcome.output), outcome.output[-7:]) == (0, MAX_OUTPUT_BYTES, "100000\n")


async def test_a_cancelled_command_is_killed_with_its_children(tmp_path):
    running = asyncio.create_task(run("sh", "-c", "sleep 600 & echo $! >draft; mv draft pid; wait", folder=tmp_path))
    assert await poll_until((tmp_path / "pid").exists, 60)
    running.cancel()
    await asyncio.wait([running])
    assert await poll_until(lambda: not is_alive(int((tmp_path / "pid").read_text())), 60)


async def test_a_cancellation_waits_for_the_thread():
    may_end = threading.Event()
    waiting = asyncio.create_task(in_thread(may_end.wait))
    for _ in range(3):
        await asyncio.sleep(0)
        waiting.cancel()
    done_early = waiting.done()
    may_end.set()
    await asyncio.wait([waiting])
    assert (done_early, waiting.cancelled()) == (False, True)
