"""Every runtime on real CPUs: 1 is exclusive, and 0 is for all else."""

import asyncio
import os

import pytest
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.processes import masks_of, set_mask
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.process import runtime
from berth.agent.runtimes.process.supervisor import let_run
from berth.model.attempts import Resumable
from berth.model.cpus import CpuLayout, Pin, Pinning
from berth.model.spec.tasks import Process
from tests.contract.node import eventually
from tests.contract.test_companions import program

EXCLUSIVE, SHARED, BOTH = Pin((1,), numa=(0,)), Pin(shared_millis=200), Pin((1,), 200, (0,))
LAYOUT = CpuLayout((0,), (0,))
OWN_CPUS = "grep Cpus_allowed_list /proc/self/status | cut -f2"


@pytest.fixture(autouse=True)
def _own_affinity():
    """A CPU assigner moves its own process, which here is the test's."""
    if not (allowed := os.sched_getaffinity(0)) >= {0, 1}:
        pytest.skip("CPUs 0 and 1 are not both available")
    yield
    for thread in masks_of([os.getpid()]):
        set_mask(thread, allowed)


def pinned(node, whole, *scripts, parts=(), **task):
    if parts:
        task["processes"] = tuple(Process(command=("sh", "-c", each), pool="p") for each in scripts)
    launch = node.launch(*(() if parts else ("sh", "-c", *scripts)), cpu_pools={"p": "1"}, **task)
    node.assigner.set_layout(LAYOUT)
    return replace(launch, pinning=Pinning(whole, parts or (whole,), whole.exclusive))


def masks(node, *, tasks):
    """Of the tasks' own processes, or else of Berth's helpers."""
    # The processes in which gVisor runs the task's code have no command line.
    marks = ("runsc-sandbox", "runsc-gofer", "sleep", "/run/podman-init", "/dev/init")
    chosen = [pid for pid, words in node.processes().items() if (not words.strip() or words.startswith(marks)) == tasks]
    return {tuple(sorted(mask)) for mask in masks_of(chosen).values()}


async def sleeper(node, launch):
    await node.start(launch)
    await eventually(lambda: "ready" in node.log(launch.attempt) and masks(node, tasks=True))
    return launch.attempt


@pytest.mark.parametrize(("pin", "cpus"), [(EXCLUSIVE, (1,)), (SHARED, (0,)), (BOTH, (0, 1))])
async def test_a_task_has_its_cpus_from_the_start_and_helpers_stay_off_them(node, pin, cpus):
    attempt = await sleeper(node, pinned(node, pin, f"{OWN_CPUS}; echo ready; exec sleep 100"))
    assert (masks(node, tasks=True), masks(node, tasks=False)) == ({cpus}, {(0,)})
    if node.name != "gvisor":
        assert node.log(attempt).split()[0] == "-".join(map(str, cpus))


async def test_other_tasks_follow_the_layout_there_and_back(node):
    await sleeper(node, node.launch("sh", "-c", "echo ready; exec sleep 100"))
    for default in ((0,), (1,), (0, 1), (1,), ()):
        node.assigner.set_layout(CpuLayout(default, default))
        assert masks(node, tasks=True) | masks(node, tasks=False) == {default or tuple(sorted(node.assigner.allowed))}
    assert list(node.assigner.correct_drift(lambda _: True)) == []


async def test_drift_is_corrected_and_reported_once_even_by_a_later_agent(node):
    launch = pinned(node, EXCLUSIVE, "echo ready; exec sleep 100")
    attempt = await sleeper(node, launch)
    node.assigner.set_layout(CpuLayout())
    await node.restart()
    node.assigner.set_layout(LAYOUT)
    await node.runtime.adopt(launch)
    assert list(node.assigner.correct_drift(lambda _: True)) == []
    [assignment] = [
        assignment
        for assignments in node.assigner._assignments.values()
        for assignment in assignments
        if assignment.attempt
    ]
    if assignment.cpuset:
        assignment.cpuset.confine("0", "0")
    else:
        set_mask(min(assignment.pids()), {0})
    assert [each for each, _ in node.assigner.correct_drift(lambda _: True)] == [attempt]
    assert (masks(node, tasks=True), list(node.assigner.correct_drift(lambda _: True))) == ({(1,)}, [])


@pytest.mark.slow
async def test_a_probe_on_its_way_into_a_task_is_neither_drift_nor_a_problem(node):
    attempt = await sleeper(node, pinned(node, EXCLUSIVE, "echo ready; exec sleep 100"))
    for _ in range(10):
        probe = asyncio.create_task(node.runtime.probe(attempt, ["true"]))
        while not probe.done():
            assert (list(node.assigner.correct_drift(lambda _: True)), node.assigner.problems) == ([], {})
            await asyncio.sleep(0)
        assert probe.result()


async def test_a_task_that_starts_as_its_pool_grows_gets_all_of_it(node, monkeypatch):
    if node.name != "process":
        pytest.skip("only a plain process has a supervisor")

    def grow_first(*arguments):
        node.assigner.set_layout(CpuLayout((0, 1), (0, 1)))
        return let_run(*arguments)

    node.assigner.set_layout(LAYOUT)
    monkeypatch.setattr(runtime, "let_run", grow_first)
    assert await node.run("sh", "-c", OWN_CPUS) == (Exit(0), "0-1\n")


async def test_a_node_without_pools_goes_on_when_the_host_has_lost_a_cpu(node):
    node.assigner.allowed |= {4095}
    node.assigner.set_layout(CpuLayout())
    assert await node.run("echo", "ran") == (Exit(0), "ran\n")


@pytest.fixture
def several(node):
    if node.name == "gvisor":
        pytest.skip("gVisor cannot pin one process of a sandbox")
    return lambda *scripts, **task: node.start(pinned(node, BOTH, *scripts, parts=(EXCLUSIVE, SHARED), **task))


async def test_each_process_runs_on_its_part_and_a_job_waits_for_all(node, several):
    attempt = await several(f"echo first $({OWN_CPUS})", f"echo second $({OWN_CPUS})")
    assert await node.runtime.wait(attempt) == Exit(0)
    assert sorted(node.log(attempt).splitlines()) == ["first 1", "second 0"]


@pytest.mark.slow
@pytest.mark.parametrize(("service", "code"), [(False, 3), (True, 0)])
async def test_one_process_ends_the_task_if_it_fails_or_was_meant_to_last(node, several, service, code):
    attempt = await several("exec sleep 100", f"exit {code}", service=service)
    node.assigner.set_layout(CpuLayout())
    await node.restart()
    assert await node.runtime.adopt(replace(node.launches[attempt], pinning=Pinning(BOTH, (EXCLUSIVE, SHARED), (1,))))
    assert await node.runtime.wait(attempt) == Exit(code)


async def test_a_job_can_be_saved_after_one_of_its_processes_has_finished(node, several):
    if node.name != "process":
        pytest.skip("Podman has no snapshots")
    attempt = await several("exec sleep 100", "true", resumable=Resumable())
    await node.runtime._tasks[attempt].supervisors[1].wait()
    assert (await node.suspend(attempt)).id == f"snapshot-of-{attempt}"


async def test_a_task_whose_cpu_the_host_lacks_never_runs(node):
    launch = pinned(node, Pin((4095,)), "echo ran")
    assert isinstance(await node.refusal(launch), HostError)
    assert not node.home.log(launch.attempt).exists() or "ran" not in node.log(launch.attempt)


@pytest.mark.slow
async def test_init_programs_and_companions_have_their_tasks_cpus(node):
    others = {"init": (program(node, "first", OWN_CPUS),), "companions": (program(node, "side", OWN_CPUS),)}
    attempt = await node.start(pinned(node, EXCLUSIVE, OWN_CPUS, **others))
    assert await node.runtime.wait(attempt) == Exit(0)
    if node.name != "gvisor":
        assert node.log(attempt) == "1\n" * 3
