"""A Stream as users write it."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from berth.model.directory import Listing
from berth.model.errors import FieldPath, Invalid, NotFound
from berth.model.guards import Access, Guard
from berth.model.names import Key, suggestion
from berth.model.spec.fields import Duration, Labels, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Heartbeat, Recovery

Workers = Annotated[int, Meta(ge=1, le=1000)]


class ScalingRule(Spec, frozen=True, kw_only=True):
    """Thresholds for the mean of one metric over a stage's workers."""

    metric: Literal["cpu", "memory", "rate", "dropRate", "custom"]
    """`cpu` and `memory` are per cent of the request, `dropRate` per cent of events, and `rate` events a second."""
    name: str | None = None
    """The name of a `custom` metric."""
    above: str | None = None
    """A decimal number above which workers are added. A rule needs `above`, `below` or both."""
    below: str | None = None
    """A smaller decimal number, below which workers are removed."""
    count: Annotated[int, Meta(ge=1, le=1000)] = 3
    of: Annotated[int, Meta(ge=1, le=1000)] = 5
    """The rule fires when `count` of the last `of` readings are past a threshold."""


class Autoscale(Spec, frozen=True, kw_only=True):
    """Adds `stepUp` or removes `stepDown` workers at a time, between `min` and `max`."""

    min: Workers = 1
    max: Workers
    step_up: Workers = 1
    step_down: Workers = 1
    every: Duration = "5s"
    """The time between readings, at least 100 ms."""
    cool_down: Duration = "1m"
    """The least time between changes."""
    rules: tuple[ScalingRule, ...]
    """1 to 16 rules. Any one can add workers. To remove some, all that have `below` must agree."""


class Stage(Spec, frozen=True, kw_only=True):
    """Workers that run one task. The node selector and tolerations add to the stream's, and cannot contradict them."""

    name: Name
    workers: Workers = 1
    """It must be within the bounds in `autoscale`."""
    task: TaskSpec
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    one_per_node: bool = False
    """Keeps the workers on different nodes."""
    spread_by: str | None = None
    """A node label, over whose values the workers are spread."""
    heartbeat: Heartbeat | None = None
    autoscale: Autoscale | None = None


class Pace(Spec, frozen=True, kw_only=True):
    """`workers` leave a drained node at a time, once in `every`."""

    workers: str = "25%"
    """A number, or a percentage of the stream's workers, which is rounded up."""
    every: Duration = "2s"


class StreamSpec(Spec, frozen=True, kw_only=True):
    stages: tuple[Stage, ...]
    """1 to 16 stages with distinct names in any letter case, and at most 1,000 workers in all, counting each
    `autoscale.max`. Requests go to the last stage."""
    parameters: dict[str, str] = {}
    """Up to 256 values for the workers, and 16 KiB in all. No two names may give the same variable."""
    access: Access = Access.AUTO
    """With `auto`, a request by `NAME.NAMESPACE` needs its token from the internet, or from off loopback if the
    namespace has a Route. With `token`, every request does."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    queue: Name | None = None
    """The Queue whose quota it uses. The default is its namespace's, if that has one."""
    priority: Priority = 0
    """Higher goes first. `priorityClass` can name a PriorityClass in its place."""
    priority_class: Name | None = None
    recovery: Recovery = Recovery()
    drain: Pace = Pace()
    schedule: str | None = None
    """As in a CronJob. The stream then runs from each scheduled time until it ends."""
    time_zone: str = "UTC"
    overlap: Literal["skip", "replace"] = "skip"
    """If the last run has not ended: skip this run, or replace that one."""
    time_limit: Duration | None = None
    """The stream succeeds once it has served this long."""
    end_when_unwatched: Duration | None = None
    """The stream succeeds once it has had no subscriber for this long."""


class Stream(Manifest, frozen=True, kw_only=True):
    spec: StreamSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "stages", index, "task"): stage.task for index, stage in enumerate(self.spec.stages)}

    @property
    def listing(self) -> Listing:
        return Listing(key=self.key, guard=Guard(self.spec.access), has_subscribers=True)

    def task_name(self, task_path: FieldPath) -> str:
        return self.spec.stages[int(task_path[2])].name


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
