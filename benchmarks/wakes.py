"""Wakes through the control plane on PostgreSQL, for each second of the server's own CPU time."""

import time
from importlib import import_module

import pytest
import uvloop

from benchmarks.harness.cluster import Cluster, berth_server
from benchmarks.harness.crowd import Census, Crowd, server_cpu_s
from benchmarks.harness.results import AtLeast, Row, Skipped, say
from benchmarks.harness.standins import stand_ins

NODES = 100
AT_ONCE = 250
GOAL_PER_S = 1000


def measure(quick: bool) -> list[Row]:
    actors, rounds = (300, 1) if quick else (1000, 2)
    postgres = import_module("tests.servers").postgres  # By name, since the tests are not typed.
    try:
        with postgres() as database, berth_server("--database", database.new_database()) as berth:
            waking_s, suspending_s = uvloop.run(_run(berth, actors, rounds))
    except pytest.skip.Exception as reason:
        raise Skipped(str(reason)) from None
    costs_s = {"Wakes": waking_s, "Wakes, each with its suspend": waking_s + suspending_s}
    return [
        Row(what, "the goal", actors * rounds / cost_s, GOAL_PER_S, "a CPU-second", AtLeast(1))
        for what, cost_s in costs_s.items()
    ]


async def _run(berth: Cluster, actors: int, rounds: int) -> tuple[float, float]:
    waking_s, suspending_s = [], []
    async with stand_ins(berth, [{}] * NODES, Census()) as fleet:
        crowd = Crowd(berth, fleet, actors, AT_ONCE)
        await crowd.create()
        # From its third snapshot on, each suspend also discards an old one, as it does for most of an actor's life.
        await crowd.wake()
        await crowd.suspend()
        for _ in range(rounds):
            began = time.monotonic()
            waking_s.append(await server_cpu_s(berth, crowd.wake()))
            suspending_s.append(await server_cpu_s(berth, crowd.suspend()))
            say(
                f"  {actors:,} actors in {time.monotonic() - began:.1f} s: "
                f"{waking_s[-1]:.2f} s of CPU to wake them, {suspending_s[-1]:.2f} s to suspend them"
            )
        await crowd.check()
        say(f"  {fleet.pulse}")
    return sum(waking_s), sum(suspending_s)
