"""A wake in a full pool, which must evict, against one onto a free worker and against `runsc restore`."""

from collections.abc import Callable
from itertools import cycle, islice
from statistics import median

from benchmarks.harness.bare import bare_runsc
from benchmarks.harness.cluster import Cluster, berth_up, counter_task, document
from benchmarks.harness.fastapi_task import fastapi_task
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Failure, Row, percentile, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns
from benchmarks.wake import wake_each
from berth.client import Json

ACTORS, WORKERS, PERIOD_S = 8, 4, 0.7

_FULL = [f"full{number}" for number in range(ACTORS)]
_FREE = [f"free{number}" for number in range(WORKERS)]


def measure(quick: bool) -> list[Row]:
    return _compare("the counter", counter_task(), quick)


def measure_fastapi(quick: bool) -> list[Row]:
    return _compare("a FastAPI app", fastapi_task(), quick)


def _compare(program: str, task: Json, quick: bool) -> list[Row]:
    require_gvisor()
    blocks = 1 if quick else 5
    with berth_up() as berth, bare_runsc(task) as bare:
        _add(berth, "full", task, _FULL, WORKERS)
        _add(berth, "free", task, _FREE, len(_FREE))
        sides: dict[str, Callable[[], list[float]]] = {
            "full": lambda: _evicting(berth),
            "free": lambda: wake_each(berth, _FREE, PERIOD_S) + wake_each(berth, _FREE, PERIOD_S),
            "bare": lambda: wake_each(bare, _FREE, PERIOD_S) + wake_each(bare, _FREE, PERIOD_S),
        }
        times_ms: dict[str, list[float]] = {side: [] for side in sides}
        for side in turns(list(sides), blocks):
            times_ms[side] += sides[side]()
    for side, samples in times_ms.items():
        spread = ", ".join(f"p{percent} {percentile(samples, percent):.0f}" for percent in (5, 25, 50, 75, 95, 100))
        say(f"  {side}: {len(samples)} wakes; {spread} ms")
    what, (full_ms, free_ms, bare_ms) = f"Wake of {program} in a full pool, p50", map(median, times_ms.values())
    return [
        Row(what, "a wake with a free worker", full_ms, free_ms, "ms", AtMost(1.15)),
        Row(what, "median of `runsc restore` and a request", full_ms, bare_ms, "ms", None),
    ]


def _add(berth: Cluster, name: str, task: Json, actors: list[str], workers: int) -> None:
    """With default settings. Afterwards each actor has a count and a snapshot of its own."""
    pool = document("WorkerPool", name, {"workers": workers})
    template = document("ActorTemplate", name, {"pool": name, "task": task})
    berth.client.apply([pool, template, *(document("Actor", actor, {"template": name}) for actor in actors)])
    berth.client.wait("template", name, "Ready")
    for actor in actors:
        berth.visit(actor)
        berth.suspend(actor)


def _evicting(berth: Cluster) -> list[float]:
    """The first wakes fill the pool, and are not counted."""
    settle()
    order = list(islice(cycle(_FULL), WORKERS + ACTORS))
    times_ms = [milliseconds(berth.visit, actor) for actor in paced(order, PERIOD_S)]
    awake = [actor for actor in _FULL if berth.client.get("actor", actor)["status"]["state"] != "Suspended"]
    if sorted(awake) != sorted(order[-WORKERS:]):
        raise Failure(f"The last {WORKERS} should be awake, having evicted the others, but these are: {awake}.")
    for actor in awake:
        berth.suspend(actor)
    return times_ms[WORKERS:]
