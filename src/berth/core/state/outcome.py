"""What comes out of a step: rows and events to commit, effects to carry out, and observations for metrics."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct

from berth.core.records.objects import Row, RowId
from berth.model.api.status import Event, Reason
from berth.model.attempts import Ending, Phase
from berth.model.errors import BerthError
from berth.model.link.calls import FireAlarm
from berth.model.link.messages import Artifact, ServerFrame
from berth.model.names import Key, Kind


class Send(Struct, frozen=True):
    connection: int
    frame: ServerFrame


class HangUp(Struct, frozen=True):
    connection: int


class DiscardStored(Struct, frozen=True):
    """Delete the server's copies, and answer with `StoreDiscarded`."""

    artifacts: list[Artifact]


class CompleteOperation(Struct, frozen=True):
    """Answer whoever is waiting for this operation."""

    key: Key
    operation: Enum
    error: BerthError | None = None


class Fire(Struct, frozen=True):
    """Put this to a node, and tell the actor's kind what came of it."""

    key: Key
    node: str
    alarm: FireAlarm


Effect = Send | HangUp | DiscardStored | CompleteOperation | Fire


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
"""For metrics and logs. None is stored, or read by a decision."""


class Outcome(Struct):
    """What one step did. Nothing in it may be shown or carried out before `rows` and `events` are committed."""

    rows: dict[RowId, Row | None] = {}
    events: list[Event] = []
    effects: list[Effect] = []
    changed: dict[Key, None] = {}
    """The objects whose status may read differently now."""
    observations: list[Observation] = []
