"""Which of its own snapshots an actor keeps, and going back to one.

It keeps two: the latest, and the one that the latest was grown from. The second has restored at least once, which no
checksum can promise of the first. A suspect snapshot may hold a program that is hung, so it is kept beside those two,
and pushes out only other suspect ones. `saves` has the rules for those that are taken while the actor runs on.
"""

from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.kinds.actor import saves, undos, volumes
from berth.kinds.actor.record import ActorRecord, WakeRequest
from berth.kinds.actor.revisions import exempt, hold, own_snapshot, revision_to_run
from berth.model.api.status import Reason, show_moment
from berth.model.attempts import Ending

_TELLING_CAUSES = (Reason.NODE_LOST, Reason.OUT_OF_MEMORY, Reason.OUT_OF_DISK, Reason.TOO_MANY_PROCESSES)
"""Of a rollback. The status names these in place of `RolledBack`."""


def add_suspend(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef, *, origin_answered: bool) -> None:
    """Until the server has this, the newest snapshot that it does have is kept too."""
    held, last_stored = sorted(_held(actor), key=lambda each: each.automatic), actor.last_stored
    for each in _rotate(actor, saved, held, origin_answered=origin_answered):
        if each is last_stored:
            actor.save = each
        else:
            replication.discard(cluster, each)
    if saved.stored:
        saves.forget(cluster, actor)
    if actor.pending_save:
        replication.discard(cluster, actor.pending_save)
        actor.pending_save = None


def push(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef | None) -> None:
    """Make this the latest, as a user has asked. None is a fresh start."""
    saves.forget(cluster, actor)
    for each in _rotate(actor, saved, _held(actor), origin_answered=True):
        replication.discard(cluster, each)


def _held(actor: ActorRecord) -> list[SnapshotRef]:
    return [each for each in (actor.latest, actor.previous, actor.fallback) if each]


def _rotate(
    actor: ActorRecord, saved: SnapshotRef | None, held: list[SnapshotRef], *, origin_answered: bool
) -> list[SnapshotRef]:
    """Returns those that are pushed out."""
    sound = [each for each in held if not each.suspect]
    if saved and saved.suspect and sound:
        if actor.previous and actor.previous.suspect and not origin_answered:
            sound.reverse()  # Going back one has not helped, so the next try goes further.
        kept = sound[:2]
    else:
        kept = held[:1] + (sound[:1] if held and held[0].suspect else [])
    actor.latest, actor.previous, actor.fallback = (saved, *kept, None, None)[:3]
    return [each for each in held if not any(each is other for other in kept)]


def drop(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef) -> None:
    """One of them is lost. The older ones move up."""
    if undos.forget(cluster, actor, saved):
        return
    replication.discard(cluster, saved)
    if was_latest := saved is actor.latest:
        actor.latest = actor.previous
    if saved is not actor.fallback:
        actor.previous = actor.fallback
    actor.fallback = None
    if was_latest and actor.save and not (actor.latest and actor.latest.taken_at > actor.save.taken_at):
        saves.promote(cluster, actor)


def go_back(cluster: Cluster, actor: ActorRecord) -> None:
    """Make the named snapshot that was asked for its latest. It has no live attempt."""
    assert actor.roll_to
    saved = replication.share(cluster, actor.named[actor.roll_to])
    cluster.record_event(actor.key, "WentBack", f'It is at its snapshot "{actor.roll_to}", as asked.')
    saves.forget(cluster, actor)
    undos.displace(cluster, actor, saved, volumes.clones(cluster, actor.named_volumes.get(actor.roll_to, {})))
    _begin_at_latest(cluster, actor)


def undo_going_back(cluster: Cluster, actor: ActorRecord) -> None:
    """Return to what a rollback set aside. Doing so again returns from there."""
    cluster.record_event(actor.key, "WentBack", "Its rollback is undone, as asked.")
    saves.forget(cluster, actor)
    undos.swap(cluster, actor)
    _begin_at_latest(cluster, actor)


def _begin_at_latest(cluster: Cluster, actor: ActorRecord) -> None:
    actor.revision, actor.failed_wakes = actor.latest.revision if actor.latest else actor.revision, 0
    actor.roll_to, actor.note, actor.wake = None, None, actor.wake and WakeRequest()
    actor.start_over()
    exempt(cluster, actor)
    for lost in cluster.attempts_of(actor):
        cluster.disown(lost)
    hold(cluster, actor)


def roll_back(cluster: Cluster, actor: ActorRecord, ending: Ending, attempt: str) -> None:
    if actor.deleting:
        return
    target = "a fresh start, as it had no snapshot"
    if actor.latest:
        sort = "save" if actor.latest.automatic else "snapshot"
        target = f"its {sort} of {show_moment(actor.latest.taken_at + cluster.clock_offset_s)}"
    reason = ending.reason if ending.reason in _TELLING_CAUSES else Reason.ROLLED_BACK
    kept = " Its volumes keep what was written." if actor.working_volumes else ""
    actor.note = Ending(reason, f"Rolled back to {target}.{kept} The cause of the rollback: {ending.message}")
    actor.crash, actor.rollbacks = ending, actor.rollbacks + 1
    cluster.record_event(actor.key, Reason.ROLLED_BACK, actor.note.message, attempt)


def note_crash(cluster: Cluster, actor: ActorRecord, ending: Ending, attempt: Attempt) -> None:
    if not loses_nothing(attempt):
        roll_back(cluster, actor, ending, attempt.id)
    elif not actor.deleting:
        actor.note = Ending(ending.reason, f"It stopped, and its durable folder is as it left it. {ending.message}")
        cluster.record_event(actor.key, ending.reason, actor.note.message, attempt.id)


def loses_nothing(attempt: Attempt) -> bool:
    """In a crash: all that it would keep through a suspend is on a volume."""
    return bool(attempt.launch.task.durable and attempt.launch.volumes)


def outgrow(cluster: Cluster, actor: ActorRecord, ending: Ending, attempt: Attempt) -> None:
    """Its volumes are newer than the memory that it was to restore, and it is the memory that gives way."""
    saved = actor.chosen
    if saved and saved.snapshot == attempt.launch.restore and attempt.launch.task.runs_only_commands:
        saved.outgrown, moment = True, show_moment(saved.taken_at + cluster.clock_offset_s)
        outcome = f"So its commands are ended. It keeps its volumes, and its other files as they were at {moment}."
    else:
        if actor.latest:
            push(cluster, actor, None)
        actor.wake = actor.wake and WakeRequest()
        outcome = "So it starts afresh on its volumes, without its memory and its other files."
    crash = actor.crash if actor.note else None
    reason = crash.reason if crash and crash.reason in _TELLING_CAUSES else ending.reason
    words = f"{ending.message} {outcome}{f' It had stopped: {crash.message}' if crash else ''}"
    actor.note = Ending(reason, words)
    cluster.record_event(actor.key, ending.reason, words, attempt.id)


def origin_of(cluster: Cluster, actor: ActorRecord) -> SnapshotRef | None:
    """What its next attempt restores. It waits for its own snapshot, but not for a golden one."""
    if (own := own_snapshot(cluster, actor)) or actor.own:
        return own
    revision = revision_to_run(cluster, actor)
    golden = revision.golden if revision.spec.has_golden_snapshot else None
    return golden if golden and golden.stored else None
