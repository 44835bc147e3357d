"""Moves an actor between its states as its attempts come and go, and judges which of their endings count against it."""

from berth.core.lifecycle import Cause, Fault, fault_of
from berth.core.policy.handlers import WorkloadHandlers, back_off, count_failure, give_up
from berth.core.policy.plan import Placement, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.outcome import CompleteOperation
from berth.core.timers import STEADY_AFTER_S
from berth.core.workloads.routing import tell_callers
from berth.kinds.actor import alarms, deadlines, overrides, rollouts, saves, snapshots, undos, volumes, wakes, work
from berth.kinds.actor.record import ActorRecord, Source, TemplateRecord, WakeRequest
from berth.kinds.actor.revisions import drop_golden, exempt, hold, pending_move, retain, revision_to_run, revisions
from berth.kinds.actor.spec import Actor
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch, Ending, Phase, Save, Silence, Snapshot, attempt_of
from berth.model.errors import NotFound
from berth.model.link.messages import WakeRefused
from berth.model.names import Key
from berth.model.quantities import seconds_or_never
from berth.model.spec.manifests import Manifest

MAX_RESTORE_FAILURES = 2
SOUND_AFTER_S = 600.0
"""A program that exits this soon after its memory was restored may have been saved on its way out."""

_SAVED_UNRESPONSIVE = Ending(Reason.NOT_ANSWERING, "It had stopped answering, and was saved as it was.")


class ActorHandlers(WorkloadHandlers[ActorRecord]):
    def on_applied(self, cluster: Cluster, actor: ActorRecord, before: Manifest | None, /) -> None:
        if not actor.revision and (template := cluster.get(TemplateRecord, actor.template_key)):
            actor.revision = template.revision
        if not (isinstance(before, Actor) and _overrides_of(before) == _overrides_of(actor.manifest)):
            overrides.take_applied(cluster, actor)
        if (before.spec.deadline if isinstance(before, Actor) else None) != actor.manifest.spec.deadline:
            deadlines.begin(cluster, actor)
        self.on_created(cluster, actor)

    def on_created(self, cluster: Cluster, actor: ActorRecord) -> None:
        """What a fork shares with an apply."""
        hold(cluster, actor)
        cluster.dirty.schedule = True  # With one more who may want a worker, someone may be next in line.
        own, usual = actor.manifest.spec, revisions(cluster)[actor.revision].spec
        actor.lifetime_s = seconds_or_never(own.lifetime or usual.lifetime)
        actor.idle_life_s = seconds_or_never(own.delete_after_idle or usual.delete_after_idle)
        if not cluster.live(actor):
            actor.rested_at = cluster.now

    def before_plan(self, cluster: Cluster, actor: ActorRecord, /) -> None:
        saves.settle(cluster, actor)
        volumes.settle(cluster, actor)
        undos.settle(cluster, actor)
        deadlines.settle(cluster, actor)
        wakes.keep_paused(cluster, actor)
        if not cluster.live(actor):
            _review_wake(cluster, actor)
        alarms.follow(cluster, actor)
        if actor.wake and not cluster.live(actor):
            overrides.refresh(cluster, actor)
            volumes.evict_other_writers(cluster, actor, revision_to_run(cluster, actor))

    def on_request(self, cluster: Cluster, actor: ActorRecord, node: Node, /) -> bool:
        wakes.wake(cluster, node, actor)
        return True

    def on_placed(self, cluster: Cluster, actor: ActorRecord, placements: dict[SlotKey, Placement], /) -> None:
        # A wake that has begun is seen through, to Running or to Crashed, whether or not anyone still waits.
        actor.wake, actor.rested_at = WakeRequest(actor.source), None
        hold(cluster, actor, revision_to_run(cluster, actor).id)
        node = placements[SlotKey(0, actor.version)].node.name
        if (origin := snapshots.origin_of(cluster, actor)) and node not in origin.nodes:
            origin.nodes.append(node)
            cluster.save(revisions(cluster)[origin.revision])

    def on_transition(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, cause: Cause, /) -> None:
        if cause is Cause.BECAME_READY:
            _started(cluster, actor, attempt)
            wakes.complete_resume(cluster, actor)
        elif cause in (Cause.FOUND_STARTING, Cause.FOUND_RUNNING):
            actor.rollbacks -= not snapshots.loses_nothing(attempt)
            actor.note = actor.crash = actor.rested_at = None
            wakes.complete_resume(cluster, actor)
        elif attempt.phase is Phase.ENDED:
            saves.settle(cluster, actor)
        if attempt.phase is Phase.RUNNING and pending_move(cluster, actor):
            cluster.mark_dirty(actor.template_key)  # Its rollout may have seen no awake actor left.

    def on_answered(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> None:
        if actor.latest and actor.latest.suspect:
            actor.latest.suspect, actor.failed_wakes = False, 0
            cluster.save(actor)
        if actor.note and actor.note.reason is Reason.NOT_ANSWERING:
            actor.note = None
            cluster.save(actor)

    def on_checkpointed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, snapshot: Snapshot, /) -> None:
        suspect = attempt.silence is not Silence.NONE or bool(actor.latest and actor.latest.suspect)
        saves.settle(cluster, actor)
        saved = saves.take(actor, snapshot.id)
        saved = saved or replication.commit(cluster, actor, attempt, snapshot, _launch_of(attempt).revision)
        saved.suspect, saved.overrides = suspect, _launch_of(attempt).overrides
        saved.at_work = bool(attempt.work)
        snapshots.add_suspend(cluster, actor, saved, origin_answered=attempt.answered)
        retain(cluster, revisions(cluster)[actor.revision], snapshot)
        if attempt.unresponsive:
            actor.note = _SAVED_UNRESPONSIVE
        elif not (saved.suspect and actor.note == _SAVED_UNRESPONSIVE):
            actor.note, actor.failed_wakes = None, 0
        actor.start_over()

    def on_saved(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, save: Save, /) -> None:
        saves.add(cluster, actor, attempt, save, _launch_of(attempt))
        retain(cluster, revisions(cluster)[actor.revision], save.snapshot)

    def on_not_saved(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, error: str | None, /) -> None:
        if error:
            actor.note = Ending(Reason.SUSPEND_FAILED, f"The suspend failed, and the actor runs on: {error}")
            cluster.record_event(actor.key, actor.note.reason, actor.note.message, attempt.id)
            wakes.complete_suspend(cluster, actor, actor.note)
            deadlines.on_not_paused(cluster, actor)
        wakes.complete_resume(cluster, actor)

    def on_snapshot_lost(self, cluster: Cluster, key: Key, saved: SnapshotRef, cause: Ending, /) -> None:
        was_latest = saved is (actor := cluster.require(ActorRecord, key)).latest
        snapshots.drop(cluster, actor, saved)
        if was_latest:
            snapshots.roll_back(cluster, actor, cause, attempt_of(saved.snapshot.id))
            actor.revision = actor.latest.revision if actor.latest else actor.revision
        if actor.source is Source.PREVIOUS:
            wakes.refuse_callers(cluster, actor, cause)
        hold(cluster, actor)
        cluster.save(actor)

    def on_settled(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending, /) -> None:
        actor.rested_at = cluster.now
        alarms.attempt_settled(cluster, attempt)
        undo_asked, actor.undo_asked = actor.undo_asked, False
        if undo_asked and undos.can_undo(actor):
            snapshots.undo_going_back(cluster, actor)
            wakes.complete_suspend(cluster, actor, None)
        elif ending.reason is Reason.SUSPENDED:
            if attempt.silence is Silence.HUNG:
                self._wake_failed(cluster, actor, attempt, _SAVED_UNRESPONSIVE)
            work.attempt_settled(actor, attempt, ending)
            wakes.complete_suspend(cluster, actor, None)
        elif ending.reason is Reason.RESTARTED:
            _leave_memory(cluster, actor, attempt)
            wakes.complete_suspend(cluster, actor, None)
        elif ending.reason is Reason.VOLUME_CHANGED:
            snapshots.outgrow(cluster, actor, ending, attempt)
            wakes.complete_suspend(cluster, actor, None)
        elif attempt.started_at is None:
            if attempt.phase is Phase.LOST or ending.reason is Reason.NODE_LOST:
                # A node serves requests without waiting for the server to hear of the start, so it may have.
                snapshots.note_crash(cluster, actor, ending, attempt)
            if not rollouts.halt_for(cluster, actor, attempt, ending):
                self._start_failed(cluster, actor, attempt, ending)
            wakes.complete_suspend(cluster, actor, actor.failure)
        else:
            lasted = cluster.now - attempt.started_at > _probation_s(attempt)
            if actor.save and attempt_of(actor.save.snapshot.id) == attempt.id:
                saves.promote(cluster, actor, origin_lasted=lasted or fault_of(ending.reason) is not Fault.WORKLOAD)
            snapshots.note_crash(cluster, actor, ending, attempt)
            back_off(cluster, actor, attempt)
            rollouts.halt_for(cluster, actor, attempt, ending)
            if lasted:
                actor.failed_wakes = 0
            elif fault_of(ending.reason) is Fault.WORKLOAD:
                self._wake_failed(cluster, actor, attempt, ending)
            work.attempt_settled(actor, attempt, ending)
            wakes.complete_suspend(cluster, actor, actor.note)
        hold(cluster, actor)

    def _wake_failed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending) -> None:
        actor.failed_wakes += 1
        if actor.failed_wakes >= attempt.recovery.max_failures:
            times = f"Its last {actor.failed_wakes} wakes all failed. " if actor.failed_wakes > 1 else ""
            self.on_failure(cluster, actor, Ending(ending.reason, times + ending.message, ending.exit_code))

    def _start_failed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending) -> None:
        revision, budget = revisions(cluster)[_launch_of(attempt).revision], attempt.recovery.max_failures
        if ending.reason in (Reason.SNAPSHOT_UNFIT, Reason.RESTORE_FAILED):
            budget = 1 if ending.reason is Reason.SNAPSHOT_UNFIT else min(budget, MAX_RESTORE_FAILURES)
            from_golden = revision.golden and attempt.launch.restore == revision.golden.snapshot
            if from_golden and actor.slot(0).failures + 1 >= budget:
                # A bad golden snapshot would crash every new actor, and holds nothing that a cold start loses.
                cluster.record_event(revision.template, ending.reason, f"Golden snapshot dropped: {ending.message}")
                drop_golden(cluster, revision)
                if ending.reason is Reason.SNAPSHOT_UNFIT:
                    return
        if count_failure(cluster, actor, attempt, ending, budget):
            self.on_failure(cluster, actor, ending)

    def on_failure(self, cluster: Cluster, actor: ActorRecord, failure: Ending, /) -> None:
        if give_up(cluster, actor, failure):
            actor.failed_wakes = 0
            cluster.record_event(actor.key, "Crashed", f"{failure.reason}: {failure.message}")
            wakes.refuse_callers(cluster, actor, failure)

    def on_removed(self, cluster: Cluster, actor: ActorRecord, /) -> None:
        for saved in actor.snapshots:
            replication.discard(cluster, saved)
        hold(cluster, actor, gone=True)
        cluster.dirty.schedule = True
        gone = NotFound(f"{actor.key} was deleted.")
        tell_callers(cluster, actor.key, WakeRefused(actor.key.host, 404, gone.code, gone.message))
        cluster.routes.callers.pop(actor.key, None)
        for operation in wakes.Operation:
            cluster.emit(CompleteOperation(actor.key, operation, gone))


def _review_wake(cluster: Cluster, actor: ActorRecord) -> None:
    if (until := actor.awake_until) is not None and actor.wake is None:
        actor.wake, actor.awake_until = (WakeRequest(until=until), until) if until > cluster.now else (None, None)
        cluster.save(actor)
    if actor.wake and actor.wake.until is not None and actor.wake.until <= cluster.now:
        wakes.clear_wake(cluster, actor)
    elif actor.wake and (obstacle := wakes.template_failure(cluster, actor)):
        wakes.refuse_callers(cluster, actor, obstacle)


def _launch_of(attempt: Attempt) -> ActorLaunch:
    assert attempt.launch.actor
    return attempt.launch.actor


def _started(cluster: Cluster, actor: ActorRecord, attempt: Attempt) -> None:
    launch = _launch_of(attempt)
    if actor.previous and launch.restore == actor.previous.snapshot != (actor.latest and actor.latest.snapshot):
        actor.latest, actor.previous, actor.failed_wakes = actor.previous, actor.latest, 0
        saves.forget(cluster, actor)
        exempt(cluster, actor)
        cluster.record_event(actor.key, "WentBack", "It runs from its previous snapshot, as asked.", attempt.id)
    elif actor.latest and launch.restore != actor.latest.snapshot:
        snapshots.push(cluster, actor, None)
        actor.failed_wakes = 0
        cluster.record_event(actor.key, "StartedAfresh", "It runs without its memory, as asked.", attempt.id)
    if launch.revision != actor.revision:
        words = f"It runs revision {revisions(cluster)[launch.revision].generation} of its template."
        cluster.record_event(actor.key, "Updated", words, attempt.id)
        actor.moved_by = attempt.id
    rollouts.note_running(cluster, actor)
    actor.revision, actor.slot(0).failures, actor.crash = launch.revision, 0, None
    hold(cluster, actor)


def _leave_memory(cluster: Cluster, actor: ActorRecord, attempt: Attempt) -> None:
    """A rollout has stopped its program. Its newest snapshot is older than that, so it is kept only as the previous."""
    if actor.save:
        saves.promote(cluster, actor)
    if actor.latest and not attempt.launch.task.durable:
        snapshots.push(cluster, actor, None)
    cluster.record_event(actor.key, Reason.RESTARTED, "A rollout stopped it, and it starts afresh.", attempt.id)


def _overrides_of(actor: Actor) -> object:
    return actor.spec.env, actor.spec.resources, actor.spec.limits, actor.spec.volumes


def _probation_s(attempt: Attempt) -> float:
    """For how long an exit counts against a wake. A passive sandbox ends of its commands, and seldom of its past."""
    return SOUND_AFTER_S if attempt.launch.restores_memory and not attempt.launch.task.passive else STEADY_AFTER_S
