"""Whom to evict so that a request fits: as few as will do, and nobody unless that is enough.

Three claims are tried in turn. A queue may *reclaim* what it has lent, if the request keeps it within its own quota.
It may take its *fair share* from a queue whose share is greater than its own will be. And it may evict its own work
of lower priority. Work that is short of nodes, in a queue or not, may also have idle evictable attempts suspended.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, filterfalse, islice, product, takewhile

from msgspec.structs import replace

from berth.core.placement.fitting import Blocker, Fit, Fitter, charges_of_fit
from berth.core.placement.flavors import options
from berth.core.placement.room import Room
from berth.core.policy.base import policy_of
from berth.core.records.attempts import Attempt
from berth.core.scheduling.shares import Shares, is_contested
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account, FlavorResource, When, charges_of
from berth.core.state.pending import Demand, PendingGroup, SchedulingRequest, Waiter
from berth.model.attempts import Phase

MAX_FLAVOR_COMBINATIONS = 16
SINGLE_VICTIMS_TRIED = 24


@dataclass(eq=False)
class Victim:
    """What is evicted whole: a job's gang, one replica, or one actor."""

    account: Account
    attempts: list[Attempt]

    @property
    def priority(self) -> int:
        return self.attempts[0].priority

    @cached_property
    def charges(self) -> Counter[FlavorResource]:
        return charges_of(self.attempts)


Candidates = Callable[[], Iterator[Victim]]
"""Yields victims one by one, each judged with those before it supposed gone."""


class Preemptor:
    """Works on the view in which all that is stopping has stopped, and leaves it as it found it."""

    def __init__(self, later: Fitter, account: Account, request: SchedulingRequest, waiter: Waiter) -> None:
        if request.min_count:
            # Nobody is evicted for members that it can do without.
            request = replace(request, demands=(replace(request.demands[0], count=request.min_count),), min_count=None)
        self._later, self._account, self._request, self._waiter = later, account, request, waiter
        self._policy = account.spec.preemption
        choices = product(*(options(later.cluster, account, demand)[0] for demand in request.demands))
        self._needs = [
            sum((Counter(option.charges(option.demand.count)) for option in choice), Counter[FlavorResource]())
            for choice in islice(choices, MAX_FLAVOR_COMBINATIONS)
        ]

    def find(self) -> tuple[list[Victim], Fit] | None:
        for candidates, entitled in self._claims():
            if found := self._search(candidates, entitled):
                return found
        return None

    def _claims(self) -> Iterator[tuple[Candidates, Account | None]]:
        """Those that arithmetic alone does not rule out, each with the queue that must not end up borrowing."""
        account, yielding = self._account, self._yielding()
        net_needs = [(need, {pair: wanted - yielding[pair] for pair, wanted in need.items()}) for need in self._needs]
        may_reclaim = self._policy.reclaim != "never" and self._waiter.uid not in account.tree.barred
        for need, net in net_needs if may_reclaim and account.parent else ():
            entitled = (each for each in account.lineage() if each.parent and not each.borrows(net, When.LATER))
            if branch := next(entitled, None):
                yield partial(self._then_own, partial(self._borrowers, branch, need), need), branch
            if self._policy.reclaim == "fairShare":
                yield partial(self._then_own, partial(self._over_fair_share, need), need), None
        for need, net in net_needs if yielding else ():
            if account.lacks(net, When.LATER) is None:
                yield partial(self._own, need), None

    def _search(self, candidates: Candidates, entitled: Account | None) -> tuple[list[Victim], Fit] | None:
        def fits() -> Fit | None:
            if isinstance(fit := self._later.fit(self._request), Blocker):
                return None
            return None if entitled and entitled.borrows(charges_of_fit(fit), When.LATER) else fit

        if fit := fits():
            return [], fit
        return self._one(candidates, fits) or self._several(candidates, fits)

    def _one(self, candidates: Candidates, fits: Callable[[], Fit | None]) -> tuple[list[Victim], Fit] | None:
        """The smallest of the first rank that is enough alone."""
        some = list(islice(candidates(), SINGLE_VICTIMS_TRIED))
        for victim in reversed(list(takewhile(lambda each: each.priority == some[0].priority, some))):
            self._suppose_gone(victim, +1)
            fit = fits()
            self._suppose_gone(victim, -1)
            if fit and (victim.account is self._account) == (some[0].account is self._account):
                return [victim], fit
        return None

    def _several(self, candidates: Candidates, fits: Callable[[], Fit | None]) -> tuple[list[Victim], Fit] | None:
        """Take victims until it fits, then spare each that it turns out to fit without."""
        taken, fit = [], None
        for victim in candidates():
            self._suppose_gone(victim, +1)
            taken.append(victim)
            if fit := fits():
                break
        for victim in reversed(taken[:-1]) if fit else ():
            self._suppose_gone(victim, -1)
            if spared := fits():
                fit = spared
                taken.remove(victim)
            else:
                self._suppose_gone(victim, +1)
        for victim in taken:
            self._suppose_gone(victim, -1)
        return (taken, fit) if fit else None

    def _suppose_gone(self, victim: Victim, sign: int) -> None:
        victim.account.charge(victim.charges, -sign, When.LATER)
        for attempt in victim.attempts:
            self._later.room.suppose_ended(attempt, sign > 0)

    # Who may be a victim.

    def _victims(self, account: Account, contested: set[FlavorResource]) -> Iterator[Victim]:
        return filterfalse(self._is_depended_on, victims_in(self._later.cluster, account, contested))

    def _is_depended_on(self, victim: Victim) -> bool:
        """By a request of this queue that ranks no lower, or by one of another queue for which victims are stopping.

        Such a request would be withdrawn, and whatever it had evicted would return, only to be evicted again.
        """
        cluster, ours = self._later.cluster, self._request
        dependents = cluster.dependents.referring_to(victim.attempts[0].launch.workload)
        groups = list(filter(None, map(cluster.pending.of, dependents)))
        if any(group.preempting and group.request.queue != ours.queue for group in groups):
            self._later.to_retry[self._account.name] = None
            return True
        return any(group.request.queue == ours.queue and group.request.priority >= ours.priority for group in groups)

    def _yielding(self) -> Counter[FlavorResource]:
        """At most this much is held by work in its own queue that it may evict."""
        bound = {"never": None, "lowerPriority": 0, "lowerOrNewerEqualPriority": 1}[self._policy.within_queue]
        held = self._account.held_at.items()
        lower = [charges for its, charges in held if bound is not None and its < self._request.priority + bound]
        idle = filter(self._is_idle, self._account.holders.values()) if self._request.evicts_idle else ()
        return sum(lower, charges_of(idle))

    def _is_idle(self, attempt: Attempt) -> bool:
        return self._request.evicts_idle and attempt.id in self._later.cluster.pools.idle.get(attempt.pool or "", ())

    def _own(self, need: Counter[FlavorResource]) -> Iterator[Victim]:
        def yields(victim: Victim) -> bool:
            first, policy = victim.attempts[0], self._policy.within_queue
            if first.owner == self._waiter.uid:
                return False
            if victim.priority == self._request.priority and policy == "lowerOrNewerEqualPriority":
                newer = (first.queued_at, first.owner) > self._waiter[:2]
                return (newer and not first.launch.evictable) or self._is_idle(first)
            return self._is_idle(first) or (policy != "never" and victim.priority < self._request.priority)

        return filter(yields, self._victims(self._account, self._contested(need)))

    def _then_own(self, others: Candidates, need: Counter[FlavorResource]) -> Iterator[Victim]:
        return chain(others(), self._own(need))

    def _borrowers(self, branch: Account, need: Counter[FlavorResource]) -> Iterator[Victim]:
        contested, own_lineage = self._contested(need), set(branch.lineage())

        def borrows(account: Account) -> bool:
            apart = takewhile(lambda each: each not in own_lineage, account.lineage())
            return all(each.borrows(dict.fromkeys(contested, 0), When.LATER) for each in apart)

        inside = set(branch.subtree())
        accounts = [each for each in branch.tree.accounts if each.holders and each not in inside and borrows(each)]
        ranked = (self._victims(each, contested) for each in accounts)
        for victim in heapq.merge(*ranked, key=lambda each: each.priority):
            outranked = self._policy.reclaim != "lowerPriority" or victim.priority < self._request.priority
            if outranked and borrows(victim.account) and any(victim.charges[pair] for pair in contested):
                yield victim

    def _over_fair_share(self, need: Counter[FlavorResource]) -> Iterator[Victim]:
        """From the greatest share down. Two queues are compared where their branches of the tree part."""
        contested, lineage = self._contested(need), list(self._account.lineage())
        own_branch = {each.parent: each for each in lineage}
        rivals = {}
        for account in self._account.tree.accounts:
            if account.holders and account not in lineage:
                theirs = next(each for each in account.lineage() if each.parent in lineage)
                if ours := own_branch.get(theirs.parent):
                    rivals[account] = theirs, ours
        queued: dict[Account, Iterator[Victim]] = {}
        while rivals:
            account = max(rivals, key=lambda each: (rivals[each][0].share(When.LATER), each.share(When.LATER)))
            theirs, ours = rivals[account]
            if account not in queued:
                victims = self._victims(account, contested)
                queued[account] = (each for each in victims if contested & each.charges.keys())
            borrows = account.borrows(dict.fromkeys(contested, 0), When.LATER)
            unfair = borrows and ours.share(When.LATER, need) < theirs.share(When.LATER)
            if unfair and (victim := next(queued[account], None)):
                yield victim
            else:
                del rivals[account]

    def _contested(self, need: Counter[FlavorResource]) -> set[FlavorResource]:
        """The pairs that are short; or, if it is nodes that are, all that it needs."""
        short = {pair for pair, wanted in need.items() if self._account.lacks({pair: wanted}, When.LATER)}
        return short or set(need)


def victims_in(cluster: Cluster, account: Account, contested: set[FlavorResource]) -> list[Victim]:
    """Lowest priority first; then the largest, since fewer are needed; then the latest to start."""
    units = defaultdict(list)
    for attempt in account.holders.values():
        # What is evictable is only ever suspended, which takes an attempt that is running and can be saved.
        if not attempt.launch.evictable or (attempt.phase is Phase.RUNNING and not attempt.unsavable):
            whole = policy_of(cluster, cluster.objects[attempt.launch.workload]).preempted_whole
            units[attempt.owner if whole else attempt.id].append(attempt)
    totals = account.tree.totals

    def order(victim: Victim) -> tuple[int, float, float]:
        size = max((victim.charges[pair] / totals[pair[1]] for pair in contested if totals[pair[1]]), default=0)
        return victim.priority, -size, -victim.attempts[0].began_at

    return sorted((Victim(account, attempts) for attempts in units.values()), key=order)


def idle_victims(cluster: Cluster, blocked: list[PendingGroup]) -> list[Attempt]:
    """Least recently used first. Room that is on its way back is counted first, so asking twice evicts nobody new."""
    room, pools = Room(cluster), [pool for pool, idle in cluster.pools.idle.items() if idle]
    if not (pools and (blocked or any((room.free_workers(pool) or 0) < 0 for pool in pools))):
        return []
    room = Room.later(cluster)
    for attempt in chain.from_iterable(cluster.pending.owed.values()):
        room.suppose_ended(attempt, False)
    victims = {attempt.id: attempt for attempt in _excess(cluster, room)}
    for group in blocked:
        if (request := group.request).evicts_idle:
            shares = Shares(cluster, request) if is_contested(cluster, request.namespace) else None
            for _ in cluster.pending.unpromised(group):
                if not _make_room(cluster, room, request.demands[0], victims, shares):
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


def _make_room(
    cluster: Cluster, room: Room, demand: Demand, victims: dict[str, Attempt], shares: Shares | None
) -> bool:
    taken: list[Attempt] = []
    others = (attempt for attempt in _least_recently_used(cluster, room, demand) if attempt.id not in victims)
    candidates = filterfalse(shares.spares, others) if shares else others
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
