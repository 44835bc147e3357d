"""What goes into the engine, as facts."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import ClassVar

from msgspec import Struct

from berth.core.state.cluster import Cluster
from berth.model.link.caches import CacheReport
from berth.model.link.messages import Artifact, Discarded, Heartbeat, NodeFrame, Reports, Usage, VolumesCopied
from berth.model.names import Key
from berth.model.spec.manifests import Manifest


class ServerResumed(Struct, frozen=True):
    """The server has started, or has woken from a pause of its own. No node is to blame for the silence."""


class ClockSet(Struct, frozen=True):
    """The time of day has been set. The core's own clock goes on as it was, so no lease or deadline moves."""

    offset_s: float
    """How far the time of day is now ahead of that clock."""


class TimePassed(Struct, frozen=True):
    pass


class Asked(Struct, frozen=True, kw_only=True):
    by: str | None = None
    """Who asked, for the record."""


class ApplyAsked(Asked, frozen=True):
    manifests: Sequence[Manifest]


class DeleteAsked(Asked, frozen=True):
    key: Key
    force: bool = False
    volumes: bool = False
    """Those that would outlive a workload go with it."""


class KindRequest(Asked, frozen=True):
    """A request that only one kind understands, such as a fork. That kind defines it, and what it does."""

    key: Key
    operation: ClassVar[Enum | None] = None
    """That of the `CompleteOperation` which answers it, if it takes time."""

    @property
    def needs(self) -> list[Key]:
        """The objects that must be in memory for it, if they exist."""
        return [self.key]

    def execute(self, cluster: Cluster) -> None:
        raise NotImplementedError


class ObjectsDue(Struct, frozen=True):
    """The store says that these dormant objects are due."""

    keys: list[Key]


class CordonAsked(Asked, frozen=True):
    node: Key
    cordoned: bool


class DrainAsked(Asked, frozen=True):
    node: Key


class ConfirmAsked(Asked, frozen=True):
    """Put a restored database in force."""

    strays: Mapping[str, Sequence[Artifact]]
    """By holder, the files that it does not know."""


class SnapshotCopied(Struct, frozen=True):
    snapshot: str


class CacheReported(Struct, frozen=True):
    node: str
    report: CacheReport


class StoreDiscarded(Struct, frozen=True):
    artifacts: list[Artifact]


class FrameArrived(Struct, frozen=True):
    connection: int
    frame: NodeFrame


ROUTINE = (Reports, Usage, Discarded, VolumesCopied, Heartbeat)
"""Nearly all that nodes send. These need nothing from the store, and no plan before the next is read."""


class FramesArrived(Struct, frozen=True):
    """Several routine ones, in the order of their arrival."""

    frames: list[FrameArrived]


class LinkClosed(Struct, frozen=True):
    connection: int


UserInput = ApplyAsked | DeleteAsked | KindRequest | CordonAsked | DrainAsked | ConfirmAsked
NodeInput = FrameArrived | FramesArrived | LinkClosed | CacheReported
StoreInput = ObjectsDue | SnapshotCopied | StoreDiscarded
Input = ServerResumed | ClockSet | TimePassed | UserInput | NodeInput | StoreInput
