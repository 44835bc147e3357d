"""Actors: one slot, filled while someone wants the actor or it is still awake, and otherwise a snapshot."""

from dataclasses import replace

import msgspec

from berth.core.events import Conclude, Operation
from berth.core.kinds import actor_snapshots
from berth.core.kinds.base import Blueprint, Place, Plan, Policy, set_back
from berth.core.kinds.progress import NOT_ANSWERING, complete, hindrance, missing_pool, snapshot_view, state_of
from berth.core.kinds.revisions import (
    blueprint_of,
    drop_golden,
    find_template,
    hold,
    retain,
    revision_to_run,
    template_key,
)
from berth.core.lifecycle import Fault, fault_of
from berth.core.records import ActorRecord, Attempt, Revision, Saved, Wish
from berth.core.snapshots import replication
from berth.core.state import Cluster, worker_name
from berth.core.timers import STEADY_AFTER_S
from berth.model.api.status import ActorStatus, Reason, State
from berth.model.attempts import ActorLaunch, Ending, Guard, Phase, Silence, Snapshot
from berth.model.errors import BerthError, NotFound
from berth.model.link.messages import WakeDelayed, WakeRefused
from berth.model.quantities import seconds_or_never

MAX_RESTORE_FAILURES = 2
SOUND_AFTER_S = 600.0
"""A program that exits this soon after its memory was restored may have been saved on its way out."""

_SAVED_UNRESPONSIVE = Ending(Reason.NOT_ANSWERING, "It had stopped answering, and was saved as it was.")

_TELLING_CAUSES = (Reason.NODE_LOST, Reason.OUT_OF_MEMORY, Reason.OUT_OF_DISK, Reason.TOO_MANY_PROCESSES)
"""Of a rollback. The status names these in place of `RolledBack`."""


class ActorPolicy(Policy[ActorRecord]):
    def plan(self, cluster: Cluster, actor: ActorRecord, /) -> Plan:
        keep = frozenset(map(Place.of, cluster.attempts_of(actor)))
        if cluster.live(actor) or actor.wish is None:
            return Plan(keep=keep, suspend=actor.suspend_asked)
        if not revision_to_run(cluster, actor).proven:
            return Plan(keep=keep, revisit_at=actor.wish.until, revisit_after=(template_key(actor),))
        return Plan(run={Place(0, actor.version): _blueprint(cluster, actor)}, keep=keep, revisit_at=actor.wish.until)

    def at_rest(self, actor: ActorRecord, /) -> bool:
        return actor.wish is None and actor.awake_until is None and all(saved.stored for saved in actor.snapshots)

    def expires_at(self, actor: ActorRecord, /) -> float | None:
        return actor.due_at

    def applied(self, cluster: Cluster, actor: ActorRecord, /) -> None:
        if not actor.revision and (template := find_template(cluster, template_key(actor))):
            actor.revision = template.revision
        hold(cluster, actor)
        own, usual = actor.manifest.spec, cluster.revisions[actor.revision].spec
        actor.lifetime_s = seconds_or_never(own.lifetime or usual.lifetime)
        actor.idle_life_s = seconds_or_never(own.delete_after_idle or usual.delete_after_idle)
        if not cluster.live(actor):
            actor.rested_at = cluster.now

    def catch_up(self, cluster: Cluster, actor: ActorRecord, /) -> None:
        if cluster.live(actor):
            return
        if actor.awake_until is not None and actor.wish is None:
            kept_awake = actor.awake_until > cluster.now
            actor.wish, actor.awake_until = (
                (Wish(until=actor.awake_until), actor.awake_until) if kept_awake else (None, None)
            )
            cluster.save(actor)
        if actor.wish is None:
            return
        if actor.wish.until is not None and actor.wish.until <= cluster.now:
            unwant(cluster, actor)
        elif obstacle := template_failure(cluster, actor):
            turn_away(cluster, actor, obstacle)

    def placed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> None:
        # A wake that has begun is seen through, to Running or to Crashed, whether or not anyone still waits.
        actor.wish, actor.rested_at, attempt.awake_until = Wish(actor.source), None, actor.awake_until or 0
        hold(cluster, actor)
        if (origin := _origin(cluster, actor)) and attempt.node not in origin.nodes:
            origin.nodes.append(attempt.node)
            cluster.save(cluster.revisions[origin.revision])

    def started(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> None:
        launch = attempt.launch.actor
        assert launch
        if actor.previous and launch.restore == actor.previous.snapshot != (actor.latest and actor.latest.snapshot):
            actor.latest, actor.previous, actor.failed_wakes = actor.previous, actor.latest, 0
            cluster.announce(actor.key, "WentBack", "It runs from its previous snapshot, as asked.", attempt.id)
        elif actor.latest and launch.restore != actor.latest.snapshot:
            actor_snapshots.push(cluster, actor, None)
            actor.failed_wakes = 0
            cluster.announce(actor.key, "StartedAfresh", "It runs without its memory, as asked.", attempt.id)
        actor.revision, actor.slot(0).failures = launch.revision, 0
        hold(cluster, actor)
        _serving(cluster, actor)

    def answered(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> None:
        if actor.latest and actor.latest.suspect:
            actor.latest.suspect, actor.failed_wakes = False, 0
            cluster.save(actor)
        if actor.note and actor.note.reason is Reason.NOT_ANSWERING:
            actor.note = None
            cluster.save(actor)

    def recovered(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> None:
        actor.rollbacks, actor.note, actor.rested_at = actor.rollbacks - 1, None, None
        _serving(cluster, actor)

    def checkpointed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, snapshot: Snapshot, /) -> None:
        saved = replication.commit(cluster, actor, attempt, snapshot)
        saved.suspect = attempt.silence is not Silence.NONE or bool(actor.latest and actor.latest.suspect)
        actor_snapshots.push(cluster, actor, saved, origin_answered=attempt.answered)
        retain(cluster, cluster.revisions[actor.revision], snapshot)
        if attempt.unresponsive:
            actor.note = _SAVED_UNRESPONSIVE
        elif not (saved.suspect and actor.note == _SAVED_UNRESPONSIVE):
            actor.note, actor.failed_wakes = None, 0
        actor.start_over()

    def checkpoint_failed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, error: str | None, /) -> None:
        if error:
            actor.note = Ending(Reason.SUSPEND_FAILED, f"The suspend failed, and the actor runs on: {error}")
            cluster.announce(actor.key, actor.note.reason, actor.note.message, attempt.id)
            _conclude_suspend(cluster, actor, actor.note)
        _serving(cluster, actor)

    def settled(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending, /) -> None:
        actor.rested_at = cluster.now
        if ending.reason is Reason.SUSPENDED:
            if attempt.silence is Silence.HUNG:
                self._wake_failed(cluster, actor, attempt, _SAVED_UNRESPONSIVE)
            _conclude_suspend(cluster, actor, None)
        elif attempt.started_at is None:
            if attempt.phase is Phase.LOST or ending.reason is Reason.NODE_LOST:
                # A node serves requests without waiting for the server to hear of the start, so it may have.
                roll_back(cluster, actor, ending, attempt.id)
            self._start_failed(cluster, actor, attempt, ending)
            _conclude_suspend(cluster, actor, actor.failure)
        else:
            roll_back(cluster, actor, ending, attempt.id)
            set_back(cluster, actor, attempt)
            if cluster.now - attempt.started_at > _probation_s(attempt):
                actor.failed_wakes = 0
            elif fault_of(ending.reason) is Fault.WORKLOAD:
                self._wake_failed(cluster, actor, attempt, ending)
            _conclude_suspend(cluster, actor, actor.note)
        hold(cluster, actor)

    def _wake_failed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending) -> None:
        actor.failed_wakes += 1
        if actor.failed_wakes >= attempt.recovery.max_failures:
            times = f"Its last {actor.failed_wakes} wakes all failed. " if actor.failed_wakes > 1 else ""
            self.fail(cluster, actor, Ending(ending.reason, times + ending.message, ending.exit_code))

    def _start_failed(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending) -> None:
        assert attempt.launch.actor
        revision, budget = cluster.revisions[attempt.launch.actor.revision], attempt.recovery.max_failures
        if ending.reason in (Reason.SNAPSHOT_UNFIT, Reason.RESTORE_FAILED):
            budget = 1 if ending.reason is Reason.SNAPSHOT_UNFIT else min(budget, MAX_RESTORE_FAILURES)
            if _restored_golden(revision, attempt) and actor.slot(0).failures + 1 >= budget:
                # A bad golden snapshot would crash every new actor, and holds nothing that a cold start loses.
                cluster.announce(revision.template, ending.reason, f"Golden snapshot dropped: {ending.message}")
                drop_golden(cluster, revision)
                if ending.reason is Reason.SNAPSHOT_UNFIT:
                    return
        self.charge(cluster, actor, attempt, ending, budget)

    def failed(self, cluster: Cluster, actor: ActorRecord, failure: Ending, /) -> None:
        actor.failed_wakes = 0
        cluster.announce(actor.key, "Crashed", f"{failure.reason}: {failure.message}")
        turn_away(cluster, actor, failure)

    def removed(self, cluster: Cluster, actor: ActorRecord, /) -> None:
        for saved in actor.snapshots:
            replication.discard(cluster, saved)
        hold(cluster, actor, gone=True)
        gone = NotFound(f"{actor.key} was deleted.")
        _tell_callers(cluster, actor, WakeRefused(actor.key.host, 404, gone.code, gone.message))
        cluster.callers.pop(actor.key, None)
        for operation in Operation:
            cluster.emit(Conclude(actor.key, operation, gone))

    def status(self, cluster: Cluster, actor: ActorRecord, /) -> ActorStatus:
        revision = cluster.revisions[actor.revision]
        status = ActorStatus(
            state=State.SUSPENDED,
            template_generation=revision.generation,
            snapshot=snapshot_view(cluster, actor.latest),
            previous_snapshot=snapshot_view(cluster, actor.previous),
            rollbacks=actor.rollbacks,
            snapshots={name: view for name, saved in actor.named.items() if (view := snapshot_view(cluster, saved))},
            forked_from=actor.forked_from,
            awake_until=cluster.moment(until) if (until := actor.awake_until or 0) > cluster.now else None,
            expires_at=cluster.moment(due_at) if (due_at := actor.due_at) else None,
        )
        cause = actor.failure or delay(cluster, actor) or actor.note
        if live := cluster.live(actor):
            status.state = state_of(cluster, live[0])
            status.worker = worker_name(live[0].pool or "", live[0].worker)
            if status.state is State.UNRESPONSIVE and not (cause and cause.reason is Reason.SUSPEND_FAILED):
                cause = NOT_ANSWERING
        elif actor.failure:
            status.state = State.CRASHED
        elif actor.wish:
            status.state = State.PENDING
        return complete(status, cluster, actor, cause)


def template_failure(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """Why an actor that has never run cannot, for as long as its template stays as it is."""
    if revision_to_run(cluster, actor).proven:
        return None
    key = template_key(actor)
    if (template := find_template(cluster, key)) is None:
        return Ending(Reason.TEMPLATE_FAILED, f"{key} was deleted before it became ready.")
    if template.failure:
        return Ending(
            Reason.TEMPLATE_FAILED, f"{key} has failed ({template.failure.reason}): {template.failure.message}"
        )
    return None


def delay(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """Why an actor is not running yet, or could not if it were wanted."""
    if (revision := revision_to_run(cluster, actor)).proven:
        return hindrance(cluster, actor) if actor.wish else missing_pool(cluster, revision)
    if failure := template_failure(cluster, actor):
        return failure
    template = find_template(cluster, template_key(actor))
    its_cause = template and hindrance(cluster, template)
    detail = f": {its_cause.message}" if its_cause else "."
    return Ending(Reason.WAITING_FOR_TEMPLATE, f"{template_key(actor)} is not ready yet{detail}")


def explain_to_callers(cluster: Cluster, actor: ActorRecord) -> None:
    if actor.key in cluster.callers and (cause := delay(cluster, actor)):
        _tell_callers(cluster, actor, WakeDelayed(actor.key.host, cause.reason, cause.message))


def turn_away(cluster: Cluster, actor: ActorRecord, cause: Ending) -> None:
    """Tell all who wait for the actor that it will not run."""
    _tell_callers(cluster, actor, refusal(actor, cause))
    cluster.emit(Conclude(actor.key, Operation.RESUME, _error(actor, cause)))
    actor.awake_until = None
    unwant(cluster, actor)


def refusal(actor: ActorRecord, cause: Ending) -> WakeRefused:
    return WakeRefused(actor.key.host, 502, cause.reason, _error(actor, cause).message)


def unwant(cluster: Cluster, actor: ActorRecord) -> None:
    actor.wish = None
    cluster.callers.pop(actor.key, None)
    cluster.save(actor)


def _error(actor: ActorRecord, cause: Ending) -> BerthError:
    crashed = " has crashed" if actor.failure else ""
    return BerthError(f"{actor.key}{crashed} ({cause.reason}): {cause.message}")


def _tell_callers(cluster: Cluster, actor: ActorRecord, message: WakeDelayed | WakeRefused) -> None:
    for name in cluster.callers.get(actor.key, ()):
        if node := cluster.nodes.get(name):
            cluster.send(node, message)


def _serving(cluster: Cluster, actor: ActorRecord) -> None:
    unwant(cluster, actor)
    cluster.emit(Conclude(actor.key, Operation.RESUME))


def _conclude_suspend(cluster: Cluster, actor: ActorRecord, failure: Ending | None) -> None:
    if actor.roll_to and failure is None and not actor.deleting:
        go_back(cluster, actor)
    actor.suspend_asked, actor.roll_to = False, None
    cluster.emit(Conclude(actor.key, Operation.SUSPEND, _error(actor, failure) if failure else None))


def go_back(cluster: Cluster, actor: ActorRecord) -> None:
    """Make the named snapshot that was asked for its latest. It has no live attempt."""
    assert actor.roll_to
    saved = replication.share(cluster, actor.named[actor.roll_to])
    cluster.announce(actor.key, "WentBack", f'It is at its snapshot "{actor.roll_to}", as asked.')
    actor_snapshots.push(cluster, actor, saved)
    actor.failed_wakes = 0
    actor.revision, actor.roll_to, actor.note, actor.wish = saved.revision, None, None, actor.wish and Wish()
    actor.start_over()
    for lost in cluster.attempts_of(actor):
        cluster.disown(lost)
    hold(cluster, actor)


def guard_of(cluster: Cluster, actor: ActorRecord) -> Guard:
    launched = (attempt.launch.actor for attempt in cluster.live(actor))
    if launch := next(launched, None):
        return launch.guard
    access = actor.manifest.spec.access or revision_to_run(cluster, actor).spec.access
    return Guard(access, cluster.token_digest(actor.uid))


def roll_back(cluster: Cluster, actor: ActorRecord, ending: Ending, attempt: str) -> None:
    if actor.deleting:
        return
    target = "a fresh start, as it had no snapshot"
    if actor.latest:
        target = f"its snapshot of {cluster.moment(actor.latest.taken_at):%Y-%m-%d %H:%M:%S} UTC"
    reason = ending.reason if ending.reason in _TELLING_CAUSES else Reason.ROLLED_BACK
    actor.note = Ending(reason, f"Rolled back to {target}. The cause of the rollback: {ending.message}")
    actor.rollbacks += 1
    cluster.announce(actor.key, Reason.ROLLED_BACK, actor.note.message, attempt)


def _origin(cluster: Cluster, actor: ActorRecord) -> Saved | None:
    """What its next attempt restores. Its own snapshot is worth waiting for, but a golden one is not."""
    if actor.chosen:
        return actor.chosen
    revision = revision_to_run(cluster, actor)
    golden = revision.golden if revision.spec.has_golden_snapshot else None
    return golden if golden and golden.stored else None


def _blueprint(cluster: Cluster, actor: ActorRecord) -> Blueprint:
    revision, origin = revision_to_run(cluster, actor), _origin(cluster, actor)
    launch = ActorLaunch(
        name=actor.manifest.metadata.name,
        revision=revision.id,
        image=origin.snapshot.needs.image if origin and not revision.spec.task.durable else revision.image,
        restore=origin.snapshot if origin else None,
        golden=origin is not None and origin is revision.golden,
        # Its own outbound rule must hold from its program's first step, which a warm instance has already taken.
        warm=0 if actor.chosen or actor.manifest.spec.outbound else revision.spec.warm_instances,
        freeze_after_s=seconds_or_never(revision.spec.idle.freeze_after),
        suspend_after_s=seconds_or_never(revision.spec.idle.suspend_after),
        awaited=actor.key in cluster.callers,
        guard=guard_of(cluster, actor),
    )
    program = revision.resolved
    if outbound := actor.manifest.spec.outbound:
        program = msgspec.structs.replace(program, task=msgspec.structs.replace(program.task, outbound=outbound))
    return replace(
        blueprint_of(cluster, revision, launch),
        program=program,
        recovery=actor.manifest.spec.recovery or revision.spec.recovery,
        pool=revision.spec.pool.lower(),
        only_node=origin.nodes[0] if origin and not origin.stored else None,
        near=tuple(replication.holders(cluster, origin)) if origin and origin is not revision.golden else (),
        queue=revision.spec.queue,
        priority=revision.spec.priority,
        priority_class=revision.spec.priority_class,
        routed=True,
    )


def _restored_golden(revision: Revision, attempt: Attempt) -> bool:
    launched = attempt.launch.actor
    return bool(launched and revision.golden and launched.restore == revision.golden.snapshot)


def _probation_s(attempt: Attempt) -> float:
    """For how long an exit counts against a wake. A passive sandbox ends of its commands, and seldom of its past."""
    return SOUND_AFTER_S if attempt.launch.restores_memory and not attempt.launch.task.passive else STEADY_AFTER_S
