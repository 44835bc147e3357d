"""What Berth advises on each sort of host, and refuses. `tests/vm` has what it does with a real systemd."""

import os
from pathlib import Path

import pytest

from berth.agent.host import HostError
from berth.agent.linux import delegation
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import CgroupV2
from berth.agent.linux.systemd import Systemd
from berth.agent.runtimes.common.tasks import require_limits
from berth.model.spec.tasks import Task

SYSTEMS, USERS = Systemd(Path("/run")), Systemd(Path("/run/user/1000"))


@pytest.fixture
def host(tmp_path, monkeypatch):
    def describe(*, uid=0, controllers="cpu memory pids", system=None, own=None):
        if controllers is not None:
            (tmp_path / "cgroup.controllers").write_text(controllers)
        monkeypatch.setattr(delegation, "CGROUPS", tmp_path)
        monkeypatch.setattr(os, "geteuid", lambda: uid)
        monkeypatch.setattr(Systemd, "system", lambda: system)
        monkeypatch.setattr(Systemd, "own", lambda: own)

    return describe


@pytest.mark.parametrize(
    ("sort", "advice"),
    [
        ({"controllers": None}, "Mount cgroup v1's memory controller"),
        ({"controllers": "cpu pids", "system": SYSTEMS, "own": SYSTEMS}, "cgroup_enable=memory"),
        ({"system": SYSTEMS, "own": SYSTEMS}, "a unit that has Delegate=yes"),
        ({}, "holds no other process"),
        ({"uid": 1000, "controllers": None}, "with sudo"),
        ({"uid": 1000}, "with sudo"),
        ({"uid": 1000, "system": SYSTEMS}, "from a login session"),
        ({"uid": 1000, "system": SYSTEMS, "own": USERS}, "add memory to Delegate="),
    ],
)
def test_the_mend_suits_the_host_and_never_tells_root_to_be_root(host, sort, advice):
    host(**sort)
    assert advice in delegation.mend("memory")
    assert ("as root" in delegation.mend("memory")) == ("uid" in sort)


def test_only_a_limit_that_is_asked_for_and_cannot_be_had_is_refused(host):
    host()
    parent = CgroupV2({"freezer": "/nowhere", "cpu": "/nowhere"})
    require_limits(CgroupTree(parent, "0123abcd"), Task(command=("true",), resources={"cpu": "1"}))
    with pytest.raises(HostError, match=r"cannot enforce the task's limit on memory\. Start Berth in a writable"):
        require_limits(
            CgroupTree(parent, "0123abcd"), Task(command=("true",), resources={"cpu": "1", "memory": "32Mi"})
        )
