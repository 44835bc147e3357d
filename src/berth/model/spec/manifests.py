"""Manifests: the documents that a user applies, one class for each kind, around its spec."""

from functools import lru_cache
from typing import Literal

from msgspec import field

from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.spec.fields import Labels, Name, Spec
from berth.model.spec.specs import (
    ActorSpec,
    ActorTemplateSpec,
    CpuPoolsSpec,
    CronJobSpec,
    DataSpec,
    FlavorSpec,
    JobSpec,
    NodeSpec,
    PriorityClassSpec,
    QueueAliasSpec,
    QueueSpec,
    ServiceSpec,
    StreamSpec,
    TopologySpec,
    WorkerPoolSpec,
)
from berth.model.spec.tasks import TaskSpec


class Metadata(Spec, frozen=True, kw_only=True):
    name: Name
    namespace: Name = DEFAULT_NAMESPACE
    labels: Labels = field(default_factory=dict)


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
