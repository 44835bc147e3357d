"""Which of its automatic saves an actor keeps, and what becomes of them when its attempt ends.

A save counts once the server has it, and only then takes the place of the one before. It stands apart from the latest
and the previous snapshot until it is needed: a crash makes it the latest, and so does a node that suspends an actor
which has not run since.
"""

from berth.core.lifecycle import SETTLED
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.revisions import hold
from berth.model.attempts import ActorLaunch, Save, attempt_of


def add(cluster: Cluster, actor: ActorRecord, attempt: Attempt, save: Save, launch: ActorLaunch) -> None:
    settle(cluster, actor)
    saved = replication.commit(cluster, actor, attempt, save.snapshot, launch.revision)
    saved.overrides, saved.at_work = launch.overrides, bool(attempt.work)
    saved.automatic, saved.suspect = True, save.suspect or bool(actor.latest and actor.latest.suspect)
    saved.taken_at = min(max(save.taken_at, attempt.began_at), cluster.now)
    _discard(cluster, actor.pending_save)
    actor.pending_save = saved
    settle(cluster, actor)
    hold(cluster, actor)


def settle(cluster: Cluster, actor: ActorRecord) -> None:
    """Follow what has reached the server, and which attempts are over."""
    save, pending = actor.save, actor.pending_save
    if pending:
        attempt = _attempt_behind(cluster, pending)
        # A lost attempt's is kept as it is: its node may return, and offer that very save as its suspend.
        if attempt and attempt.phase not in SETTLED and pending.stored:
            _discard(cluster, save)
            actor.save, actor.pending_save = pending, None
        elif not (attempt and (attempt.phase not in SETTLED or attempt.recoverable)):
            _discard(cluster, pending)
            actor.pending_save = None
    if actor.save and _is_superseded(cluster, actor, actor.save):
        forget(cluster, actor)
    if actor.save is not save or actor.pending_save is not pending:
        hold(cluster, actor)
        cluster.save(actor)


def take(actor: ActorRecord, snapshot: str) -> SnapshotRef | None:
    """Give up the record of a save that has become a suspend, wherever it is held."""
    for field in ("pending_save", "save", "latest"):
        saved: SnapshotRef | None = getattr(actor, field)
        if saved and saved.snapshot.id == snapshot:
            setattr(actor, field, None)
            saved.automatic = False
            return saved
    return None


def promote(cluster: Cluster, actor: ActorRecord, *, origin_lasted: bool = True) -> None:
    """Make its save the latest. That pushes out no suspend that a user could go back to, only other saves."""
    held = [each for each in (actor.latest, actor.previous, actor.fallback) if each]
    earlier = [each for each in held if each.automatic]
    if not origin_lasted:
        earlier.reverse()  # The newer ones may all have caught the program on its way out.
    ranked = [each for each in held if not each.automatic] + earlier
    for each in ranked[2:]:
        replication.discard(cluster, each)
    actor.latest, actor.previous, actor.fallback = (actor.save, *ranked, None, None)[:3]
    actor.save = None


def forget(cluster: Cluster, actor: ActorRecord) -> None:
    _discard(cluster, actor.save)
    actor.save = None


def unsaved_since(actor: ActorRecord, attempt: Attempt) -> float | None:
    """From when on a crash of this live attempt would lose what it has done. None if it would lose nothing."""
    if attempt.started_at is None or attempt.ending:
        return None
    own = actor.last_stored if actor.last_stored and attempt_of(actor.last_stored.snapshot.id) == attempt.id else None
    since = own.taken_at if own else attempt.started_at
    if actor.pending_save or not own:
        return since
    return None if attempt.clean else max(since, attempt.dirty_since)


def _attempt_behind(cluster: Cluster, saved: SnapshotRef) -> Attempt | None:
    return cluster.attempts.get(attempt_of(saved.snapshot.id))


def _is_superseded(cluster: Cluster, actor: ActorRecord, save: SnapshotRef) -> bool:
    """While its attempt runs it is the newest, whatever the clocks say."""
    if (attempt := _attempt_behind(cluster, save)) and attempt.ending is None:
        return False
    return any(each and each.stored and each.taken_at >= save.taken_at for each in (actor.latest, actor.previous))


def _discard(cluster: Cluster, saved: SnapshotRef | None) -> None:
    if saved:
        replication.discard(cluster, saved)
