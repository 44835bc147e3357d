"""What users can ask of an actor. Most only record an intent, which its plan then follows.

A fork or a named snapshot is one more holder of a snapshot, so it costs the same whatever its size.
"""

from msgspec.structs import replace

from berth.core.events import KindRequest
from berth.core.reconcile import replan
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.state.outcome import CompleteOperation
from berth.core.tenants import quotas
from berth.core.volumes import copies
from berth.core.workloads import attempts
from berth.kinds.actor import deadlines, snapshots, undos, volumes, wakes, work
from berth.kinds.actor.alarms import MAX_ALARMS
from berth.kinds.actor.handlers import ActorHandlers
from berth.kinds.actor.record import ActorRecord, Alarm, Pause, Source, WakeRequest
from berth.kinds.actor.revisions import exempt, hold
from berth.kinds.actor.spec import Actor
from berth.kinds.actor.wakes import Operation
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.errors import Conflict, Invalid, NotFound
from berth.model.names import ROUTED, Key, suggestion

MAX_NAMED_SNAPSHOTS = 32


class ResumeAsked(KindRequest, frozen=True):
    operation = Operation.RESUME
    source: Source = Source.LATEST
    run_for_s: float | None = None
    """Its deadline is to be so far from when it runs."""

    def execute(self, cluster: Cluster) -> None:
        actor, key, source = require_actor(cluster, self.key), self.key, self.source
        awake = any(not attempt.evicted for attempt in cluster.live(actor))
        if source is Source.PREVIOUS and (undos.is_rolled_back(actor) if awake else undos.can_undo(actor)):
            _undo_rollback(cluster, actor)
            source = Source.LATEST
        elif source is not Source.LATEST and awake:
            raise Conflict(f"{key} is awake, and this would throw its memory away. Suspend it first.")
        elif source is Source.PREVIOUS and actor.previous is None:
            raise Conflict(f"{key} has no previous snapshot. Resume it with --fresh to start it anew.")
        deadlines.on_resume(cluster, actor, self.run_for_s)
        if wakes.is_running(cluster, actor):
            deadlines.on_running(cluster, actor)
            cluster.emit(CompleteOperation(key, Operation.RESUME))
        else:
            actor.start_over()
            actor.wake = WakeRequest(actor.source if awake else source)
            cluster.save(actor)
        cluster.record_event(key, "ResumeAsked", f"It is to be resumed ({self.source}).", by=self.by)
        if not cluster.live(actor):
            wakes.refuse_at_dead_end(cluster, actor)


class SuspendAsked(KindRequest, frozen=True, kw_only=True):
    operation = Operation.SUSPEND
    briefly: bool = False
    """Only its snapshot is wanted, so it wakes again."""

    def execute(self, cluster: Cluster) -> None:
        _suspend(cluster, require_actor(cluster, self.key), briefly=self.briefly)
        cluster.record_event(self.key, "SuspendAsked", "It is to be suspended.", by=self.by)


class PauseAsked(KindRequest, frozen=True):
    """A suspend after which it stays asleep."""

    operation = Operation.SUSPEND
    end_commands: bool = False

    def execute(self, cluster: Cluster) -> None:
        actor = require_actor(cluster, self.key)
        if self.end_commands:
            require_only_commands(cluster, actor)
        _suspend(cluster, actor)
        begun = deadlines.pause_of(cluster, actor) or Pause(cluster.now)
        deadlines.pause(cluster, actor, replace(begun, ends_commands=begun.ends_commands or self.end_commands))
        cluster.record_event(self.key, "PauseAsked", "It is to be paused.", by=self.by)


class DeadlineAsked(KindRequest, frozen=True):
    seconds: float
    only_later: bool = False

    def execute(self, cluster: Cluster) -> None:
        if (actor := require_actor(cluster, self.key)).deadline_at is None:
            raise Conflict(f"{self.key} has no deadline. Give it one with `deadline` in its spec.")
        if deadlines.is_paused(cluster, actor):
            raise Conflict(f"{self.key} is paused, and gets a new deadline when it is resumed.")
        if self.only_later and actor.run_for_s is not None:
            deadlines.on_resume(cluster, actor, max(self.seconds, actor.run_for_s))
        elif not self.only_later or cluster.now + self.seconds > actor.deadline_at:
            deadlines.move(cluster, actor, self.seconds)


class KeepAwakeAsked(KindRequest, frozen=True):
    """For so long it is not idle, and is woken again if it is drained, preempted or dies."""

    seconds: float

    def execute(self, cluster: Cluster) -> None:
        if (actor := require_actor(cluster, self.key)).failure and self.seconds:
            raise Conflict(f"{self.key} has crashed ({actor.failure.reason}). Resume it first.")
        if self.seconds:
            deadlines.on_resume(cluster, actor)
        _keep_awake(cluster, actor, self.seconds)


class RollBackAsked(KindRequest, frozen=True):
    """One that is awake is suspended first, so that what it leaves is its previous snapshot, and not lost."""

    operation = Operation.SUSPEND
    snapshot: str

    def execute(self, cluster: Cluster) -> None:
        _usable(actor := require_actor(cluster, self.key), self.snapshot)
        if cluster.live(actor):
            _suspend(cluster, actor)
        actor.roll_to = name = self.snapshot.lower()
        cluster.record_event(self.key, "RollBackAsked", f'It is to go back to its snapshot "{name}".', by=self.by)
        if not cluster.live(actor):
            snapshots.go_back(cluster, actor)
            cluster.emit(CompleteOperation(self.key, Operation.SUSPEND))
        cluster.save(actor)


class HoldAsked(KindRequest, frozen=True):
    """Once it is suspended, keep it so and have its volumes copied. No seconds end the hold."""

    hold: str
    seconds: float = 0

    def execute(self, cluster: Cluster) -> None:
        actor = cluster.require(ActorRecord, self.key)
        holds = actor.holds | {self.hold: cluster.now + self.seconds}
        actor.holds = {hold: until for hold, until in holds.items() if until > cluster.now}
        if self.seconds and any(volume.stuck for volume in actor.working_volumes.values()):
            copies.ask(cluster, actor)
        cluster.save(actor)


class CopiesAsked(KindRequest, frozen=True):
    def execute(self, cluster: Cluster) -> None:
        copies.ask(cluster, require_actor(cluster, self.key))


class ForkAsked(KindRequest, frozen=True):
    name: str
    snapshot: str | None = None
    """None is its latest."""
    manifest: Actor | None = None
    """In place of its source's, from which it must not differ in `template` or in what its memory was started with."""
    paused: bool = False
    """It then takes the place of a paused actor that has its name."""
    end_commands: bool = False

    @property
    def needs(self) -> list[Key]:
        return [self.key, self.key._replace(name=self.name.lower())]

    def execute(self, cluster: Cluster) -> None:
        source = require_actor(cluster, self.key)
        origin = _latest(source) if self.snapshot is None else _usable(source, self.snapshot)
        if self.end_commands:
            require_only_commands(cluster, source)
        old = cluster.get(ActorRecord, self.needs[1]) if self.paused else None
        quotas.require_actors(cluster, self.key.namespace, 0 if old else 1)
        if old:
            _remove_paused(cluster, old, source)
        require_vacant(cluster, self.key, self.name)
        manifest = self.manifest or source.manifest
        its = source.working_volumes if self.snapshot is None else source.named_volumes.get(self.snapshot.lower(), {})
        fork = ActorRecord(
            manifest=replace(manifest, metadata=replace(manifest.metadata, name=self.name)),
            uid=cluster.new_id(),
            created_at=cluster.now,
            revision=origin.revision if origin else source.revision,
            latest=replication.share(cluster, origin) if origin else None,
            own_volumes={0: volumes.clones(cluster, its)} if its else {},
            own=source.own,
            overrides=dict(source.overrides),
            exempt_from=source.exempt_from,
            forked_from=source.manifest.metadata.name,
            pause=Pause(cluster.now, ends_commands=self.end_commands) if self.paused else None,
            ending_commands=self.end_commands,
        )
        work.go_on(fork)
        deadlines.begin(cluster, fork)
        ActorHandlers().on_created(cluster, fork)
        if self.snapshot is not None:
            exempt(cluster, fork)
        cluster.record_event(fork.key, "Created", f"As a fork of {self.key}.", by=self.by)


class NameAsked(KindRequest, frozen=True):
    """Keep an actor's latest snapshot under this name. A name that is in use moves to it."""

    name: str

    def execute(self, cluster: Cluster) -> None:
        require_room(cluster, actor := require_actor(cluster, self.key), name := self.name.lower())
        if (latest := _latest(actor)) is None:
            raise Conflict(f"{self.key} has no snapshot. Resume it, and try again.")
        before, actor.named[name] = actor.named.get(name), replication.share(cluster, latest)
        actor.undos.pop(name, None)
        volumes.release(cluster, actor.named_volumes.pop(name, {}))
        if actor.working_volumes:
            actor.named_volumes[name] = volumes.clones(cluster, actor.working_volumes)
        _drop(cluster, actor, before)
        cluster.record_event(self.key, "SnapshotNamed", f'Its latest snapshot is kept as "{name}".', by=self.by)


class UnnameAsked(KindRequest, frozen=True):
    name: str

    def execute(self, cluster: Cluster) -> None:
        _named(actor := require_actor(cluster, self.key), self.name)
        if actor.roll_to == (name := self.name.lower()):
            raise Conflict(f"{self.key} is being rolled back to that snapshot.")
        volumes.release(cluster, actor.named_volumes.pop(name, {}))
        actor.undos.pop(name, None)
        _drop(cluster, actor, actor.named.pop(name))
        cluster.record_event(self.key, "SnapshotDeleted", f'The snapshot "{name}" is deleted.', by=self.by)


class AlarmAsked(KindRequest, frozen=True):
    """Set an alarm, in place of any that has this name."""

    name: str
    delay_s: float
    path: str | None = None

    def execute(self, cluster: Cluster) -> None:
        actor, name, at = require_actor(cluster, self.key), self.name.lower(), cluster.now + self.delay_s
        if name not in actor.alarms and len(actor.alarms) >= MAX_ALARMS:
            if (given_up := next((its for its, each in actor.alarms.items() if each.due_at is None), None)) is None:
                raise Conflict(f"{self.key} has {MAX_ALARMS} alarms, which is the most. Cancel one first.")
            del actor.alarms[given_up]
        actor.alarms[name] = Alarm(id=cluster.new_id(), at=at, due_at=at, path=self.path)
        cluster.save(actor)


class CancelAlarmAsked(KindRequest, frozen=True):
    name: str

    def execute(self, cluster: Cluster) -> None:
        if (actor := require_actor(cluster, self.key)).alarms.pop(self.name.lower(), None) is None:
            hint = suggestion(self.name, list(actor.alarms)) if actor.alarms else "It has none."
            raise NotFound(f'{self.key} has no alarm "{self.name[:80]}". {hint}')
        cluster.save(actor)


def require_actor(cluster: Cluster, key: Key) -> ActorRecord:
    if (actor := cluster.require(ActorRecord, key)).deleting:
        raise Conflict(f"{key} is being deleted.")
    return actor


def require_only_commands(cluster: Cluster, actor: ActorRecord) -> None:
    if not deadlines.runs_only_commands(cluster, actor):
        raise Invalid(f"{actor.key} has a program of its own, and {deadlines.HAS_A_PROGRAM}.")


def require_vacant(cluster: Cluster, beside: Key, name: str) -> None:
    for taken in (Key.of(kind, name, beside.namespace) for kind in ROUTED):
        if taken in cluster.objects:
            raise Conflict(f"{taken} already exists. Choose another name, or delete it first.")


def require_room(cluster: Cluster, actor: ActorRecord, text: str) -> None:
    quotas.require_storage(cluster, actor.key.namespace)
    if text.lower() not in (own := actor.named.keys() - actor.undos.keys()) and len(own) >= MAX_NAMED_SNAPSHOTS:
        raise Conflict(f"{actor.key} has {MAX_NAMED_SNAPSHOTS} named snapshots, which is the most. Delete one first.")


def _suspend(cluster: Cluster, actor: ActorRecord, *, briefly: bool = False) -> None:
    key = actor.key
    if actor.failure:
        raise Conflict(f"{key} has crashed ({actor.failure.reason}), so there is nothing to suspend.")
    if not briefly:
        _keep_awake(cluster, actor, 0)
    if actor.wake and not briefly:
        wakes.clear_wake(cluster, actor)
        cluster.emit(CompleteOperation(key, Operation.RESUME, Conflict(f"{key} was suspended before it could run.")))
    if cluster.live(actor):
        actor.suspend_asked, actor.wake = True, (actor.wake or WakeRequest()) if briefly else None
        cluster.save(actor)
    elif lost := [attempt for attempt in cluster.attempts_of(actor) if attempt.recoverable]:
        error = Conflict(f'{key} was running on node "{lost[0].node}", which is lost: nothing can be saved.')
        cluster.emit(CompleteOperation(key, Operation.SUSPEND, error))
    else:
        cluster.emit(CompleteOperation(key, Operation.SUSPEND))


def _remove_paused(cluster: Cluster, actor: ActorRecord, spared: ActorRecord) -> None:
    """With no attempt to wait for, it is gone within this step."""
    if actor is spared or not actor.pause or cluster.attempts_of(actor):
        raise Conflict(f"{actor.key} is in use, so it cannot be replaced.")
    actor.deleting = True
    cluster.save(actor)
    replan(cluster)


def _undo_rollback(cluster: Cluster, actor: ActorRecord) -> None:
    """One that is awake is stopped, since a suspend would push out the snapshot that it is to return to."""
    if live := cluster.live(actor):
        actor.undo_asked = True
        attempts.stop(cluster, live[0], Ending(Reason.STOPPED, "Stopped: its rollback is undone."))
    else:
        snapshots.undo_going_back(cluster, actor)


def _keep_awake(cluster: Cluster, actor: ActorRecord, seconds: float) -> None:
    if seconds or actor.awake_until:
        actor.awake_until = cluster.now + seconds if seconds else None
        cluster.save(actor)
        for attempt in cluster.attempts_of(actor):
            attempt.awake_until = actor.awake_until or 0
            cluster.save(attempt)
            cluster.order(attempt)


def _named(actor: ActorRecord, text: str) -> SnapshotRef:
    if (saved := actor.named.get(text.lower())) is None:
        hint = suggestion(text, list(actor.named)) if actor.named else "It has none."
        raise NotFound(f'{actor.key} has no snapshot "{text[:80]}". {hint}')
    return saved


def _usable(actor: ActorRecord, text: str) -> SnapshotRef:
    """What a rollback has displaced may still be on its way."""
    saved, its_volumes = _named(actor, text), actor.named_volumes.get(text.lower(), {})
    if not (saved.stored and all(volume.current for volume in its_volumes.values())):
        raise Conflict(f'The snapshot "{text}" of {actor.key} has not reached the server yet. Try again.')
    return saved


def _latest(actor: ActorRecord) -> SnapshotRef | None:
    if actor.latest and not actor.latest.stored:
        raise Conflict(f"The latest snapshot of {actor.key} has not reached the server yet. Try again.")
    volumes.require_current(actor)
    return actor.latest


def _drop(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef | None) -> None:
    if saved:
        replication.discard(cluster, saved)
    hold(cluster, actor)
    cluster.save(actor)
