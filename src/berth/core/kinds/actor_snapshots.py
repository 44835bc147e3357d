"""Which of its own snapshots an actor keeps.

It keeps two: the latest, and the one that the latest was grown from. The second has restored at least once, which no
checksum can promise of the first. A suspect snapshot may hold a program that is hung, so it is kept beside those two,
and pushes out only other suspect ones.
"""

from berth.core.records import ActorRecord, Saved
from berth.core.snapshots import replication
from berth.core.state import Cluster


def push(cluster: Cluster, actor: ActorRecord, saved: Saved | None, *, origin_answered: bool = True) -> None:
    """Make this the latest. None is a fresh start."""
    held = [each for each in (actor.latest, actor.previous, actor.fallback) if each]
    sound = [each for each in held if not each.suspect]
    if saved and saved.suspect and sound:
        if actor.previous and actor.previous.suspect and not origin_answered:
            sound.reverse()  # Going back one has not helped, so the next try goes further.
        kept = sound[:2]
    else:
        kept = held[:1] + (sound[:1] if held and held[0].suspect else [])
    for each in held:
        if not any(each is other for other in kept):
            replication.discard(cluster, each)
    actor.latest, actor.previous, actor.fallback = (saved, *kept, None, None)[:3]


def drop(cluster: Cluster, actor: ActorRecord, saved: Saved) -> None:
    """One of them is lost. The older ones move up."""
    replication.discard(cluster, saved)
    if saved is actor.latest:
        actor.latest = actor.previous
    if saved is not actor.fallback:
        actor.previous = actor.fallback
    actor.fallback = None
