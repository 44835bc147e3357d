"""What every runtime does for a plain task."""

import asyncio
import json
import os
import pickle
import signal
import sys
from pathlib import Path

import pytest

from berth.agent.linux.cgroups import own_cgroup
from berth.agent.runtimes.base import Exit
from berth.model.api.status import Reason
from tests import hosts
from tests.contract.node import eventually

FOREVER = "echo ready; exec sleep 600"
UNTIL_TERM = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"


def needs_limits(node):
    own = own_cgroup()
    if "-" in node.flavor or not own or not {"cpu", "memory"} <= own.paths.keys():
        pytest.skip("limits need cgroup controllers")


async def test_a_job_leaves_its_exit_code_and_its_output(node):
    ending, output = await node.run("sh", "-c", "echo out; echo err >&2; exit 3")
    assert (ending, output) == (Exit(3), "out\nerr\n")
    await node.runtime.destroy("attempt0")
    assert node.log("attempt0") == output


async def test_a_task_gets_its_own_environment_and_none_of_the_agents(node, monkeypatch):
    monkeypatch.setenv("BERTH_TOKEN", "secret")
    env = {"MODE": "a b'\"$HOME\n", "spring.profile-name": "it's ${odd}", "IFS": "x", "OPTIND": "no"}
    show = "import json, os, sys; print(json.dumps([dict(os.environ), sys.prefix]))"
    seen, prefix = json.loads((await node.run("python3", "-c", show, env=env))[1])
    assert seen.items() >= env.items()
    podmans = {"HOSTNAME", "TERM", "container"} if node.flavor == "podman" else set()
    assert seen.keys() - env.keys() - {"PWD", "LANG", "LC_CTYPE"} - podmans == {"PATH", "HOME", "PORT"}
    assert prefix == sys.prefix


async def test_only_known_variables_are_expanded_and_no_shell_reads_the_command(node):
    words = ["$(WHO)", "$$(WHO)", "$(NOBODY)", "$WHO", "a; `b` *", ""]
    _, output = await node.run("printf", "[%s]", *words, env={"WHO": "$(PORT) me"})
    assert output == "[$(PORT) me][$(WHO)][$(NOBODY)][$WHO][a; `b` *][]"


async def test_a_task_inherits_no_descriptors_and_no_signal_settings(node):
    inheritable = os.open("/dev/null", os.O_RDONLY)
    os.set_inheritable(inheritable, True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    handler = signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    try:
        await node.restart()
        _, descriptors = await node.run("ls", "/proc/self/fd")
        # Podman's init blocks the signals of job control, which mean nothing without a terminal.
        blocked = "pthread_sigmask(SIG_BLOCK, []) - {SIGTSTP, SIGTTIN, SIGTTOU}"
        show = f"from signal import *; print({blocked}, getsignal(SIGUSR2) == SIG_DFL)"
        _, signals = await node.run("python3", "-S", "-c", show)
    finally:
        signal.signal(signal.SIGUSR2, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(inheritable)
    assert descriptors.split() == ["0", "1", "2", "3"]  # The last is the listing's own.
    assert signals == "set() True\n"


async def test_files_are_in_the_working_folder_and_a_script_can_be_run(node):
    files = {"run me": "#!/bin/sh\ncat data/a.txt", "data/a.txt": "héllo"}
    assert await node.run("./run me", files=files) == (Exit(0), "héllo")


@pytest.mark.parametrize("program", ["no-such-program", "/no/such-program"])
async def test_a_missing_program_is_the_tasks_fault(node, program):
    if node.flavor == "podman":  # The container starts, and it is its init that cannot find the program.
        ending, output = await node.run(program)
        assert (bool(ending.code), "No such file" in output) == (True, True)
        return
    error = await node.refusal(node.launch(program))
    assert error.reason is Reason.START_FAILED
    assert program in str(error)


async def test_a_file_that_cannot_be_placed_is_the_tasks_fault(node):
    error = await node.refusal(node.launch("true", files={"a": "", "a/b": ""}))
    assert (error.reason, "a/b" in str(error)) == (Reason.START_FAILED, True)


async def test_stop_lets_a_task_end_in_its_own_way_even_if_frozen(node):
    attempt = await node.script(UNTIL_TERM)
    node.runtime.freeze(attempt)
    await node.runtime.stop(attempt, grace_s=60)
    assert await node.runtime.wait(attempt) == Exit(7)


async def test_stop_ends_a_task_that_has_no_handler(node):
    attempt = await node.script(FOREVER)
    await node.runtime.stop(attempt, grace_s=60)
    assert await node.runtime.wait(attempt) == Exit(128 + signal.SIGTERM)


async def test_stop_gives_up_on_a_task_that_ignores_it(node):
    attempt = await node.script(f"trap '' TERM; {FOREVER}")
    await node.runtime.stop(attempt, grace_s=0.2)
    assert await node.runtime.probe(attempt, ["true"])
    assert node.processes()


async def test_a_task_killed_from_outside_is_noticed(node):
    attempt = await node.script(FOREVER)
    await node.kill(attempt)
    assert (await node.runtime.wait(attempt)).code == 128 + signal.SIGKILL


async def test_destroy_ends_a_frozen_task_and_its_descendants(node):
    escape = "" if node.flavor == "process-no-cgroups" or not own_cgroup() else "setsid"
    attempt = await node.script(f"({escape} sleep 600 &); sleep 600 & {FOREVER}")
    pids = node.processes()
    node.runtime.freeze(attempt)
    waiting = asyncio.create_task(node.runtime.wait(attempt))
    await node.runtime.destroy(attempt)
    await waiting
    assert node.leftovers() == []
    await eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))  # Not even as zombies.


async def test_destroy_accepts_what_it_has_never_heard_of_and_can_be_repeated(node):
    attempt = await node.script(FOREVER)
    for name in ("stranger", attempt, attempt):
        await node.runtime.destroy(name)
    assert node.leftovers() == []


async def test_a_probe_has_the_tasks_files_and_environment(node):
    attempt = await node.script(f"touch made; {FOREVER}", env={"MODE": "on"})
    assert await node.runtime.probe(attempt, ["sh", "-c", 'test -e made -a "$MODE" = $(MODE)'])
    assert not await node.runtime.probe(attempt, ["test", "-e", "absent"])
    assert not await node.runtime.probe(attempt, ["no-such-program"])


async def test_the_inventory_and_the_leak_check_both_see_a_live_task(node):
    attempt = await node.script(FOREVER)
    before, inventory, after = node.processes(), await node.runtime.inventory(), node.processes()
    assert inventory.keys() == {attempt}
    assert set() < {f"process {pid}" for pid in before.keys() & after.keys()} <= set(inventory[attempt])
    assert {"process", "file"} <= {thing.split()[0] for thing in node.leftovers()}


async def test_a_cgroup_with_no_owner_is_a_leak_until_the_next_agent_clears_it(node):
    if "-" in node.flavor or not (own := own_cgroup()):
        pytest.skip("needs the agent's own cgroup")
    name = f"berth-{node.home.installation}-{node.name}-0abcde"
    own.child(name).create()
    assert await node.runtime.inventory() == {"": [f"cgroup {name}"]}
    assert await node.restart() == set()
    assert node.leftovers() == []


async def test_a_task_over_its_memory_limit_is_told_so(node):
    needs_limits(node)
    ending, _ = await node.run("python3", "-S", "-c", "b'x' * (400 << 20)", resources={"memory": "32Mi"})
    assert ending.exceeded is Reason.OUT_OF_MEMORY
    assert ending.code != 0


async def test_a_task_within_its_limits_runs_under_them(node):
    needs_limits(node)
    program = "b'x' * (40 << 20); print('ready', flush=True); import time; time.sleep(600)"
    await node.script(f'exec python3 -S -c "{program}"', resources={"memory": "64Mi", "cpu": "500m"})
    names = ("cpu.cfs_quota_us", "cpu.max")
    files = {file for folder in hosts.cgroups(node.home.installation) for name in names for file in folder.rglob(name)}
    assert {file.read_text().split()[0] for file in files} - {"-1", "max"} == {"50000"}


async def test_a_second_runtime_adopts_a_frozen_task_and_thaws_it(node):
    attempt = await node.script(UNTIL_TERM)
    node.runtime.freeze(attempt)
    assert await node.restart() == {attempt}
    assert await node.runtime.adopt(node.launches[attempt]) == node.addresses[attempt]
    assert await node.runtime.probe(attempt, ["true"])
    await node.runtime.stop(attempt, grace_s=60)
    assert await node.runtime.wait(attempt) == Exit(7)


DOOMED_AGENT = """
import asyncio, os, pickle, sys
from tests.contract.node import Node

async def main():
    node, launch = Node(*pickle.loads(bytes.fromhex(sys.argv[1]))), pickle.loads(bytes.fromhex(sys.argv[2]))
    node.home = type(node.home)(sys.argv[3], node.home.folder)
    await node.restart()
    await node.start(launch)
    os.killpg(0, 9)

asyncio.run(main())
"""


async def test_a_task_outlives_a_killed_agent_and_so_does_its_exit_code(node):
    launch = node.launch("sh", "-c", "sleep 1; echo alone; exit 5")
    arguments = [pickle.dumps(part).hex() for part in ((node.flavor, node.home.folder), launch)]
    agent = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", DOOMED_AGENT, *arguments, node.home.installation),
        cwd=Path(__file__).parents[2],
        start_new_session=True,
    )
    assert await agent.wait() == -signal.SIGKILL
    await eventually(lambda: not node.processes())
    assert await node.restart() == {launch.attempt}
    assert await node.runtime.adopt(launch)
    assert (await node.runtime.wait(launch.attempt), node.log(launch.attempt)) == (Exit(5), "alone\n")


@pytest.mark.slow
async def test_a_start_can_be_cancelled_at_any_moment(node):
    for delay_s in (0, 0.001, 0.003, 0.02, 0.08, 0.16, 0.24):
        launch = node.launch("sleep", "600")
        starting = asyncio.create_task(node.runtime.start(launch))
        await asyncio.sleep(delay_s)
        starting.cancel()
        await asyncio.wait([starting])
        await node.runtime.destroy(launch.attempt)
        assert node.leftovers() == []


async def test_a_half_built_attempt_is_found_but_not_adopted(node):
    launch = node.launch("sleep", "600")
    starting = asyncio.create_task(node.runtime.start(launch))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert await node.restart() == {launch.attempt}
    assert await node.runtime.adopt(launch) is None
    await node.runtime.destroy(launch.attempt)
    assert node.leftovers() == []


@pytest.mark.slow
async def test_live_tasks_never_share_an_address(node):
    attempts = await asyncio.gather(*(node.start(node.launch("sleep", "600")) for _ in range(4)))
    assert len({node.addresses[attempt] for attempt in attempts}) == 4


async def test_a_program_that_makes_its_own_process_group_is_still_told_to_stop(node):
    inner = "trap 'echo told; exit' TERM; echo ready; while :; do sleep 0.05; done"
    attempt = await node.start(node.launch("timeout", "600", "sh", "-c", inner))
    await eventually(lambda: "ready" in node.log(attempt))
    await node.runtime.stop(attempt, 30)
    assert "told" in node.log(attempt)
