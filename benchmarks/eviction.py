"""Back-to-back wakes on one worker, each evicting the last, against a loop of checkpoint, sync, delete and restore."""

from itertools import cycle, islice, pairwise
from statistics import mean

from benchmarks.harness.bare import Bare, bare_runsc
from benchmarks.harness.cluster import Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtLeast, Row, say
from benchmarks.harness.timing import milliseconds, settle, turns

ACTORS = ("c0", "c1", "c2", "c3")
RUN_UP = len(ACTORS)
"""Untimed wakes at the start of a block. They fill the worker, and use up the sandboxes that Berth built at rest."""


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks, wakes_per_block = (1, 8) if quick else (2, 25)
    order = list(islice(cycle(ACTORS), RUN_UP + wakes_per_block))
    with berth_up() as berth, bare_runsc() as bare:
        berth.add_counters(ACTORS, workers=1)
        times_ms: dict[Cluster | Bare, list[float]] = {berth: [], bare: []}
        for side in turns(list(times_ms), blocks):
            times_ms[side] += _block(side, order)
    berth_ms, bare_ms = mean(times_ms[berth]), mean(times_ms[bare])
    say(f"  {len(times_ms[berth])} wakes a side; each took {berth_ms:.0f} ms in Berth, and {bare_ms:.0f} ms bare")
    against = "checkpoint, sync, delete, restore and a request"
    return [Row("Wakes that each evict", against, 1000 / berth_ms, 1000 / bare_ms, "a second", AtLeast(0.8))]


def _block(side: Cluster | Bare, order: list[str]) -> list[float]:
    def swap(outgoing: str, incoming: str) -> None:
        if isinstance(side, Bare):
            side.suspend(outgoing)
        side.visit(incoming)

    if isinstance(side, Bare):
        side.remove_old_snapshots()
        side.prepare(order)
    settle()
    side.visit(order[0])
    times_ms = [milliseconds(swap, *pair) for pair in pairwise(order)]
    side.suspend(order[-1])
    return times_ms[RUN_UP - 1 :]
