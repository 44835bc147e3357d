"""What a rollback displaces: the actor's latest snapshot and its volumes.

They are set aside, where `--previous` leads to them, until the actor has a newer snapshot. Then they become a named
snapshot. Nothing tells a look at an old snapshot from new work on it, so several are kept.
"""

import math
from itertools import count

from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.volumes import holders
from berth.kinds.actor import volumes
from berth.kinds.actor.record import ActorRecord, SetAside, Undo, Volumes
from berth.kinds.actor.revisions import hold

MAX_KEPT = 4
RECENT_S = 86_400.0


def can_undo(actor: ActorRecord) -> bool:
    return actor.set_aside is not None and actor.set_aside.snapshots == _snapshot_ids(actor)


def is_rolled_back(actor: ActorRecord) -> bool:
    """Its latest snapshot is one that a rollback put there."""
    return actor.set_aside is not None and not actor.set_aside.undone and can_undo(actor)


def displace(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef, its_volumes: Volumes) -> None:
    """Give it these. What an earlier rollback gave it is no work of its own, unless it has run since."""
    if actor.set_aside and is_rolled_back(actor) and not actor.note:
        _release(cluster, actor.latest, actor.working_volumes)
    else:
        _retire(cluster, actor)
        since_s = cluster.now - actor.rolled_back_at if actor.rolled_back_at else None
        actor.set_aside = SetAside(actor.working_volumes, ("", ""), saved=actor.latest, undo=Undo(cluster.now, since_s))
    actor.rolled_back_at = cluster.now
    _give(cluster, actor, saved, its_volumes)


def swap(cluster: Cluster, actor: ActorRecord) -> None:
    """Exchange what it has for what is set aside."""
    aside = actor.set_aside
    assert aside
    saved, its_volumes = aside.saved, aside.volumes
    aside.saved, aside.volumes, aside.undone = actor.latest, actor.working_volumes, not aside.undone
    _give(cluster, actor, saved, its_volumes)


def settle(cluster: Cluster, actor: ActorRecord) -> None:
    if actor.set_aside and not can_undo(actor):
        _retire(cluster, actor)
        hold(cluster, actor)
        cluster.save(actor)
    for volume in (each for name in actor.undos for each in actor.named_volumes.get(name, {}).values()):
        if volume.disk and volume.current:
            holders.give_up_disk(cluster, volume)
            cluster.save(actor)


def forget(cluster: Cluster, actor: ActorRecord, lost: SnapshotRef) -> bool:
    """False if the snapshot is none of these."""
    if actor.set_aside and actor.set_aside.saved is lost:
        replication.discard(cluster, lost)
        actor.set_aside.saved = None
        return True
    if name := next((name for name in actor.undos if actor.named[name] is lost), None):
        _drop(cluster, actor, name)
    return name is not None


def _give(cluster: Cluster, actor: ActorRecord, saved: SnapshotRef | None, its_volumes: Volumes) -> None:
    assert actor.set_aside
    actor.latest, actor.own_volumes = saved, {0: its_volumes} if its_volumes else {}
    actor.set_aside.snapshots = _snapshot_ids(actor)
    cluster.dirty.holders[actor.key] = None


def _retire(cluster: Cluster, actor: ActorRecord) -> None:
    if (aside := actor.set_aside) is None:
        return
    actor.set_aside = None
    if aside.undone or not aside.saved:
        _release(cluster, aside.saved, aside.volumes)
        return
    if len(actor.undos) >= MAX_KEPT:
        spare = (name for name in actor.undos if name != actor.roll_to)
        _drop(cluster, actor, min(spare, key=lambda name: _worth(cluster, actor.undos[name])))
    newest = max((int(name.removeprefix("undo-")) for name in actor.undos), default=0)
    name = next(each for number in count(newest + 1) if (each := f"undo-{number}") not in actor.named)
    actor.named[name], actor.undos[name] = aside.saved, aside.undo
    if aside.volumes:
        actor.named_volumes[name] = aside.volumes
    cluster.record_event(actor.key, "SnapshotNamed", f'What it had before a rollback is kept as "{name}".')


def _worth(cluster: Cluster, undo: Undo) -> tuple[bool, float]:
    """A look lasts a moment, so the longer that it was since the rollback before, the more likely it is work."""
    if undo.at < cluster.now - RECENT_S:
        return False, undo.at
    return True, math.inf if undo.since_s is None else undo.since_s


def _drop(cluster: Cluster, actor: ActorRecord, name: str) -> None:
    del actor.undos[name]
    _release(cluster, actor.named.pop(name), actor.named_volumes.pop(name, {}))
    cluster.record_event(actor.key, "SnapshotDeleted", f'The snapshot "{name}" is deleted.')


def _release(cluster: Cluster, saved: SnapshotRef | None, its_volumes: Volumes) -> None:
    if saved:
        replication.discard(cluster, saved)
    volumes.release(cluster, its_volumes)


def _snapshot_ids(actor: ActorRecord) -> tuple[str, str]:
    return actor.latest.snapshot.id if actor.latest else "", actor.previous.snapshot.id if actor.previous else ""
