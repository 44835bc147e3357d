"""A restart of Berth keeps its tasks and their limits, and a reboot of the machine keeps its actors' memory."""

import subprocess

import yaml

from tests.e2e.stored.releases import RELEASES
from tests.vm.image import ROOT
from tests.vm.installation import CLEAN

# It answers with a number that is drawn at its start.
SERVICE = """
apiVersion: berth/v1
kind: Service
metadata: {{name: {name}}}
spec:
  task:
    {where}
    command: [sh, -c, "cat /proc/sys/kernel/random/uuid >index.html; exec busybox httpd -f -p $PORT"]
    ready: {{tcp: true}}
    resources: {{memory: 48Mi}}
---
"""
PROCESS = SERVICE.format(name="process", where="runtime: process")
CONTAINER = SERVICE.format(name="container", where="image: localhost/busybox")
LIMITED = f"find /sys/fs/cgroup -path '*/berth-*' -name memory.max | sort | xargs grep --files-with-matches ^{48 << 20}"


def counter(example="counter.yaml", *, warm=0):
    """Its first actor, which nothing but the event under test can put to sleep."""
    pool, template, actor, *_ = yaml.safe_load_all((ROOT / "examples" / example).read_text())
    template["spec"] |= {"idle": {"suspendAfter": "never"}, "warm": warm}
    return yaml.safe_dump_all([pool, template, actor])


def count_to(berth, number):
    assert [berth.count("c1") for _ in range(number)] == list(range(1, number + 1))


def test_a_restart_of_the_unit_keeps_tasks_and_their_limits(start, vm):
    mounts = vm.mounts()
    berth = start("unit")
    berth.apply(PROCESS + CONTAINER + counter())
    count_to(berth, 2)
    drawn, limited = [berth.fetch("process"), berth.fetch("container")], vm.run(LIMITED)
    assert "-process-" in limited
    assert "-podman-" in limited

    vm.run("systemctl set-property --runtime berth-up MemoryMax=2900M; systemctl daemon-reexec")
    vm.run("systemctl restart berth-up")
    berth.await_readiness()

    assert [berth.fetch("process"), berth.fetch("container")] == drawn
    assert (berth.count("c1"), vm.run(LIMITED), berth.run("berth check")) == (3, limited, CLEAN)
    assert vm.run("cat /sys/fs/cgroup/system.slice/berth-*.scope/memory.max") == str(2900 << 20)
    berth.run("berth down")
    assert vm.mounts() == mounts


def test_tasks_that_the_last_release_left_running_are_adopted(start, vm):
    archive = vm.folder / "share/release.tar"
    subprocess.run(["git", "-C", ROOT, "archive", f"--output={archive}", RELEASES[-1].commit, "src"], check=True)
    vm.run("mount -t 9p share /mnt; mkdir -p /srv/release; tar -xf /mnt/release.tar -C /srv/release; umount /mnt")
    berth = start("login", source="/srv/release/src")
    berth.apply(PROCESS)
    drawn = berth.fetch("process")
    berth.send("TERM")

    berth.source = None
    berth.start()

    assert (berth.fetch("process"), berth.run("berth check")) == (drawn, CLEAN)


def test_stopping_the_container_saves_its_actors(start, vm):
    berth = start("container")
    berth.apply(counter())
    count_to(berth, 7)
    vm.run("podman stop berth; podman start berth")
    berth.await_readiness()
    assert berth.count("c1") == 8


def test_a_reboot_saves_every_actor_and_does_not_stall(start, vm):
    unit, login, killed, unprivileged = everyone = [start(way) for way in ("unit", "login", "sudo", "unprivileged")]
    unit.apply(PROCESS + CONTAINER + counter())
    login.apply(counter())
    killed.apply(counter(warm=1))
    unprivileged.apply(counter("counter-process.yaml"))
    for berth in everyone:
        count_to(berth, 7)
    killed.send("KILL")
    vm.write("/run/systemd/system/user@.service.d/slow.conf", "[Service]\nTimeoutStopSec=20min\n")  # Stretched too.
    vm.run("systemctl daemon-reload")

    vm.reboot()

    shutdown = vm.run("journalctl --boot=-1 --no-pager --output=cat _PID=1 + _COMM=systemd")
    assert "Stopped berth-" in shutdown
    assert [line for line in shutdown.splitlines() if "timed out" in line or "with signal SIGKILL" in line] == []
    unit.await_readiness()
    for berth in (login, killed, unprivileged):
        berth.start()
    assert [berth.count("c1") for berth in everyone] == [8, 8, 8, 8]
    assert [berth.run("berth check") for berth in everyone] == [CLEAN] * 4
    assert unit.fetch("container")
