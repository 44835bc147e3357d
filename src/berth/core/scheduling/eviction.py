"""Which idle, evictable attempts to suspend so that pending ones can run: the fewest, least recently used first."""

from collections.abc import Iterator

from berth.core.placement.room import Room
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.pending import Demand, PendingGroup


def choose_victims(cluster: Cluster, blocked: list[PendingGroup]) -> list[Attempt]:
    """Room that is already on its way back is counted first, so asking twice evicts nobody new."""
    room, pools = Room(cluster), [pool for pool, idle in cluster.pools.idle.items() if idle]
    if not (pools and (blocked or any((room.free_workers(pool) or 0) < 0 for pool in pools))):
        return []
    room = Room.later(cluster)
    victims = {attempt.id: attempt for attempt in _excess(cluster, room)}
    for group in blocked:
        if group.request.evicts_idle:
            for _ in group.waiters:
                if not _make_room(cluster, room, group.request.demands[0], victims):
                    break
    return list(victims.values())


def _excess(cluster: Cluster, room: Room) -> Iterator[Attempt]:
    """The idle ones in pools that have shrunk or gone."""
    for pool, idle in cluster.pools.idle.items():
        for attempt in idle.values():
            if (room.free_workers(pool) or 0) >= 0:
                break
            room.suppose_ended(attempt)
            yield attempt


def _make_room(cluster: Cluster, room: Room, demand: Demand, victims: dict[str, Attempt]) -> bool:
    taken: list[Attempt] = []
    candidates = (attempt for attempt in _least_recently_used(cluster, room, demand) if attempt.id not in victims)
    while (nodes := room.find(demand)) is None:
        if (attempt := next(candidates, None)) is None:
            for attempt in taken:
                room.suppose_ended(attempt, False)
            return False
        room.suppose_ended(attempt)
        taken.append(attempt)
    for attempt in reversed(taken):
        room.suppose_ended(attempt, False)
        if without := room.find(demand):
            nodes = without
        else:
            room.suppose_ended(attempt)
            victims[attempt.id] = attempt
    room.suppose_placed(demand, nodes, room.cores_for(demand, nodes), +1)
    return True


def _least_recently_used(cluster: Cluster, room: Room, demand: Demand) -> Iterator[Attempt]:
    """The pool's own idle attempts; then, if it is not workers that are short, those of other pools."""
    if demand.pool:
        yield from cluster.pools.idle.get(demand.pool, {}).values()
        if (free := room.free_workers(demand.pool)) is not None and free <= 0:
            return
    for pool, idle in cluster.pools.idle.items():
        if pool != demand.pool:
            yield from idle.values()
