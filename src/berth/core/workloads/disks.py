"""Naming the full disks that stand in a workload's way."""

from collections.abc import Iterable, Sequence

from berth.core.placement.room import eligible
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.pending import PendingGroup
from berth.model.api.status import Reason
from berth.model.attempts import Ending

MAX_NODES_NAMED = 3

_FOR_ROOM = (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA, Reason.WAITING_FOR_PREEMPTION)


def describe_disks(nodes: Sequence[Node], most: int = MAX_NODES_NAMED) -> list[str]:
    nodes = sorted(nodes, key=lambda node: node.name)
    lines = [f'On node "{node.name}": {disk.describe()}' for node in nodes[:most] for disk in node.full_disks]
    return [*lines, f"Other nodes whose disks are nearly full: {len(nodes) - most}."] if nodes[most:] else lines


def blame_disks(cluster: Cluster, group: PendingGroup, cause: Ending) -> Ending:
    """Work that waits for others to be saved and give way waits for a disk, once such a save has failed."""
    if not cluster.nodes.under_pressure or cause.reason not in _FOR_ROOM:
        return cause
    request = group.request
    if not (request.evicts_idle or request.queue):
        return cause  # Nothing gives way to it.
    # Quota and a pool's workers may be held on nodes that it could not run on itself.
    nodes = cluster.nodes.under_pressure.values()
    usable = {node.name for demand in request.demands for node in eligible(nodes, demand)}
    pools = {demand.pool for demand in request.demands} - {None}
    stuck = [
        node
        for node in nodes
        if any(
            each.unsavable and (node.name in usable or each.pool in pools or (each.queue or "") == request.queue)
            for each in node.attempts.values()
        )
    ]
    if not stuck:
        return cause
    lines = (f"{cause.message} Work that could give way to it cannot be saved.", *describe_disks(stuck))
    return Ending(Reason.DISK_PRESSURE, "\n".join(lines))


def full_nodes_of(cluster: Cluster, workload: Workload, *, waits: bool) -> list[Node]:
    """Those on which it runs or, if it waits, those on which it could run or has last tried to."""
    full = cluster.nodes.under_pressure
    if not full:
        return []
    names: Iterable[str] = [attempt.node for attempt in cluster.live(workload)]
    if group := cluster.pending.of(workload.key):
        names = [*names, *(node.name for demand in group.request.demands for node in eligible(full.values(), demand))]
    elif waits and cluster.nodes.working.keys() <= full.keys():
        names = full
    elif waits:
        names = [*names, *(slot.history[-1].node for slot in workload.slots.values() if slot.history)]
    return [full[name] for name in set(names) if name in full]
