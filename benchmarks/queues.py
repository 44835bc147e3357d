"""Streams of small, medium and large jobs into queues that borrow and preempt: the shapes of Kueue's benchmarks."""

import asyncio
import math
import time
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, replace
from statistics import mean

import uvloop

from benchmarks.harness.cluster import Cluster, berth_server, document
from benchmarks.harness.processes import TIMEOUT_S
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.standins import NODE_CPUS, sleeper, stand_ins
from benchmarks.harness.usage import cpu_s, pss_mib
from berth.client import Json
from berth.model.attempts import Launch
from berth.model.link.messages import NodeInfo

NOMINAL_CPUS = 20
BORROWING_CPUS = 100
TICK_S = 0.05
JOBS_PER_APPLY = 500


@dataclass(frozen=True)
class Stream:
    """One class of jobs, as each queue gets it."""

    name: str
    cpus: int
    priority: int
    count: int
    interval_s: float
    run_s: float


@dataclass(frozen=True)
class Shape:
    cohorts: int
    queues_per_cohort: int
    streams: tuple[Stream, ...]

    @property
    def queues(self) -> dict[str, str]:
        """Each with its cohort."""
        return {f"q{n}": f"cohort{n // self.queues_per_cohort}" for n in range(self.cohorts * self.queues_per_cohort)}

    @property
    def job_count(self) -> int:
        return len(self.queues) * sum(stream.count for stream in self.streams)

    @property
    def floor_s(self) -> float:
        """The work over the quota: the time if no CPU were ever idle, and nothing were run twice."""
        return sum(stream.count * stream.cpus * stream.run_s for stream in self.streams) / NOMINAL_CPUS


BASELINE = Shape(
    cohorts=5,
    queues_per_cohort=6,
    streams=(
        Stream("small", cpus=1, priority=50, count=350, interval_s=0.1, run_s=0.2),
        Stream("medium", cpus=5, priority=100, count=100, interval_s=0.5, run_s=0.5),
        Stream("large", cpus=20, priority=200, count=50, interval_s=1.2, run_s=1.0),
    ),
)
LARGE = Shape(
    cohorts=10,
    queues_per_cohort=100,
    streams=(
        Stream("small", cpus=1, priority=50, count=35, interval_s=0.06, run_s=0.15),
        Stream("medium", cpus=5, priority=100, count=11, interval_s=0.3, run_s=0.35),
        Stream("large", cpus=20, priority=200, count=4, interval_s=0.7, run_s=0.7),
    ),
)


def measure_baseline(quick: bool) -> list[Row]:
    shortened = tuple(replace(stream, count=stream.count // 25) for stream in BASELINE.streams)
    shape = replace(BASELINE, streams=shortened) if quick else BASELINE
    what = f"{shape.job_count:,} jobs on {len(shape.queues)} queues, wall time"
    return [Row(what, "the arithmetic floor", _wall_s(shape), shape.floor_s, "s", AtMost(1.5))]


def measure_large(quick: bool) -> list[Row]:
    large = replace(LARGE, queues_per_cohort=2) if quick else LARGE
    small = replace(large, cohorts=1)
    small_ms, large_ms = (_wall_s(shape) * 1000 / shape.job_count for shape in (small, large))
    what, against = (f"{shape.job_count:,} jobs on {len(shape.queues):,} queues" for shape in (large, small))
    return [Row(f"{what}, time per job", against, large_ms, small_ms, "ms", AtMost(2))]


@dataclass
class _Job:
    name: str
    queue: str
    stream: Stream
    due_s: float
    began_s: float = 0
    """Its latest start. Both times count from the start of the run."""

    def manifest(self) -> Json:
        task = sleeper(self.stream.cpus, self.stream.run_s)
        return document("Job", self.name, {"task": task, "queue": self.queue, "priority": self.stream.priority})


class _Ledger:
    """The quota that is in use, counted from what the nodes run and not from what the server says."""

    def __init__(self, shape: Shape) -> None:
        jobs = (
            _Job(f"{queue}-{stream.name}-{number}", queue, stream, due_s=(number + 1) * stream.interval_s)
            for stream in shape.streams
            for queue in shape.queues
            for number in range(stream.count)
        )
        self.jobs = {job.name: job for job in sorted(jobs, key=lambda job: job.due_s)}
        self.unfinished = set(self.jobs)
        self.finished = asyncio.Event()
        self.cpu_seconds = 0.0
        self._cohorts = shape.queues
        self._limits = dict.fromkeys(shape.queues, NOMINAL_CPUS + BORROWING_CPUS)
        self._limits |= dict.fromkeys(shape.queues.values(), NOMINAL_CPUS * shape.queues_per_cohort)
        self._used = Counter[str]()
        self.start_clock()

    def start_clock(self) -> None:
        self._started_at = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_at

    def began(self, launch: Launch, node: NodeInfo) -> None:
        job = self.jobs[launch.workload.name]
        job.began_s = self.elapsed_s
        for queue in (job.queue, self._cohorts[job.queue]):
            self._used[queue] += job.stream.cpus
            if self._used[queue] > self._limits[queue]:
                raise Failure(f"With {job.name}, {queue} runs {self._used[queue]} CPUs of {self._limits[queue]}.")

    def ended(self, launch: Launch) -> None:
        job = self.jobs[launch.workload.name]
        self.cpu_seconds += job.stream.cpus * (self.elapsed_s - job.began_s)
        for queue in (job.queue, self._cohorts[job.queue]):
            self._used[queue] -= job.stream.cpus

    def succeeded(self, launch: Launch) -> None:
        if launch.workload.name not in self.unfinished:
            raise Failure(f"{launch.workload} succeeded twice.")
        self.unfinished.remove(launch.workload.name)
        if not self.unfinished:
            self.finished.set()


def _wall_s(shape: Shape) -> float:
    ledger = _Ledger(shape)
    with berth_server() as berth:
        berth.client.apply(_queue(name, cohort) for name, cohort in shape.queues.items())
        wall_s = uvloop.run(_run(berth, shape, ledger))
        statuses = [job["status"] for job in berth.client.objects("job")]
    if (states := Counter(status["state"] for status in statuses)) != {"Succeeded": shape.job_count}:
        raise Failure(f"{shape.job_count:,} jobs should have succeeded, and the API lists {dict(states)}.")
    usage = ledger.cpu_seconds / (NOMINAL_CPUS * len(shape.queues) * wall_s)
    say(f"    usage {usage:.1%} of the quota; {sum(status['evictions'] for status in statuses):,} evictions")
    for stream in shape.streams:
        wait_s = mean(job.began_s - job.due_s for job in ledger.jobs.values() if job.stream is stream)
        say(f"    {stream.name} jobs waited {wait_s:.2f} s on average")
    return wall_s


def _queue(name: str, cohort: str) -> Json:
    quota = [{"resources": {"cpu": {"nominal": str(NOMINAL_CPUS), "borrowingLimit": str(BORROWING_CPUS)}}}]
    preemption = {"withinQueue": "lowerPriority", "reclaim": "any"}
    return document("Queue", name, {"parent": cohort, "quota": quota, "preemption": preemption})


async def _run(berth: Cluster, shape: Shape, ledger: _Ledger) -> float:
    # Twice the quota, so that it is the quota that jobs wait for.
    nodes = math.ceil(2 * NOMINAL_CPUS * len(shape.queues) / NODE_CPUS)
    async with stand_ins(berth, [{}] * nodes, ledger) as fleet:
        server_s, own_s = cpu_s(berth.pid), time.process_time()
        ledger.start_clock()
        await _submit(berth, ledger)
        submitted_s = ledger.elapsed_s
        await _finish(ledger)
        wall_s, server_s, own_s = ledger.elapsed_s, cpu_s(berth.pid) - server_s, time.process_time() - own_s
        say(f"  {shape.job_count:,} jobs on {nodes} nodes: all stored in {submitted_s:.1f} s, done in {wall_s:.1f} s")
        say(f"    CPU time: {server_s:.1f} s in the server, {own_s:.1f} s in the benchmark")
        say(f"    the server holds {pss_mib(berth.pid):.0f} MiB; {fleet.pulse}")
    return wall_s


async def _submit(berth: Cluster, ledger: _Ledger) -> None:
    """One apply at a time, of the jobs that have come due. None is sent early."""
    jobs, sent = list(ledger.jobs.values()), 0
    while sent < len(jobs):
        await asyncio.sleep(math.ceil(jobs[sent].due_s / TICK_S) * TICK_S - ledger.elapsed_s)
        due = min(bisect_right(jobs, ledger.elapsed_s, key=lambda job: job.due_s), sent + JOBS_PER_APPLY)
        if due > sent:
            await asyncio.to_thread(berth.client.apply, [job.manifest() for job in jobs[sent:due]])
            sent = due


async def _finish(ledger: _Ledger) -> None:
    while left := len(ledger.unfinished):
        try:
            await asyncio.wait_for(ledger.finished.wait(), TIMEOUT_S)
        except TimeoutError:
            if len(ledger.unfinished) == left:
                raise Failure(f"No job has finished for {TIMEOUT_S} s, and {left:,} are left.") from None
