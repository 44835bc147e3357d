"""Where a demand fits, and if nowhere, why not."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest

from msgspec import Struct
from msgspec.structs import replace

from berth.core.placement import cores
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.cpus import CORE_MILLIS, Arrangement, ByPool
from berth.core.state.nodes import Node
from berth.core.state.pending import Demand, DiskDemand
from berth.model.cpus import Core
from berth.model.link.messages import PREDATES_VOLUMES
from berth.model.quantities import CPU_POOL, MEMORY, TASKS, show_amount
from berth.model.releases import how_to_get
from berth.model.spec.cluster_objects import CpuPoolType, WorkerPool

MEMORY_PER_WORKER_BYTES = 256 * 2**20
"""A pool that names no size has one worker for this much of each node's memory."""
NODES_COMPARED = 8
"""Work with no preference looks at this many nodes with room, so placing it costs the same in any cluster."""
PORT = "port/"
"""A fixed port is claimed as a resource of which every node has one."""
ALONE = "alone:"
"""And so is the right to be a stage's only worker on a node."""
SINGULAR = (PORT, ALONE)
_DISK = "disk:"

Rank = Callable[[Node], tuple[int, ...]]
"""Orders the nodes that have room: lower is better."""
_Choice = tuple[tuple[int, ...], int, str, int, Node]
"""A node, after its rank, its load, its name and how many attempts it has room for."""


class Preferring(Struct, frozen=True):
    """A rank that puts a few known nodes before all others. If those have room, no other needs a look."""

    preferred: list[Node]
    rank: Rank

    def __call__(self, node: Node) -> tuple[int, ...]:
        return self.rank(node)


def no_preference(_: Node) -> tuple[int, ...]:
    return ()


def first_found(_: Node) -> tuple[int, ...]:
    """A rank for asking only whether there is room: no more nodes are looked at than that takes."""
    return ()


def untolerated(taints: dict[str, str], tolerations: tuple[str, ...]) -> str | None:
    for key, value in taints.items():
        if key not in tolerations and f"{key}={value}" not in tolerations:
            return f"{key}={value}" if value else key
    return None


def matches(node: Node, selector: Iterable[tuple[str, str]]) -> bool:
    labels = node.record.info.labels
    return all(labels.get(label) == value for label, value in selector)


def node_share(node: Node) -> int:
    return max(1, node.record.info.capacity.get(MEMORY, 0) // MEMORY_PER_WORKER_BYTES)


def pool_size(cluster: Cluster, name: str) -> int:
    if (pool := cluster.setting(WorkerPool, name)) is None:
        return 0
    spec = pool.spec
    if spec.workers is not None:
        return spec.workers
    if name not in cluster.pools.sizes:
        present = (node for node in cluster.nodes.values() if not (node.record.absence or node.record.cordoned))
        cluster.pools.sizes[name] = sum(
            node_share(node)
            for node in present
            if not untolerated(node.record.info.taints, spec.tolerations) and matches(node, spec.node_selector.items())
        )
    return cluster.pools.sizes[name]


class Room:
    """The cluster's free room, with whatever is supposed taken from it or given back. It changes no record."""

    def __init__(self, cluster: Cluster, *, emptied: bool = False) -> None:
        self.cluster, self._emptied = cluster, emptied
        self._resources: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._node_workers: Counter[tuple[str, str]] = Counter()
        self._pool_workers: Counter[str] = Counter()
        self._cpus: Counter[tuple[str, int]] = Counter()

    @classmethod
    def later(cls, cluster: Cluster) -> "Room":
        """Once all that is stopping has stopped."""
        room = cls(cluster)
        for attempt in cluster.attempts.vacating.values():
            room.suppose_ended(attempt)
        return room

    def _suppose(
        self, node: str, claims: Iterable[tuple[str, int]], pool: str | None, held: Iterable[int], sign: int
    ) -> None:
        for cpu in held:
            self._cpus[node, cpu] += sign
        for resource, claimed in claims:
            self._resources[node][resource] += sign * claimed
        if pool:
            self._node_workers[node, pool] += sign
            self._pool_workers[pool] += sign

    def suppose_placed(self, demand: Demand, nodes: list[Node], given: list[ByPool], sign: int) -> None:
        for node, its_cores in zip(nodes, given, strict=True):
            held = (cpu for each in its_cores.values() for core in each for cpu in core.threads)
            self._suppose(node.name, demand.claims, demand.pool, held, sign)
            if demand.disks:
                self._resources[node.name][_DISK] += sign * demand.disks.on(node.name)

    def suppose_ended(self, attempt: Attempt, ended: bool = True) -> None:
        held = attempt.launch.pinning.held if attempt.launch.pinning else ()
        self._suppose(attempt.node, attempt.claims.items(), attempt.held_pool, held, -1 if ended else +1)

    def capacity(self, node: Node, resource: str) -> int:
        if resource.startswith(SINGULAR):
            return 1
        return self._arrangement(node).capacity.get(resource, node.record.info.capacity.get(resource, 0))

    def free(self, node: Node, resource: str) -> int:
        arrangement = self._arrangement(node)
        if resource.startswith(CPU_POOL) and (pool := resource.removeprefix(CPU_POOL)) in arrangement.exclusive:
            # Counted by the core, as one may be held under the name of a pool that it has since left.
            return len(self._free_cores(node, pool)) * CORE_MILLIS
        rival = arrangement.rivals.get(resource)
        return self.capacity(node, resource) - self._used(node, resource) - (self._used(node, rival) if rival else 0)

    def _used(self, node: Node, resource: str) -> int:
        supposed = self._resources[node.name][resource] if node.name in self._resources else 0
        return supposed + (0 if self._emptied else node.used.get(resource, 0))

    def _arrangement(self, node: Node) -> Arrangement:
        return node.cpus.when_empty if self._emptied else node.cpus.now

    def _free_cores(self, node: Node, pool: str) -> list[Core]:
        held = () if self._emptied else node.cpus.holders
        its_cores = self._arrangement(node).exclusive[pool]
        return [
            core for core in its_cores if not any((cpu in held) + self._cpus[node.name, cpu] for cpu in core.threads)
        ]

    def _exclusive(self, node: Node, demand: Demand) -> tuple[ByPool, dict[str, int]]:
        """Of each exclusive pool that it asks for: the free cores, and how many it wants."""
        claims = dict(demand.claims)
        pools = [each for each in demand.cpu_pools if each in self._arrangement(node).exclusive]
        wanted = {pool: max(1, claims[CPU_POOL + pool] // CORE_MILLIS) for pool in pools}
        return {pool: self._free_cores(node, pool) for pool in pools}, wanted

    def cores_for(self, demand: Demand, nodes: list[Node]) -> list[ByPool]:
        """The exclusive cores of attempts that have been found room on these nodes."""
        if not demand.cpu_pools:
            return [{}] * len(nodes)
        given = []
        for node in nodes:
            given.append(cores.choose(*self._exclusive(node, demand)))
            self.suppose_placed(demand, [node], given[-1:], +1)
        self.suppose_placed(demand, nodes, given, -1)
        return given

    def free_workers(self, name: str) -> int | None:
        """None for a pool that is bounded on each node, not in all."""
        pool = self.cluster.setting(WorkerPool, name)
        size = pool.spec.workers if pool else 0
        taken = 0 if self._emptied else len(self.cluster.pools.taken.get(name, ()))
        return None if size is None else size - taken - self._pool_workers[name]

    def free_disk_bytes(self, node: Node) -> int | None:
        """What new volumes may take without bringing its data folder's disk under pressure. None until it has said."""
        if not (node.link and node.disks):
            return None
        disk, seen_at = node.disks[0], node.link.disks_seen_at
        room_bytes = -disk.needed_bytes - self._resources[node.name][_DISK]
        if self._emptied:
            return room_bytes + disk.size_bytes
        unseen = (each for each in node.attempts.values() if each.started_at is None or each.started_at >= seen_at)
        return room_bytes + disk.free_bytes - sum(each.disk_bytes for each in unseen)

    def holds(self, node: Node, demand: Demand) -> int:
        """How many of the demand's attempts one node has room for."""
        limits = [self.free(node, resource) // claimed for resource, claimed in demand.claims if claimed]
        if demand.pool and self.free_workers(demand.pool) is None:
            taken = (0 if self._emptied else node.workers[demand.pool]) + self._node_workers[node.name, demand.pool]
            limits.append(node_share(node) - taken)
        size_bytes = demand.disks.on(node.name) if demand.disks else 0
        if size_bytes and (free_bytes := self.free_disk_bytes(node)) is not None:
            limits.append(free_bytes // size_bytes)
        if demand.one_numa_node and (exclusive := self._exclusive(node, demand))[1]:
            limits.append(cores.room_for(*exclusive, strict=True))
        if not (demand.cpu_pools or self._arrangement(node).takes_others):
            return 0
        return max(0, min(limits))

    def find(self, demand: Demand, rank: Rank = no_preference, among: list[Node] | None = None) -> list[Node] | None:
        """A node for each attempt, spread over the least busy, or None unless all of them fit.

        A node whose disk is nearly full comes last, whatever its rank.
        """
        if demand.pool and (free := self.free_workers(demand.pool)) is not None and free < demand.count:
            return None
        preferred = rank.preferred if isinstance(rank, Preferring) and not (among or demand.spread_by) else None
        full = self.cluster.nodes.under_pressure
        preferred = [node for node in preferred or () if node.name not in full]
        if preferred and (found := self.find(demand, rank, preferred)):
            return found
        roomy = (
            ((node.name in full, *rank(node)), self._used(node, TASKS), node.name, room, node)
            for node in among or _candidates(self.cluster, demand)
            if (room := self.holds(node, demand)) and _objection(node, demand) is None
        )
        compared = NODES_COMPARED if rank is no_preference else 0 if rank is first_found else None
        enough = None if compared is None or demand.spread_by else demand.count + compared
        choices = list(islice(roomy, enough))
        if sum(choice[3] for choice in choices) < demand.count:
            return None
        if demand.spread_by and demand.count > 1:
            return list(islice(_spread(choices, demand.spread_by), demand.count))
        return list(islice(_best_first(choices, packed=demand.packed), demand.count))


def _best_first(choices: list[_Choice], *, packed: bool = False) -> Iterator[Node]:
    """Each node as often as it has room, and counted as busier each time unless the work is packed."""
    heapq.heapify(choices)
    while choices:
        its_rank, load, name, room, node = heapq.heappop(choices)
        yield node
        if room > 1:
            heapq.heappush(choices, (its_rank, -1 if packed else load + 1, name, room - 1, node))


def _spread(choices: list[_Choice], label: str) -> Iterator[Node]:
    """The label's values take turns, and within each the best node goes next."""
    by_value = defaultdict(list)
    for choice in sorted(choices):
        by_value[choice[-1].record.info.labels.get(label)].append(choice)
    return filter(None, chain.from_iterable(zip_longest(*map(_best_first, by_value.values()))))


def _candidates(cluster: Cluster, demand: Demand) -> list[Node]:
    if demand.only_node:
        return [cluster.nodes[demand.only_node]] if demand.only_node in cluster.nodes else []
    # Each commit begins somewhere else, so that no part of a large cluster fills up first.
    nodes = list(cluster.nodes.values())
    start = cluster.identity.revision * NODES_COMPARED % len(nodes) if len(nodes) > NODES_COMPARED else 0
    nodes, full = nodes[start:] + nodes[:start], cluster.nodes.under_pressure
    return sorted(nodes, key=lambda node: node.name in full) if full else nodes


def eligible(nodes: Iterable[Node], demand: Demand) -> list[Node]:
    return [node for node in nodes if _objection(node, demand) is None]


def _objection(node: Node, demand: Demand) -> str | None:
    """Why a node could not take the demand even if it were empty of other work."""
    info = node.record.info
    if demand.only_node not in (None, node.name):
        return "is another"
    if not matches(node, demand.selector):
        return "does not match " + ",".join(f"{label}={value}" for label, value in demand.selector)
    if not node.takes_work:
        return "is not connected" if node.link is None else "is leaving"
    if node.record.cordoned:
        return "is cordoned"
    if node.quarantined and demand.only_node is None:
        return "is set aside"
    if taint := untolerated(info.taints, demand.tolerations):
        return f"has the taint {taint}"
    if demand.runtime not in info.runtimes:
        why = info.missing_runtimes.get(demand.runtime)
        return f"has no {demand.runtime} runtime" + (f" ({why.rstrip('.')})" if why else "")
    if demand.disks and info.no_volumes and (demand.disks.size_bytes or info.no_volumes == PREDATES_VOLUMES):
        return f"cannot make volumes ({info.no_volumes.rstrip('.')})"
    if demand.release and (releases := info.releases.get(demand.runtime)) and not releases.can_restore(demand.release):
        return f"lacks {demand.runtime} {demand.release}, which its snapshot needs"
    return _pool_objection(node, demand) if demand.cpu_pools or node.cpus.division else None


def _pool_objection(node: Node, demand: Demand) -> str | None:
    types = node.cpus.division.types if node.cpus.division else {}
    for pool in demand.cpu_pools:
        if types.get(pool, CpuPoolType.DEFAULT) is CpuPoolType.DEFAULT:
            return f'has no exclusive or shared CPU pool "{pool}"'
        if types[pool] is CpuPoolType.EXCLUSIVE and pool in demand.fractions:
            return f'has "{pool}" as an exclusive pool, which gives no fraction of a core'
    return None if demand.cpu_pools or node.cpus.when_empty.takes_others else "has only exclusive CPU pools"


def shortfall(room: Room, demand: Demand) -> str:
    """Why `Room.find` found nothing, in words for the user."""
    cluster = room.cluster
    nodes = eligible(_candidates(cluster, demand), demand)
    if demand.pool and cluster.setting(WorkerPool, demand.pool) is None:
        return f'WorkerPool "{demand.pool}" does not exist.'
    if not nodes:
        return _no_eligible_node(cluster, demand) + _release_hint(cluster, demand)
    if demand.pool and (free := room.free_workers(demand.pool)) is not None and free <= 0:
        size = pool_size(cluster, demand.pool)
        return f'WorkerPool "{demand.pool}" has no free worker: {size - free} of {size} are taken.'
    if demand.disks and demand.disks.size_bytes and room.find(replace(demand, disks=None)):
        return _disk_shortfall(room, demand.disks, demand.count, nodes)
    if fitting := sum(room.holds(node, demand) for node in nodes):
        resource, claimed = min(
            (claim for claim in demand.claims if claim[1]),
            key=lambda claim: sum(max(0, room.free(node, claim[0])) // claim[1] for node in nodes),
        )
        if resource.startswith(ALONE):
            return f"Each of its {demand.count} workers needs a node to itself, and {fitting} could take one."
        return (
            f"All {demand.count} members must start together, and there is room for {fitting}: "
            f"it lacks {resource}={show_amount(resource, claimed)} for each of the other {demand.count - fitting}."
        )
    for resource, claimed in demand.claims:
        best = max(nodes, key=lambda node: room.free(node, resource))
        if (most := max(0, room.free(best, resource))) < claimed:
            if resource.startswith(ALONE):
                return "Its stage has one worker to a node, and every node that could take it has one."
            if resource.startswith(PORT):
                return f"Port {resource.removeprefix(PORT)} is held by another task on every node that could take it."
            total = show_amount(resource, room.capacity(best, resource))
            return (
                f"It needs {resource}={show_amount(resource, claimed)}, and the most that a node has free is "
                f'{show_amount(resource, most)} (of {total}, on "{best.name}").'
            )
    if demand.one_numa_node:
        return "It asks for all its cores on one NUMA node, and none has enough of them free."
    if not (demand.cpu_pools or any(node.cpus.now.takes_others for node in nodes)):
        return "Every core of the nodes that could take it is held."
    return "No node has a free worker and all of its resources at once."


def _disk_shortfall(room: Room, disks: DiskDemand, count: int, nodes: list[Node]) -> str:
    best = max(nodes, key=lambda node: (room.free_disk_bytes(node) or 0) - disks.on(node.name))
    needed, free = show_amount(MEMORY, disks.on(best.name)), max(0, room.free_disk_bytes(best) or 0) >> 20
    return (
        f"Its volumes need {needed} of a node's disk{f' for each of {count} members' if count > 1 else ''}, and the "
        f'most that one can spare is {free:,}Mi (on "{best.name}").'
    )


def _release_hint(cluster: Cluster, demand: Demand) -> str:
    helps = demand.release and eligible(_candidates(cluster, demand), replace(demand, release=""))
    return f" {how_to_get(demand.release)}" if helps else ""


def _no_eligible_node(cluster: Cluster, demand: Demand) -> str:
    nodes = _candidates(cluster, demand)
    if demand.only_node:
        objection = _objection(nodes[0], demand) if nodes else "is not in the cluster"
        return f'It can run only on node "{demand.only_node}", which {objection}.'
    if not nodes:
        return "No node has joined."
    names_by_objection = defaultdict(list)
    for node in nodes:
        names_by_objection[_objection(node, demand)].append(node.name)
    parts = [
        f'"{names[0]}"{f" (like {len(names) - 1} more)" if names[1:] else ""} {objection}'
        for objection, names in names_by_objection.items()
    ]
    return f"No node can take it: {'; '.join(parts[:5])}."
