"""Gives an attempt its volumes on the node where it has been placed, and notes what becomes of it."""

from collections.abc import Iterator

from msgspec.structs import replace

from berth.core.lifecycle import Fault, fault_of
from berth.core.policy.plan import AttemptTemplate
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Replica, Stored, VolumeRecord, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes import holders
from berth.core.volumes.uses import Use, uses_of
from berth.model.attempts import Attachment
from berth.model.link.messages import DISK, Artifact
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount


def attach(
    cluster: Cluster, workload: Workload, slot: int, template: AttemptTemplate, node: Node, attempt: str
) -> tuple[tuple[Attachment, ...], tuple[str, ...]]:
    """An attempt's attachments, and the names of the Volumes among them."""
    attachments, named = [], []
    for use in uses_of(template.program.task):
        if template.throwaway_volumes and use.writes:
            attachments.append(_throwaway(cluster, use))
            continue
        holder, volume = holders.find_or_make(cluster, workload, slot, template.profile.stage, use)
        grow(cluster, holder, volume, use.size_bytes)
        volume.sparse = volume.sparse if use.volume else use.sparse
        if use.writes:
            let_in(cluster, holder, volume, node)
            volume.writer = attempt
            attachments.append(attachment(use.key, volume))
        else:
            attachments.append(_for_reader(cluster, holder, volume, node, use.key))
        if holder is not workload:
            named.append(holder.key.name)
            cluster.save(holder)
    return tuple(attachments), tuple(named)


def _throwaway(cluster: Cluster, use: Use) -> Attachment:
    return Attachment(name=use.key, disk=cluster.new_id(), size_bytes=use.size_bytes, implied=True)


def attachment(name: str, volume: VolumeState) -> Attachment:
    assert volume.disk
    origin = volume.copy.snapshot if volume.copy else None
    return Attachment(
        name=name,
        disk=volume.disk,
        size_bytes=volume.size_bytes,
        implied=volume.sparse,
        origin=origin,
        required=volume.required,
    )


def grow(cluster: Cluster, holder: Stored, volume: VolumeState, asked_bytes: int | None) -> None:
    volume.sparse |= holders.is_sparse(holder)
    volume.size_bytes = size_bytes = holders.size_for(holder, volume, asked_bytes)
    if isinstance(holder, VolumeRecord) and size_bytes != amount(MEMORY, holder.manifest.spec.size):
        holder.manifest = replace(
            holder.manifest, spec=replace(holders.spec_of(size_bytes), sparse=holders.is_sparse(holder))
        )
        holder.generation += 1
        cluster.record_event(holder.key, "Configured", f"It grows to {holder.manifest.spec.size}.")


def let_in(cluster: Cluster, holder: Stored, volume: VolumeState, node: Node) -> None:
    """Something on this node may write to it from now on."""
    if holders.home(cluster, volume) is not node:
        _move(cluster, holder, volume, node)
    _may_be_fetched(volume, node)
    if volume.copying:
        volume.copying.final = False
    volume.restored = False
    if volume.current:
        volume.written_since = cluster.now
        cluster.volumes.index(holder)
        cluster.dirty.holders[holder.key] = None


def _move(cluster: Cluster, holder: Stored, volume: VolumeState, node: Node) -> None:
    assert volume.current, "a volume stays on its node until its copy is current"
    if volume.node:
        words = f'{holders.title(holder, volume)} goes from node "{volume.node}" to "{node.name}", by its copy.'
        cluster.record_event(holder.key, "VolumeMoved", words)
    replica = _replica_on(cluster, volume, node)
    # No checksum proves that the copy will restore, so the old disk stays until a writer has started on the new.
    holders.give_up_disk(cluster, volume, keep=holders.home(cluster, volume) is not None)
    if replica:
        volume.replicas.remove(replica)
    volume.node, volume.disk = node.name, replica.disk if replica else cluster.new_id()


def _for_reader(cluster: Cluster, holder: Stored, volume: VolumeState, node: Node, name: str) -> Attachment:
    if holders.home(cluster, volume) is None:
        _move(cluster, holder, volume, node)
    _may_be_fetched(volume, node)
    own = replace(attachment(name, volume), read_only=True)
    if volume.node == node.name:
        return own
    if (replica := _replica_on(cluster, volume, node)) is None:
        volume.replicas.append(replica := Replica(node=node.name, disk=cluster.new_id(), copy=volume.copy_id))
    return replace(own, disk=replica.disk, required=False)


def _replica_on(cluster: Cluster, volume: VolumeState, node: Node) -> Replica | None:
    fresh = (each for each in volume.replicas if each.copy == volume.copy_id)
    return next((each for each in fresh if holders.still_on(cluster, each.node, each.disk) is node), None)


def _may_be_fetched(volume: VolumeState, node: Node) -> None:
    if volume.copy and node.name not in volume.copy.nodes:
        volume.copy.nodes.append(node.name)


def on_started(cluster: Cluster, attempt: Attempt) -> None:
    for holder, volume in _written_by(cluster, attempt):
        if not volume.required:
            volume.required = True
            cluster.save(holder)


def on_ended(cluster: Cluster, attempt: Attempt) -> None:
    if attempt.throwaway_volumes:
        for each in (each for each in attempt.launch.volumes if not each.read_only):
            cluster.discard(attempt.node, Artifact(DISK, each.disk))
    elif cluster.nodes[attempt.node].leaving or (attempt.ending and fault_of(attempt.ending.reason) is Fault.PLATFORM):
        # Its successor is better off elsewhere. And if the disk is lost, it is a copy that finds out which.
        for _, volume in _written_by(cluster, attempt):
            volume.asked_at = cluster.now


def _written_by(cluster: Cluster, attempt: Attempt) -> Iterator[tuple[Stored, VolumeState]]:
    if owner := cluster.owner(attempt):
        yield from (
            (owner, its) for its in owner.own_volumes.get(attempt.slot, {}).values() if its.writer == attempt.id
        )
    for name in attempt.volumes:
        record = cluster.get(VolumeRecord, Key(Kind.VOLUME, attempt.launch.workload.namespace, name))
        if record and record.state and record.state.writer == attempt.id:
            yield record, record.state
