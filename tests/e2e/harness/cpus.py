"""Nodes of two cores, pools that divide them, and what the kernel says of where a process may run."""

import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.waiting import eventually

TWO_CORES = ("0,0,0,0", "1,1,0,0")
SIBLINGS = ("0,0,0,0", "1,0,0,0")
EXCLUSIVE, SHARED = {"exclusive": "1"}, {"shared": "200m"}
MIXED = EXCLUSIVE | SHARED

# The shell's own affinity, read with builtins alone, so that it is known before anything else has run.
REPORT = (
    'while read -r key value; do [ "$key" = Cpus_allowed_list: ] && on=$value; done </proc/self/status; '
    'echo "exclusive=$EXCLUSIVE_CPUS shared=$SHARED_CPUS pools=$CPU_POOLS on=$on"'
)
SLEEP = "exec sleep 600"

needs_two_cpus = pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="CPUs 0 and 1 are not both usable")
needs_cpusets = pytest.mark.skipif(os.geteuid() != 0, reason="cpusets need root")


def described(cluster, threads=TWO_CORES):
    """The flags that describe a node's CPUs to it, whatever the machine's own are like."""
    path = cluster.folder / "lscpu"
    path.write_text("\n".join(("# CPU,Core,Socket,Node", *threads, "")))
    return "--cpu-topology", path


def without_cgroups():
    """A prefix for a daemon that is to find no cgroups. Only its own mount namespace loses sight of them."""
    hide = 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"'
    prefix = ("unshare", "--mount", "--propagation=private", "sh", "-c", hide, "sh")
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("a mount namespace cannot be made")
    return prefix


def pools(**cpus):
    """Each pool's name begins with its type, as in `shared` or `shared_too`."""
    each = {name.replace("_", "-"): {"type": name.partition("_")[0], "cpus": listed} for name, listed in cpus.items()}
    return document("CpuPools", "cores", {"pools": each})


def divide(cluster, **cpus):
    cluster.apply(pools(**cpus))
    cluster.wait("cpupools", "cores", "Ready")


def cores(cluster):
    """The pool and the holder of each core."""
    return {core["cpus"]: (core["pool"], core.get("holder")) for core in cluster.status("node", "n1")["cpus"]["cores"]}


def affinity(*pids):
    """Every CPU on which some thread of these processes may run."""
    cpus = set()
    for thread in (thread for pid in pids for thread in Path(f"/proc/{pid}/task").glob("*")):
        with suppress(ProcessLookupError):
            cpus |= os.sched_getaffinity(int(thread.name))
    return cpus


def cgroup_of(pid, controller):
    lines = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    places = {name: (names, place) for _, names, place in lines for name in names.split(",")}
    hierarchy, place = places.get(controller) or places[""]
    return Path("/sys/fs/cgroup", hierarchy, place.lstrip("/"))


def times_throttled(pid):
    """By the quota of its cgroup, or of any of Berth's above that."""
    own = cgroup_of(pid, "cpu")
    stats = [folder / "cpu.stat" for folder in (own, *own.parents) if "/berth-" in str(folder)]
    lines = (line.split() for stat in stats if stat.exists() for line in stat.read_text().splitlines())
    return sum(int(value) for key, value in lines if key == "nr_throttled")


def pid_of(cluster, command, attempt=None):
    """Waits for the one process whose command line starts so."""

    def found():
        return [pid for pid, line in cluster.node.processes(attempt).items() if line.startswith(command)]

    eventually(lambda: len(found()) == 1)
    return found()[0]


class Sleeper:
    """A job that reports its CPUs, and then stays."""

    def __init__(self, cluster, name, asks=None, **options):
        self.name, self._cluster = name, cluster
        cluster.apply(job(name, f"{REPORT}; {SLEEP}", cpuPools=asks or {}, **options))

    def running(self):
        self._cluster.wait("job", self.name, "Running")
        self.pid = pid_of(self._cluster, "sleep 600", self.attempt)
        return self

    @property
    def status(self):
        return self._cluster.status("job", self.name)

    @property
    def attempt(self):
        (instance,) = self.status["instances"]
        return instance["attempt"]

    @property
    def cpus(self):
        return affinity(self.pid)

    @property
    def report(self):
        return eventually(lambda: self._cluster.logs("job", self.name)).strip()

    @property
    def events(self):
        return [event["reason"] for event in self._cluster.client.events(kind="job", name=self.name)]

    def delete(self):
        self._cluster.delete("job", self.name)
