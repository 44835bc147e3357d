"""Manifests: what a user asks for. `berth.formats` checks them, so the rest of Berth can trust them."""

from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from berth.model.names import DEFAULT_NAMESPACE, DEFAULT_POOL, Key, Kind

API_VERSION = "berth/v1"
HOST_IMAGE = "host"
OWN_NETWORK = "--network=slirp4netns"
SHARED_MEMORY = "/dev/shm"
SCRATCH_STORE = ".berth-scratch"
"""In a plain process's working folder."""

# The titles tell the manifest reader which rule a text must follow, and name the type in the OpenAPI document.
Name = Annotated[str, Meta(title="name")]
Duration = Annotated[str, Meta(title="duration")]
DurationOrNever = Annotated[str, Meta(title="duration or never")]
Labels = Annotated[dict[str, str], Meta(title="labels")]
Resources = Annotated[dict[str, str], Meta(title="resources")]
Priority = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Members = Annotated[int, Meta(ge=1, le=10_000)]
Workers = Annotated[int, Meta(ge=1, le=1000)]
Port = Annotated[int, Meta(ge=1, le=65535)]
Tolerations = Annotated[tuple[str, ...], Meta(title="tolerations")]
"""Each is `key`, for a taint with any value, or `key=value`."""
Data = Annotated[dict[str, str], Meta(title="data")]


class Spec(Struct, frozen=True, kw_only=True, rename="camel"):
    """A part of a manifest."""


class RuntimeName(StrEnum):
    PROCESS = "process"
    GVISOR = "gvisor"
    PODMAN = "podman"


class Probe(Spec, frozen=True, kw_only=True):
    """Asks a task whether it is well, in exactly one of three ways."""

    http: str | None = None
    tcp: bool = False
    exec: tuple[str, ...] = ()
    every: Duration = "5s"
    """Once a service runs. Until then it is asked as often as is cheap."""
    timeout: Duration = "2s"
    failures: Annotated[int, Meta(ge=1, le=1000)] = 3
    """So many in a row make a service unready or, for `live`, end it."""


class PortMapping(Spec, frozen=True, kw_only=True):
    host: Port
    container: Port


class Mount(Spec, frozen=True, kw_only=True):
    host: str
    path: str
    read_only: bool = False


class ApiAccess(Spec, frozen=True, kw_only=True):
    """Asks for `BERTH_SERVER`, and a `BERTH_TOKEN` that is good in the workload's namespace while the attempt lives."""

    role: Literal["viewer", "editor"] = "viewer"


class Reference(Spec, frozen=True, kw_only=True):
    """One value of a Config or of a Secret in the workload's namespace."""

    config: Name | None = None
    secret: Name | None = None
    key: str


class Outbound(Spec, frozen=True, kw_only=True):
    """What a sandbox may call. Never another sandbox, a node, the server or a link-local address."""

    allow: tuple[str, ...] = ()
    """CIDRs. A manifest may write the whole as `deny`, `allow` or a list of them."""
    dns: bool = True
    """Whether it may resolve names, if it may call anything."""


class Bounds(Spec, frozen=True, kw_only=True):
    """A task that passes one is stopped."""

    memory: str | None = None
    """By default `resources.memory`, which is what is set aside for it. More lets a node be overcommitted."""
    processes: Annotated[int, Meta(ge=4, le=1_000_000)] | None = None
    disk: str | None = None
    """A quantity of bytes, for all that it has written."""


class Process(Spec, frozen=True, kw_only=True):
    """One of a task's several programs, on a part of what the task has of one CPU pool."""

    command: tuple[str, ...]
    pool: Name
    cpus: str | None = None
    """A quantity. None is all that the task has of the pool."""


class Program(Spec, frozen=True, kw_only=True):
    """What a task's spec and its launch share. The manifest reader fills in `runtime`, and gVisor's `image`."""

    runtime: RuntimeName | None = None
    image: str | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    """They follow `command` or, without one, the image's entrypoint."""
    working_folder: str | None = None
    binary_files: dict[str, str] = {}
    """As `files`, in base64."""
    scratch: dict[str, str] = {}
    """By name, the paths of folders that begin empty, and that a task shares with those beside it that name them."""
    actor_file: str | None = None
    """A second path at which an actor finds its name."""
    resources: Resources = {}
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """A quantity of each pool, by its name in lower case. They take the place of `resources.cpu`."""
    numa: Literal["preferred", "strict"] = "preferred"
    """`strict` waits rather than have its exclusive cores span NUMA nodes."""
    processes: tuple[Process, ...] = ()
    """In place of `command`."""
    ready: Probe | None = None
    live: Probe | None = None
    stop_grace: Duration = "10s"
    user: str | None = None
    ports: tuple[PortMapping, ...] = ()
    mounts: tuple[Mount, ...] = ()
    podman_options: tuple[str, ...] = ()
    api: ApiAccess | None = None
    passive: bool = False
    """An actor with no program of its own, which only runs the commands that it is given."""
    outbound: Outbound = Outbound()
    limits: Bounds = Bounds()
    durable: str | None = None
    """A folder. An actor that has one keeps just that when it is suspended, and starts anew when it wakes."""

    @property
    def memory_limit(self) -> str | None:
        return self.limits.memory or self.resources.get("memory")

    @property
    def has_own_network(self) -> bool:
        """If so, its `PORT` is none of the node's."""
        return self.runtime is RuntimeName.GVISOR or OWN_NETWORK in self.podman_options

    @property
    def commands(self) -> tuple[tuple[str, ...], ...]:
        return tuple(process.command for process in self.processes) or ((*self.command, *self.args),)


class TaskSpec(Program, frozen=True, kw_only=True):
    """A task as a user writes it."""

    env: dict[str, str | Reference] = {}
    files: dict[str, str | Reference] = {}
    registry_secret: Name | None = None
    """A Secret with the keys `username` and `password`, for the image's registry."""
    init: tuple["CompanionSpec", ...] = ()
    """Each runs to its end, in order, before the task starts."""
    companions: tuple["CompanionSpec", ...] = ()
    """They run beside the task, and share its slot, its network and its fate."""

    @property
    def others(self) -> dict[tuple[str | int, ...], "CompanionSpec"]:
        """Its init programs and companions, by their paths in this spec."""
        lists = {"init": self.init, "companions": self.companions}
        return {(field, index): each for field, listed in lists.items() for index, each in enumerate(listed)}


class CompanionProgram(Spec, frozen=True, kw_only=True):
    """Its runtime, resources, limits, ports, probes and network rules are its task's, which hold for all together."""

    name: Name
    image: str | None = None
    """By default its task's."""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    working_folder: str | None = None
    user: str | None = None
    binary_files: dict[str, str] = {}
    scratch: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    sidecar: bool = False
    """It starts before the others, and a job does not wait for it to end."""
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """The part of its task's that it has to itself."""
    on_default_pool: bool = False
    """It stays off its task's CPU pools."""

    @property
    def pinned_apart(self) -> bool:
        return bool(self.cpu_pools) or self.on_default_pool


class CompanionSpec(CompanionProgram, frozen=True, kw_only=True):
    """A program that runs before its task or beside it, as a user writes it."""

    env: dict[str, str | Reference] = {}
    files: dict[str, str | Reference] = {}


class Companion(CompanionProgram, frozen=True, kw_only=True):
    """As a node runs it."""

    env: dict[str, str] = {}
    files: dict[str, str] = {}


_OF_ITS_ROLE = ("name", "sidecar", "cpu_pools", "on_default_pool")
OWN_FIELDS = tuple(name for name in CompanionSpec.__struct_fields__ if name not in _OF_ITS_ROLE)
"""Those of a task's fields that each companion has for itself."""


class Task(Program, frozen=True, kw_only=True):
    """A task as a node runs it: every reference has been followed."""

    env: dict[str, str] = {}
    files: dict[str, str] = {}
    init: tuple[Companion, ...] = ()
    companions: tuple[Companion, ...] = ()
    private_env: tuple[str, ...] = ()
    """The variables that its manifest names, if it has companions. Any others are Berth's, and are for them all."""

    @property
    def others(self) -> tuple[Companion, ...]:
        return (*self.init, *self.companions)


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


class ActorTemplateSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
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

    http: str = "/berth/heartbeat"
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


class Metadata(Spec, frozen=True, kw_only=True):
    name: Name
    namespace: Name = DEFAULT_NAMESPACE
    labels: Labels = {}


class Document(Spec, frozen=True, kw_only=True, tag_field="kind", tag=True):
    api_version: Literal["berth/v1"] = "berth/v1"
    metadata: Metadata
    spec: Spec

    @property
    def kind(self) -> Kind:
        return Kind(type(self).__name__)

    @property
    def key(self) -> Key:
        return _key(type(self).__name__, self.metadata.name, self.metadata.namespace)


@lru_cache(maxsize=4096)
def _key(kind: str, name: str, namespace: str) -> Key:
    """A step of the server asks for the same few keys dozens of times."""
    return Key.of(Kind(kind), name, namespace)


class WorkerPool(Document, frozen=True, kw_only=True):
    spec: WorkerPoolSpec = field(default_factory=WorkerPoolSpec)


class ActorTemplate(Document, frozen=True, kw_only=True):
    spec: ActorTemplateSpec


class Actor(Document, frozen=True, kw_only=True):
    spec: ActorSpec


class Job(Document, frozen=True, kw_only=True):
    spec: JobSpec


class Service(Document, frozen=True, kw_only=True):
    spec: ServiceSpec


class Config(Document, frozen=True, kw_only=True):
    spec: DataSpec


class Secret(Document, frozen=True, kw_only=True):
    """The server seals each value as it arrives, so the core and the store hold only ciphertext."""

    spec: DataSpec


class CronJob(Document, frozen=True, kw_only=True):
    spec: CronJobSpec


class Stream(Document, frozen=True, kw_only=True):
    spec: StreamSpec


class Queue(Document, frozen=True, kw_only=True):
    spec: QueueSpec = field(default_factory=QueueSpec)


class QueueAlias(Document, frozen=True, kw_only=True):
    spec: QueueAliasSpec


class PriorityClass(Document, frozen=True, kw_only=True):
    spec: PriorityClassSpec


class Flavor(Document, frozen=True, kw_only=True):
    spec: FlavorSpec = field(default_factory=FlavorSpec)


class Topology(Document, frozen=True, kw_only=True):
    spec: TopologySpec


class CpuPools(Document, frozen=True, kw_only=True):
    spec: CpuPoolsSpec


class Node(Document, frozen=True, kw_only=True):
    """A node on paper, for `berth plan`. Real ones join by themselves, so this is no `Manifest`."""

    spec: NodeSpec


Setting = WorkerPool | CpuPools | Topology | Flavor | Queue | QueueAlias | PriorityClass | Config | Secret
Manifest = Setting | ActorTemplate | Actor | Job | CronJob | Service | Stream


def tasks_in(manifest: Document) -> dict[tuple[str | int, ...], TaskSpec]:
    """Every task that a manifest would run, by its path."""
    match manifest:
        case ActorTemplate() | Service():
            return {("spec", "task"): manifest.spec.task}
        case Job():
            return {("spec", *path): task for path, task in manifest.spec.tasks.items()}
        case CronJob():
            return {("spec", "job", *path): task for path, task in manifest.spec.job.tasks.items()}
        case Stream():
            return {("spec", "stages", index, "task"): stage.task for index, stage in enumerate(manifest.spec.stages)}
    return {}
