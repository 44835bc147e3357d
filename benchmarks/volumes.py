"""What it costs to keep files on disk: a wake, a suspend, a build, and the daemons' memory."""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.harness.bare import bare_runsc
from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, counter_task, document
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.timing import milliseconds, settle, turns
from benchmarks.harness.usage import daemons_memory
from berth.client import Json
from berth.client.actors.blocking import Actor

SMALL_MB, LARGE_MB = 250, 5000
FILES = 50_000
PLACES = {"on its volume": "work", "on its root layer": "/opt/work"}
"""In a sandbox of the built-in template, whose working folder is a volume."""

_WORKSPACE = (Path(__file__).parent / "harness/workspace.py").read_text()
_COPY_TIMEOUT_S = 600


def measure_sizes(quick: bool) -> list[Row]:
    require_gvisor()
    small_mb, large_mb = (size_mb // 10 if quick else size_mb for size_mb in (SMALL_MB, LARGE_MB))
    with berth_up() as berth:
        small_mib = _fill_a_volume(berth, small_mb)
    with berth_up() as berth:
        large_mib = _fill_a_volume(berth, large_mb)
        _add_counter(berth, "without", counter_task())
        ours, theirs = _wakes(berth, ["with", "without"], rounds=3 if quick else 12)
    what = f"Daemons' peak memory while a volume of {large_mb:,} MB is filled and copied"
    return [
        Row(f"Wake with a volume of {large_mb:,} MB, p50", "a wake with none", ours, theirs, "ms", AtMost(1.2)),
        Row(what, f"the same with {small_mb} MB", large_mib, small_mib, "MiB", AtMost(1.2)),
    ]


def _fill_a_volume(berth: Cluster, size_mb: int) -> float:
    """Leaves the actor `with` suspended, and its volume stored. Returns the daemons' peak memory on the way."""
    volume = {"path": "/data", "size": f"{size_mb * 11 // 10 + 100}M"}
    box = _add_counter(berth, "with", counter_task() | {"volumes": [volume]})
    with daemons_memory(berth.pid) as samples_mib:
        filling_ms = milliseconds(_exec, box, *_workspace("fill", "/data", size_mb))
        storing_ms = milliseconds(box.suspend, durable=True, timeout_s=_COPY_TIMEOUT_S)
    (stored,) = berth.client.get("actor", box.name)["status"]["volumes"]
    if stored["unsavedSince"] or stored["usedBytes"] < size_mb * 10**6:
        raise Failure(f"The volume of {size_mb:,} MB has not been copied whole: {stored}")
    say(f"  {size_mb:,} MB were written in {filling_ms / 1000:.1f} s, and stored {storing_ms / 1000:.1f} s later")
    return max(samples_mib)


def _add_counter(berth: Cluster, name: str, task: Json) -> Actor:
    berth.client.apply([document("ActorTemplate", name, {"task": task, "idle": NEVER_IDLE, "warm": 0})])
    berth.client.wait("template", name, "Ready")
    box = berth.client.actors.create(name, template=name)
    berth.visit(name)
    _exec(box, "true")  # So that every counter has the guest in its snapshot.
    return box


def _wakes(berth: Cluster, actors: list[str], rounds: int) -> list[float]:
    times_ms: dict[str, list[float]] = {actor: [] for actor in actors}
    for actor in actors:
        berth.client.suspend(actor, durable=True)
    for actor in turns(actors, 1 + rounds):
        berth.await_packing()
        settle(0.4)
        times_ms[actor].append(milliseconds(berth.visit, actor))
        berth.client.suspend(actor, durable=True)
    return [median(each[1:]) for each in times_ms.values()]


def measure_suspend(quick: bool) -> list[Row]:
    require_gvisor()
    count, rounds = (FILES // 10, 2) if quick else (FILES, 8)
    with berth_up() as berth:
        times_ms: dict[Actor, list[float]] = {_new_sandbox(berth): [], _new_sandbox(berth): []}
        for box, files in zip(times_ms, (count, 1), strict=True):
            _exec(box, *_workspace("populate", "work", files))
            box.suspend(durable=True, timeout_s=_COPY_TIMEOUT_S)
        for box in turns(list(times_ms), rounds):
            berth.await_packing()
            changes = int(_exec(box, "sh", "-c", "echo changed >>work/0/0; grep -c changed work/0/0"))
            if changes != len(times_ms[box]) + 1:
                raise Failure(f"A change to a file of {box.name} was lost.")
            settle(0.4)
            times_ms[box].append(milliseconds(box.suspend))
            box.suspend(durable=True)
    ours, theirs = map(median, times_ms.values())
    what = f"Suspend after changing one of {count:,} files, p50"
    return [Row(what, "that of an empty sandbox", ours, theirs, "ms", AtMost(2))]


def measure_build(quick: bool) -> list[Row]:
    require_gvisor()
    with berth_up() as berth, bare_runsc(root_in_memory=True) as bare:
        box = _new_sandbox(berth)
        box.keep_awake(3600)
        bare.prepare(["builder"])
        sides: dict[str, tuple[Callable[..., str], str]] = {
            **{where: (partial(_exec, box), folder) for where, folder in PLACES.items()},
            "in memory": (bare.launch("builder").execute, "/opt/work"),
        }
        for execute, folder in sides.values():
            execute(*_workspace("pack", folder))
        builds: dict[str, list[Json]] = defaultdict(list)
        for side in turns(list(sides), 1 if quick else 3):
            execute, folder = sides[side]
            builds[side].append(json.loads(execute(*_workspace("build", folder))))
    if len(counts := {build["modules"] for each in builds.values() for build in each}) != 1:
        raise Failure(f"The builds made different numbers of modules: {sorted(counts)}.")
    for side, each in builds.items():
        steps = (f"{step} {median(build['times_s'][step] for build in each):.2f} s" for step in each[0]["times_s"])
        say(f"  {side}: {each[0]['modules']:,} modules; {', '.join(steps)}")
    whole_s = {side: median(sum(build["times_s"].values()) for build in each) for side, each in builds.items()}
    against, baseline_s = "runsc with its files in memory", whole_s["in memory"]
    return [
        Row(f"Unpack and build in a sandbox, {where}, p50", against, whole_s[where], baseline_s, "s", AtMost(1.5))
        for where in PLACES
    ]


def _new_sandbox(berth: Cluster) -> Actor:
    box = berth.client.actors.create()
    if box.exec(["mountpoint", "-q", "."]).exit_code:
        raise Failure("The built-in template's working folder is no volume.")
    return box


def _workspace(verb: str, folder: str, *numbers: int) -> list[str]:
    return ["python3", "-c", _WORKSPACE, verb, folder, *map(str, numbers)]


def _exec(box: Actor, *command: str) -> str:
    return box.exec(command, check=True).stdout
