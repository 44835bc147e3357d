"""Jobs: gangs of members that start together or not at all.

A job with no live attempt asks for all that it needs at once, in its queue. While some members run, it asks only
for those that are missing, inside the gang's domain and ahead of all other work. A gang that cannot be made whole,
does not become ready, or is evicted is *interrupted*: all of it stops, and it goes back in line.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from berth.core.kinds import gang
from berth.core.kinds.base import Place, Plan, Policy, Seat
from berth.core.kinds.progress import complete, hindrance, unknown
from berth.core.lifecycle import Fault, fault_of
from berth.core.records import Attempt, JobRecord, Slot
from berth.core.scheduling.priorities import priority_of
from berth.core.snapshots import replication
from berth.core.state import Cluster
from berth.model.api.status import JobStatus, Reason, State
from berth.model.attempts import Ending, Phase, Snapshot
from berth.model.backoff import back_off_s
from berth.model.quantities import seconds, show_seconds
from berth.model.spec.manifests import Document, Job
from berth.model.spec.specs import Condition, JobSpec
from berth.model.spec.tasks import TaskSpec
from berth.model.timeouts import stretched

REPAIR_PATIENCE_S = 3.0
READY_MARGIN_S = 10.0
"""Its members' own timeouts come first, since those say more."""
MAX_REQUEUE_PAUSE_S = 600.0

_SUSPENDED = Ending(Reason.SUSPENDED, "The job was suspended.")


class JobPolicy(Policy[JobRecord]):
    def plan(self, cluster: Cluster, job: JobRecord, /) -> Plan:
        if job.finished_at is not None:
            return Plan()
        live = [attempt for attempt in cluster.live(job) if attempt.generation == job.version]
        if job.interruption:
            saving = job.interruption.reason is not Reason.REQUEUED
            keep = (Place.of(each) for each in live if saving and each.launch.resumable and each.started_at)
            return Plan(keep=frozenset(keep), suspend=True, ending=job.interruption)
        if job.manifest.spec.suspend:
            return Plan()
        indexes = gang.indexes_to_run(job, live)
        places, alarms = frozenset(Place(index, job.version) for index in indexes), _deadlines(cluster, job)
        if not live:
            alarms = [job.retry_at, *(job.slots[index].retry_at for index in indexes if index in job.slots)]
            if max(alarms) > cluster.now or len(cluster.live(job)):
                return Plan(keep=places, revisit_at=max(alarms) if max(alarms) > cluster.now else None)
            if copies_due_at := replication.awaited_until(cluster, job.snapshots):
                return Plan(keep=places, revisit_at=copies_due_at)
        return gang.plan(cluster, job, indexes, running=bool(live), revisit_at=min(alarms) if live and alarms else None)

    def tasks(self, job: JobRecord, /) -> Iterable[TaskSpec]:
        return job.manifest.spec.tasks.values() if job.finished_at is None else ()

    def depends_on(self, job: JobRecord, /) -> dict[str, Condition]:
        return job.manifest.spec.depends_on if job.finished_at is None else {}

    def slot_count(self, job: JobRecord, /) -> int:
        return gang.total(job)

    def at_rest(self, job: JobRecord, /) -> bool:
        return job.finished_at is not None and job.schedule is None and job.manifest.spec.delete_after is None

    def expires_at(self, job: JobRecord, /) -> float | None:
        after = job.manifest.spec.delete_after
        return None if job.finished_at is None or after is None else job.finished_at + seconds(after)

    def is_retuned(self, before: Document, job: JobRecord, /) -> bool:
        def essence(spec: JobSpec) -> JobSpec:
            return replace(
                spec, suspend=False, priority=0, priority_class=None, queue=None, time_limit=None, delete_after=None
            )

        return isinstance(before, Job) and essence(before.spec) == essence(job.manifest.spec)

    def applied(self, cluster: Cluster, job: JobRecord, /) -> None:
        super().applied(cluster, job)
        _drop_snapshots(cluster, job, job.slots.values())
        job.admission = job.interruption = job.finished_at = job.running_since = job.size = None
        job.requeues, job.retry_at, job.ran_s = 0, 0, 0

    def catch_up(self, cluster: Cluster, job: JobRecord, /) -> None:
        if job.finished_at is not None:
            return
        live = [attempt for attempt in cluster.live(job) if attempt.generation == job.version]
        silent = (slot for slot in job.slots.values() if slot.saved and _out_of_reach(cluster, slot))
        _drop_snapshots(cluster, job, silent)
        if not live:
            _come_to_rest(cluster, job)
        elif job.interruption is None:
            self._watch_over(cluster, job, live)

    def _watch_over(self, cluster: Cluster, job: JobRecord, live: list[Attempt]) -> None:
        spec, admission = job.manifest.spec, job.admission
        assert admission
        for attempt in live:
            cluster.set_priority(attempt, priority_of(cluster, spec.priority, spec.priority_class))
        if job.running_since is None:
            job.running_since = cluster.now
            cluster.save(job)
        if spec.time_limit and cluster.now >= _time_is_up_at(job, spec.time_limit):
            self.fail(
                cluster, job, Ending(Reason.TIME_LIMIT, f"It ran for longer than its limit of {spec.time_limit}.")
            )
        elif spec.suspend:
            _interrupt(cluster, job, _SUSPENDED)
        elif gang.is_gang(job):
            missing = set(gang.indexes_to_run(job, live)) - {attempt.slot for attempt in live}
            ready = admission.ready or (not missing and all(attempt.started_at for attempt in live))
            due_at = max((job.slot(index).retry_at for index in missing), default=0)
            broken_at = (admission.broken_at or max(cluster.now, due_at)) if missing else None
            if (ready, broken_at) != (admission.ready, admission.broken_at):
                admission.ready, admission.broken_at = ready, broken_at
                cluster.save(job)
            if any(deadline <= cluster.now for deadline in _gang_deadlines(cluster, job)):
                why = "there is no room for the members that it has lost" if missing else "it was not ready in time"
                _requeue(cluster, job, why)

    def admitted(self, cluster: Cluster, job: JobRecord, seats: dict[Place, Seat], /) -> None:
        gang.seat(cluster, job, seats)
        if job.running_since is None:
            job.running_since = cluster.now  # Left to `catch_up`, it would cost every job one more plan.

    def environment(self, job: JobRecord, index: int, /) -> dict[str, str]:
        return gang.environment(job, index)

    def placed(self, cluster: Cluster, job: JobRecord, attempt: Attempt, /) -> None:
        slot = job.slots.get(attempt.slot)
        if slot and slot.saved and attempt.node not in slot.saved.nodes:
            slot.saved.nodes.append(attempt.node)

    def preempted(self, cluster: Cluster, job: JobRecord, ending: Ending, /) -> None:
        job.evictions, job.last_eviction = job.evictions + 1, ending.message
        _interrupt(cluster, job, ending)

    def checkpointed(self, cluster: Cluster, job: JobRecord, attempt: Attempt, snapshot: Snapshot, /) -> None:
        slot = job.slot(attempt.slot)
        _drop_snapshots(cluster, job, [slot])
        slot.saved = replication.commit(cluster, job, attempt, snapshot)
        replication.note_needs(cluster, job)
        if job.finished_at is not None or attempt.generation != job.version:
            _drop_snapshots(cluster, job, [slot])

    def checkpoint_failed(self, cluster: Cluster, job: JobRecord, attempt: Attempt, error: str | None, /) -> Ending:
        return Ending(Reason.PREEMPTED, f"Stopped, as it could not be checkpointed: {error}")

    def settled(self, cluster: Cluster, job: JobRecord, attempt: Attempt, ending: Ending, /) -> None:
        if attempt.generation != job.version or job.finished_at is not None:
            return
        slot = job.slot(attempt.slot)
        if ending.reason in (Reason.RESTORE_FAILED, Reason.SNAPSHOT_UNFIT):
            cluster.announce(job.key, Reason.ROLLED_BACK, "The member starts from its beginning.", attempt.id)
            _drop_snapshots(cluster, job, [slot])
        else:
            super().settled(cluster, job, attempt, ending)
        if gang.is_gang(job) and fault_of(ending.reason) is Fault.WORKLOAD:
            # In a pause its room would go to others, at the cost of the whole gang. Its budget bounds the tries.
            slot.retry_at = 0
        if ending.reason is Reason.COMPLETED:
            slot.done = True
            _drop_snapshots(cluster, job, [slot])
            if len(job.slots) >= gang.total(job) and not job.unfinished(gang.total(job)):
                _finish(cluster, job)
                cluster.announce(job.key, "Succeeded", "Every member has completed.")
        elif job.finished_at is None and job.interruption is None and (why := _reason_to_requeue(job, ending)):
            _requeue(cluster, job, why)

    def failed(self, cluster: Cluster, job: JobRecord, failure: Ending, /) -> None:
        super().failed(cluster, job, failure)
        _finish(cluster, job)

    def removed(self, cluster: Cluster, job: JobRecord, /) -> None:
        _drop_snapshots(cluster, job, job.slots.values())

    def status(self, cluster: Cluster, job: JobRecord, /) -> JobStatus:
        live, total = cluster.live(job), gang.total(job)
        status = JobStatus(
            state=_state(cluster, job, live),
            succeeded=total - len(job.unfinished(total)),
            total=total,
            failures=sum(slot.failures for slot in job.slots.values()),
            exit_code=job.failure.exit_code if job.failure else None if job.finished_at is None else 0,
            flavors=sorted({attempt.flavor for attempt in live} - {""}),
            evictions=job.evictions,
            last_eviction=job.last_eviction,
        )
        return complete(status, cluster, job, job.failure or job.interruption or _delay(cluster, job, live))


def _state(cluster: Cluster, job: JobRecord, live: list[Attempt]) -> State:
    current = [attempt for attempt in live if attempt.generation == job.version]
    if job.failure:
        return State.STOPPING if live else State.FAILED
    if job.finished_at is not None:
        return State.SUCCEEDED
    if job.interruption or (live and not current):
        return State.STOPPING
    if job.manifest.spec.suspend:
        return State.SUSPENDED
    if unknown(cluster, job):
        return State.UNKNOWN
    if job.manifest.spec.completions and any(attempt.ready for attempt in current):
        return State.RUNNING
    if any(attempt.phase in (Phase.ASSIGNED, Phase.STARTING) for attempt in current):
        return State.STARTING
    if any(attempt.started_at for attempt in current):
        return State.RUNNING
    return State.STOPPING if live else State.PENDING


def _delay(cluster: Cluster, job: JobRecord, live: list[Attempt]) -> Ending | None:
    if job.finished_at is not None or job.manifest.spec.suspend:
        return None
    if not live and job.retry_at > cluster.now:
        pause = show_seconds(job.retry_at - cluster.now)
        return Ending(Reason.REQUEUED, f"{job.last_eviction} It holds nothing, and is in line again in {pause}.")
    if not live and replication.awaited_until(cluster, job.snapshots):
        return Ending(Reason.PREEMPTED, "Its checkpoint is being copied to the server.")
    return hindrance(cluster, job)


def _time_is_up_at(job: JobRecord, limit: str) -> float:
    return (job.running_since or 0) + seconds(limit) - job.ran_s


def _deadlines(cluster: Cluster, job: JobRecord) -> list[float]:
    limit = job.manifest.spec.time_limit
    return [*([_time_is_up_at(job, limit)] if limit else []), *_gang_deadlines(cluster, job)]


def _gang_deadlines(cluster: Cluster, job: JobRecord) -> list[float]:
    """A server that has just started gives each a fresh period, as its nodes have yet to tell it anything."""
    admission, recovery = job.admission, job.manifest.spec.recovery
    if admission is None or not gang.is_gang(job):
        return []
    deadlines = []
    if not admission.ready:
        period_s = stretched(seconds(recovery.accept_timeout) + seconds(recovery.start_timeout) + READY_MARGIN_S)
        progress = (attempt.progressed_at for attempt in cluster.live(job))
        deadlines.append(max(admission.at, cluster.resumed_at, *progress) + period_s)
    if admission.broken_at:
        deadlines.append(max(admission.broken_at, cluster.resumed_at) + REPAIR_PATIENCE_S)
    return deadlines


def _reason_to_requeue(job: JobRecord, ending: Ending) -> str | None:
    spec = job.manifest.spec
    if spec.completions or job.admission is None or not (gang.is_gang(job) or spec.queue):
        return None
    if ending.reason is Reason.START_FAILED and not job.admission.ready:
        return f"a member did not become ready. {ending.message.rstrip('.')}"
    displaced = fault_of(ending.reason) is not Fault.NONE or ending.reason in (Reason.DRAINED, Reason.NODE_LEFT)
    return f"a member ended ({ending.reason})" if spec.repair == "gang" and displaced else None


def _requeue(cluster: Cluster, job: JobRecord, why: str) -> None:
    job.requeues, job.last_eviction = job.requeues + 1, f"Requeued: {why}."
    _interrupt(cluster, job, Ending(Reason.REQUEUED, job.last_eviction))


def _interrupt(cluster: Cluster, job: JobRecord, ending: Ending) -> None:
    job.interruption = ending
    cluster.save(job)
    cluster.announce(job.key, "Interrupted", ending.message)


def _come_to_rest(cluster: Cluster, job: JobRecord) -> None:
    """Its last attempt has gone. The clock of its time limit stops, and a requeue's back-off begins."""
    if job.running_since is not None:
        job.ran_s, job.running_since = job.ran_s + cluster.now - job.running_since, None
        cluster.save(job)
    if job.interruption:
        for attempt in cluster.attempts_of(job):
            cluster.disown(attempt)
        if job.interruption.reason is Reason.REQUEUED:
            job.retry_at = cluster.now + back_off_s(job.requeues + 1, MAX_REQUEUE_PAUSE_S, first_s=1)
        if job.manifest.spec.repair == "gang" and gang.is_gang(job):
            for slot in job.slots.values():
                slot.done = False
        job.interruption = job.admission = None
        cluster.save(job)


def _finish(cluster: Cluster, job: JobRecord) -> None:
    job.finished_at, job.interruption = cluster.now, None
    _drop_snapshots(cluster, job, job.slots.values())


def _out_of_reach(cluster: Cluster, slot: Slot) -> bool:
    """A checkpoint only saves time, so it is not waited for on a node that has gone."""
    assert slot.saved
    node = cluster.nodes.get(slot.saved.nodes[0])
    return not slot.saved.stored and (node is None or (node.record.absence is not None and node.link is None))


def _drop_snapshots(cluster: Cluster, job: JobRecord, slots: Iterable[Slot]) -> None:
    for slot in [slot for slot in slots if slot.saved]:
        assert slot.saved
        replication.discard(cluster, slot.saved)
        slot.saved = None
        replication.note_needs(cluster, job)
        if cluster.workload(job.key) is job:
            cluster.save(job)
