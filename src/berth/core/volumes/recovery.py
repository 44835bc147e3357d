"""Going on without what is on a node: at a user's word, when the node is deleted, and after a restored backup."""

from collections.abc import Container

from berth.core.records.objects import KindRow, Row, Stored, VolumeState, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes import folders, holders
from berth.model.api.status import show_moment
from berth.model.attempts import Phase
from berth.model.names import Key
from berth.model.quantities import show_seconds

RECOVERED = "VolumeRecovered"


def objection(cluster: Cluster, holder: Stored, volume: VolumeState) -> str | None:
    """Why its disk should not be given up."""
    name = holders.title(holder, volume)
    if volume.current:
        return f"{name} needs no recovery: its copy is current, so its work can run on any node."
    node = cluster.nodes[volume.node or ""]
    if not (volume.stuck or (node.record.absence and not node.link)):
        if not node.link:
            return f"{node.key}, which has {name}, is not yet counted as lost. Try again when its lease has ended."
        return f"{node.key} has {name}, and is well. To move it and lose nothing, run `berth node drain {node.name}`."
    if running := [each for each in cluster.attempts.writing(volume.disk) if each.phase is not Phase.LOST]:
        return f"{running[0].launch.workload} is still {running[0].phase} with {name}. Stop it first."
    return f"Files are being copied into {name}. Wait for that." if volume.id in cluster.volumes.lent else None


def loss(cluster: Cluster, volume: VolumeState) -> str:
    """What exists on its node alone."""
    since, node = volume.unsaved_since or 0, cluster.nodes[volume.node or ""]
    after, heard_at = show_moment(since + cluster.clock_offset_s), node.record.heard_at
    if (restored := cluster.identity.restored) and since <= restored.backup_at and heard_at <= cluster.resumed_at:
        after += " (its node may have gone on writing after the backup)"
    elif heard_at > max(since, cluster.resumed_at):  # One from before this server began may be long out of date.
        after += f" ({show_seconds(heard_at - since)} before its node was last heard from)"
    return (
        f"what was written after {after}" if volume.copy else f"all that it holds, as it has had no copy since {after}"
    )


def outlook(cluster: Cluster, holder: Stored, volume: VolumeState) -> str:
    start = "from its last copy" if volume.copy else "empty"
    return f"{holders.title(holder, volume)} goes on {start}. It loses {loss(cluster, volume)}."


def recover(cluster: Cluster, holder: Stored, volume: VolumeState, by: str | None) -> None:
    """Go back to the copy. A writer that is cut off has a disk that nothing reads, and is killed if it returns."""
    cluster.record_event(holder.key, RECOVERED, outlook(cluster, holder, volume), by=by)
    for attempt in cluster.attempts.writing(volume.disk):
        attempt.volume_given_up = True
        cluster.save(attempt)
    for attempt in (*cluster.attempts.writing(volume.disk), *cluster.attempts.reading(volume.disk)):
        cluster.disown(attempt)
        cluster.mark_dirty(attempt.launch.workload)
    holders.give_up_disk(cluster, volume)
    cluster.volumes.lent.pop(volume.id, None)
    cluster.volumes.index(holder)
    cluster.save(holder)


def stranded_folders(cluster: Cluster, workload: Workload) -> dict[str, str]:
    """By position, the node of each replica that has a host folder and is not known to be running."""
    if not any(task.writes_host_folder for task in workload.manifest.tasks.values()):
        return {}
    homes = {place: node for place, node in folders.homes(cluster, workload).items() if node}
    homes |= {place: attempt.node for place, attempt in folders.writers(cluster, workload).items()}
    running = {attempt.position for attempt in cluster.live(workload)}
    return {place: node for place, node in homes.items() if place not in running}


def folder_outlook(key: Key, place: str, node: str) -> str:
    return f'Replica {place} of {key} may leave node "{node}". What is in its folder there stays behind.'


def give_up_folder(cluster: Cluster, workload: Workload, place: str, node: str, by: str | None) -> None:
    for attempt in cluster.attempts_of(workload):
        if attempt.position == place:
            attempt.folder_given_up = True
            cluster.disown(attempt)
            cluster.save(attempt)
    workload.homes[place] = ""
    cluster.save(workload)
    cluster.record_event(workload.key, RECOVERED, folder_outlook(workload.key, place, node), by=by)


def on_node_deleted(cluster: Cluster, node: Node, by: str | None) -> None:
    for holder, volume in holders.unsaved_on(cluster, node):
        recover(cluster, holder, volume, by)


def mark_restored(row: Row, backup_at: float, nodes: Container[str]) -> bool:
    """Its disks may have been written since the backup, so each is copied again if its node still has it.

    `nodes` are the backup's. True if the row has changed. It must then be in memory, even if it was dormant.
    """
    placed = [volume for volume in row.volumes if volume.disk or volume.replicas] if isinstance(row, KindRow) else []
    for volume in placed:
        volume.copying = volume.still_since = None
        for replica in volume.replicas:
            replica.copy = ""
        if volume.current and volume.node and volume.node in nodes:
            volume.restored, volume.written_since = True, backup_at
    return bool(placed)
