"""The CPU assigner where a real host cannot be made to play along, and what the doctor says of cpusets."""

import itertools
import os

import pytest

from berth.agent.host import HostError
from berth.agent.linux.cgroups import CgroupV2
from berth.agent.runtimes import doctor
from berth.agent.runtimes.common import cpu_assignment as pinning
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, CpuAssigner
from berth.model.cpus import CpuLayout, Pin


@pytest.fixture
def cpuset(tmp_path):
    for name in ("cpus", "mems", "cpus.effective"):
        (tmp_path / f"cpuset.{name}").touch()
    return CgroupV2(dict.fromkeys(("freezer", "cpuset"), str(tmp_path)))


def test_under_v2_a_cpu_that_was_written_but_not_granted_is_noticed(cpuset, tmp_path):
    assigner = CpuAssigner()
    assignment = assigner.assign("a", "a", Pin((5,)), set, cpuset)
    (tmp_path / "cpuset.cpus.effective").write_text("0-3\n")
    with pytest.raises(HostError, match="CPU 5, but the kernel gave it 0-3"):
        assigner.launch_mask(assignment)
    (tmp_path / "cpuset.cpus.effective").write_text("5\n")
    assert 5 in assigner.launch_mask(assignment)


def test_slow_inspections_are_spread_over_calls_and_reach_every_task(monkeypatch):
    assigner, seen = CpuAssigner(), []
    assigner.set_layout(CpuLayout(default=tuple(assigner.allowed)))
    for attempt in "abc":
        assigner.assign(attempt, attempt, UNPINNED, set, None)
    monkeypatch.setattr(pinning.time, "thread_time", itertools.count(step=0.015).__next__)
    for done in (1, 2, 3):
        list(assigner.correct_drift(seen.append))
        assert len(set(seen)) == done


def test_the_doctor_says_what_keeps_pools_from_being_enforced(cpuset, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(doctor, "isolated_cpus", set)
    assert doctor._cpusets(cpuset).ok
    assert "by affinity alone" in doctor._cpusets(cpuset.without("cpuset")).detail
    monkeypatch.setattr(doctor, "isolated_cpus", lambda: {2, 3})
    assert "taskset -c 0-3" in doctor._cpusets(cpuset).mend
