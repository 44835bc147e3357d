"""A request to a frozen actor, against the same request to a running one."""

import time
from contextlib import closing
from statistics import median

from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, counter_task, document
from benchmarks.harness.counters import Connection
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Row, percentile, say
from benchmarks.harness.timing import milliseconds, settle

IDLE = {"Frozen": NEVER_IDLE | {"freezeAfter": "100ms"}, "Running": NEVER_IDLE}
"""By the state in which a request is to find the actor, which is also its name."""

_PAUSE_S = 0.15


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    rounds = 10 if quick else 50
    times_ms: dict[str, list[float]] = {actor: [] for actor in IDLE}
    with berth_up() as berth, closing(Connection(berth.router)) as connection:
        for actor, idle in IDLE.items():
            template = document("ActorTemplate", actor, {"task": counter_task(), "idle": idle})
            berth.client.apply([template, document("Actor", actor, {"template": actor})])
            berth.tally.check(actor, connection.get(actor))
        settle()
        # In strict alternation, so that each actor has been left alone for the same time.
        for actor in [*IDLE] * rounds:
            times_ms[actor].append(_request_ms(berth, connection, actor))
    for actor, samples in times_ms.items():
        say(f"  {actor}: {rounds} requests; p50 {median(samples):.2f}, p95 {percentile(samples, 95):.2f} ms")
    frozen_ms, running_ms = median(times_ms["Frozen"]), median(times_ms["Running"])
    return [Row("Wake from frozen, p50", "a request to a running actor", frozen_ms, running_ms, "ms", AtMost(2))]


def _request_ms(berth: Cluster, connection: Connection, actor: str) -> float:
    time.sleep(_PAUSE_S)
    berth.client.wait("actor", actor, state=actor)
    time.sleep(_PAUSE_S)
    return milliseconds(lambda: berth.tally.check(actor, connection.get(actor)))
