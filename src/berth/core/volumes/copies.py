"""Orders copies of volumes, one of each at a time, and takes them in.

A copy is due every minute while its volume may be written, soon after the last writer has ended, and at once if someone
waits for it. The one before it stays until the server has the new one.
"""

from berth.core.records.objects import Copying, Stored, VolumeRecord, VolumeState
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster, CopiesOf
from berth.core.state.nodes import Node
from berth.core.state.usage import VACATING
from berth.core.volumes import backups, holders
from berth.model.api.status import Reason
from berth.model.attempts import MAX_MESSAGE_CHARS, save_id
from berth.model.backoff import back_off_s
from berth.model.link.messages import DISK, Artifact
from berth.model.link.volumes import CopyOrder, CopyReport
from berth.model.names import Key

EVERY_S = 60.0
MIN_GAP_S = 5.0
"""An actor that wakes and sleeps more often than this costs one copy for many suspends."""
MAX_RETRY_PAUSE_S = 120.0


def may_be_written(cluster: Cluster, volume: VolumeState) -> bool:
    """A lost attempt counts until its node has removed it, and so does one that its node may run again unasked."""
    if cluster.attempts.writing(volume.disk) or volume.id in cluster.volumes.lent:
        return True
    return volume.node is not None and not volume.current and volume.writer in cluster.nodes[volume.node].standby


def ask(cluster: Cluster, holder: Stored) -> None:
    """Have its volumes copied now, whatever has failed before."""
    for volume in holder.volumes:
        _ask(cluster, holder, volume)


def ask_on(cluster: Cluster, node: Node) -> None:
    for holder, volume in holders.unsaved_on(cluster, node):
        _ask(cluster, holder, volume)


def _ask(cluster: Cluster, holder: Stored, volume: VolumeState) -> None:
    if not volume.current:
        volume.asked_at, volume.failures, volume.retry_at = cluster.now, 0, 0
        cluster.save(holder)


def awaited(cluster: Cluster) -> list[Stored]:
    """The holders of the copies that have been asked for, and may yet come."""
    unsaved = (each for node in cluster.nodes.connections.values() for each in holders.unsaved_on(cluster, node))
    return [holder for holder, volume in unsaved if volume.asked_at > volume.copied_at and not volume.stuck]


def may_leave(cluster: Cluster, node: Node) -> bool:
    """Whether a node that shuts down has no more to copy. One in the server's own folder would go down with it."""
    return cluster.shares_store(node) or all(
        volume.stuck or (may_be_written(cluster, volume) and volume.asked_at <= volume.copied_at)
        for _, volume in holders.unsaved_on(cluster, node)
    )


def may_fetch(cluster: Cluster, node: Node, snapshot: str) -> bool:
    """Whether it is the copy of a volume that this node has."""
    origins = (each.origin for attempt in node.attempts.values() for each in attempt.launch.volumes)
    if any(origin and origin.id == snapshot for origin in origins):
        return True
    return any(volume.copy_id == snapshot for _, volume in holders.unsaved_on(cluster, node))


# Ordering.


def tend(cluster: Cluster) -> None:
    """It follows scheduling, so that a writer which is replaced at once costs no copy."""
    keys, cluster.dirty.holders = cluster.dirty.holders, {}
    for holder in filter(None, map(cluster.objects.get, keys)):
        due = [_tend(cluster, holder, volume) for volume in holder.volumes]
        cluster.timers.set(CopiesOf(holder.key), min(filter(None, due), default=None))
        cluster.volumes.index(holder)


def _tend(cluster: Cluster, holder: Stored, volume: VolumeState) -> float | None:
    """Returns when to look again."""
    if volume.copying:
        _follow(cluster, holder, volume, volume.copying)
    if volume.replicas:
        _review_replicas(cluster, holder, volume)
    if volume.current or (volume.copying and not volume.restored):
        return None
    if (volume.unsaved_since or 0) > cluster.now:  # An earlier server's clock was ahead.
        volume.copied_at, volume.written_since = min(volume.copied_at, cluster.now), cluster.now
    node = cluster.nodes[volume.node or ""]
    if volume.restored and node.record.absence and not node.link:
        holders.give_up_disk(cluster, volume)
        cluster.save(holder)
    elif node.link and not volume.copying and (due_at := _due_at(cluster, holder, volume)) is not None:
        if due_at > cluster.now:
            return due_at
        _order(cluster, holder, volume, node)
    return None


def _due_at(cluster: Cluster, holder: Stored, volume: VolumeState) -> float | None:
    if not may_be_written(cluster, volume):
        at_once = _is_urgent(cluster, holder, volume) or isinstance(holder, VolumeRecord)
        return max(volume.retry_at, 0 if at_once else volume.copied_at + MIN_GAP_S)
    if any(not volume.required or each.phase in VACATING for each in cluster.attempts.writing(volume.disk)):
        return None  # Its node may still be making the disk, or its last copy is about to be due.
    if volume.asked_at > volume.copied_at:
        return volume.retry_at
    if volume.still_since and volume.still_since == _still_since(cluster, volume):
        return cluster.now + EVERY_S
    behind = any(each.copy == volume.copy_id and cluster.attempts.reading(each.disk) for each in volume.replicas)
    return max(volume.retry_at, (volume.unsaved_since or 0) + (MIN_GAP_S if behind else EVERY_S))


def _is_urgent(cluster: Cluster, holder: Stored, volume: VolumeState) -> bool:
    """It has been asked for, or its node is to be emptied, or work that waits might then go to another."""
    node = cluster.nodes[volume.node or ""]
    users = (holder.key, *cluster.dirty.watchers.referring_to(holder.key))
    waiting = (
        node.record.cordoned
        or node.leaving
        or any(cluster.pending.of(key) or key in cluster.pending.on_volumes for key in users)
    )
    return volume.asked_at > volume.copied_at or (waiting and not may_be_written(cluster, volume))


def _still_since(cluster: Cluster, volume: VolumeState) -> str | None:
    return next((save_id(each.id, each.saves) for each in cluster.attempts.writing(volume.disk) if each.clean), None)


def _order(cluster: Cluster, holder: Stored, volume: VolumeState, node: Node) -> None:
    volume.copying = Copying(
        snapshot=cluster.new_id(),
        at=cluster.now,
        final=not may_be_written(cluster, volume),
        required=volume.required,
        urgent=_is_urgent(cluster, holder, volume),
        still_since=_still_since(cluster, volume),
    )
    cluster.outcome.rows[holder.key] = holder  # No plan depends on it, so it is not marked dirty.
    cluster.nodes.news_for(node).copy_volumes.append(_order_of(holder, volume))


def _order_of(holder: Stored, volume: VolumeState) -> CopyOrder:
    assert volume.disk
    assert volume.copying
    return CopyOrder(
        disk=volume.disk,
        snapshot=volume.copying.snapshot,
        namespace=holder.key.namespace,
        owner=volume.id,
        base=volume.copy_id,
        urgent=volume.copying.urgent,
        holder=None if isinstance(holder, VolumeRecord) else holder.key,
    )


def standing_orders(cluster: Cluster, node: Node) -> list[CopyOrder]:
    unsaved = holders.unsaved_on(cluster, node)
    return [_order_of(holder, volume) for holder, volume in unsaved if volume.copying and not volume.copying.made]


# Taking in.


def take_report(cluster: Cluster, node: Node, report: CopyReport) -> None:
    """One for an order that no longer stands is ignored: what it made has a tombstone."""
    key = cluster.volumes.ordered.get(report.snapshot)
    holder = cluster.objects[key] if key else None
    for volume in holder.volumes if holder else ():
        if holder and (copying := volume.copying) and (volume.node, copying.snapshot) == (node.name, report.snapshot):
            del cluster.volumes.ordered[report.snapshot]
            _take(cluster, holder, volume, copying, report)
            cluster.save(holder)


def _take(cluster: Cluster, holder: Stored, volume: VolumeState, copying: Copying, report: CopyReport) -> None:
    if report.missing and not copying.required:
        _landed(cluster, holder, volume, copying)  # No writer got as far as making it.
    elif report.error:
        volume.missing = report.missing
        _failed(cluster, holder, volume, report.error)
    else:
        volume.used_bytes, copying.at = report.used_bytes, max(copying.at, min(report.taken_at, cluster.now))
        if report.copy:
            copying.made = replication.commit_on(cluster, holder, cluster.nodes[volume.node or ""], report.copy)
        if copying.made is None or copying.made.stored:
            _landed(cluster, holder, volume, copying)


def _follow(cluster: Cluster, holder: Stored, volume: VolumeState, copying: Copying) -> None:
    if copying.final and may_be_written(cluster, volume):
        copying.final = False
        cluster.save(holder)
    if copying.made is None:
        return
    troubles = (each for each in cluster.nodes[volume.node or ""].troubles if each.subject == copying.snapshot)
    if copying.made.stored:
        _landed(cluster, holder, volume, copying)
        cluster.save(holder)
    elif damage := next((each.message for each in troubles if each.hopeless), None):
        _failed(cluster, holder, volume, damage)
        cluster.save(holder)


def _landed(cluster: Cluster, holder: Stored, volume: VolumeState, copying: Copying) -> None:
    if copying.made:
        if volume.copy:
            backups.note_superseded(cluster, volume.copy.snapshot.id)
            replication.discard(cluster, volume.copy)
        volume.copy = copying.made
    if volume.problem:
        cluster.record_event(holder.key, "Copied", f"{holders.title(holder, volume)} is being copied again.")
    volume.copying, volume.copied_at, volume.still_since = None, copying.at, copying.still_since
    holders.clear_failures(volume)
    if copying.final:
        holders.mark_current(volume)
    _tell_node(cluster, volume)


def _failed(cluster: Cluster, holder: Stored, volume: VolumeState, error: str) -> None:
    holders.abandon_copy(cluster, volume)
    if volume.problem is None:
        words = f'{holders.title(holder, volume)} could not be copied from node "{volume.node}": {error}'
        cluster.record_event(holder.key, Reason.VOLUME_LOST if volume.missing else Reason.COPY_FAILED, words)
    volume.failures, volume.problem = volume.failures + 1, error[:MAX_MESSAGE_CHARS]
    volume.retry_at = cluster.now + back_off_s(volume.failures + 1, MAX_RETRY_PAUSE_S, first_s=1)
    _tell_node(cluster, volume)


def _tell_node(cluster: Cluster, volume: VolumeState) -> None:
    """A drain or a shutdown may be waiting for this."""
    node = cluster.nodes[volume.node or ""]
    cluster.mark_changed(node.key)
    if node.leaving:
        cluster.nodes.news_for(node)


def _review_replicas(cluster: Cluster, holder: Stored, volume: VolumeState) -> None:
    """Once the volume has been written, each goes with its last reader. `reconcile` restarts those that last."""
    for replica in [each for each in volume.replicas if volume.required or each.copy != volume.copy_id]:
        for reader in (readers := cluster.attempts.reading(replica.disk)):
            if reader.outdated is None and replica.copy != volume.copy_id:
                reader.outdated, user = holder.key.name, reader.launch.workload
                cluster.save(reader)
                cluster.mark_dirty(user)
                cluster.record_event(user, Reason.VOLUME_CHANGED, _changed(holder.key), reader.id)
        if not readers:
            volume.replicas.remove(replica)
            cluster.discard(replica.node, Artifact(DISK, replica.disk))
            cluster.save(holder)


def _changed(key: Key) -> str:
    return f"{key} has changed since the copy that it reads."
