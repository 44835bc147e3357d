"""What the builder of an agent waits for, through the SDK: exec, create, fork, and suspend and wake by size.

The baselines are the counter under runsc alone. Berth's exec and create use the built-in template, as a user would.
"""

from collections import defaultdict
from statistics import median

from benchmarks.harness.bare import Bare, bare_runsc
from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, counter_task, document
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Row, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.client import Json

CREATE_PERIOD_S = 0.4
SIZES_MB = (10, 100, 1000)
FORKS = 20

_TRUE = "/usr/bin/true"
_ACTOR = "c"


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks, per_block = (2, 4) if quick else (10, 10)
    with berth_up() as berth, bare_runsc() as bare:
        return [_exec(berth, bare, blocks, 3 * per_block), _create(berth, bare, blocks, per_block)]


def _exec(berth: Cluster, bare: Bare, blocks: int, per_block: int) -> Row:
    box = berth.client.actors.create(_ACTOR)
    box.keep_awake(3600)
    bare.prepare([_ACTOR])
    sandbox = bare.launch(_ACTOR)
    sides = (lambda: box.exec([_TRUE], check=True), lambda: sandbox.execute(_TRUE))
    times_ms: dict[object, list[float]] = defaultdict(list)
    for side in sides:
        side()
    settle()
    for side in turns(sides, blocks):
        times_ms[side] += [milliseconds(side) for _ in range(per_block)]
    box.delete()
    bare.suspend(_ACTOR)
    ours, theirs = (median(times_ms[side]) for side in sides)
    return Row("Exec of `true` in a running actor, p50", "`runsc exec`", ours, theirs, "ms", AtMost(0.25))


def _create(berth: Cluster, bare: Bare, blocks: int, per_block: int) -> Row:
    def create_and_exec(name: str) -> None:
        berth.client.actors.create(name).exec([_TRUE], check=True)

    times_ms: dict[Cluster | Bare, list[float]] = {berth: [], bare: []}
    for block, side in enumerate(turns(list(times_ms), blocks)):
        names = [f"new{block}-{number}" for number in range(per_block)]
        if side is bare:
            bare.prepare(names)
        settle()
        work = bare.launch if side is bare else create_and_exec
        times_ms[side] += [milliseconds(work, name) for name in paced(names, CREATE_PERIOD_S)]
        for name in names:
            if side is bare:
                bare.suspend(name)
            else:
                berth.client.actors.named(name).delete()
    ours, theirs = map(median, times_ms.values())
    return Row("Create and first exec, p50", "`runsc restore`", ours, theirs, "ms", AtMost(0.2))


def measure_sizes(quick: bool) -> list[Row]:
    require_gvisor()
    rows, forks_ms = [], []
    for size_mb in SIZES_MB:
        say(f"  {size_mb:,} MB")
        task = _heavy_counter(size_mb)
        with berth_up() as berth, bare_runsc(task) as bare:
            berth.client.apply([document("ActorTemplate", "heavy", {"task": task, "idle": NEVER_IDLE})])
            berth.client.wait("template", "heavy", "Ready", timeout_s=300)
            box = berth.client.actors.create(_ACTOR, template="heavy")
            rows += _suspend_and_wake(berth, bare, size_mb, rounds=2 if quick else 10)
            settle()
            forks_ms.append(median(milliseconds(box.fork) for _ in range(FORKS)))
    what, against = f"Fork of a suspended actor of {SIZES_MB[-1]:,} MB, p50", f"the same of {SIZES_MB[0]} MB"
    return [*rows, Row(what, against, forks_ms[-1], forks_ms[0], "ms", AtMost(1.2))]


def _suspend_and_wake(berth: Cluster, bare: Bare, size_mb: int, rounds: int) -> list[Row]:
    wakes_ms: dict[Cluster | Bare, list[float]] = defaultdict(list)
    suspends_ms: dict[Cluster | Bare, list[float]] = defaultdict(list)
    for side in turns([berth, bare], 1 + rounds):
        if side is bare:
            bare.remove_old_snapshots()
            bare.prepare([_ACTOR])
        berth.await_packing()
        settle()
        wakes_ms[side].append(milliseconds(side.visit, _ACTOR))
        settle()
        suspends_ms[side].append(milliseconds(side.suspend, _ACTOR))
    in_background = size_mb == SIZES_MB[-1] and find_runsc().restores_in_background
    # The first round is of a new actor, which has no snapshot of its own.
    return [
        Row(
            f"{what} with {size_mb:,} MB touched, p50",
            against,
            median(ms[berth][1:]),
            median(ms[bare][1:]),
            "ms",
            AtMost(limit),
        )
        for what, against, ms, limit in (
            ("Suspend", "`runsc checkpoint`, a sync and `runsc delete`", suspends_ms, 1.2),
            ("Wake", "`runsc restore` and a request", wakes_ms, 0.6 if in_background else 1.2),
        )
    ]


def _heavy_counter(size_mb: int) -> Json:
    """Its pages are not zeros, which a checkpoint might leave out."""
    task = counter_task()
    ballast = f"import os\nBALLAST = os.urandom(10**6) * {size_mb}\n"
    return task | {"files": {path: ballast + text for path, text in task["files"].items()}}
