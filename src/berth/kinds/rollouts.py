"""What services and streams share: revisions of a spec, and the states of a rollout from one to the next."""

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from berth.core.policy.base import Notes
from berth.core.records.objects import Workload
from berth.model.api.status import Reason
from berth.model.attempts import Ending

MAX_REVISIONS = 10


class Revision(Struct, kw_only=True):
    """A spec that the workload can go back to. Each kind adds the spec itself."""

    generation: int
    created_at: float
    proven: bool = False
    """It has once been ready."""


class Rollout(Enum):
    """Each kind's record derives it from its stored fields."""

    STEADY = auto()
    """One revision is to run."""
    ROLLING = auto()
    """The newest revision starts, while the last that worked keeps serving."""
    STALLED = auto()
    """The newest has spent its budget of failures, and the last that worked serves until the next apply."""
    OVER = auto()
    """No revision is to run: it has failed or ended, or waits for its schedule."""


TRANSITIONS = {
    Rollout.STEADY: {Rollout.ROLLING, Rollout.OVER},
    Rollout.ROLLING: {Rollout.STEADY, Rollout.STALLED, Rollout.OVER},
    Rollout.STALLED: {Rollout.ROLLING, Rollout.STEADY, Rollout.OVER},
    Rollout.OVER: {Rollout.STEADY, Rollout.ROLLING},
}


def stall(workload: Workload, failure: Ending) -> Ending:
    words = f"Generation {workload.generation} has failed, and the version before it keeps serving."
    return replace(failure, message=f"{words} {failure.message}")


def explain(rollout: Rollout, target: str) -> Notes:
    advice = f"Run `berth rollout undo {target}` to go back, or apply a mended spec."
    return Notes(advice=advice if rollout is Rollout.STALLED else None)


def updating(workload: Workload, cause: Ending | None, on_room: str) -> Ending:
    """Why a rollout is not over. `on_room` says why it takes more room than the spec asks for."""
    if cause and cause.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA):
        return replace(cause, message=f"{cause.message} {on_room}")
    return cause or Ending(Reason.UPDATING, f"It is moving to generation {workload.generation}.")
