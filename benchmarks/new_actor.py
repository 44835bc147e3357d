"""From creating an actor to its first answer, warm, cold and in a stream, against a bare restore and a request."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from benchmarks.harness.bare import Bare, bare_runsc
from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, counter_task, document
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Row, percentile, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns

PERIOD_S = 1.0
"""Time enough for the node to start the next instance."""
STREAM_PERIOD_S = 0.2
"""Less than it takes to start one, so a pool that is refilled one at a time runs dry."""
STREAM_LENGTH = 12
REST_S = 8.0
TEMPLATES = {"usual": {}, "cold": {"warm": 0}}


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks, per_block = (1, 3) if quick else (4, 10)
    with berth_up() as berth, bare_runsc() as bare:
        for name, spec in TEMPLATES.items():
            berth.client.apply([document("ActorTemplate", name, {"task": counter_task(), "idle": NEVER_IDLE} | spec)])
            berth.client.wait("template", name, "Ready")
        times_ms: dict[str | Bare, list[float]] = {side: [] for side in (*TEMPLATES, bare)}
        for block, side in enumerate(turns(list(times_ms), blocks)):
            names = [f"new{block}-{number}" for number in range(per_block)]
            times_ms[side] += _restores(bare, names) if isinstance(side, Bare) else _creations(berth, side, names)
        first_ms, *later = [_stream(berth, 4 if quick else STREAM_LENGTH) for _ in range(2 if quick else 4)]
    later_ms = [each for stream in later for each in stream]
    warm_ms, cold_ms, bare_ms = map(median, times_ms.values())
    against = "`runsc restore` and a request"
    return [
        Row("A new actor's first answer, p50", against, warm_ms, bare_ms, "ms", AtMost(0.5)),
        Row("The same with `warm: 0`, p50", against, cold_ms, bare_ms, "ms", None),
        Row("Create and first exec, in a first burst, p50", against, median(first_ms), bare_ms, "ms", None),
        Row("The same in later bursts, p50", against, median(later_ms), bare_ms, "ms", None),
        Row("The same in later bursts, p95", against, percentile(later_ms, 95), bare_ms, "ms", None),
    ]


def _stream(berth: Cluster, length: int) -> list[float]:
    """Each comes when it is due, whether or not the one before has been served."""

    def create_and_exec(name: str) -> None:
        berth.client.actors.create(name).exec(["/usr/bin/true"], check=True)

    create_and_exec("first")  # The built-in template has its trial run when it is first used.
    time.sleep(REST_S)
    names = [f"box{number}" for number in range(length)]
    with ThreadPoolExecutor(length) as threads:
        calls = [threads.submit(milliseconds, create_and_exec, name) for name in paced(names, STREAM_PERIOD_S)]
    for name in ("first", *names):
        berth.client.actors.named(name).delete()
    times_ms = [call.result() for call in calls]
    say(f"  A stream, in ms: {' '.join(f'{each:.0f}' for each in times_ms)}")
    return times_ms


def _creations(berth: Cluster, template: str, names: list[str]) -> list[float]:
    def create_and_visit(name: str) -> None:
        berth.client.actors.create(name, template=template)
        berth.visit(name)

    settle()
    times_ms = [milliseconds(create_and_visit, name) for name in paced(names, PERIOD_S)]
    for name in names:
        berth.client.actors.named(name).delete()
    return times_ms


def _restores(bare: Bare, names: list[str]) -> list[float]:
    bare.prepare(names)
    settle()
    times_ms = [milliseconds(bare.visit, name) for name in paced(names, PERIOD_S)]
    for name in names:
        bare.suspend(name)
    return times_ms
