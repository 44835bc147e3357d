"""A wake from a snapshot onto a free worker, against `runsc restore` and one request.

The sides take turns by the block and not by the wake, so that Berth has no longer than the stated period in which
to build its next spare sandbox.
"""

from statistics import median

from benchmarks.harness.bare import Bare, bare_runsc
from benchmarks.harness.cluster import Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Row, percentile, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns

PERIOD_S = 0.4


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks, wakes_per_block = (2, 4) if quick else (10, 10)
    actors = [f"c{number}" for number in range(wakes_per_block)]
    with berth_up() as berth, bare_runsc() as bare:
        berth.add_counters(actors, workers=len(actors))
        times_ms: dict[Cluster | Bare, list[float]] = {berth: [], bare: []}
        for side in times_ms:
            wake_each(side, actors, PERIOD_S)  # Each actor now has a count and a snapshot of its own.
        for side in turns(list(times_ms), blocks):
            times_ms[side] += wake_each(side, actors, PERIOD_S)
    for name, side in (("Berth", berth), ("bare", bare)):
        spread = ", ".join(f"p{percent} {percentile(times_ms[side], percent):.0f}" for percent in (5, 25, 75, 100))
        say(f"  {name}: {len(times_ms[side])} wakes; {spread} ms")
    against, baseline_ms = "median of `runsc restore` and a request", median(times_ms[bare])
    return [
        Row("Wake from a snapshot, p50", against, median(times_ms[berth]), baseline_ms, "ms", AtMost(0.65)),
        Row("Wake from a snapshot, p95", against, percentile(times_ms[berth], 95), baseline_ms, "ms", AtMost(0.8)),
    ]


def wake_each(side: Cluster | Bare, actors: list[str], period_s: float) -> list[float]:
    if isinstance(side, Bare):
        side.remove_old_snapshots()
        side.prepare(actors)
    settle()
    times_ms = [milliseconds(side.visit, actor) for actor in paced(actors, period_s)]
    for actor in actors:
        side.suspend(actor)
    return times_ms
