"""What comes out of a step: rows and events to commit, effects to carry out, and observations for metrics."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from berth.core.records.objects import Row, RowId
from berth.model.api.status import Event, Reason
from berth.model.attempts import Ending, Phase
from berth.model.errors import BerthError
from berth.model.link.messages import Artifact, ServerFrame
from berth.model.names import Key, Kind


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

    artifacts: list[Artifact]


@dataclass(frozen=True)
class CompleteOperation:
    """Answer whoever is waiting for this operation."""

    key: Key
    operation: Enum
    error: BerthError | None = None


Effect = Send | HangUp | DiscardStored | CompleteOperation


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
