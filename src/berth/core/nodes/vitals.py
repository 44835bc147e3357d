"""What a node's heartbeats say of its disks and its warm pools, and what follows when a disk fills or has room."""

from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.model.api.status import Reason
from berth.model.link.metrics import NodeMetrics


def take(cluster: Cluster, node: Node, vitals: NodeMetrics) -> None:
    assert node.link
    # A new link costs no write: the store's disk may be the full one, and a commit that fails ends every link.
    is_news, was_full, pools = bool(node.link.disks), {disk.path for disk in node.full_disks}, node.link.pools
    node.link.disks, node.link.disks_seen_at, node.link.pools = vitals.disks, cluster.now, vitals.pools
    cluster.dirty.schedule |= bool(cluster.pending.for_disks)
    if pools != vitals.pools:
        cluster.mark_changed(node.key)
    if was_full == {disk.path for disk in node.full_disks}:
        return
    cluster.mark_changed(node.key)
    if node.full_disks:
        cluster.nodes.under_pressure[node.name] = node
    else:
        _relieve(cluster, node)
    for disk in node.full_disks if is_news else ():
        if disk.path not in was_full:
            cluster.record_event(node.key, Reason.DISK_PRESSURE, disk.describe())


def _relieve(cluster: Cluster, node: Node) -> None:
    """What could not be saved may now give way again."""
    del cluster.nodes.under_pressure[node.name]
    cluster.record_event(node.key, "DiskRelieved", "Its disks have room again.")
    for attempt in node.attempts.values():
        if attempt.unsavable:
            attempt.unsavable = False
            cluster.save(attempt)
            cluster.ledger.mark_dirty(attempt.queue)
    cluster.dirty.schedule = True
