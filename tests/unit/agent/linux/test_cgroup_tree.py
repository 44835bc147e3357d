"""The groups above tasks' cgroups under v2, on folders that stand in for the kernel's, and the right of way."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

from berth.agent.executor import cpu_shares
from berth.agent.executor.memory import Overrun, worst_of
from berth.agent.linux.cgroup_tree import CgroupTree, host_threads
from berth.agent.linux.cgroups import CgroupV2
from berth.model.names import Key, Kind

FILES = ("cgroup.subtree_control", "memory.max", "pids.max", "cpu.weight", "cpu.idle", "cpu.stat")


@pytest.fixture
def tree(tmp_path, monkeypatch):
    def mkdir(folder, real=Path.mkdir, **options):
        real(folder, **options)
        for name in FILES:
            (folder / name).touch()

    monkeypatch.setattr(Path, "mkdir", mkdir)
    return CgroupTree(CgroupV2(dict.fromkeys(("freezer", "cpu", "memory", "pids"), str(tmp_path))), "0123abcd")


def file_of(tree, namespace, name):
    return tree.group_of(namespace).folders[0] / name


def launch_in(namespace):
    return SimpleNamespace(workload=Key.of(Kind.ACTOR, "a", namespace), wakes_on_request=True)


def test_a_task_lies_below_its_namespace_and_its_node_and_the_next_agent_finds_it(tree, tmp_path):
    tree.limit_memory(768 << 20)
    tree.reserve_cpu("shop", 3000)
    (cgroup := tree.place("task-1", "shop")).create()
    tree.place("task-2", "lab").create()
    tree.parent.child("task-old").create()

    top = tmp_path / "berth-0123abcd-tasks"
    assert cgroup.folders == [top / "ns-shop/task-1"]
    assert (top / "memory.max").read_text() == str(768 << 20)
    assert {(each / "cgroup.subtree_control").read_text() for each in (top, top / "ns-shop")} == {"+cpu +memory +pids"}
    assert [file_of(tree, each, "cpu.weight").read_text() for each in ("shop", "lab")] == ["300", "100"]
    assert int((top / "ns-shop/pids.max").read_text()) < int((top / "pids.max").read_text()) < host_threads()
    later = CgroupTree(tree.parent, "0123abcd")
    assert later.names("task-") == {"1", "2", "old"}
    assert (later.locate("task-1"), later.locate("task-old")) == (cgroup, tree.parent.child("task-old"))


async def test_a_busy_namespace_gives_way_to_a_quiet_ones_wake_for_a_moment_and_never_the_reverse(tree, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(cpu_shares, "monotonic", lambda: clock.now)
    monkeypatch.setattr(cpu_shares, "MAX_WAY_S", 0)
    shares, cpus = cpu_shares.CpuShares(tree), {"noisy": 1.5, "quiet": 0.4}
    for name in cpus:
        tree.place(name, name)
    for clock.now in range(1, 20):
        for name, busy in cpus.items():
            file_of(tree, name, "cpu.stat").write_text(f"usage_usec {int(busy * clock.now * 1e6)}\n")
        shares.sample()

    def idle():
        return [name for name in cpus if file_of(tree, name, "cpu.idle").read_text() == "1"]

    with shares.waking(launch_in("noisy")):
        assert idle() == []
    with shares.waking(launch_in("quiet")):
        assert idle() == ["noisy"]
        async with asyncio.timeout(30):
            while idle():  # noqa: ASYNC110
                await asyncio.sleep(0)
    tree.reserve_cpu("noisy", 4000)
    assert shares.busier_than("quiet") == []


def test_many_small_overruns_do_not_hide_behind_another_namespaces_larger_one():
    overruns = [Overrun(launch_in(name), size, size) for name, size in (("a", 90), ("b", 50), ("b", 60))]
    assert worst_of(overruns) is overruns[2]
