"""The pinner where a real host cannot be made to play along, and what the doctor says of cpusets."""

import itertools
import os

import pytest

from berth.agent.fingerprint import doctor
from berth.agent.linux.cgroups import CgroupV2
from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.common import cpu_assignment as pinning
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Pinner
from berth.model.cpus import CpuLayout, Pin


@pytest.fixture
def cpuset(tmp_path):
    for name in ("cpus", "mems", "cpus.effective"):
        (tmp_path / f"cpuset.{name}").touch()
    return CgroupV2(dict.fromkeys(("freezer", "cpuset"), str(tmp_path)))


def test_under_v2_a_cpu_that_was_written_but_not_granted_is_noticed(cpuset, tmp_path):
    pinner = Pinner()
    pen = pinner.enclose("a", "a", Pin((5,)), set, cpuset)
    (tmp_path / "cpuset.cpus.effective").write_text("0-3\n")
    with pytest.raises(HostError, match="CPU 5, but the kernel gave it 0-3"):
        pinner.mask_to_enter(pen)
    (tmp_path / "cpuset.cpus.effective").write_text("5\n")
    assert 5 in pinner.mask_to_enter(pen)


def test_slow_inspections_are_spread_over_rounds_and_reach_every_task(monkeypatch):
    pinner, seen = Pinner(), []
    pinner.arrange(CpuLayout(default=tuple(pinner.allowed)))
    for attempt in "abc":
        pinner.enclose(attempt, attempt, UNPINNED, set, None)
    monkeypatch.setattr(pinning.time, "thread_time", itertools.count(step=0.015).__next__)
    for done in (1, 2, 3):
        list(pinner.inspect(seen.append))
        assert len(set(seen)) == done


def test_the_doctor_says_what_keeps_pools_from_being_enforced(cpuset, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(doctor, "isolated_cpus", set)
    assert doctor._cpusets(cpuset).ok
    assert "by affinity alone" in doctor._cpusets(cpuset.without("cpuset")).detail
    monkeypatch.setattr(doctor, "isolated_cpus", lambda: {2, 3})
    assert "taskset -c 0-3" in doctor._cpusets(cpuset).mend
