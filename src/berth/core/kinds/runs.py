"""One version of a stream: its places, what fills them, and how it differs from another."""

import msgspec
from msgspec.structs import replace

from berth.core.kinds.base import Blueprint, Place
from berth.core.records import SLOTS_PER_STAGE, Attempt, Resolved, Run, StreamRecord
from berth.core.state import Cluster
from berth.model.api.streams import MAX_STAGES, parameter_variable
from berth.model.attempts import WorkerLaunch
from berth.model.errors import Invalid, NotFound
from berth.model.names import Key, suggestion
from berth.model.spec.specs import Stage, StreamSpec
from berth.model.spec.tasks import Probe


def places(run: Run, stage: Stage) -> list[Place]:
    position = next(at for at, each in enumerate(run.spec.stages) if each.name == stage.name)
    first = (run.lane * MAX_STAGES + position) * SLOTS_PER_STAGE
    return [Place(first + index, run.generation) for index in range(run.sizes[stage.name])]


def all_places(run: Run) -> list[Place]:
    return [place for stage in run.spec.stages for place in places(run, stage)]


def lane_of(slot: int) -> int:
    return slot // (MAX_STAGES * SLOTS_PER_STAGE)


def is_done(stream: StreamRecord, place: Place) -> bool:
    return place.slot in stream.slots and stream.slots[place.slot].done


def unfinished(stream: StreamRecord, run: Run) -> set[Place]:
    return {place for place in all_places(run) if not is_done(stream, place)}


def running(cluster: Cluster, stream: StreamRecord, run: Run) -> dict[Place, Attempt]:
    """Its workers that have started, and are not being stopped."""
    return {Place.of(each): each for each in cluster.live(stream) if each.ready and each.generation == run.generation}


def is_whole(cluster: Cluster, stream: StreamRecord, run: Run) -> bool:
    return unfinished(stream, run) <= running(cluster, stream, run).keys()


def stage_named(key: Key, spec: StreamSpec, name: str | None) -> Stage:
    """The name may be left out if there is only one."""
    stages = {stage.name: stage for stage in spec.stages}
    if name is None and len(stages) > 1:
        raise Invalid(f"{key} has several stages. Name one of: {', '.join(stages)}.")
    if name is not None and name.lower() not in stages:
        raise NotFound(f'{key} has no stage "{name[:80]}". {suggestion(name, list(stages))}')
    return spec.stages[0] if name is None else stages[name.lower()]


def runs_alike(one: StreamSpec, other: StreamSpec) -> bool:
    """Whether the workers of one are as good as the other's, given the same Configs and Secrets."""

    def essence(spec: StreamSpec) -> object:
        stages = [replace(stage, workers=1, autoscale=None, spread_by=None) for stage in spec.stages]
        standing = spec.queue, spec.priority, spec.priority_class
        return stages, spec.parameters, spec.node_selector, spec.tolerations, standing

    return essence(one) == essence(other)


def sizes_for(spec: StreamSpec, before: Run | None) -> dict[str, int]:
    """A stage keeps the size that autoscaling has found for it, unless the user has just named another."""
    earlier = {stage.name: stage for stage in before.spec.stages} if before else {}

    def size(stage: Stage) -> int:
        if before and stage.autoscale and stage.name in earlier and earlier[stage.name].workers == stage.workers:
            return min(max(before.sizes[stage.name], stage.autoscale.min), stage.autoscale.max)
        return stage.workers

    return {stage.name: size(stage) for stage in spec.stages}


def forgive_absent(stream: StreamRecord) -> None:
    """A place that no run has any more starts with a clean account if one has it again."""
    present = {place.slot for run in stream.runs for place in all_places(run)}
    for index, slot in stream.slots.items():
        if index not in present:
            slot.start_over()


def blueprints(stream: StreamRecord, run: Run) -> dict[Place, Blueprint]:
    found: dict[Place, Blueprint] = {}
    for stage, resolved in zip(run.spec.stages, run.resolved, strict=True):
        wanted = (place for place in places(run, stage) if not is_done(stream, place))
        found |= dict.fromkeys(wanted, _blueprint(stream, run, stage, resolved))
    return found


def _blueprint(stream: StreamRecord, run: Run, stage: Stage, resolved: Resolved) -> Blueprint:
    spec, task, heartbeat = run.spec, resolved.task, stage.heartbeat
    told = {
        "BERTH_STREAM": stream.key.name,
        "BERTH_NAMESPACE": stream.key.namespace,
        "BERTH_GENERATION": str(run.generation),
        "BERTH_STAGE": stage.name,
        "BERTH_PARAMETERS": msgspec.json.encode(spec.parameters).decode(),
        **{parameter_variable(name): value for name, value in spec.parameters.items()},
    }
    ready = task.ready or (Probe(http=heartbeat.http, timeout=heartbeat.timeout) if heartbeat else None)
    return Blueprint(
        program=replace(resolved, task=replace(task, env=told | task.env, ready=ready)),
        recovery=spec.recovery,
        selector=spec.node_selector | stage.node_selector,
        tolerations=spec.tolerations + stage.tolerations,
        spread_by=stage.spread_by,
        alone_as=f"{stream.uid}/{run.generation}/{stage.name}" if stage.one_per_node else None,
        routed=stage is spec.stages[-1],
        worker=WorkerLaunch(stage=stage.name, heartbeat=heartbeat),
        withheld=run is not stream.serving,
        queue=spec.queue,
        priority=spec.priority,
        priority_class=spec.priority_class,
        group=stage.name,
    )
