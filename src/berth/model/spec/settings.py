"""The manifests that run nothing, and that the core itself reads: the scheduler's inputs, Configs and Secrets."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, field

from berth.model.spec.fields import Data, Labels, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest


class DataSpec(Spec, frozen=True, kw_only=True):
    data: Data = {}


class Config(Manifest, frozen=True, kw_only=True):
    spec: DataSpec


class Secret(Manifest, frozen=True, kw_only=True):
    """The server seals each value as it arrives, so the core and the store hold only ciphertext."""

    spec: DataSpec
    confidential = True

    @property
    def shown_spec(self) -> object:
        return {"keys": list(self.spec.data)}


class WorkerPoolSpec(Spec, frozen=True, kw_only=True):
    workers: Annotated[int, Meta(ge=0, le=100_000)] | None = None
    """None sizes the pool from its nodes' memory."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()


class WorkerPool(Manifest, frozen=True, kw_only=True):
    spec: WorkerPoolSpec = field(default_factory=WorkerPoolSpec)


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


class Queue(Manifest, frozen=True, kw_only=True):
    spec: QueueSpec = field(default_factory=QueueSpec)


class QueueAliasSpec(Spec, frozen=True, kw_only=True):
    queue: Name
    """Where work of this namespace goes that names the alias as its queue."""


class QueueAlias(Manifest, frozen=True, kw_only=True):
    spec: QueueAliasSpec


class PriorityClassSpec(Spec, frozen=True, kw_only=True):
    value: Priority
    """It takes the place of `priority` in the workloads that name the class."""


class PriorityClass(Manifest, frozen=True, kw_only=True):
    spec: PriorityClassSpec


class FlavorSpec(Spec, frozen=True, kw_only=True):
    node_labels: Labels = {}
    taints: Labels = {}
    """Work must tolerate these to get the flavor."""
    tolerations: Tolerations = ()
    """Added to the work that gets it."""
    topology: Name | None = None


class Flavor(Manifest, frozen=True, kw_only=True):
    spec: FlavorSpec = field(default_factory=FlavorSpec)


class TopologySpec(Spec, frozen=True, kw_only=True):
    levels: tuple[str, ...]
    """Node labels, widest first."""


class Topology(Manifest, frozen=True, kw_only=True):
    spec: TopologySpec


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


class CpuPools(Manifest, frozen=True, kw_only=True):
    spec: CpuPoolsSpec
