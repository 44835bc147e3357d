"""What goes into the engine, as facts."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

from berth.core.state.cluster import Cluster
from berth.model.link.caches import CacheReport
from berth.model.link.messages import Artifact, NodeFrame
from berth.model.names import Key
from berth.model.spec.manifests import Manifest


@dataclass(frozen=True)
class ServerResumed:
    """The server has started, or has woken from a pause of its own. No node is to blame for the silence."""


@dataclass(frozen=True)
class ClockSet:
    """The time of day has been set. The core's own clock goes on as it was, so no lease or deadline moves."""

    offset_s: float
    """How far the time of day is now ahead of that clock."""


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class Asked:
    by: str | None = field(default=None, kw_only=True)
    """Who asked, for the record."""


@dataclass(frozen=True)
class ApplyAsked(Asked):
    manifests: Sequence[Manifest]


@dataclass(frozen=True)
class DeleteAsked(Asked):
    key: Key
    force: bool = False


@dataclass(frozen=True)
class Command(Asked, ABC):
    """A request that only one kind understands, such as a fork. That kind defines it, and what it does."""

    key: Key
    operation: ClassVar[Enum | None] = None
    """That of the `CompleteOperation` which answers it, if it takes time."""

    @property
    def needs(self) -> list[Key]:
        """The objects that must be in memory for it, if they exist."""
        return [self.key]

    @abstractmethod
    def execute(self, cluster: Cluster) -> None: ...


@dataclass(frozen=True)
class ObjectsDue:
    """The store says that these dormant objects are due."""

    keys: list[Key]


@dataclass(frozen=True)
class CordonAsked(Asked):
    node: Key
    cordoned: bool


@dataclass(frozen=True)
class DrainAsked(Asked):
    node: Key


@dataclass(frozen=True)
class ConfirmAsked(Asked):
    """Put a restored database in force."""

    strays: Mapping[str, Sequence[Artifact]]
    """By holder, the files that it does not know."""


@dataclass(frozen=True)
class SnapshotCopied:
    snapshot: str


@dataclass(frozen=True)
class CacheReported:
    node: str
    report: CacheReport


@dataclass(frozen=True)
class StoreDiscarded:
    artifacts: list[Artifact]


@dataclass(frozen=True)
class FrameArrived:
    connection: int
    frame: NodeFrame


@dataclass(frozen=True)
class LinkClosed:
    connection: int


Input = (
    ServerResumed
    | ClockSet
    | TimePassed
    | ApplyAsked
    | DeleteAsked
    | Command
    | ObjectsDue
    | CordonAsked
    | DrainAsked
    | ConfirmAsked
    | SnapshotCopied
    | CacheReported
    | StoreDiscarded
    | FrameArrived
    | LinkClosed
)
