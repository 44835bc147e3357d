"""The server's own CPU time for wakes and suspends on PostgreSQL, against that of the first release's server."""

import shutil
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
import uvloop

from benchmarks.harness.cluster import Cluster, berth_server
from benchmarks.harness.crowd import Census, Crowd, server_cpu_s
from benchmarks.harness.processes import make_folder
from benchmarks.harness.results import AtLeast, AtMost, Row, Skipped, say
from benchmarks.harness.standins import stand_ins
from benchmarks.harness.timing import turns

NODES = 100
AT_ONCE = 250
GOAL_PER_S = 1000


@dataclass
class Side:
    name: str
    berth: Cluster
    waking_s: float = 0
    suspending_s: float = 0

    @property
    def total_s(self) -> float:
        return self.waking_s + self.suspending_s


def measure(quick: bool) -> list[Row]:
    actors, rounds = (300, 1) if quick else (1000, 4)
    postgres = import_module("tests.servers").postgres  # By name, since the tests are not typed.
    try:
        with (
            _first_release() as (version, source),
            postgres() as database,
            berth_server("--database", database.new_database()) as today,
            berth_server("--database", database.new_database(), source=source) as released,
        ):
            ours, theirs = sides = Side("today", today), Side(f"release {version}", released)
            uvloop.run(_run(sides, actors, rounds))
    except pytest.skip.Exception as reason:
        raise Skipped(str(reason)) from None
    count = actors * rounds
    ours_ms, theirs_ms = (1000 * side.total_s / count for side in sides)
    return [
        Row("Wakes", "the goal", count / ours.waking_s, GOAL_PER_S, "a CPU-second", AtLeast(1)),
        Row("Server CPU for a wake and its suspend", theirs.name, ours_ms, theirs_ms, "ms", AtMost(0.5)),
    ]


@contextmanager
def _first_release() -> Iterator[tuple[str, Path]]:
    """Its version, and its source out of the git history."""
    releases, folder = import_module("tests.e2e.stored.releases"), make_folder()
    try:
        releases.unpack(release := releases.RELEASES[0], folder / "release")
        yield release.version, folder / "release/src"
    finally:
        shutil.rmtree(folder)


async def _run(sides: tuple[Side, Side], actors: int, rounds: int) -> None:
    async with AsyncExitStack() as stack:
        crowds = []
        for side in sides:
            fleet = await stack.enter_async_context(stand_ins(side.berth, [{}] * NODES, Census()))
            crowds.append((side, crowd := Crowd(side.berth, fleet, actors, AT_ONCE)))
            await crowd.create()
            # From its third snapshot on, each suspend also discards an old one, as it does for most of an actor's life.
            await crowd.wake()
            await crowd.suspend()
        for side, crowd in turns(crowds, rounds):
            began = time.monotonic()
            side.waking_s += (waking_s := await server_cpu_s(side.berth, crowd.wake()))
            side.suspending_s += (suspending_s := await server_cpu_s(side.berth, crowd.suspend()))
            say(
                f"  {side.name}: {actors:,} actors in {time.monotonic() - began:.1f} s, "
                f"{waking_s:.2f} s of CPU to wake them, {suspending_s:.2f} s to suspend them"
            )
        for _, crowd in crowds:
            await crowd.check()
