"""What an exclusive core costs at the start of a task, and what it is worth beside busy neighbours.

Two Berths take turns. One has an exclusive core and a default pool of all the rest, and the other has no pools.
"""

import json
import os
import select
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from io import FileIO
from statistics import median

from benchmarks.harness.cluster import Cluster, berth_up, document
from benchmarks.harness.processes import TIMEOUT_S, scratch_folder, wait_until
from benchmarks.harness.results import AtMost, Failure, Row, percentile, say
from benchmarks.harness.timing import milliseconds, settle, turns
from benchmarks.harness.usage import family
from berth.client import Json
from berth.model.cpus import read_cpus, show_cpus

NEIGHBOURS = 8
SPIN = ("timeout", "--foreground", "120", "sha256sum", "/dev/zero")
PROBE = """
import json, os, time

began, cpu_began = time.perf_counter(), time.process_time()
total = 0
for number in range(2_000_000):
    total += number * number
work_ms = (time.perf_counter() - began) * 1000
cpu_ms = (time.process_time() - cpu_began) * 1000

late_us = []
for _ in range(250):
    began = time.perf_counter()
    time.sleep(0.001)
    late_us.append((time.perf_counter() - began - 0.001) * 1e6)
print(json.dumps({"work_ms": work_ms, "cpu_ms": cpu_ms, "late_us": late_us, "cpus": sorted(os.sched_getaffinity(0))}))
"""

_PAUSE_S = 0.05


@dataclass(frozen=True)
class Side:
    name: str
    berth: Cluster
    cpus: tuple[int, ...]
    """Where its tasks must find themselves."""
    pinned: bool = False

    def submit(self, job: str, command: Sequence[str]) -> None:
        task = {"runtime": "process", "command": list(command), "cpuPools": {"fast": "1"} if self.pinned else {}}
        self.berth.client.apply([document("Job", job, {"task": task, "recovery": {"maxFailures": 1}})])

    def finish(self, job: str) -> bytes:
        """Its output. The job is gone afterwards."""
        self.berth.client.wait("job", job, "Succeeded", timeout_s=TIMEOUT_S)
        output = b"".join(self.berth.client.logs("job", job))
        _remove(self.berth, job)
        return output


def measure(quick: bool) -> list[Row]:
    starts, pinned_rounds, unpinned_rounds = (5, 1, 1) if quick else (50, 24, 6)
    with berth_up() as pooled, berth_up() as plain:
        core, rest = _divide(pooled)
        pinned = Side("Pinned", pooled, core[:1], pinned=True)
        unpinned = Side("Unpinned", plain, tuple(sorted(os.sched_getaffinity(0))))
        start = _start((pinned, unpinned, Side("On the default pool", pooled, rest)), starts)
        return [
            start,
            *_disturbance(pinned, "on an exclusive core", pinned_rounds, AtMost(1.1)),
            *_disturbance(unpinned, "unpinned", unpinned_rounds, None),
        ]


def _divide(berth: Cluster) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The threads of the last core, which becomes exclusive, and all others."""
    (node,) = berth.client.objects("node")
    *others, core = (read_cpus(each["cpus"]) for each in node["status"]["cpus"]["cores"])
    if not others:
        raise Failure("This machine has one core, and an exclusive pool needs another beside it.")
    rest = tuple(sorted(cpu for threads in others for cpu in threads))
    pools = {
        "fast": {"type": "exclusive", "cpus": show_cpus(core)},
        "default": {"type": "default", "cpus": show_cpus(rest)},
    }
    berth.client.apply([document("CpuPools", "cores", {"pools": pools})])
    berth.client.wait("cpupools", "cores", "Ready", timeout_s=TIMEOUT_S)
    if not berth.client.get("node", node["metadata"]["name"])["status"]["cpus"]["enforced"]:
        raise Failure("Berth cannot make cpusets here. Run this as root.")
    return core, rest


def _start(sides: Sequence[Side], rounds: int) -> Row:
    times_ms: dict[Side, list[float]] = {side: [] for side in sides}
    settle()
    with scratch_folder() as folder:
        os.mkfifo(fifo := folder / "fifo")
        # Open for writing too, so that it never reads as ended.
        with FileIO(fifo, "r+") as pipe:
            for side in turns(sides, rounds):
                times_ms[side].append(milliseconds(_first_action, side, pipe))
                side.finish("start")
                time.sleep(_PAUSE_S)
    for side, samples in times_ms.items():
        spread = ", ".join(f"p{percent} {percentile(samples, percent):.1f}" for percent in (5, 50, 95))
        say(f"  {side.name}: {rounds} starts; {spread} ms")
    pinned_ms, unpinned_ms, _ = map(median, times_ms.values())
    return Row("Start of a pinned task, p50", "an unpinned task", pinned_ms, unpinned_ms, "ms", AtMost(1.5))


def _first_action(side: Side, pipe: FileIO) -> None:
    side.submit("start", ("/bin/sh", "-c", 'echo started >>"$1"', "sh", str(pipe.name)))
    if not select.select([pipe], [], [], TIMEOUT_S)[0] or pipe.read(100) != b"started\n":
        raise Failure(f"{side.name}: the task did not start.")


def _disturbance(side: Side, where: str, rounds: int, target: AtMost | None) -> list[Row]:
    found: dict[bool, list[Json]] = {True: [], False: []}
    for crowded in turns(list(found), rounds):
        with _neighbours(side.berth) if crowded else nullcontext():
            found[crowded].append(_probe(side))
    beside_ms, beside_us = _summary(f"{side.name}, with neighbours", found[True])
    alone_ms, alone_us = _summary(f"{side.name}, alone", found[False])
    setting = f"{where}, beside {NEIGHBOURS} busy tasks"
    return [
        Row(f"Fixed work {setting}", "the same alone", beside_ms, alone_ms, "ms", target),
        Row(f"Timer jitter {setting}, p99", "the same alone", beside_us, alone_us, "µs", None),
    ]


def _summary(title: str, probes: Sequence[Json]) -> tuple[float, float]:
    """The median time of the work, and the p99 of the timers' lateness."""
    work_ms = [probe["work_ms"] for probe in probes]
    late_us = [late for probe in probes for late in probe["late_us"]]
    # Tells a core that was taken away from one that was slow, as a virtual machine's can be.
    share = sum(probe["cpu_ms"] for probe in probes) / sum(work_ms)
    spread = ", ".join(f"p{percent} {percentile(work_ms, percent):.0f}" for percent in (5, 25, 75, 95))
    say(f"  {title}: work {spread} ms, on a CPU for {share:.0%} of it; timers late by p50 {median(late_us):.0f} µs")
    return median(work_ms), percentile(late_us, 99)


def _probe(side: Side) -> Json:
    side.submit("probe", (sys.executable, "-S", "-c", PROBE))
    found: Json = json.loads(side.finish("probe"))
    if tuple(found["cpus"]) != side.cpus:
        raise Failure(f"{side.name}: the task ran on CPUs {show_cpus(found['cpus'])}, not {show_cpus(side.cpus)}.")
    return found


@contextmanager
def _neighbours(berth: Cluster) -> Iterator[None]:
    def spinning() -> int:
        return list(family(berth.pid).values()).count("sha256sum")

    task = {"runtime": "process", "command": list(SPIN)}
    berth.client.apply([document("Job", "neighbours", {"task": task, "count": NEIGHBOURS})])
    wait_until(lambda: spinning() == NEIGHBOURS, "the neighbours to start")
    yield
    if spinning() != NEIGHBOURS:
        raise Failure("A neighbour ended before the measurement did.")
    _remove(berth, "neighbours")


def _remove(berth: Cluster, job: str) -> None:
    berth.client.delete("job", job)
    berth.client.wait("job", job, "deleted", timeout_s=TIMEOUT_S)
