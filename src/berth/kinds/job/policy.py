"""A job's plan and its status, in each of its states."""

from berth.core.policy.base import Notes, WorkloadPolicy
from berth.core.policy.plan import Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.workloads.status import fill_in, possibly_running, why_not_running
from berth.kinds.job import gang
from berth.kinds.job.cron import CronPolicy
from berth.kinds.job.handlers import JobHandlers
from berth.kinds.job.record import JobRecord, JobState
from berth.model.api.status import Action, Object, Reason, State, Status
from berth.model.attempts import Ending, Phase
from berth.model.names import Kind
from berth.model.quantities import show_seconds

_QUEUED = (
    *(Reason.WAITING_FOR_QUOTA, Reason.WAITING_FOR_PREEMPTION, Reason.EXCEEDS_QUOTA),
    *(Reason.QUEUE_STOPPED, Reason.QUEUE_UNUSABLE, Reason.NO_CAPACITY),
)


class JobStatus(Status, kw_only=True):
    succeeded: int = 0
    failures: int = 0
    exit_code: int | None = None
    total: int = 0
    """How many indexes must succeed."""
    flavors: list[str] = []
    evictions: int = 0
    last_eviction: str | None = None


class JobPolicy(WorkloadPolicy[JobRecord]):
    record, status_type, handlers = JobRecord, JobStatus, JobHandlers()
    actions = (Action.SUSPEND, Action.RESUME, Action.DELETE)
    preempted_whole = True
    steady_s = 1.0  # One that fails at once is Running for a moment each time, which must not pass for success.

    def plan(self, cluster: Cluster, job: JobRecord, /) -> Plan:
        match job.state(members := cluster.current(job)):
            case JobState.QUEUED:
                return _wait(cluster, job) or gang.plan(cluster, job, members)
            case JobState.RUNNING:
                deadlines = filter(None, (job.time_is_up_at, *gang.deadlines(cluster, job)))
                return gang.plan(cluster, job, members, revisit_at=min(deadlines, default=None))
            case JobState.INTERRUPTED:
                saving = job.interruption and job.interruption.reason is not Reason.REQUEUED
                keep = (SlotKey.of(each) for each in members if saving and each.launch.resumable and each.started_at)
                return Plan(keep=frozenset(keep), suspend=True, ending=job.interruption)
            case JobState.SUSPENDED | JobState.SUCCEEDED | JobState.FAILED:
                return Plan()

    def status(self, cluster: Cluster, job: JobRecord, /) -> JobStatus:
        state, cause = _shown_state(cluster, job)
        status = JobStatus(
            state=state,
            succeeded=job.slot_count - len(job.unfinished(job.slot_count)),
            total=job.slot_count,
            failures=sum(slot.failures for slot in job.slots.values()),
            exit_code=job.failure.exit_code if job.failure else 0 if job.finished else None,
            flavors=sorted({attempt.flavor for attempt in cluster.live(job)} - {""}),
            evictions=job.evictions,
            last_eviction=job.last_eviction,
        )
        return fill_in(status, cluster, job, cause)

    def explain(self, cluster: Cluster, job: JobRecord, status: Status, target: str, /) -> Notes:
        untold = job.last_eviction and job.last_eviction not in (status.message or "")
        return Notes(before=[f"It was last interrupted so: {job.last_eviction}"] if untold else ())

    def is_settled(self, shown: Object, /) -> bool:
        queued = shown.spec.queue and shown.status.state is State.PENDING and shown.status.reason in _QUEUED
        return bool(queued) or super().is_settled(shown)


def _wait(cluster: Cluster, job: JobRecord) -> Plan | None:
    """It may not ask while it backs off, its last generation is stopping, or a checkpoint is being copied."""
    indexes = gang.indexes_to_run(job, [])
    retry_at = max([job.retry_at, *(job.slots[index].retry_at for index in indexes if index in job.slots)])
    if retry_at > cluster.now or cluster.live(job):
        until = retry_at if retry_at > cluster.now else None
    elif not (until := replication.awaited_until(cluster, job.snapshots)):
        return None
    return Plan(keep=frozenset(SlotKey(index, job.version) for index in indexes), revisit_at=until)


def _shown_state(cluster: Cluster, job: JobRecord) -> tuple[State, Ending | None]:
    live, members = cluster.live(job), cluster.current(job)
    match job.state(members):
        case JobState.FAILED:
            return State.STOPPING if live else State.FAILED, job.failure
        case JobState.SUCCEEDED:
            return State.SUCCEEDED, None
        case JobState.INTERRUPTED:
            return State.STOPPING, job.interruption
        case JobState.SUSPENDED:
            return State.STOPPING if live else State.SUSPENDED, None
        case JobState.QUEUED if live:
            return State.STOPPING, why_not_running(cluster, job)
        case JobState.QUEUED:
            return State.UNKNOWN if possibly_running(cluster, job) else State.PENDING, _why_queued(cluster, job)
        case JobState.RUNNING:
            return _state_of_members(cluster, job, members), why_not_running(cluster, job)


def _state_of_members(cluster: Cluster, job: JobRecord, members: list[Attempt]) -> State:
    if possibly_running(cluster, job):
        return State.UNKNOWN
    if job.manifest.spec.completions and any(attempt.ready for attempt in members):
        return State.RUNNING
    if any(attempt.phase in (Phase.ASSIGNED, Phase.STARTING) for attempt in members):
        return State.STARTING
    return State.RUNNING if any(attempt.started_at for attempt in members) else State.STOPPING


def _why_queued(cluster: Cluster, job: JobRecord) -> Ending | None:
    if job.retry_at > cluster.now:
        pause = show_seconds(job.retry_at - cluster.now)
        return Ending(Reason.REQUEUED, f"{job.last_eviction} It holds nothing, and is in line again in {pause}.")
    if replication.awaited_until(cluster, job.snapshots):
        return Ending(Reason.PREEMPTED, "Its checkpoint is being copied to the server.")
    return why_not_running(cluster, job)


POLICIES = {Kind.JOB: JobPolicy(), Kind.CRON_JOB: CronPolicy()}
