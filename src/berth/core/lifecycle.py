"""The life of an attempt, for every kind of workload, on the server and on the node.

An attempt is one try at filling one slot on one node. It moves forward through the table below: a restart, a resume
and a resubmit are each a new attempt, unless a node must restart a replica with the server out of reach. Only two
things lead back, and both exist so that work is not thrown away on a guess: a checkpoint that fails, and a lost node
that returns before anything has taken the attempt's place.

Nothing stays stuck, because each phase but RUNNING and LOST has a deadline, and EXPIRED leads out of each with
no help from the node. RUNNING is bounded by the node's lease. LOST holds up nothing but that node's own room.
"""

from enum import Enum, auto

from berth.model.api.status import Reason
from berth.model.attempts import Phase


class Cause(Enum):
    ACCEPTED = auto()
    BECAME_READY = auto()
    CHECKPOINT_ASKED = auto()
    CHECKPOINT_FAILED = auto()
    CHECKPOINTED = auto()
    STOP_ASKED = auto()
    EXITED = auto()
    EXPIRED = auto()
    CLEANED_UP = auto()
    NODE_LOST = auto()
    FOUND_STARTING = auto()
    FOUND_RUNNING = auto()
    NODE_REMOVED = auto()


TRANSITIONS: dict[Phase, dict[Cause, Phase]] = {
    Phase.ASSIGNED: {
        Cause.ACCEPTED: Phase.STARTING,
        Cause.STOP_ASKED: Phase.STOPPING,
        Cause.EXPIRED: Phase.LOST,
        Cause.NODE_LOST: Phase.LOST,
    },
    Phase.STARTING: {
        Cause.BECAME_READY: Phase.RUNNING,
        Cause.STOP_ASKED: Phase.STOPPING,
        Cause.EXITED: Phase.STOPPING,
        Cause.EXPIRED: Phase.STOPPING,
        Cause.NODE_LOST: Phase.LOST,
    },
    Phase.RUNNING: {
        Cause.CHECKPOINT_ASKED: Phase.CHECKPOINTING,
        Cause.STOP_ASKED: Phase.STOPPING,
        Cause.EXITED: Phase.STOPPING,
        Cause.NODE_LOST: Phase.LOST,
    },
    Phase.CHECKPOINTING: {
        Cause.CHECKPOINTED: Phase.STOPPING,
        Cause.CHECKPOINT_FAILED: Phase.RUNNING,
        Cause.STOP_ASKED: Phase.STOPPING,
        Cause.EXITED: Phase.STOPPING,
        Cause.EXPIRED: Phase.RUNNING,
        Cause.NODE_LOST: Phase.LOST,
    },
    Phase.STOPPING: {
        Cause.CLEANED_UP: Phase.ENDED,
        Cause.EXPIRED: Phase.LOST,
        Cause.NODE_LOST: Phase.LOST,
    },
    Phase.LOST: {
        Cause.CLEANED_UP: Phase.ENDED,
        Cause.FOUND_STARTING: Phase.STARTING,
        Cause.FOUND_RUNNING: Phase.RUNNING,
        Cause.NODE_REMOVED: Phase.ENDED,
    },
    Phase.ENDED: {},
}

SETTLED = frozenset({Phase.LOST, Phase.ENDED})
"""Over, as far as the workload is concerned: its slot and its worker are free."""


def allows(phase: Phase, cause: Cause) -> bool:
    return cause in TRANSITIONS[phase]


class Fault(Enum):
    """Whose fault an ending is, which decides what a retry costs."""

    NONE = auto()
    WORKLOAD = auto()
    """Spends the workload's small budget of failures."""
    PLATFORM = auto()
    """Spends nothing, and is retried elsewhere if possible."""


def fault_of(reason: Reason) -> Fault:
    match reason:
        case Reason.ACCEPT_TIMEOUT | Reason.HOST_ERROR | Reason.SNAPSHOT_UNAVAILABLE | Reason.NODE_LOST:
            return Fault.PLATFORM
        case Reason.VOLUME_LOST:
            return Fault.PLATFORM
        case Reason.COMPLETED | Reason.SUSPENDED | Reason.STOPPED | Reason.DRAINED | Reason.NODE_LEFT:
            return Fault.NONE
        case Reason.PREEMPTED | Reason.REQUEUED | Reason.RESUBMITTED | Reason.VOLUME_CHANGED:
            return Fault.NONE
        case Reason.RESTARTED:
            return Fault.NONE
        case _:
            return Fault.WORKLOAD
