"""Plain jobs beside real Nomad: the cost at rest, the cost of a running task, the time to start one, and a burst.

Both run from first to last, and the measures come in that order, so that memory is read before any burst has grown it.
"""

import os
import select
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean, median

from benchmarks.harness.batch import BerthJobs, NomadJobs, Orchestrator, job_names
from benchmarks.harness.cluster import berth_up
from benchmarks.harness.nomad import nomad_agent
from benchmarks.harness.processes import TIMEOUT_S, scratch_folder, wait_until
from benchmarks.harness.results import AtLeast, AtMost, Failure, Row, percentile, say
from benchmarks.harness.timing import milliseconds, settle, turns
from benchmarks.harness.usage import cpu_s, family, pss_mib

CLIENTS = 8
SLEEP = ("/bin/sleep", "600")
APPEND = ("/bin/sh", "-c", 'echo "$1" >>"$2"', "sh")

_PAUSE_S = 0.1

Sides = Sequence[Orchestrator]
"""Berth, then Nomad."""


def measure(quick: bool) -> list[Row]:
    idle_s, tasks, starts, jobs, bursts = (2, 4, 4, 20, 1) if quick else (10, 20, 20, 200, 2)
    with nomad_agent() as nomad, berth_up() as berth, scratch_folder() as folder:
        say(f"  Nomad {nomad.call('GET', '/v1/nodes')[0][0]['Version']}")
        sides = (BerthJobs(berth), NomadJobs(nomad))
        idle = _idle(sides, idle_s)
        per_task = _memory_per_task(sides, tasks)
        return [_first_action(sides, starts, folder), _burst_rate(sides, jobs, bursts, folder), per_task, *idle]


def _idle(sides: Sides, duration_s: float) -> list[Row]:
    settle()
    began, before_s = time.monotonic(), [cpu_s(*family(side.pid)) for side in sides]
    time.sleep(duration_s)
    used_s = [cpu_s(*family(side.pid)) - before for side, before in zip(sides, before_s, strict=True)]
    percents = [100 * used / (time.monotonic() - began) for used in used_s]
    for side, percent in zip(sides, percents, strict=True):
        say(f"  {side.name} at rest: {percent:.1f}% of a CPU; its processes are {', '.join(family(side.pid).values())}")
    berth_mib, nomad_mib = (pss_mib(*family(side.pid)) for side in sides)
    return [
        Row("Idle memory of `berth up`", "Nomad", berth_mib, nomad_mib, "MiB", AtMost(1.5)),
        Row("Idle CPU of `berth up`", "one CPU", percents[0], 100, "%", AtMost(0.01)),
    ]


def _memory_per_task(sides: Sides, count: int) -> Row:
    berth_mib, nomad_mib = (_overhead_mib(side, count) / count for side in sides)
    return Row("Memory per running task, beyond its own", "Nomad", berth_mib, nomad_mib, "MiB", AtMost(0.05))


def _overhead_mib(side: Orchestrator, count: int) -> float:
    def tasks() -> set[int]:
        return {pid for pid, program in family(side.pid).items() if program == Path(SLEEP[0]).name}

    jobs, before_mib = job_names("sleep", count), pss_mib(*family(side.pid))
    for job in jobs:
        side.submit(job, SLEEP)
    wait_until(lambda: len(tasks()) == count, f"{side.name} to run {count} tasks")
    settle()
    after_mib = pss_mib(*family(side.pid).keys() - tasks())
    for job in jobs:
        side.remove(job)
    _await_rest(side)
    return after_mib - before_mib


def _first_action(sides: Sides, rounds: int, folder: Path) -> Row:
    os.mkfifo(fifo := folder / "fifo")
    times_ms: dict[Orchestrator, list[float]] = {side: [] for side in sides}

    def start(side: Orchestrator, job: str) -> None:
        side.submit(job, (*APPEND, job, str(fifo)))
        if not select.select([pipe], [], [], TIMEOUT_S)[0] or pipe.read(100) != f"{job}\n".encode():
            raise Failure(f"{side.name}'s job {job} did not write its name.")

    # Open for writing too, so that it never reads as ended.
    with fifo.open("r+b", buffering=0) as pipe:
        for number, side in enumerate(turns(sides, rounds)):
            (job,) = job_names(group := f"start{number}", 1)
            times_ms[side].append(milliseconds(start, side, job))
            side.await_success(group, [job])
            _await_rest(side)
            time.sleep(_PAUSE_S)
    for side, samples in times_ms.items():
        spread = ", ".join(f"p{percent} {percentile(samples, percent):.1f}" for percent in (5, 25, 75, 100))
        say(f"  {side.name}: {rounds} starts; {spread} ms")
    berth_ms, nomad_ms = map(median, times_ms.values())
    return Row("Submit to the task's first action, p50", "Nomad", berth_ms, nomad_ms, "ms", AtMost(0.2))


def _burst_rate(sides: Sides, count: int, rounds: int, folder: Path) -> Row:
    times_s: dict[Orchestrator, list[float]] = {side: [] for side in sides}
    for number, side in enumerate(turns(sides, rounds)):
        times_s[side].append(_burst_s(side, f"burst{number}", count, folder))
    berth_rate, nomad_rate = (count / mean(times_s[side]) for side in sides)
    return Row(f"{count} one-command jobs", "Nomad", berth_rate, nomad_rate, "a second", AtLeast(10))


def _burst_s(side: Orchestrator, group: str, count: int, folder: Path) -> float:
    jobs, register = job_names(group, count), folder / group
    settle()
    began, cpu_before_s = time.perf_counter(), cpu_s(*family(side.pid))
    with ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(lambda job: side.submit(job, (*APPEND, job, str(register))), jobs))
    side.await_success(group, jobs)
    took_s = time.perf_counter() - began
    if sorted(register.read_text().split()) != sorted(jobs):
        raise Failure(f"{side.name} says that {count} jobs succeeded, but they did not each run once.")
    _await_rest(side)
    cpu_ms = (cpu_s(*family(side.pid)) - cpu_before_s) * 1000 / count
    say(f"  {side.name}: {count} jobs in {took_s:.2f} s; {cpu_ms:.1f} ms of CPU time a job, with the task's")
    return took_s


def _await_rest(side: Orchestrator) -> None:
    """So that one side's clearing up is not charged to the other."""
    wait_until(lambda: len(family(side.pid)) <= side.processes_at_rest, f"{side.name}'s tasks to be gone")
