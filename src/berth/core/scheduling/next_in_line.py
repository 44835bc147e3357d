"""Tells nodes which idle attempts the next wakes would evict, so that those are saved before any request waits."""

from itertools import islice

from msgspec.structs import replace

from berth.core.placement.room import Room
from berth.core.policy.base import policy_for
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.workloads.launches import demand_of
from berth.model.attempts import Phase
from berth.model.spec.cluster_objects import WorkerPool, WorkerPoolSpec

WORKERS_PER_PLACE = 4
"""The line has one place, and another for every so many workers: a save may take longer than the gap between wakes."""
MAX_PLACES = 32


def update(cluster: Cluster) -> None:
    pools, before = cluster.pools, cluster.pools.next_in_line
    pools.next_in_line = after = {each.id: each for pool in pools.idle for each in _line_of(cluster, pool)}
    for name, attempt in (before | after).items():
        if (name in before) != (name in after) and attempt.phase is Phase.RUNNING:
            cluster.order(attempt)


def _line_of(cluster: Cluster, pool: str) -> list[Attempt]:
    """Nobody is in line in a pool that has a worker for everyone, however full it is."""
    idle = cluster.pools.idle[pool].values()
    if not ((first := next(iter(idle), None)) and _is_full(cluster, pool, first)):
        return []
    taken = len(cluster.pools.taken[pool])
    asleep = policy_for(cluster, first.launch.workload.kind).pool_users(cluster, pool) - taken
    return list(islice(idle, max(0, min(asleep, 1 + taken // WORKERS_PER_PLACE, MAX_PLACES))))


def _is_full(cluster: Cluster, pool: str, sample: Attempt) -> bool:
    """Whether one more like this would lack a worker or a node."""
    spec = setting.spec if (setting := cluster.setting(WorkerPool, pool)) else WorkerPoolSpec()
    demand = replace(
        demand_of(sample.launch.task, sample.claims),
        selector=tuple(spec.node_selector.items()),
        tolerations=spec.tolerations,
        pool=pool,
    )
    room = Room(cluster)
    return not (room.find(demand, among=[cluster.nodes[sample.node]]) or room.find(demand))
