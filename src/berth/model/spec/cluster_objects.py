"""The manifests that run nothing, and that the core itself reads: the scheduler's inputs, and tasks' data."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, field

from berth.model.spec.fields import Data, Labels, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest


class DataSpec(Spec, frozen=True, kw_only=True):
    data: Data = {}
    """Keys and their text, required in a Secret. A key is 1 to 253 letters, digits, `.`, `-` or `_`."""


class Config(Manifest, frozen=True, kw_only=True):
    spec: DataSpec


class Secret(Manifest, frozen=True, kw_only=True):
    """The server encrypts each value as it arrives, so only ciphertext is stored."""

    spec: DataSpec
    confidential = True

    @property
    def shown_spec(self) -> object:
        return {"keys": list(self.spec.data)}


class ImageSpec(Spec, frozen=True, kw_only=True):
    """It has no fields: `berth build` and `berth actor save` make an Image, and its status describes it."""


class Image(Manifest, frozen=True, kw_only=True):
    spec: ImageSpec = ImageSpec()


class VolumeSpec(Spec, frozen=True, kw_only=True):
    size: str
    """A quantity of bytes. It can be raised, but not lowered."""
    sparse: bool = False
    """It takes room on its node only as it fills, so a full node can fail a write. This cannot be changed."""


class Volume(Manifest, frozen=True, kw_only=True):
    spec: VolumeSpec


class WorkerPoolSpec(Spec, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    """How many of the pool's actors can be awake. By default it follows from the nodes' memory."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()


class WorkerPool(Manifest, frozen=True, kw_only=True):
    spec: WorkerPoolSpec = field(default_factory=WorkerPoolSpec)


class Limits(Spec, frozen=True, kw_only=True):
    """A queue's quota of one resource, in quantities. The two limits need a `parent`, and are unlimited by default."""

    nominal: str = "0"
    """What the queue owns."""
    borrowing_limit: str | None = None
    """How far above `nominal` the queue may go."""
    lending_limit: str | None = None
    """How much of `nominal` other queues may borrow."""


class FlavorQuota(Spec, frozen=True, kw_only=True):
    flavor: Name | None = None
    """The Flavor that this quota is for. It may be left out."""
    resources: dict[str, Limits]
    """`tasks` limits the number of tasks, and `cpupool/NAME` the use of a CPU pool."""


class Preemption(Spec, frozen=True, kw_only=True):
    """Which running work this queue's pending work may evict."""

    within_queue: Literal["never", "lowerPriority", "lowerOrNewerEqualPriority"] = "never"
    """Which work it may evict in this queue."""
    reclaim: Literal["never", "lowerPriority", "any", "fairShare"] = "never"
    """Which work it may evict in the queues of its tree that are borrowing."""


class QueueSpec(Spec, frozen=True, kw_only=True):
    parent: Name | None = None
    """Queues of one tree lend each other their idle quota. A parent need not be applied."""
    order: Literal["bestEffort", "strict"] = "bestEffort"
    """With `strict`, work that does not fit blocks all work behind it."""
    quota: tuple[FlavorQuota, ...] = ()
    """One entry for each flavor, tried in order. There can be 64 flavors and 64 resources."""
    preemption: Preemption = Preemption()
    weight: str = "1"
    """The queue's weight in fair sharing: a decimal number, zero or more."""
    namespaces: tuple[Name, ...] | None = None
    """The namespaces that may submit work. What they run with no queue is charged here too. The default is any,
    unless a Quota names this queue."""
    stop: Literal["none", "hold", "drain"] = "none"
    """`hold` admits nothing new, and `drain` also evicts what runs."""


class Queue(Manifest, frozen=True, kw_only=True):
    spec: QueueSpec = field(default_factory=QueueSpec)


class QueueAliasSpec(Spec, frozen=True, kw_only=True):
    queue: Name
    """The Queue that this alias stands for in its namespace."""


class QueueAlias(Manifest, frozen=True, kw_only=True):
    spec: QueueAliasSpec


class QuotaSpec(Spec, frozen=True, kw_only=True):
    """What a namespace is allowed. Only an admin of all namespaces may write it. If there are several, all hold."""

    queue: Name | None = None
    """The Queue that its work is charged to, unless that names another which lists the namespace."""
    actors: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    """How many actors it may have, awake or asleep."""
    storage: str | None = None
    """A quantity of bytes, for its snapshots, volumes, built images, uploads and logs."""
    network: Literal["open", "closed"] = "open"
    """`closed` denies its sandboxes every outbound connection, whatever their rules, and those that run too."""
    private_networks: Annotated[tuple[str, ...], Meta(title="private networks")] = ()
    """The CIDRs of the private ranges that its sandboxes' `outbound` rules may list. No other private address opens.
    Those of several Quotas add up."""
    hosts: Annotated[tuple[str, ...], Meta(max_length=100)] = ()
    """Up to 100 hosts that only its Routes may have, whatever their second label. `*.DOMAIN` is all below a domain."""


class Quota(Manifest, frozen=True, kw_only=True):
    spec: QuotaSpec = field(default_factory=QuotaSpec)


class PriorityClassSpec(Spec, frozen=True, kw_only=True):
    value: Priority
    """The priority of the workloads that name this class."""


class PriorityClass(Manifest, frozen=True, kw_only=True):
    spec: PriorityClassSpec


class FlavorSpec(Spec, frozen=True, kw_only=True):
    node_labels: Labels = {}
    """The labels that its nodes have."""
    taints: Labels = {}
    """Work must tolerate these to get the flavor."""
    tolerations: Tolerations = ()
    """These are added to the work that gets the flavor."""
    topology: Name | None = None
    """The Topology of its nodes."""


class Flavor(Manifest, frozen=True, kw_only=True):
    spec: FlavorSpec = field(default_factory=FlavorSpec)


class TopologySpec(Spec, frozen=True, kw_only=True):
    levels: tuple[str, ...]
    """1 to 16 distinct node labels, widest first. `kubernetes.io/hostname` can only be the last."""


class Topology(Manifest, frozen=True, kw_only=True):
    spec: TopologySpec


class CpuPoolType(StrEnum):
    EXCLUSIVE = "exclusive"
    SHARED = "shared"
    DEFAULT = "default"


class CpuPool(Spec, frozen=True, kw_only=True):
    type: CpuPoolType
    cpus: Annotated[str, Meta(title="CPU list")]
    """A Linux CPU list, such as `2-5,8`."""
    policy: Literal["singleThreaded", "multiThreaded"] = "singleThreaded"
    """For an exclusive pool: whether a task gets one thread of each core, with the others idle, or all of them."""


class CpuPoolsSpec(Spec, frozen=True, kw_only=True):
    node_selector: Labels = {}
    pools: dict[str, CpuPool]
    """1 to 64 pools by lower-case name. At most one is shared and one the default, and no CPU is in two."""


class CpuPools(Manifest, frozen=True, kw_only=True):
    spec: CpuPoolsSpec
