"""Cgroups on trees of plain files, for the layouts that the machine running the tests does not have."""

import os

import pytest

from berth.agent.linux.cgroups import AGENT_LEAF, CgroupV1, CgroupV2, Limits, own_cgroup, prepare

V2_FILES = ("memory.max", "memory.swap.max", "cpu.max", "cpu.weight", "cgroup.freeze")


def describe(proc, cgroup, *mounts):
    proc.mkdir(exist_ok=True)
    (proc / "cgroup").write_text(cgroup)
    lines = [
        f"1 0 0:1 {root} {str(point).replace(' ', chr(92) + '040')} rw shared:1 - {kind} cgroup {options}\n"
        for root, point, kind, options in mounts
    ]
    (proc / "mountinfo").write_text("".join(lines))
    return proc


@pytest.fixture
def service(tmp_path):
    """A delegated v2 cgroup that holds this process alone."""
    folder = tmp_path / "the tree/berth.service"
    folder.mkdir(parents=True)
    files = {"procs": os.getpid(), "type": "domain", "controllers": "cpuset cpu memory", "subtree_control": ""}
    for name, text in files.items():
        (folder / f"cgroup.{name}").write_text(f"{text}\n")
    return folder


def found_from(service, place="/berth.service"):
    mount = ("/", service.parent, "cgroup2", "rw")
    return own_cgroup(describe(service.parent.parent / "proc", f"0::{place}\n", mount))


def test_under_v2_the_agent_moves_to_a_leaf_so_that_tasks_can_have_limits(service):
    own = prepare(found_from(service))
    assert own == CgroupV2(dict.fromkeys(("freezer", "cpu", "memory", "cpuset"), str(service)))
    assert (service / AGENT_LEAF / "cgroup.procs").read_text() == str(os.getpid())
    assert (service / "cgroup.subtree_control").read_text() == "+cpu +memory +cpuset"
    assert found_from(service, f"/berth.service/{AGENT_LEAF}") == own


def test_a_v2_cgroup_shared_with_strangers_is_left_alone_and_only_freezes(service):
    (service / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert prepare(found_from(service)) == CgroupV2({"freezer": str(service)})
    assert not (service / AGENT_LEAF).exists()


def test_in_the_v2_root_nobody_needs_to_move(service):
    (service / "cgroup.type").unlink()
    (service / "cgroup.procs").write_text("1\n")
    assert "memory" in prepare(found_from(service)).paths
    assert not (service / AGENT_LEAF).exists()


def test_controllers_that_cannot_be_enabled_are_not_claimed(service):
    (service / "cgroup.subtree_control").unlink()
    assert prepare(found_from(service)).paths.keys() == {"freezer"}


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        (Limits(memory_bytes=4096, cpu_millis=500), ["4096", "0", "50000 100000", "100", ""]),
        (Limits(cpu_millis=1), ["", "", "1000 100000", "100", ""]),
        (Limits(background=True), ["", "", "max 100000", "10", ""]),
    ],
)
def test_v2_limits_are_written_as_the_kernel_reads_them(service, limits, expected):
    task = found_from(service).child("task")
    task.create()
    for name in V2_FILES:
        (service / "task" / name).touch()
    task.limit(limits)
    assert [(service / "task" / name).read_text() for name in V2_FILES] == expected


def test_v2_tells_of_a_kill_but_not_of_mere_pressure(service):
    own = found_from(service)
    (service / "memory.events").write_text("max 9\noom 1\noom_kill 0\noom_group_kill 0\n")
    assert not own.ran_out_of_memory()
    (service / "memory.events").write_text("max 9\noom 1\noom_kill 1\n")
    assert own.ran_out_of_memory()


def test_v1_is_preferred_on_a_hybrid_host_and_found_through_a_containers_mounts(tmp_path):
    for name in ("freezer", "cpu,cpuacct/a", "unified"):
        (tmp_path / name).mkdir(parents=True)
    proc = describe(
        tmp_path / "proc",
        "3:freezer:/box\n2:cpu,cpuacct:/box/a\n0::/\n",
        ("/box", tmp_path / "freezer", "cgroup", "rw,freezer"),
        ("/box", tmp_path / "cpu,cpuacct", "cgroup", "rw,cpu,cpuacct"),
        ("/", tmp_path / "unified", "cgroup2", "rw"),
    )
    assert own_cgroup(proc) == CgroupV1(
        {"freezer": f"{tmp_path}/freezer"} | dict.fromkeys(("cpu", "cpuacct"), f"{tmp_path}/cpu,cpuacct/a")
    )


def test_a_host_with_no_cgroup_mounted_has_none(tmp_path):
    assert own_cgroup(describe(tmp_path / "proc", "0::/\n")) is None


def test_v2_bounds_threads_and_tells_of_them_and_of_shared_memory(service):
    (service / "cgroup.controllers").write_text("memory pids\n")
    own = prepare(found_from(service))
    assert (service / "cgroup.subtree_control").read_text() == "+memory +pids"
    files = {"pids.max": "max", "pids.events": "max 0\n", "memory.stat": "anon 1\nshmem 4096\nshmem_thp 0\n"}
    for name, text in files.items():
        (service / name).write_text(text)
    own.limit(Limits(threads=300))
    own.limit(Limits(cpu_millis=500))
    assert (service / "pids.max").read_text() == "300"
    assert (own.ran_out_of_threads(), own.shared_memory_bytes()) == (False, 4096)
    (service / "pids.events").write_text("max 12\n")
    assert own.ran_out_of_threads()
