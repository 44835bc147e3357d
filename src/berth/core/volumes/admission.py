"""What an apply and a delete must respect of volumes."""

from collections.abc import Container, Iterator
from itertools import product
from typing import NamedTuple

from berth.core.policy.base import Proposal
from berth.core.records.objects import VolumeRecord, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.volumes import holders
from berth.model.errors import Conflict, FieldPath
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.model.quantities import MEMORY, amount, show_amount
from berth.model.spec.manifests import Manifest

MAX_NAME_CHARS = 63


def validate(proposal: Proposal, manifest: Manifest) -> None:
    cluster, key = proposal.cluster, manifest.key
    for task_path, task in manifest.tasks.items():
        for path, mount in task.all_volumes.items():
            if mount.volume:
                named = Key.of(Kind.VOLUME, mount.volume, key.namespace)
                proposal.require(key, (*task_path, *path, "volume"), named)
    workload, kept = cluster.workload(key), _kept(cluster, key)
    before, after = _entries(workload.manifest) if workload else {}, _entries(manifest)
    _refuse_starting_empty(proposal, manifest, kept, before if workload else None)
    if workload and workload.has_had(manifest):
        return
    for own, (path, size) in after.items():
        had = before[own].size if own in before else None
        if size and (had is None or amount(MEMORY, size) < amount(MEMORY, had)):
            volumes = [volume for record in kept.get(own, ()) for volume in record.volumes]
            if workload and had:
                volumes += [its[own.key] for its in workload.own_volumes.values() if own.key in its]
            refuse_shrinking(proposal, key, (*path, "size"), size, volumes)


class _Own(NamedTuple):
    """What tells one of a slot's own volumes from another."""

    stage: str
    key: str


class _Entry(NamedTuple):
    path: FieldPath
    size: str | None


def _entries(manifest: Manifest) -> dict[_Own, _Entry]:
    """Of several for one volume, the one that gives its size."""
    found: dict[_Own, _Entry] = {}
    for task_path, task in manifest.tasks.items():
        for path, mount in task.all_volumes.items():
            own = _Own(manifest.task_name(task_path), mount.key)
            if not mount.volume and (mount.size or own not in found):
                found[own] = _Entry((*task_path, *path), mount.size)
    return found


def _kept(cluster: Cluster, owner: Key) -> dict[_Own, list[VolumeRecord]]:
    """The Volumes that were made for a workload, which may be gone."""
    found: dict[_Own, list[VolumeRecord]] = {}
    for claim, record in sorted(cluster.volumes.claims.get(owner, {}).items()):
        *stage, _, key = claim.split("/")
        found.setdefault(_Own("".join(stage), key), []).append(record)
    return found


def _refuse_starting_empty(
    proposal: Proposal, manifest: Manifest, kept: dict[_Own, list[VolumeRecord]], before: Container[_Own] | None
) -> None:
    """One volume goes as another comes: most likely it is meant to be the same. `before` is None if it is deleted."""
    after = _entries(manifest)
    named = {mount.key for task in manifest.tasks.values() for mount in task.all_volumes.values()}
    filled = {
        own: names for own, records in kept.items() if (names := [its.key.name for its in records if _has_data(its)])
    }
    dropped = [
        own
        for own, names in filled.items()
        if own not in after and (before is None or own in before) and f"volume/{names[0]}" not in named
    ]
    fresh = [own for own in after if own not in filled and own not in (before or ())]
    for old, new in product(dropped, fresh):
        if old.stage != new.stage and old.key != new.key:
            continue
        keep = f"write `name: {old.key}` in this entry" if old.stage == new.stage else f'call the stage "{old.stage}"'
        if len(old.key) > MAX_NAME_CHARS:
            keep = "put its path back"
        if before is None:
            where = "" if manifest.key.namespace == DEFAULT_NAMESPACE else f" -n {manifest.key.namespace}"
            empty = f"first run `berth delete volume {' '.join(filled[old])}{where}`"
        else:
            empty = "first apply it with neither entry, which keeps the old volume"
        cause = f'this would be a new, empty volume, and the files in Volume "{filled[old][0]}" would be left behind'
        proposal.refuse(manifest.key, after[new].path, f"{cause}. To go on with them, {keep}. To start empty, {empty}.")


def _has_data(record: VolumeRecord) -> bool:
    return any(volume.copy or volume.required for volume in record.volumes)


def refuse_shrinking(proposal: Proposal, key: Key, path: FieldPath, size: str, volumes: list[VolumeState]) -> None:
    """A size that no disk has been given yet may still be lowered."""
    if (most := max((each.size_bytes or 0 for each in volumes), default=0)) > amount(MEMORY, size):
        has = show_amount(MEMORY, most)
        hint = f"Write {has} or more, or `berth volume cp` its files to a local folder, and from there to a new volume."
        proposal.refuse(key, path, f"the volume has {has} already, and cannot shrink. {hint}")


def validate_delete(cluster: Cluster, record: VolumeRecord) -> None:
    if user := user_of(cluster, record):
        raise Conflict(f"{record.key} is used by {user}. Change or delete that first.")
    refuse_if_lent(cluster, record)


def refuse_if_lent(cluster: Cluster, record: VolumeRecord) -> None:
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
    if workload.deleting_volumes:
        delete_own(cluster, workload.key)
    for record in cluster.volumes.claims.get(workload.key, {}).values():
        cluster.mark_dirty(record.key)


def delete_own(cluster: Cluster, owner: Key, by: str | None = None) -> None:
    """The Volumes that were made for a workload that is gone, but for those that others use."""
    for record in list(cluster.volumes.claims.get(owner, {}).values()):
        if user := _other_user(cluster, record):
            cluster.record_event(record.key, "Kept", f"It is not deleted with {owner}, as {user} uses it.", by=by)
        else:
            cluster.erase(record)
            holders.release_all(cluster, record)
            cluster.record_event(record.key, "Deleted", f"It is gone with {owner}.", by=by)


def fates_of_own(cluster: Cluster, owner: Key) -> list[str]:
    """A sentence for each Volume, on what `delete_own` would do with it."""
    return [
        f"{record.key} is kept, as {user} uses it."
        if (user := _other_user(cluster, record))
        else f"{record.key} is deleted, with its files."
        for _, record in sorted(cluster.volumes.claims.get(owner, {}).items())
    ]


def _other_user(cluster: Cluster, record: VolumeRecord) -> Key | None:
    return next((user.key for user in users_of(cluster, record) if user.key != record.owner), None)
