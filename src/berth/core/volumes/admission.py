"""What an apply and a delete must respect of volumes."""

from collections.abc import Iterator

from berth.core.policy.base import Proposal
from berth.core.records.objects import VolumeRecord, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.volumes import holders
from berth.model.errors import Conflict, FieldPath
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount, show_amount
from berth.model.spec.manifests import Manifest


def validate(proposal: Proposal, manifest: Manifest) -> None:
    cluster, key = proposal.cluster, manifest.key
    for task_path, task in manifest.tasks.items():
        for path, mount in task.all_volumes.items():
            if mount.volume:
                named = Key.of(Kind.VOLUME, mount.volume, key.namespace)
                proposal.require(key, (*task_path, *path, "volume"), named)
    if (workload := cluster.workload(key)) and not workload.has_had(manifest):
        before, had = _sizes(workload.manifest), _own_by_key(cluster, workload)
        for (place, name), (path, size) in _sizes(manifest).items():
            if (old := before.get((place, name))) and amount(MEMORY, size) < amount(MEMORY, old[1]):
                refuse_shrinking(proposal, key, path, size, had.get(name, []))


def _sizes(manifest: Manifest) -> dict[tuple[FieldPath, str], tuple[FieldPath, str]]:
    return {
        (task_path, mount.key): ((*task_path, *path, "size"), mount.size)
        for task_path, task in manifest.tasks.items()
        for path, mount in task.all_volumes.items()
        if mount.size
    }


def _own_by_key(cluster: Cluster, workload: Workload) -> dict[str, list[VolumeState]]:
    found: dict[str, list[VolumeState]] = {}
    for its in workload.own_volumes.values():
        for key, volume in its.items():
            found.setdefault(key, []).append(volume)
    for claim, record in cluster.volumes.claims.get(workload.key, {}).items():
        found.setdefault(claim.rpartition("/")[2], []).extend(record.volumes)
    return found


def refuse_shrinking(proposal: Proposal, key: Key, path: FieldPath, size: str, volumes: list[VolumeState]) -> None:
    """A size that no disk has been given yet may still be lowered."""
    if (most := max((each.size_bytes or 0 for each in volumes), default=0)) > amount(MEMORY, size):
        has = show_amount(MEMORY, most)
        hint = f"Write {has} or more, or copy its files to a new volume with `berth volume cp`."
        proposal.refuse(key, path, f"the volume has {has} already, and cannot shrink. {hint}")


def validate_delete(cluster: Cluster, record: VolumeRecord) -> None:
    if user := user_of(cluster, record):
        raise Conflict(f"{record.key} is used by {user}. Change or delete that first.")
    if record.state and record.state.id in cluster.volumes.lent:
        raise Conflict(f"Files are being copied into {record.key}. Wait for that.")


def user_of(cluster: Cluster, record: VolumeRecord) -> Key | None:
    return next((user.key for user in users_of(cluster, record)), None)


def users_of(cluster: Cluster, record: VolumeRecord) -> Iterator[Workload]:
    """The workloads that have the Volume, or would at their next start. One may come twice."""
    key = record.key
    for volume in record.volumes:
        for disk in (volume.disk, *(each.disk for each in volume.replicas)):
            for attempt in (*cluster.attempts.writing(disk), *cluster.attempts.reading(disk)):
                if owner := cluster.owner(attempt):
                    yield owner
    for workload in cluster.each(Workload):
        if workload.key.namespace == key.namespace and not (workload.deleting or workload.finished):
            mounts = [mount for task in workload.manifest.tasks.values() for mount in task.all_volumes.values()]
            if any(mount.key == f"volume/{key.name}" for mount in mounts):
                yield workload
            place, _, name = record.claim.rpartition("/")
            if workload.key == record.owner and place in workload.positions and name in {each.key for each in mounts}:
                yield workload


def on_removed(cluster: Cluster, workload: Workload) -> None:
    holders.release_all(cluster, workload)
    for record in list(cluster.volumes.claims.get(workload.key, {}).values()):
        if not workload.deleting_volumes:
            cluster.mark_dirty(record.key)
        elif user := user_of(cluster, record):
            cluster.record_event(record.key, "Kept", f"It is not deleted with {workload.key}, as {user} uses it.")
        else:
            cluster.erase(record)
            holders.release_all(cluster, record)
            cluster.record_event(record.key, "Deleted", f"It is gone with {workload.key}.")
