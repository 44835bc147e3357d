"""The records that hold volumes: finding a slot's, making them, naming them for users, and letting them go."""

from itertools import count

from berth.core.policy.base import policy_of
from berth.core.records.objects import Replica, Stored, VolumeRecord, VolumeState, Workload, position
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster, CopiesOf
from berth.core.state.nodes import Node
from berth.core.volumes.uses import Use
from berth.model.link.messages import DISK, SNAPSHOT, Artifact
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.quantities import MEMORY, amount, show_amount
from berth.model.spec.cluster_objects import Volume, VolumeSpec
from berth.model.spec.manifests import Metadata

MAX_STEM_CHARS = 58
"""Of a name that Berth makes. It leaves room for a number."""


def find(
    cluster: Cluster, workload: Workload, slot: int, stage: str | None, use: Use
) -> tuple[Stored | None, VolumeState | None]:
    """A volume's holder and its state, as far as they exist yet."""
    if use.volume:
        record = cluster.get(VolumeRecord, Key(Kind.VOLUME, workload.key.namespace, use.volume))
    elif policy_of(cluster, workload).volumes_outlive:
        record = cluster.volumes.claims.get(workload.key, {}).get(f"{position(slot, stage)}/{use.key}")
    else:
        return workload, workload.own_volumes.get(slot, {}).get(use.key)
    return record, record.state if record else None


def find_or_make(
    cluster: Cluster, workload: Workload, slot: int, stage: str | None, use: Use
) -> tuple[Stored, VolumeState]:
    holder, volume = find(cluster, workload, slot, stage, use)
    if holder is None:
        assert not use.volume, "work waits for a Volume that does not exist"
        holder = _claim(cluster, workload, f"{position(slot, stage)}/{use.key}", use)
    if volume is None:
        volume = VolumeState(id=cluster.new_id())
        if isinstance(holder, VolumeRecord):
            holder.state = volume
        else:
            workload.own_volumes.setdefault(slot, {})[use.key] = volume
    return holder, volume


def _claim(cluster: Cluster, workload: Workload, claim: str, use: Use) -> VolumeRecord:
    stem = f"{workload.key.name}/{claim}".replace("/", "-")[:MAX_STEM_CHARS]
    names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    name = next(each for each in names if Key.of(Kind.VOLUME, each, workload.key.namespace) not in cluster.objects)
    manifest = Volume(metadata=Metadata(name=name, namespace=workload.key.namespace), spec=spec_of(use.size_bytes))
    record = VolumeRecord(
        manifest=manifest, uid=cluster.new_id(), created_at=cluster.now, owner=workload.key, claim=claim
    )
    cluster.save(record)
    cluster.volumes.index(record)
    cluster.record_event(record.key, "Created", f"It is a volume of {workload.key}, and outlives it.")
    return record


def spec_of(size_bytes: int | None) -> VolumeSpec:
    assert size_bytes, "validation gives a size to each volume that becomes a Volume"
    return VolumeSpec(size=show_amount(MEMORY, size_bytes))


def is_sparse(holder: Stored | None) -> bool:
    """Of a Volume. For a slot's own, its task says."""
    return isinstance(holder, VolumeRecord) and holder.manifest.spec.sparse


def size_for(holder: Stored | None, volume: VolumeState | None, asked_bytes: int | None) -> int | None:
    """The most that it has been given, or is now."""
    stated = amount(MEMORY, holder.manifest.spec.size) if isinstance(holder, VolumeRecord) else None
    if volume and volume.disk and volume.size_bytes is None:
        return None  # A disk that had no bound cannot be given one.
    return max(filter(None, (asked_bytes, stated, volume.size_bytes if volume else None)), default=None)


def own(cluster: Cluster, workload: Workload) -> list[tuple[Stored, VolumeState]]:
    """Each of its slots' own volumes, with its holder."""
    found: list[tuple[Stored, VolumeState]] = [
        (workload, volume) for its in workload.own_volumes.values() for volume in its.values()
    ]
    claimed = cluster.volumes.claims.get(workload.key, {}).values()
    return found + [(record, record.state) for record in claimed if record.state]


def unsaved_on(cluster: Cluster, node: Node) -> list[tuple[Stored, VolumeState]]:
    holders = map(cluster.objects.__getitem__, cluster.volumes.unsaved.referring_to(node.key))
    return [(each, its) for each in holders for its in each.volumes if its.node == node.name and not its.current]


def names(holder: Stored) -> dict[str, str]:
    """By their ids, as `berth volume` takes them."""
    if not isinstance(holder, Workload):
        return {volume.id: holder.key.name for volume in holder.volumes}
    stem, several = f"{holder.key.kind.lower()}/{holder.key.name}", holder.slot_count > 1
    kept = {volume.id: f"{stem} (set aside)" for volume in holder.volumes}
    return kept | {
        volume.id: f"{stem}/{slot}/{key}" if slot or several else f"{stem}/{key}"
        for slot, its in holder.own_volumes.items()
        for key, volume in its.items()
    }


def title(holder: Stored, volume: VolumeState) -> str:
    return f'Volume "{names(holder)[volume.id]}"'


def recover_command(key: Key) -> str:
    target = key.name if key.kind is Kind.VOLUME else f"{key.kind.lower()}/{key.name}"
    return f"`berth volume recover {target}{'' if key.namespace == DEFAULT_NAMESPACE else f' -n {key.namespace}'}`"


def home(cluster: Cluster, volume: VolumeState) -> Node | None:
    """The node that has its disk."""
    if volume.node is None or volume.disk is None:
        return None
    return still_on(cluster, volume.node, volume.disk) if volume.current else cluster.nodes[volume.node]


def still_on(cluster: Cluster, name: str, disk: str) -> Node | None:
    """Deleting a node visits no dormant record. One that joins again removes its disks from before, as ids tell."""
    node = cluster.nodes.get(name)
    return node if node and disk > node.record.uid else None


def clone(cluster: Cluster, volume: VolumeState) -> VolumeState:
    """A new volume with what a current one has. No byte is copied."""
    assert volume.current
    return VolumeState(
        id=cluster.new_id(),
        size_bytes=volume.size_bytes,
        sparse=volume.sparse,
        used_bytes=volume.used_bytes,
        copy=volume.copy and replication.share(cluster, volume.copy),
        copied_at=volume.copied_at,
    )


def abandon_copy(cluster: Cluster, volume: VolumeState) -> None:
    if (copying := volume.copying) is None:
        return
    volume.copying = None
    cluster.volumes.ordered.pop(copying.snapshot, None)
    if copying.made:
        replication.discard(cluster, copying.made)
    elif volume.node:
        cluster.discard(volume.node, Artifact(SNAPSHOT, copying.snapshot))


def give_up_disk(cluster: Cluster, volume: VolumeState, *, keep: bool = False) -> None:
    """From now on it is what its copy has. The disk stays as a replica if it is to be kept, or has readers."""
    abandon_copy(cluster, volume)
    if volume.node and volume.disk:
        if keep or cluster.attempts.reading(volume.disk):
            copy = volume.copy_id if volume.current else ""
            volume.replicas.append(Replica(node=volume.node, disk=volume.disk, copy=copy))
        else:
            cluster.discard(volume.node, Artifact(DISK, volume.disk))
    volume.node = volume.disk = None
    mark_current(volume)


def mark_current(volume: VolumeState) -> None:
    volume.written_since = volume.writer = volume.still_since = None
    volume.required = volume.restored = False
    volume.asked_at = 0
    clear_failures(volume)


def clear_failures(volume: VolumeState) -> None:
    volume.failures, volume.retry_at, volume.problem, volume.missing = 0, 0, None, False


def release(cluster: Cluster, volume: VolumeState) -> None:
    """Delete its disks, and let go of its copy."""
    give_up_disk(cluster, volume)
    cluster.volumes.lent.pop(volume.id, None)
    for replica in volume.replicas:
        cluster.discard(replica.node, Artifact(DISK, replica.disk))
    if volume.copy:
        replication.discard(cluster, volume.copy)
    volume.copy, volume.replicas = None, []


def release_all(cluster: Cluster, holder: Stored) -> None:
    """The holder is gone."""
    for volume in holder.volumes:
        release(cluster, volume)
    cluster.volumes.forget(holder)
    cluster.timers.set(CopiesOf(holder.key), None)
