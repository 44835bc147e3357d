"""A sandbox that passes a limit is stopped with that reason, and a neighbour goes on answering."""

import asyncio
from pathlib import Path

import pytest

from berth.agent.linux.processes import is_alive
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.sandbox import limit_monitor
from berth.model.api.status import Reason
from berth.model.spec.tasks import Bounds
from tests.contract.node import eventually

pytestmark = pytest.mark.gvisor

# Each ends by itself, well within what the machine can bear, if its limit should fail.
FORK_BOMB = "bomb() { if [ $1 -gt 0 ]; then bomb $(($1 - 1)) & bomb $(($1 - 1)) & fi; exec sleep 30; }; bomb 8"
MEMORY_HOG = "python3 -S -c \"b'x' * (400 << 20)\"; sleep 30"
ROOMY = {"memory": "600Mi"}


@pytest.fixture
def measurements(monkeypatch):
    """Each figure that has been asked of gVisor."""
    figures = []

    def recording(measure):
        async def record(self):
            figures.append(await measure(self))
            return figures[-1]

        return record

    monkeypatch.setattr(limit_monitor, "STALE_AFTER_S", 0.1)
    monkeypatch.setattr(limit_monitor, "_MAX_STALE_SHARE", 1)
    for quantity in (limit_monitor._Disk, limit_monitor._Processes):
        monkeypatch.setattr(quantity, "measure", recording(quantity.measure))
    return figures


async def test_each_offender_is_stopped_with_its_reason_beside_a_neighbour_that_keeps_answering(gvisor):
    neighbour = await gvisor.actor(limits=Bounds(processes=8, disk="8Mi"), resources=ROOMY)
    offences = {
        Reason.TOO_MANY_PROCESSES: (FORK_BOMB, {"limits": Bounds(processes=16), "resources": ROOMY}),
        Reason.OUT_OF_MEMORY: (MEMORY_HOG, {"resources": {"memory": "32Mi"}}),
    }
    for reason, (script, task) in offences.items():
        offender = asyncio.create_task(gvisor.run("sh", "-c", script, **task))
        while not offender.done():
            assert await gvisor.ask(neighbour, "1 + 1") == 2
            await asyncio.wait([offender], timeout=0.02)
        ending, _ = offender.result()
        assert (ending.exceeded, bool(ending.code)) == (reason, True)


async def test_the_limit_on_processes_is_exact_and_counts_neither_threads_nor_those_that_ended(gvisor, measurements):
    actor = await gvisor.actor(limits=Bounds(processes=6))
    await gvisor.ask(actor, "[__import__('threading').Timer(600, print).start() for _ in range(20)]")
    at_first = await gvisor.ask(actor, "sum(map(str.isdigit, os.listdir('/proc')))")
    await gvisor.ask(actor, "[subprocess.call('true') for _ in range(10)]")
    await gvisor.ask(actor, f"memory.extend(subprocess.Popen(['sleep', '60']) for _ in range({6 - at_first}))")
    await eventually(lambda: measurements.count(6) > 1)
    await gvisor.ask(actor, "__import__('threading').Timer(0.1, subprocess.call, [['sleep', '60']]).start()")
    assert (await gvisor.runtime.wait(actor)).exceeded is Reason.TOO_MANY_PROCESSES


async def test_a_layer_in_memory_stays_there_through_suspends_and_keeps_its_limit(gvisor, measurements, monkeypatch):
    limits, new = Bounds(disk="10Mi"), SandboxSpec.of
    with monkeypatch.context() as released:
        released.setattr(SandboxSpec, "of", lambda *parts: new(*parts).with_layer_in_memory())
        actor = await gvisor.actor(limits=limits)
    await gvisor.ask(actor, "shell('for i in 1 2 3; do rm -f /a; head -c 6M /dev/zero >/a; done')")
    await gvisor.ask(actor, "memory.append(b'x' * (12 << 20))")
    await eventually(lambda: measurements.count(6 << 20) > 1)
    for _ in range(2):
        actor = await gvisor.actor("a", await gvisor.suspend(actor), limits=limits)
    await gvisor.ask(actor, "memory.append(subprocess.Popen('sleep 0.1; head -c 6M /dev/zero >/tmp/b', shell=True))")
    assert (await gvisor.runtime.wait(actor)).exceeded is Reason.OUT_OF_DISK


async def test_a_frozen_sandbox_is_not_watched_and_a_thawed_or_adopted_one_is(gvisor):
    actor = await gvisor.actor(limits=Bounds(processes=6))
    watches = gvisor.runtime._attempts[actor].monitor.watches
    gvisor.runtime.freeze(actor)
    await eventually(lambda: not watches)
    gvisor.runtime.thaw(actor)
    assert watches

    await gvisor.runtime.close()
    await gvisor.ask(actor, "memory.extend(subprocess.Popen(['sleep', '60']) for _ in range(6))")
    for _ in ("the agent that stops it", "the next"):
        await gvisor.restart()
        await gvisor.runtime.adopt(gvisor.launches[actor])
        assert (await gvisor.runtime.wait(actor)).exceeded is Reason.TOO_MANY_PROCESSES


@pytest.mark.slow
async def test_a_fork_bomb_is_stopped_with_no_agent(gvisor):
    actor = await gvisor.actor(limits=Bounds(processes=5), resources=ROOMY)
    kernel = gvisor.runtime._attempts[actor].kernel.pid
    await gvisor.runtime.close()
    await gvisor.ask(actor, f"memory.append(subprocess.Popen({'sleep 0.1; ' + FORK_BOMB!r}, shell=True))")
    await eventually(lambda: not is_alive(kernel))
    await gvisor.restart()
    await gvisor.runtime.adopt(gvisor.launches[actor])
    assert (await gvisor.runtime.wait(actor)).exceeded is Reason.TOO_MANY_PROCESSES


async def test_a_sandbox_with_no_limits_is_not_watched_but_has_a_bound_on_threads(gvisor):
    sandbox = gvisor.runtime._attempts[await gvisor.start(gvisor.launch("sleep", "60"))]
    assert (sandbox.monitor.meters, sandbox.monitor.watches) == ([], set())
    assert 1000 < int(Path(sandbox.cgroup.paths["pids"], "pids.max").read_text()) <= 32768
