"""A Stream as users write it."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from berth.model.errors import FieldPath, Invalid, NotFound
from berth.model.names import Key, suggestion
from berth.model.spec.fields import Duration, Labels, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Heartbeat, Recovery

Workers = Annotated[int, Meta(ge=1, le=1000)]


class ScalingRule(Spec, frozen=True, kw_only=True):
    """Thresholds, as decimal numbers, for the mean over a stage's workers."""

    metric: Literal["cpu", "memory", "rate", "dropRate", "custom"]
    """`rate` is in events a second. The others but `custom` are per cent: of the request, or of the events."""
    name: str | None = None
    """Of a `custom` metric."""
    above: str | None = None
    below: str | None = None
    count: Annotated[int, Meta(ge=1, le=1000)] = 3
    of: Annotated[int, Meta(ge=1, le=1000)] = 5
    """It fires when `count` of the last `of` readings are past a threshold."""


class Autoscale(Spec, frozen=True, kw_only=True):
    min: Workers = 1
    max: Workers
    step_up: Workers = 1
    step_down: Workers = 1
    every: Duration = "5s"
    cool_down: Duration = "1m"
    rules: tuple[ScalingRule, ...]
    """Any one adds workers. To remove some, all that have `below` must agree."""


class Stage(Spec, frozen=True, kw_only=True):
    """Its selector and tolerations add to the stream's."""

    name: Name
    workers: Workers = 1
    task: TaskSpec
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    one_per_node: bool = False
    spread_by: str | None = None
    heartbeat: Heartbeat | None = None
    autoscale: Autoscale | None = None


class Pace(Spec, frozen=True, kw_only=True):
    workers: str = "25%"
    """A number, or a share of the stream's, which is rounded up."""
    every: Duration = "2s"


class StreamSpec(Spec, frozen=True, kw_only=True):
    stages: tuple[Stage, ...]
    """The router sends the stream's requests to the last."""
    parameters: dict[str, str] = {}
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    queue: Name | None = None
    priority: Priority = 0
    priority_class: Name | None = None
    recovery: Recovery = Recovery()
    drain: Pace = Pace()
    """How fast workers leave a node that is drained."""
    schedule: str | None = None
    """Five cron fields. It then runs from each tick until it ends."""
    time_zone: str = "UTC"
    overlap: Literal["skip", "replace"] = "skip"
    time_limit: Duration | None = None
    end_when_unwatched: Duration | None = None
    """It ends when it has had no subscriber for this long."""


class Stream(Manifest, frozen=True, kw_only=True):
    spec: StreamSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "stages", index, "task"): stage.task for index, stage in enumerate(self.spec.stages)}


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
