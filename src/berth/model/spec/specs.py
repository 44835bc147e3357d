"""The `spec` of each kind. `berth.formats` checks them, so the rest of Berth can trust them."""

# msgspec gives each instance its own copy of an empty default.
# ruff: noqa: RUF012

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta

from berth.model.names import DEFAULT_POOL, HEARTBEAT_PATH
from berth.model.spec.fields import (
    Data,
    Duration,
    DurationOrNever,
    Labels,
    Members,
    Name,
    Port,
    Priority,
    Spec,
    Tolerations,
    Workers,
)
from berth.model.spec.tasks import Outbound, RuntimeName, TaskSpec

DEFAULT_WARM, MAX_WARM = 2, 64


class Recovery(Spec, frozen=True, kw_only=True):
    accept_timeout: Duration = "30s"
    start_timeout: Duration = "2m"
    max_failures: Annotated[int, Meta(ge=1, le=1000)] = 5
    resubmit: bool = True


class Idle(Spec, frozen=True, kw_only=True):
    freeze_after: DurationOrNever = "10s"
    suspend_after: DurationOrNever = "5m"


class WorkerPoolSpec(Spec, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    """None sizes the pool from its nodes' memory."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()


class Access(StrEnum):
    """Whether the router demands an actor's token."""

    AUTO = "auto"
    """If it listens off loopback."""
    TOKEN = "token"
    PUBLIC = "public"


class Start(StrEnum):
    """How a new actor's program comes to run."""

    BOOT = "boot"
    """It is started for that actor alone."""
    CLONE = "clone"
    """It is restored from the template's golden snapshot, and shares its random state with every other clone."""


class ActorTemplateSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
    start: Start = Start.BOOT
    warm: Annotated[int, Meta(ge=0, le=MAX_WARM)] | None = None
    """How many started instances a node keeps for new actors, while the template is in use."""
    pool: Name = DEFAULT_POOL
    idle: Idle = Idle()
    access: Access = Access.AUTO
    lifetime: DurationOrNever = "never"
    """An actor is deleted this long after it was created."""
    delete_after_idle: DurationOrNever = "never"
    """Or when it has been suspended this long."""
    queue: Name | None = None
    priority: Priority = 0
    priority_class: Name | None = None
    recovery: Recovery = Recovery()

    @property
    def has_golden_snapshot(self) -> bool:
        """A passive task has no program whose state its clones could share, and a restore is quicker than a boot."""
        return self.start is Start.CLONE or (self.task.passive and not self.task.others)

    @property
    def warm_instances(self) -> int:
        """A task with CPU pools must have its cores before its first step, and they come with its attempt."""
        if self.task.runtime is not RuntimeName.GVISOR or self.task.cpu_pools:
            return 0
        return DEFAULT_WARM if self.warm is None else self.warm


class ActorSpec(Spec, frozen=True, kw_only=True):
    template: Name
    recovery: Recovery | None = None
    access: Access | None = None
    outbound: Outbound | None = None
    lifetime: DurationOrNever | None = None
    delete_after_idle: DurationOrNever | None = None
    """For each of these, None takes the template's. A change to the first three counts from its next wake."""


class Condition(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


Dependencies = Annotated[dict[str, Condition], Meta(title="dependencies")]


class Restart(StrEnum):
    ALWAYS = "always"
    ON_FAILURE = "onFailure"
    NEVER = "never"

    def applies(self, *, failed: bool) -> bool:
        return self is Restart.ALWAYS or (self is Restart.ON_FAILURE and failed)


class Update(StrEnum):
    REPLACE = "replace"
    ROLLING = "rolling"


class ServiceSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
    replicas: Annotated[int, Meta(ge=0, le=1000)] = 1
    node: Name | None = None
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    spread_by: str | None = None
    """A node label. Replicas are spread over its values first, and over nodes in any case."""
    restart: Restart = Restart.ALWAYS
    depends_on: Dependencies = {}
    update: Update = Update.REPLACE
    tcp_port: Port | None = None
    """A port at which every router passes plain TCP to a ready replica."""
    queue: Name | None = None
    priority: Priority = 0
    priority_class: Name | None = None
    recovery: Recovery = Recovery()


class DataSpec(Spec, frozen=True, kw_only=True):
    data: Data = {}


class Slices(Spec, frozen=True, kw_only=True):
    """Each run of `size` members sits in one domain of the level `label`."""

    size: Members
    label: str


class Closeness(Spec, frozen=True, kw_only=True):
    """How close together members must be. At most one of the first three is set."""

    required: str | None = None
    preferred: str | None = None
    unconstrained: bool = False
    slices: Slices | None = None


class Group(Spec, frozen=True, kw_only=True):
    """Members with a task of their own. Its selector and tolerations add to the job's."""

    name: Name
    task: TaskSpec
    count: Members = 1
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None


class JobSpec(Spec, frozen=True, kw_only=True):
    """It has either `task` or `groups`. `count`, `minCount` and `completions` go with `task`."""

    task: TaskSpec | None = None
    count: Members = 1
    min_count: Members | None = None
    completions: Members | None = None
    """Run this many indexes, `count` at a time."""
    groups: tuple[Group, ...] = ()
    queue: Name | None = None
    priority: Priority = 0
    priority_class: Name | None = None
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None
    depends_on: Dependencies = {}
    repair: Literal["members", "gang"] = "members"
    """What starts again when a member fails or is lost."""
    on_preemption: Literal["restart", "checkpoint"] = "restart"
    suspend: bool = False
    time_limit: Duration | None = None
    delete_after: Duration | None = None
    recovery: Recovery = Recovery()

    @property
    def all_groups(self) -> tuple[Group, ...]:
        return (Group(name="main", task=self.task, count=self.count),) if self.task else self.groups

    @property
    def tasks(self) -> dict[tuple[str | int, ...], TaskSpec]:
        """Each task, by its path in this spec."""
        if self.task:
            return {("task",): self.task}
        return {("groups", index, "task"): group.task for index, group in enumerate(self.groups)}


class CronJobSpec(Spec, frozen=True, kw_only=True):
    schedule: str
    """Five cron fields."""
    time_zone: str = "UTC"
    overlap: Literal["skip", "replace", "allow"] = "skip"
    suspend: bool = False
    keep: Annotated[int, Meta(ge=0, le=100)] = 3
    """How many finished jobs stay."""
    job: JobSpec


class Heartbeat(Spec, frozen=True, kw_only=True):
    """A worker's node asks it for one. The first makes it started, and the answer may carry its `Figures`."""

    http: str = HEARTBEAT_PATH
    every: Duration = "1s"
    timeout: Duration = "15s"
    """A worker that gives none for this long is hung."""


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


class Limits(Spec, frozen=True, kw_only=True):
    """Quantities of one resource. A limit that is not given is none."""

    nominal: str = "0"
    borrowing_limit: str | None = None
    lending_limit: str | None = None


class Quota(Spec, frozen=True, kw_only=True):
    flavor: Name | None = None
    resources: dict[str, Limits]


class Preemption(Spec, frozen=True, kw_only=True):
    """Whom this queue's waiting work may evict: in the queue itself, and in others of its tree that borrow."""

    within_queue: Literal["never", "lowerPriority", "lowerOrNewerEqualPriority"] = "never"
    reclaim: Literal["never", "lowerPriority", "any", "fairShare"] = "never"


class QueueSpec(Spec, frozen=True, kw_only=True):
    parent: Name | None = None
    """It need not be applied: a parent exists, with no quota of its own, by being named."""
    order: Literal["bestEffort", "strict"] = "bestEffort"
    quota: tuple[Quota, ...] = ()
    preemption: Preemption = Preemption()
    weight: str = "1"
    """A decimal number, zero or more."""
    namespaces: tuple[Name, ...] | None = None
    """None lets all submit."""
    stop: Literal["none", "hold", "drain"] = "none"


class QueueAliasSpec(Spec, frozen=True, kw_only=True):
    queue: Name
    """Where work of this namespace goes that names the alias as its queue."""


class PriorityClassSpec(Spec, frozen=True, kw_only=True):
    value: Priority
    """It takes the place of `priority` in the workloads that name the class."""


class FlavorSpec(Spec, frozen=True, kw_only=True):
    node_labels: Labels = {}
    taints: Labels = {}
    """Work must tolerate these to get the flavor."""
    tolerations: Tolerations = ()
    """Added to the work that gets it."""
    topology: Name | None = None


class TopologySpec(Spec, frozen=True, kw_only=True):
    levels: tuple[str, ...]
    """Node labels, widest first."""


class CpuPoolType(StrEnum):
    EXCLUSIVE = "exclusive"
    SHARED = "shared"
    DEFAULT = "default"


class CpuPool(Spec, frozen=True, kw_only=True):
    type: CpuPoolType
    cpus: Annotated[str, Meta(title="CPU list")]
    policy: Literal["singleThreaded", "multiThreaded"] = "singleThreaded"
    """Of an exclusive pool: whether a task gets one thread of each core, with the others left idle, or all."""


class CpuPoolsSpec(Spec, frozen=True, kw_only=True):
    node_selector: Labels = {}
    pools: dict[str, CpuPool]
    """By their names, in lower case."""


class NodeSpec(Spec, frozen=True, kw_only=True):
    capacity: Annotated[dict[str, str], Meta(title="capacity")] = {}
    ready: bool = True
    taints: Labels = {}
