"""A quiet tenant's wakes beside a tenant that does its worst, against the same wakes before that one came."""

from statistics import median

from benchmarks.harness import noisy
from benchmarks.harness.cluster import Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Failure, Row, percentile, say
from benchmarks.harness.timing import milliseconds, paced, settle
from benchmarks.wake import PERIOD_S
from berth.client.location import local_address

ACTORS = [f"c{number}" for number in range(8)]
SCALE = 4


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks = 1 if quick else 4
    with berth_up("--capacity", "memory=3Gi") as berth:
        berth.add_counters(ACTORS, workers=len(ACTORS))
        _wake_each(berth)  # Each actor now has a count and a snapshot of its own.
        settle()
        alone_ms = [each for _ in range(blocks) for each in _wake_each(berth)]
        token = berth.client.create_token("editor", namespace=noisy.NAMESPACE)["token"]
        with noisy.doing_its_worst(local_address(berth.folder), f"http://{berth.router}", token, SCALE) as done:
            beside_ms = [each for _ in range(blocks) for each in _wake_each(berth)]
        if not done:
            raise Failure(f"The wakes outlasted the noisy tenant's {noisy.MAX_S} s.")
        for kind, name in (("job", "chatter"), *(("actor", each) for each in ("spin", "fork", "memory", "disk"))):
            berth.client.delete(kind, name, namespace=noisy.NAMESPACE)
    say("  The noisy tenant: " + ", ".join(f"{deed} {count:,}" for deed, count in sorted(done.items())))
    for name, times_ms in (("alone", alone_ms), ("beside it", beside_ms)):
        slowest = ", ".join(f"{each:.0f}" for each in sorted(times_ms)[-5:])
        say(f"  {name}: {len(times_ms)} wakes; p50 {median(times_ms):.0f}, the slowest {slowest} ms")
    beside, alone = percentile(beside_ms, 95), percentile(alone_ms, 95)
    return [Row("A quiet tenant's wake beside a noisy one, p95", "its p95 alone", beside, alone, "ms", AtMost(2))]


def _wake_each(berth: Cluster) -> list[float]:
    times_ms = [milliseconds(berth.visit, actor) for actor in paced(ACTORS, PERIOD_S)]
    for actor in ACTORS:
        berth.suspend(actor)
    return times_ms
