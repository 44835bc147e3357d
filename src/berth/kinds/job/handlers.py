"""Moves a job between its states, and keeps its members' checkpoints."""

from collections.abc import Iterable

from msgspec.structs import replace

from berth.core.lifecycle import Fault, fault_of
from berth.core.policy.handlers import WorkloadHandlers
from berth.core.policy.plan import Placement, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Slot, SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.state.outcome import Admitted
from berth.core.tenants import charging
from berth.core.workloads.images import pins_of
from berth.core.workloads.launches import priority_of
from berth.kinds.job import gang
from berth.kinds.job.record import JobRecord, JobState
from berth.kinds.job.spec import Job, JobSpec
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Snapshot
from berth.model.backoff import back_off_s
from berth.model.spec.manifests import Manifest

MAX_REQUEUE_PAUSE_S = 600.0
_SUSPENDED = Ending(Reason.SUSPENDED, "The job was suspended.")


class JobHandlers(WorkloadHandlers[JobRecord]):
    def on_applied(self, cluster: Cluster, job: JobRecord, before: Manifest | None, /) -> None:
        if isinstance(before, Job) and _essence(before.spec) == _essence(job.manifest.spec):
            return
        super().on_applied(cluster, job, before)
        _drop_snapshots(cluster, job, job.slots.values())
        job.admission = job.interruption = job.finished_at = job.running_since = job.size = None
        job.requeues, job.retry_at, job.ran_s = 0, 0, 0
        job.image_pins = job.image_pins | pins_of(cluster, job.manifest)

    def before_plan(self, cluster: Cluster, job: JobRecord, /) -> None:
        if job.finished:
            return
        _drop_snapshots(cluster, job, (slot for slot in job.slots.values() if _out_of_reach(cluster, slot.checkpoint)))
        if not (members := cluster.current(job)):
            _come_to_rest(cluster, job)
        elif job.state(members) is JobState.RUNNING:
            self._supervise(cluster, job, members)

    def _supervise(self, cluster: Cluster, job: JobRecord, members: list[Attempt]) -> None:
        spec, admission = job.manifest.spec, job.admission
        assert admission
        for attempt in members:
            cluster.set_priority(attempt, priority_of(cluster, spec))
        if job.running_since is None:
            job.running_since = cluster.now
            cluster.save(job)
        if (time_is_up_at := job.time_is_up_at) is not None and cluster.now >= time_is_up_at:
            words = f"It ran for longer than its limit of {spec.time_limit}."
            self.on_failure(cluster, job, Ending(Reason.TIME_LIMIT, words))
        elif spec.suspend:
            _interrupt(cluster, job, _SUSPENDED)
        elif job.is_gang:
            missing = set(gang.indexes_to_run(job, members)) - {attempt.slot for attempt in members}
            ready = admission.ready or (not missing and all(attempt.started_at for attempt in members))
            due_at = max((job.slot(index).retry_at for index in missing), default=0)
            broken_at = (admission.broken_at or max(cluster.now, due_at)) if missing else None
            if (ready, broken_at) != (admission.ready, admission.broken_at):
                admission.ready, admission.broken_at = ready, broken_at
                cluster.save(job)
            if any(deadline <= cluster.now for deadline in gang.deadlines(cluster, job)):
                why = "there is no room for the members that it has lost" if missing else "it was not ready in time"
                _requeue(cluster, job, why)

    def on_placed(self, cluster: Cluster, job: JobRecord, placements: dict[SlotKey, Placement], /) -> None:
        gang.admit(cluster, job, placements)
        if job.running_since is None:
            job.running_since = cluster.now  # Left to `before_plan`, it would cost every job one more plan.
        if job.running_since == cluster.now and not cluster.live(job):
            since = max((its.history[-1].ended_at for its in job.slots.values() if its.history), default=job.created_at)
            queue = charging.queue_of(cluster, job.key.namespace, job.manifest.spec)
            cluster.outcome.observations.append(Admitted(queue or "", cluster.now - since))
        for key, at in placements.items():
            if (slot := job.slots.get(key.slot)) and slot.checkpoint and at.node.name not in slot.checkpoint.nodes:
                slot.checkpoint.nodes.append(at.node.name)

    def on_preempted(self, cluster: Cluster, job: JobRecord, ending: Ending, /) -> None:
        job.evictions, job.last_eviction = job.evictions + 1, ending.message
        _interrupt(cluster, job, ending)

    def on_checkpointed(self, cluster: Cluster, job: JobRecord, attempt: Attempt, snapshot: Snapshot, /) -> None:
        slot = job.slot(attempt.slot)
        _drop_snapshots(cluster, job, [slot])
        slot.checkpoint = replication.commit(cluster, job, attempt, snapshot)
        cluster.files.retain(job)
        if job.finished or attempt.generation != job.version:
            _drop_snapshots(cluster, job, [slot])

    def on_not_saved(self, cluster: Cluster, job: JobRecord, attempt: Attempt, error: str | None, /) -> Ending:
        return Ending(Reason.PREEMPTED, f"Stopped, as it could not be checkpointed: {error}")

    def on_settled(self, cluster: Cluster, job: JobRecord, attempt: Attempt, ending: Ending, /) -> None:
        if attempt.generation != job.version or job.finished:
            return
        slot = job.slot(attempt.slot)
        if ending.reason in (Reason.RESTORE_FAILED, Reason.SNAPSHOT_UNFIT, Reason.VOLUME_CHANGED):
            cluster.record_event(job.key, Reason.ROLLED_BACK, "The member starts from its beginning.", attempt.id)
            _drop_snapshots(cluster, job, [slot])
        else:
            super().on_settled(cluster, job, attempt, ending)
        if job.is_gang and fault_of(ending.reason) is Fault.WORKLOAD:
            # In a pause its room would go to others, at the cost of the whole gang. Its budget bounds the tries.
            slot.retry_at = 0
        if ending.reason is Reason.COMPLETED:
            slot.done = True
            _drop_snapshots(cluster, job, [slot])
            if len(job.slots) >= job.slot_count and not job.unfinished(job.slot_count):
                _finish(cluster, job)
                cluster.record_event(job.key, "Succeeded", "Every member has completed.")
        elif not (job.finished or job.interruption) and (why := _reason_to_requeue(job, ending)):
            _requeue(cluster, job, why)

    def on_failure(self, cluster: Cluster, job: JobRecord, failure: Ending, /) -> None:
        if job.failure is None:
            super().on_failure(cluster, job, failure)
            _finish(cluster, job)

    def on_removed(self, cluster: Cluster, job: JobRecord, /) -> None:
        _drop_snapshots(cluster, job, job.slots.values())


def _essence(spec: JobSpec) -> JobSpec:
    """Without the fields that its plan follows with no fresh start."""
    return replace(spec, suspend=False, priority=0, priority_class=None, queue=None, time_limit=None, delete_after=None)


def _reason_to_requeue(job: JobRecord, ending: Ending) -> str | None:
    spec = job.manifest.spec
    if spec.completions or job.admission is None or not (job.is_gang or spec.queue):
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
    cluster.record_event(job.key, "Interrupted", ending.message)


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
        if job.manifest.spec.repair == "gang" and job.is_gang:
            for slot in job.slots.values():
                slot.done = False
        job.interruption = job.admission = None
        cluster.save(job)


def _finish(cluster: Cluster, job: JobRecord) -> None:
    job.finished_at, job.interruption = cluster.now, None
    _drop_snapshots(cluster, job, job.slots.values())


def _out_of_reach(cluster: Cluster, saved: SnapshotRef | None) -> bool:
    """A checkpoint only saves time, so it is not waited for on a node that has gone."""
    if saved is None or saved.stored:
        return False
    node = cluster.nodes.get(saved.nodes[0])
    return node is None or (node.record.absence is not None and node.link is None)


def _drop_snapshots(cluster: Cluster, job: JobRecord, slots: Iterable[Slot]) -> None:
    for slot in slots:
        if slot.checkpoint:
            replication.discard(cluster, slot.checkpoint)
            slot.checkpoint = None
            cluster.files.retain(job)
            if cluster.workload(job.key) is job:
                cluster.save(job)
