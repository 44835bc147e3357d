"""When a pool or the nodes are full, a namespace that holds more than its share gives way to one that waits.

Namespaces are compared by their **load**: the part that they hold of whatever the waiting work lacks. An actor gives
way if its namespace's load is greater than the other's will be once that work runs. Each such step evens the loads
out, so none is undone by the next. Only actors give way, since only they can be suspended and lose nothing.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from berth.core.placement.fitting import Fit, Fitter
from berth.core.placement.room import SINGULAR, Room, eligible, first_found, node_share, pool_size
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup, SchedulingRequest
from berth.core.state.tenants import holdings_of
from berth.core.workloads.attempts import GAVE_WAY
from berth.model.api.needs import WORKER
from berth.model.attempts import Phase
from berth.model.names import Key

TURN_S = 15.0
"""For so long a lesser namespace keeps an idle actor, a start is left alone, and a worker that is too few to share
stays with one namespace. It is well within the time that a request waits."""
MIN_RUN_S = 1.0
"""An actor gets to answer the request that woke it."""
REST_S = 60.0
"""An actor that has given way makes no other do so for this long, unless a request waits for it."""
LOOK_AGAIN_S = 1.0
LONG_SEARCH = 32


def is_contested(cluster: Cluster, namespace: str) -> bool:
    """Whether actors are awake, and another namespace holds anything."""
    held = cluster.tenants.held
    return bool(cluster.pools.taken) and len(held) > (namespace in held)


class Shares:
    """The loads as one request sees them. Room that is on its way to a waiter counts as that waiter's."""

    def __init__(self, cluster: Cluster, request: SchedulingRequest) -> None:
        self._cluster, self._request, self._own = cluster, request, request.namespace
        self._totals = _scarce(cluster, request)
        self._moving = defaultdict[str, Counter[str]](Counter)
        """By namespace, what it is supposed to gain or lose."""
        self._promised: set[str] = set()
        for key, victims in cluster.pending.owed.items():
            if victims and (group := cluster.pending.of(key)):
                self._moving[key.namespace].update(_wanted(group.request))
            for victim in victims:
                self._promised.add(victim.id)
                self._moving[victim.namespace].subtract(holdings_of(victim))

    @property
    def load(self) -> float:
        return self._load(self._own)

    def _load(self, namespace: str, *more: Mapping[str, int]) -> float:
        parts = (self._cluster.tenants.held.get(namespace, {}), self._moving.get(namespace, {}), *more)
        loads = (sum(part.get(each, 0) for part in parts) / total for each, total in self._totals.items() if total)
        return max(loads, default=0)

    @cached_property
    def _load_after(self) -> float:
        return self._load(self._own, _wanted(self._request))

    def _is_over(self, namespace: str) -> bool:
        return namespace != self._own and self._load(namespace) > self._load_after

    def spares(self, idle: Attempt) -> bool:
        """An actor that has only just fallen idle is not evicted for a namespace that holds as much as its own."""
        if idle.namespace == self._own or self._cluster.now >= idle.idle_since + TURN_S:
            return False
        return 0 < self._load(idle.namespace) <= self.load

    def must_give_way(self, attempt: Attempt, waiter: Key) -> bool:
        """Whether this victim of a claim is suspended even if it turns out to be busy."""
        is_idle = attempt.id in self._cluster.pools.idle.get(attempt.pool or "", ())
        return not is_idle or waiter in self._cluster.pending.owed

    def claim(self, fitter: Fitter, group: PendingGroup, waiter: Key) -> tuple[list[Attempt], Fit] | None:
        """The fewest that must give way for one waiter. The fitter's room is left as it was."""
        takes_turn = self._request.evicts_idle and not self.load
        if not (takes_turn or any(map(self._is_over, self._cluster.tenants.held))):
            return None
        # What never gives way itself may not take more than an equal part.
        if not self._request.evicts_idle and self._load_after > 1 / len({self._own, *self._cluster.tenants.held}):
            return None
        room, taken, fit = fitter.room, list[Attempt](), None

        def fits() -> Fit | None:
            return found if isinstance(found := fitter.fit(self._request, first_found), list) else None

        for victim in self._candidates(waiter):
            room.suppose_ended(victim)
            self._moving[victim.namespace].subtract(holdings_of(victim))
            taken.append(victim)
            if fit := fits():
                break
        for victim in reversed(taken[:-1]) if fit else ():
            room.suppose_ended(victim, False)
            if without := fits():
                fit = without
                taken.remove(victim)
            else:
                room.suppose_ended(victim)
        for victim in taken:
            room.suppose_ended(victim, False)
        if fit:
            return taken, fit
        if len(taken) > LONG_SEARCH:
            group.next_claim_at = self._cluster.now + LOOK_AGAIN_S
        return self._take_turn(room, fits, waiter) if takes_turn else None

    def _take_turn(self, room: Room, fits: Callable[[], Fit | None], waiter: Key) -> tuple[list[Attempt], Fit] | None:
        """With too little for every namespace to have some, one that has none gets the place of the oldest actor."""
        cluster = self._cluster
        due = [each for each in self._actors if each.namespace != self._own and _can_give_way(cluster, each, TURN_S)]
        for victim in sorted(due, key=lambda each: each.began_at)[:LONG_SEARCH] if self._may_force(waiter) else ():
            room.suppose_ended(victim)
            fit = fits()
            room.suppose_ended(victim, False)
            if fit:
                return [victim], fit
        return None

    @cached_property
    def _pools(self) -> list[str]:
        """Those whose actors hold what it lacks."""
        pool, taken = self._request.demands[0].pool, self._cluster.pools.taken
        return [each for each in taken if each == pool or list(self._totals) != [f"{WORKER}{pool}"]]

    @cached_property
    def _actors(self) -> list[Attempt]:
        taken = self._cluster.pools.taken
        return [each for pool in self._pools for each in taken[pool].values() if each.id not in self._promised]

    def _candidates(self, waiter: Key) -> Iterator[Attempt]:
        """Those that are leaving anyway, then the idle, and then the others, from the greatest load down."""
        cluster = self._cluster
        yield from (each for each in cluster.attempts.vacating.values() if each.pool and each.id not in self._promised)
        # Idle ones may decline, and one namespace's could do so for ever. A waiter is let down only once.
        let_down = waiter in cluster.pending.owed
        idle = [each for pool in self._pools for each in cluster.pools.idle.get(pool, {}).values()]
        for each in () if let_down else idle:
            if self._is_over(each.namespace) or (self._request.evicts_idle and not self.spares(each)):
                yield each
        if not self._may_force(waiter):
            return
        seen = set() if let_down else {each.id for each in idle}
        by_namespace = defaultdict(list)
        for each in sorted(self._actors, key=lambda each: _cost(cluster, each), reverse=True):
            if each.id not in seen and _can_give_way(cluster, each, MIN_RUN_S):
                by_namespace[each.namespace].append(each)
        while over := [each for each, its in by_namespace.items() if its and self._is_over(each)]:
            yield by_namespace[max(over, key=self._load)].pop()

    def _may_force(self, waiter: Key) -> bool:
        cluster = self._cluster
        slot = workload.slots.get(0) if (workload := cluster.workload(waiter)) else None
        last = slot.history[-1] if slot and slot.history else None
        resting = last is not None and last.ending == GAVE_WAY and cluster.now < last.ended_at + REST_S
        return waiter in cluster.routes.callers or not resting


def _can_give_way(cluster: Cluster, attempt: Attempt, after_s: float) -> bool:
    if cluster.nodes[attempt.node].link is None:
        return False
    if attempt.phase is Phase.STARTING:  # Its snapshot is as good, and a start may be made to last for ever.
        return cluster.now >= attempt.began_at + TURN_S
    ran_s = cluster.now - (attempt.started_at or math.inf)
    return attempt.phase is Phase.RUNNING and not attempt.unsavable and ran_s >= after_s


def _cost(cluster: Cluster, attempt: Attempt) -> tuple[bool, bool, bool, int, bool, float]:
    """The lowest goes first. One that is never saved while busy, such as a build's, may not survive a suspend."""
    launch, is_idle = attempt.launch, attempt.id in cluster.pools.idle.get(attempt.pool or "", ())
    has_callers = not (attempt.work or attempt.awake_until > cluster.now)
    return (
        not is_idle,
        not launch.is_saved_while_busy,
        not launch.saves_memory,
        attempt.priority,
        has_callers,
        attempt.began_at,
    )


def _wanted(request: SchedulingRequest) -> Counter[str]:
    wanted: Counter[str] = Counter()
    for demand in request.demands:
        count = request.min_count or demand.count
        wanted.update({resource: claimed * count for resource, claimed in demand.claims})
        if demand.pool:
            wanted[WORKER + demand.pool] += count
    return wanted


def _scarce(cluster: Cluster, request: SchedulingRequest) -> dict[str, int]:
    """What the request lacks, and how much of each there is. If no one thing is short everywhere, all that it needs."""
    room, demand = Room(cluster), request.demands[0]
    nodes, workers = eligible(cluster.nodes.values(), demand), {}
    if pool := demand.pool:
        workers[WORKER + pool], free = pool_size(cluster, pool), room.free_workers(pool)
        if (sum(max(0, node_share(node) - node.workers[pool]) for node in nodes) if free is None else free) <= 0:
            return workers
    claims = {resource: count for resource, count in demand.claims if count and not resource.startswith(SINGULAR)}
    short = [each for each, count in claims.items() if all(room.free(node, each) < count for node in nodes)]
    totals = {each: sum(room.capacity(node, each) for node in cluster.nodes.values()) for each in short or claims}
    return totals if short else totals | workers
