"""What is stored of a job, and the states that follow from it. `handlers` moves it between them."""

from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct, field

from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef, Workload
from berth.kinds.job.spec import Job
from berth.model.attempts import Ending
from berth.model.quantities import seconds


class JobState(Enum):
    QUEUED = auto()
    """No member runs. It asks for all that it needs at once, in its queue, unless it is backing off."""
    RUNNING = auto()
    """It asks only for the members that are missing, inside the gang's domain and ahead of all other work."""
    INTERRUPTED = auto()
    """It was preempted or suspended, cannot be made whole, or did not become ready. All of it is stopping."""
    SUSPENDED = auto()
    SUCCEEDED = auto()
    FAILED = auto()


# A new spec starts a job over, from any state.
TRANSITIONS = {
    JobState.QUEUED: {JobState.RUNNING, JobState.SUSPENDED, JobState.FAILED},
    JobState.RUNNING: {JobState.QUEUED, JobState.INTERRUPTED, JobState.SUCCEEDED, JobState.FAILED},
    JobState.INTERRUPTED: {JobState.QUEUED, JobState.SUSPENDED, JobState.SUCCEEDED, JobState.FAILED},
    JobState.SUSPENDED: {JobState.QUEUED},
    JobState.SUCCEEDED: set(),
    JobState.FAILED: set(),
}


class Admission(Struct, kw_only=True, omit_defaults=True):
    """What was settled when a job's members last started together."""

    at: float
    domains: dict[int, tuple[str, tuple[tuple[str, str], ...]]] = field(name="seats")
    """For each member, the flavor and the node labels that its replacement must have."""
    leader_node: str
    leader_host: str
    leader_port: int
    ready: bool = False
    broken_at: float | None = None
    """Since when a member has been due, and missing."""


class JobRecord(Workload, kw_only=True, tag="JobRecord"):
    manifest: Job
    size: int | None = None
    """With `minCount`: how many members it was admitted with."""
    admission: Admission | None = None
    interruption: Ending | None = None
    """Why all of it is stopping, to be queued again."""
    requeues: int = 0
    retry_at: float = 0
    evictions: int = 0
    last_eviction: str | None = None
    ran_s: float = 0
    running_since: float | None = None
    finished_at: float | None = None
    schedule: str | None = None
    """The uid of the CronJob that made it."""

    def state(self, members: Sequence[Attempt]) -> JobState:
        """`members` are its live attempts of the current generation."""
        if self.finished:
            return JobState.FAILED if self.failure else JobState.SUCCEEDED
        if self.interruption:
            return JobState.INTERRUPTED
        if members:
            return JobState.RUNNING
        return JobState.SUSPENDED if self.manifest.spec.suspend else JobState.QUEUED

    @property
    def finished(self) -> bool:
        return self.finished_at is not None

    @property
    def at_rest(self) -> bool:
        return self.finished and self.schedule is None and self.manifest.spec.delete_after is None

    @property
    def expires_at(self) -> float | None:
        after = self.manifest.spec.delete_after
        return None if self.finished_at is None or after is None else self.finished_at + seconds(after)

    @property
    def time_is_up_at(self) -> float | None:
        """While it runs."""
        limit = self.manifest.spec.time_limit
        return (self.running_since or 0) + seconds(limit) - self.ran_s if limit else None

    @property
    def width(self) -> int:
        """How many members run at a time."""
        return self.size or sum(group.count for group in self.manifest.spec.all_groups)

    @property
    def slot_count(self) -> int:
        return self.manifest.spec.completions or self.width

    @property
    def is_gang(self) -> bool:
        """Members that work through indexes start together, but do not need one another."""
        return self.manifest.spec.completions is None and self.width > 1

    @property
    def snapshots(self) -> list[SnapshotRef]:
        return [slot.checkpoint for slot in self.slots.values() if slot.checkpoint]

    @property
    def retained(self) -> set[str]:
        all_needs = (saved.snapshot.needs for saved in self.snapshots)
        return {each for needs in all_needs for each in (needs.image, needs.runtime_version)}
