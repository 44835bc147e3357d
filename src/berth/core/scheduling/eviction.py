"""Which idle actors to suspend so that waiting ones can run: the fewest, least recently used first."""

from collections.abc import Iterator

from berth.core.records import Attempt
from berth.core.scheduling.pending import Demand, Line
from berth.core.scheduling.placement.room import Room
from berth.core.state import Cluster


def choose_victims(cluster: Cluster, blocked: list[Line]) -> list[Attempt]:
    """Room that is already on its way back is counted first, so asking twice evicts nobody new."""
    room, victims = Room(cluster), {}
    pools = [pool for pool, idle in cluster.idle.items() if idle]
    if not (pools and (blocked or any((room.free_workers(pool) or 0) < 0 for pool in pools))):
        return []
    for attempt in cluster.vacating.values():
        room.suppose_ended(attempt)
    for attempt in _excess(cluster, room):
        victims[attempt.id] = attempt
    for line in blocked:
        if line.ask.may_evict:
            for _ in line.arrivals:
                if not _make_room(cluster, room, line.ask.demands[0], victims):
                    break
    return list(victims.values())


def _excess(cluster: Cluster, room: Room) -> Iterator[Attempt]:
    """Idle actors in pools that have shrunk or gone."""
    for pool, idle in cluster.idle.items():
        for attempt in idle.values():
            if (room.free_workers(pool) or 0) >= 0:
                break
            room.suppose_ended(attempt)
            yield attempt


def _make_room(cluster: Cluster, room: Room, demand: Demand, victims: dict[str, Attempt]) -> bool:
    taken: list[Attempt] = []
    candidates = (attempt for attempt in _by_disuse(cluster, room, demand) if attempt.id not in victims)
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


def _by_disuse(cluster: Cluster, room: Room, demand: Demand) -> Iterator[Attempt]:
    """The pool's own idle actors; then, if it is not workers that are short, those of other pools."""
    if demand.pool:
        yield from cluster.idle.get(demand.pool, {}).values()
        if (free := room.free_workers(demand.pool)) is not None and free <= 0:
            return
    for pool, idle in cluster.idle.items():
        if pool != demand.pool:
            yield from idle.values()
