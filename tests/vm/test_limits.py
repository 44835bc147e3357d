"""Under cgroup v2, a task's limits and a node's are enforced however Berth was started."""

import pytest

from tests.e2e.tenants.test_memory import FORCED
from tests.vm.installation import CLEAN, SANDBOX, TASKS, manifest
from tests.vm.machine import eventually

# `tail` keeps all of a line.
GREEDY = "sh -c 'head -c 300000000 /dev/zero | tail -n 1 >/dev/null'"
OWN_LIMITS = "sh -c 'cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup) && cat memory.max cpu.max'"
RUNTIMES = {
    "process": "--runtime process",
    "gvisor": "--runtime gvisor --image host",
    "podman": "--runtime podman --image localhost/busybox",
}

OFFERED = 384 << 20
# In one system call, since each costs a sandbox dearly under emulation.
OVERRUN = ["dd", "if=/dev/zero", "of=/dev/null", "bs=1200M", "count=1"]
NEIGHBOUR = SANDBOX | {
    "command": ["sh", "-c", "head -c 8 /dev/urandom | od -x >index.html; exec busybox httpd -f -p $PORT"],
    "ready": {"tcp": True},
    "resources": {"cpu": "1500m", "memory": "64Mi"},
    "limits": {"memory": "1Gi"},
}


@pytest.mark.parametrize(
    ("way", "runtimes"),
    [
        ("login", ["process", "gvisor", "podman"]),
        ("sudo", ["process"]),
        ("unit", ["process"]),
        ("container", ["process", "gvisor"]),
        ("unprivileged", ["process"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_a_job_gets_no_more_than_its_limits(start, way, runtimes):
    berth = start(way)
    assert berth.run(f"berth run --memory 32Mi --cpu 500m -- {OWN_LIMITS}").splitlines() == ["33554432", "50000 100000"]
    for runtime in runtimes:
        assert "OutOfMemory" in berth.run(f"! berth run {RUNTIMES[runtime]} --memory 32Mi -- {GREEDY}"), runtime


def test_on_a_small_node_what_has_overrun_gives_way_and_its_neighbour_lives(start, vm):
    berth = start("login", options=f"--capacity cpu=4,memory={OFFERED}")
    berth.apply(manifest("Service", "neighbour", namespace="modest", task=NEIGHBOUR))
    drawn = berth.fetch("neighbour", namespace="modest")

    shown = vm.run(f"cd {TASKS}; cat memory.max cpu.weight ns-modest/cpu.weight")
    assert shown.split() == [str(OFFERED), "100", "150"]

    task = SANDBOX | {"command": OVERRUN, "resources": {"memory": "64Mi"}, "limits": {"memory": "4Gi"}}
    berth.run("berth apply -f - --no-wait", given=manifest("Job", "hog", task=task))
    said = berth.run("berth logs --follow job hog; berth why job hog", check=False)
    assert "its node ran short of memory, and it held more than the 64Mi that it reserves" in " ".join(said.split())

    assert berth.fetch("neighbour", namespace="modest") == drawn
    assert int(vm.run(f"cat {TASKS}/memory.peak")) <= OFFERED + FORCED
    berth.run("berth delete service neighbour -n modest")
    eventually(lambda: not vm.run("find /sys/fs/cgroup -name ns-modest", check=False))
    assert berth.run("berth check") == CLEAN


def test_where_no_limit_can_be_had_a_sandbox_that_asks_for_one_is_refused_with_the_mend(start):
    berth = start("crowded-container")
    task = {"runtime": "gvisor", "image": "host", "command": ["true"], "resources": {"memory": "32Mi"}}
    berth.run("berth apply -f - --no-wait", given=manifest("Job", "limited", task=task))
    said = eventually(lambda: berth.run("berth why job limited | grep -E 'cannot enforce|Succeeded'", check=False))
    assert "limit on memory. Start Berth in a writable cgroup v2 that holds no other process" in said


def test_the_doctor_finds_nothing_wrong_with_roots_cgroups_and_gives_others_advice_that_suits_them(vm, shells):
    of_root, of_user = (shells[user].run("berth doctor") for user in ("root", "user"))
    assert all(f"ok  {check} " in of_root for check in ("cgroups", "limits", "cpusets", "shutdown"))
    assert all(f"ok  {check} " in of_user for check in ("cgroups", "limits", "shutdown"))
    assert "add cpuset to Delegate=" in of_user
    assert "from a login session of this user's own" in vm.run("HOME=~user setpriv --reuid=user berth doctor")
