"""What goes into the engine, as facts, and what comes out, as instructions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from berth.core.records import Row, RowId, Source
from berth.model.api.status import Event, Reason
from berth.model.attempts import Ending, Phase
from berth.model.errors import BerthError
from berth.model.link.caches import CacheReport
from berth.model.link.messages import Leftover, NodeFrame, ServerFrame
from berth.model.names import Key, Kind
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
class SuspendAsked(Asked):
    key: Key
    briefly: bool = field(default=False, kw_only=True)
    """Only its snapshot is wanted, so it wakes again."""


@dataclass(frozen=True)
class RollBackAsked(SuspendAsked):
    snapshot: str


@dataclass(frozen=True)
class ForkAsked(Asked):
    key: Key
    name: str
    snapshot: str | None = None
    """None is its latest."""


@dataclass(frozen=True)
class NameAsked(Asked):
    """Keep an actor's latest snapshot under this name."""

    key: Key
    name: str


@dataclass(frozen=True)
class UnnameAsked(Asked):
    key: Key
    name: str


@dataclass(frozen=True)
class KeepAwakeAsked(Asked):
    key: Key
    seconds: float


@dataclass(frozen=True)
class Lapsed:
    """The store says that these dormant objects are due."""

    keys: list[Key]


@dataclass(frozen=True)
class ResumeAsked(Asked):
    key: Key
    source: Source = Source.LATEST


@dataclass(frozen=True)
class ResubmitAsked(Asked):
    key: Key
    stage: str | None
    index: int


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

    strays: Mapping[str, Sequence[Leftover]]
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
    leftovers: list[Leftover]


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
    | SuspendAsked
    | ResumeAsked
    | ForkAsked
    | NameAsked
    | UnnameAsked
    | KeepAwakeAsked
    | Lapsed
    | ResubmitAsked
    | CordonAsked
    | DrainAsked
    | ConfirmAsked
    | SnapshotCopied
    | CacheReported
    | StoreDiscarded
    | FrameArrived
    | LinkClosed
)


@dataclass(frozen=True)
class Send:
    connection: int
    frame: ServerFrame


@dataclass(frozen=True)
class HangUp:
    connection: int


@dataclass(frozen=True)
class DiscardStored:
    """Delete the server's copies, and answer with `StoreDiscarded`."""

    leftovers: list[Leftover]


class Operation(Enum):
    SUSPEND = auto()
    RESUME = auto()


@dataclass(frozen=True)
class Conclude:
    """Answer whoever is waiting for this operation."""

    key: Key
    operation: Operation
    error: BerthError | None = None


Effect = Send | HangUp | DiscardStored | Conclude


class Moved(NamedTuple):
    """An attempt has entered a phase."""

    key: Key
    attempt: str
    node: str
    was: Phase | None
    phase: Phase
    lasted_s: float
    ending: Ending | None
    """Set if this move has settled it."""


class Resubmitted(NamedTuple):
    """An attempt has taken the place of one that was cut short."""

    kind: Kind
    cause: Reason


class Admitted(NamedTuple):
    """A job has been placed. Its queue is empty if it has none."""

    queue: str
    waited_s: float


Observation = Moved | Resubmitted | Admitted


@dataclass
class Outcome:
    """What one step did. Nothing in it may be shown or carried out before `rows` and `events` are committed."""

    rows: dict[RowId, Row | None] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    changed: dict[Key, None] = field(default_factory=dict)
    """The objects whose status may read differently now."""
    observations: list[Observation] = field(default_factory=list)
