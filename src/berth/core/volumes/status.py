"""What users are told of volumes."""

from collections.abc import Iterable

from berth.core.records.attempts import Attempt
from berth.core.records.objects import Stored, VolumeRecord, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.volumes import folders, holders, recovery
from berth.model.api.status import Reason, VolumeView
from berth.model.attempts import Ending
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, show_amount, show_seconds

MAX_EXPLAINED = 10
NEARLY_FULL_PERCENT = 90


def view(cluster: Cluster, name: str, volume: VolumeState) -> VolumeView:
    node, unsaved_since = holders.home(cluster, volume), volume.unsaved_since
    is_there = volume.copy_id not in cluster.files.missing
    return VolumeView(
        name=name,
        node=node.record.info.name if node else None,
        size_bytes=volume.size_bytes,
        used_bytes=volume.used_bytes,
        copied_at=cluster.moment(volume.copied_at) if volume.copied_at and is_there else None,
        unsaved_since=None if unsaved_since is None else cluster.moment(unsaved_since),
        problem=volume.problem,
    )


def views(cluster: Cluster, workload: Workload) -> list[VolumeView]:
    embedded = holders.names(workload) if workload.own_volumes else {}
    return [
        view(cluster, embedded.get(its.id) or holder.key.name, its) for holder, its in holders.own(cluster, workload)
    ]


def out_of_reach(cluster: Cluster, holder: Stored, volume: VolumeState) -> Ending | None:
    """Why nothing can use it until its node returns, or a user gives up what is there."""
    if volume.current:
        return None
    node = cluster.nodes[volume.node or ""]
    if volume.missing:
        cause = f"{node.key} no longer has the disk of {holders.title(holder, volume)}. Put it back"
    elif node.record.absence and not node.link:
        cause = (
            f"{node.record.absence.message} The latest data of {holders.title(holder, volume)} is there. Bring it back"
        )
    else:
        return None
    choice = f"run {holders.recover_command(holder.key)} and lose {recovery.loss(cluster, volume)}"
    return Ending(Reason.WAITING_FOR_VOLUME, f"{cause}, or {choice}.")


def copy_failure(holder: Stored, volume: VolumeState) -> Ending | None:
    if volume.problem is None:
        return None
    words = f'{holders.title(holder, volume)} could not be copied from node "{volume.node}": {volume.problem}'
    return Ending(Reason.COPY_FAILED, words)


def nearly_full(cluster: Cluster, holder: Stored, volume: VolumeState) -> Ending | None:
    if (
        not volume.size_bytes
        or (percent := min(100, 100 * volume.used_bytes // volume.size_bytes)) < NEARLY_FULL_PERCENT
    ):
        return None
    when = "" if volume.current else f" at its last copy, {show_seconds(cluster.now - volume.copied_at)} ago"
    used = f"{percent}% of {show_amount(MEMORY, volume.size_bytes)} in use{when}"
    return Ending(Reason.NEARLY_FULL, f"{holders.title(holder, volume)} is nearly full: {used}. {_how_to_grow(holder)}")


def _how_to_grow(holder: Stored) -> str:
    if isinstance(holder, VolumeRecord) and holder.owner is None:
        return "To grow it, apply it with a larger `size`, and restart its writer, as with `berth rollout restart`."
    owner = holder.owner if isinstance(holder, VolumeRecord) else holder.key
    where = owner if isinstance(holder, VolumeRecord) or holder.manifest.tasks else f"the template of {owner}"
    return f"To grow it, raise its `size` in {where}, and apply that."


def _named_by(cluster: Cluster, workload: Workload) -> list[tuple[Stored, VolumeState]]:
    """The Volumes that it writes to, or that its attempts have."""
    names = [name for attempt in cluster.live(workload) for name in attempt.volumes]
    for task in workload.manifest.tasks.values():
        names += [mount.volume for mount in task.all_volumes.values() if mount.volume and not mount.read_only]
    records = (cluster.get(VolumeRecord, Key.of(Kind.VOLUME, name, workload.key.namespace)) for name in names)
    return [(record, record.state) for record in records if record and record.state]


def trouble(cluster: Cluster, workload: Workload, attempts: Iterable[Attempt]) -> Ending | None:
    """What is amiss with the volumes of a workload that has nothing else to tell."""
    for holder, volume in holders.own(cluster, workload):
        if cause := out_of_reach(cluster, holder, volume) or (copy_failure(holder, volume) if volume.stuck else None):
            return cause
    for attempt in attempts:
        for name in attempt.volumes:
            record = cluster.get(VolumeRecord, Key(Kind.VOLUME, workload.key.namespace, name))
            if record and _reads_behind(cluster, attempt, record):
                words = f'On node "{attempt.node}" it reads a copy of {record.key} that lacks the latest writes.'
                return Ending(Reason.VOLUME_CHANGED, words)
    return None


def _reads_behind(cluster: Cluster, attempt: Attempt, record: VolumeRecord) -> bool:
    return any(
        attempt.id in cluster.attempts.by_disk.get((replica.disk, True), ())
        for volume in record.volumes
        for replica in volume.replicas
        if not volume.current or replica.copy != volume.copy_id
    )


def describe(cluster: Cluster, holder: Stored, volume: VolumeState) -> str:
    name, since = holders.title(holder, volume), volume.unsaved_since
    if volume.copy_id in cluster.files.missing:
        return f"The copy of {name} is missing, so its files are only on its disk, if a node still has that."
    if since is None:
        return f"{name} has a current copy, so it can go to any node."
    words = f'{name} stays on node "{volume.node}", which alone has its last {show_seconds(cluster.now - since)}.'
    if volume.problem:
        return f"{words} Its last copy failed: {volume.problem}"
    if volume.copying:
        return f"{words} A copy has been under way for {show_seconds(cluster.now - volume.copying.at)}."
    return words


def explain(cluster: Cluster, workload: Workload) -> list[str]:
    """For `berth why`: which of its volumes are nearly full, and what keeps it on a node."""
    own = holders.own(cluster, workload)
    warnings = (nearly_full(cluster, *each) for each in (*own, *_named_by(cluster, workload)))
    lines = list(dict.fromkeys(warning.message for warning in warnings if warning))
    lines += [describe(cluster, *each) for each in own if not each[1].current]
    if any(task.writes_host_folder for task in workload.manifest.tasks.values()):
        homes = folders.homes(cluster, workload) if workload.positions else {}
        for place in (place for place in workload.positions if homes.get(place)):
            lines.append(f'Replica {place} stays on node "{homes[place]}", where it has written to a host folder.')
    return lines[:MAX_EXPLAINED]
