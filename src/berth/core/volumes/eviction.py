"""Giving up the disks of sleeping actors and finished jobs, when their node needs the room."""

from berth.core.placement.room import Room
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes import holders


def evict(cluster: Cluster, holder: Workload, node: str, disk: str) -> None:
    """Unless it is needed, or is about to be."""
    if cluster.attempts_of(holder) or cluster.pending.of(holder.key):
        return
    for volume in holder.volumes:
        if (
            (volume.node, volume.disk) == (node, disk)
            and volume.current
            and volume.copy_id not in cluster.files.missing
        ):
            holders.give_up_disk(cluster, volume)
            cluster.save(holder)
            words = f'{holders.title(holder, volume)} is now only in its copy, as node "{node}" needed the room.'
            cluster.record_event(holder.key, "DiskEvicted", words)


def awaited_bytes(cluster: Cluster, node: Node) -> int:
    """The least that the node would need free, if that is more than it has, for the volumes of some work that waits."""
    if not cluster.pending.for_disks or (free_bytes := Room(cluster).free_disk_bytes(node)) is None:
        return 0
    demands = (demand for group in cluster.pending.all() for demand in group.request.demands)
    sizes = (each.disks.on(node.name) for each in demands if each.disks and each.only_node in (None, node.name))
    least_bytes = min((size_bytes for size_bytes in sizes if size_bytes > max(free_bytes, 0)), default=0)
    return least_bytes and node.disks[0].free_bytes + least_bytes - free_bytes
