"""Whether a request fits, in its queue's quota and on real nodes at once: if so where, and if not why."""

from collections import Counter
from collections.abc import Callable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from berth.core.placement.domains import Domain, TopologyRule, topology_rule
from berth.core.placement.flavors import Option, options
from berth.core.placement.room import Rank, Room, eligible, no_preference, shortfall
from berth.core.state.cluster import Cluster
from berth.core.state.cpus import ByPool
from berth.core.state.ledger import Account, FlavorResource, When
from berth.core.state.nodes import Node
from berth.core.state.pending import Demand, PendingGroup, SchedulingRequest
from berth.core.state.tenants import admits
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.quantities import show_amount
from berth.model.spec.workloads import Closeness


class Assignment(Struct, frozen=True):
    """Where one demand's attempts go."""

    option: Option
    nodes: list[Node]
    cores: list[ByPool]
    """The exclusive ones, for each of `nodes`."""
    rule: TopologyRule | None = None
    shared_domain: Domain = ()

    def domain(self, node: Node) -> Domain:
        return self.shared_domain + (self.rule.binding_domain(node) if self.rule else ())


Fit = list[Assignment]
"""One for each of a request's demands, in their order."""


class Blocker(Struct, frozen=True):
    reason: Reason
    words: Callable[[], str]
    """Made only when somebody asks."""

    @classmethod
    def saying(cls, reason: Reason, words: str) -> "Blocker":
        return cls(reason, lambda: words)


def fits_now(cluster: Cluster, request: SchedulingRequest) -> bool:
    return isinstance(Fitter(cluster, Room(cluster), When.NOW).fit(request), list)


def charges_of_fit(fit: Fit) -> Counter[FlavorResource]:
    return sum((Counter(assignment.option.charges(len(assignment.nodes))) for assignment in fit), Counter())


class Fitter:
    """Tries requests against one view of the cluster. It leaves the room and the ledger as it found them."""

    def __init__(self, cluster: Cluster, room: Room, when: When) -> None:
        self.cluster, self.room, self.when = cluster, room, when
        self.to_retry: dict[str, None] = {}
        """The queues for which a try has failed on something outside their tree, such as nodes."""

    def fit(self, request: SchedulingRequest, rank: Rank = no_preference) -> Fit | Blocker:
        account = self.cluster.ledger.accounts.get(request.queue or "")
        if request.queue and (refusal := closed(self.cluster, request, account)):
            return refusal
        if request.closeness:
            return self._fit_together(request, request.closeness, account, rank)
        found = self._fit_each(request.demands, account, rank, None, packed=False) if request.spread else None
        if isinstance(found, list):
            return found
        found = self._fit_each(request.demands, account, rank, None)
        if isinstance(found, Blocker) and request.min_count:
            return self._fit_most(request.demands[0], request.min_count, account, rank)
        return found

    def suppose(self, fit: Fit, account: Account | None, sign: int, *also: When) -> None:
        for assignment in fit:
            demand = assignment.option.demand
            self.room.suppose_placed(demand, assignment.nodes, assignment.cores, sign)
        if account:
            account.charge(charges_of_fit(fit), sign, *{self.when, *also})

    def _fit_most(self, demand: Demand, low: int, account: Account | None, rank: Rank) -> Fit | Blocker:
        best, high = self._fit_each((replace(demand, count=low),), account, rank, None), demand.count - 1
        while low < high and not isinstance(best, Blocker):
            middle = (low + high + 1) // 2
            found = self._fit_each((replace(demand, count=middle),), account, rank, None)
            low, high, best = (low, middle - 1, best) if isinstance(found, Blocker) else (middle, high, found)
        return best

    def _fit_together(
        self, request: SchedulingRequest, closeness: Closeness, account: Account | None, rank: Rank
    ) -> Fit | Blocker:
        """Several groups in one domain: the one with the least room that holds them all."""
        anywhere = self._fit_each(request.demands, account, rank, None)
        if isinstance(anywhere, Blocker) or closeness.unconstrained:
            return anywhere
        rule = topology_rule(self.cluster, closeness, anywhere[0].option.topology)
        if isinstance(rule, str):
            return Blocker.saying(Reason.NO_CAPACITY, rule)
        largest = max((assignment.option.demand for assignment in anywhere), key=lambda demand: demand.count)
        if account:
            self.to_retry[account.name] = None
        nearest = (0, "")
        for room, path, nodes in self._domains_to_try(rule, largest):
            found = self._fit_each(request.demands, account, rank, nodes) if room >= largest.count else None
            if isinstance(found, list):
                return [replace(assignment, shared_domain=rule.binding_domain(nodes[0])) for assignment in found]
            nearest = max(nearest, (room, "/".join(path)))
        if closeness.preferred:
            return anywhere
        words = f"All its groups must share one {closeness.required}."
        if nearest[1]:
            words += f' The nearest, {nearest[1]}, has room for {nearest[0]} of "{largest.group}" alone.'
        return Blocker.saying(Reason.NO_CAPACITY, words)

    def _domains_to_try(self, rule: TopologyRule, largest: Demand) -> Iterator[tuple[int, tuple[str, ...], list[Node]]]:
        depth = rule.depth(rule.closeness.required or rule.closeness.preferred) or 0
        for each in range(depth, depth - 1 if rule.closeness.required else 0, -1):
            domains = rule.domains(self.cluster.nodes.values(), each).items()
            rooms = (
                (sum(self.room.holds(node, largest) for node in eligible(nodes, largest)), path, nodes)
                for path, nodes in domains
            )
            yield from sorted(rooms, key=lambda room: room[:2])

    def _fit_each(
        self,
        demands: tuple[Demand, ...],
        account: Account | None,
        rank: Rank,
        among: list[Node] | None,
        *,
        packed: bool = True,
    ) -> Fit | Blocker:
        if len(demands) == 1:
            found = self._assign(demands[0], account, rank, among)
            return found if isinstance(found, Blocker) else [found]
        assigned: dict[Demand, Assignment] = {}
        try:
            # Those with the fewest places to go choose first.
            for demand in sorted(demands, key=lambda demand: self._choice(demand, among)):
                if isinstance(found := self._assign(replace(demand, packed=packed), account, rank, among), Blocker):
                    words = f'Group "{demand.group}", with the groups before it placed: {found.words()}'
                    return Blocker.saying(found.reason, words)
                assigned[demand] = found
                # A request that could never have the quota for all its groups together must be seen to be one.
                self.suppose([found], account, +1, When.EMPTY)
        finally:
            self.suppose(list(assigned.values()), account, -1, When.EMPTY)
        return [assigned[demand] for demand in demands]

    def _choice(self, demand: Demand, among: list[Node] | None) -> int:
        return sum(self.room.holds(node, demand) for node in eligible(among or self.cluster.nodes.values(), demand))

    def _assign(
        self, demand: Demand, account: Account | None, rank: Rank, among: list[Node] | None
    ) -> Assignment | Blocker:
        """The first flavor that has both the quota and the nodes."""
        usable, objections = options(self.cluster, account, demand)
        blockers = []
        for option in usable:
            found = (account and self._over_quota(account, option)) or self._on_nodes(option, rank, among)
            if isinstance(found, Assignment):
                return found
            if account and found.reason is Reason.NO_CAPACITY:
                self.to_retry[account.name] = None
            blockers.append(found)
        if not blockers:
            assert account
            causes = "; it ".join(objections or [f'no longer has the flavor "{demand.flavor}"'])
            words = f'It can never fit as things are: Queue "{account.name}" {causes}.'
            return Blocker.saying(Reason.QUEUE_UNUSABLE, words)
        return min(blockers, key=lambda blocker: blocker.reason is Reason.EXCEEDS_QUOTA)

    def _over_quota(self, account: Account, option: Option) -> Blocker | None:
        charges = option.charges(option.demand.count)
        if (short := account.lacks(charges, self.when)) is None:
            return None
        never = account.lacks(charges, When.EMPTY)
        pair = never or short
        free = account.free(pair, When.EMPTY if never else self.when)

        def words() -> str:
            needed, left, lacking = (show_amount(pair[1], n) for n in (charges[pair], free, charges[pair] - free))
            needs = f"needs {pair[1]}={needed}" + (f' of the flavor "{pair[0]}"' if pair[0] else "")
            if never:
                return f'It can never fit: it {needs}, and Queue "{account.name}" can have at most {left}.'
            return f'It {needs}, and Queue "{account.name}" has {left} left: it lacks {lacking}.'

        return Blocker(Reason.EXCEEDS_QUOTA if never else Reason.WAITING_FOR_QUOTA, words)

    def _on_nodes(self, option: Option, rank: Rank, among: list[Node] | None) -> Assignment | Blocker:
        demand, cluster = option.demand, self.cluster
        in_gang = demand.group and demand.flavor is None and demand.spread_by is None
        packed = Closeness(unconstrained=True) if in_gang and option.topology else None
        closeness = demand.closeness or packed
        if closeness is None or not (nodes := eligible(among or cluster.nodes.values(), demand)):
            if found := self.room.find(demand, rank, among):
                return Assignment(option, found, self.room.cores_for(demand, found))
            return Blocker(Reason.NO_CAPACITY, lambda: shortfall(self.room, demand))
        rule = topology_rule(cluster, closeness, option.topology)
        if isinstance(rule, str):
            return Blocker.saying(Reason.NO_CAPACITY, rule)
        if isinstance(placed := rule.place(self.room, demand, demand.count, nodes), str):
            return Blocker.saying(Reason.NO_CAPACITY, placed)
        return Assignment(option, placed, self.room.cores_for(demand, placed), rule)


def closed(cluster: Cluster, request: SchedulingRequest, account: Account | None) -> Blocker | None:
    if account is None or not account.exists:
        return Blocker.saying(Reason.QUEUE_UNUSABLE, f'Queue "{request.queue}" does not exist. It waits until it does.')
    if not admits(request.namespace, account.spec.namespaces, cluster.tenants.owners.get(account.name, ())):
        words = f'Queue "{request.queue}" takes no work from the namespace "{request.namespace}".'
        return Blocker.saying(Reason.QUEUE_UNUSABLE, words)
    if (stopped := account.stopped_by) and not (request.urgent and stopped.spec.stop == "hold"):
        return Blocker.saying(Reason.QUEUE_STOPPED, f'Queue "{stopped.name}" is set to {stopped.spec.stop}.')
    return None


def why_waiting(cluster: Cluster, group: PendingGroup) -> Ending:
    """Worked out when a user asks, by the scheduler's own code."""
    if group.explained is None or group.explained[0] != cluster.identity.revision or cluster.outcome.changed:
        group.explained = cluster.identity.revision, _explain(cluster, group)
    return group.explained[1]


def _explain(cluster: Cluster, group: PendingGroup) -> Ending:
    if group.preempting or cluster.pending.owed.get(group.head):
        return Ending(Reason.WAITING_FOR_PREEMPTION, "It waits for the work that it has evicted to stop.")
    found = Fitter(cluster, Room(cluster), When.NOW).fit(group.request)
    if not isinstance(found, Blocker):
        return _behind(cluster, group)
    words = found.words()
    if found.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA) and (never := never_on_nodes(cluster, group)):
        # Groups are placed one after another, which proves nothing about other packings.
        verdict = "No place was found for its groups" if group.request.demands[1:] else "It can never fit"
        cause = never if found.reason is Reason.WAITING_FOR_QUOTA else words
        words = f"{cause} {verdict} on the nodes that there are now, even if they were empty."
        return Ending(Reason.NO_CAPACITY, words)
    return Ending(found.reason, words + _work_in_the_way(cluster, group))


def _work_in_the_way(cluster: Cluster, group: PendingGroup) -> str:
    holders = cluster.pools.taken.get(group.request.demands[0].pool or "", {}).values()
    count = sum(bool(attempt.work) for attempt in holders)
    return f" {count} of its pool's actors {'is' if count == 1 else 'are'} at work, and not evicted." if count else ""


def never_on_nodes(cluster: Cluster, group: PendingGroup) -> str | None:
    if not any(node.takes_work for node in cluster.nodes.values()):
        return None
    found = Fitter(cluster, Room(cluster, emptied=True), When.EMPTY).fit(group.request)
    return found.words() if isinstance(found, Blocker) and found.reason is Reason.NO_CAPACITY else None


def _behind(cluster: Cluster, group: PendingGroup) -> Ending:
    first = min(cluster.pending.in_queue(group.request.queue), key=lambda each: each.order)
    if group.request.queue and first is not group:
        ahead = first.head.seen_from(group.request.namespace)
        words = f'It would fit, but {ahead} is ahead in Queue "{group.request.queue}".'
        return Ending(Reason.WAITING_FOR_QUOTA, words)
    return Ending(Reason.NO_CAPACITY, "The room that is free is promised to work that has evicted others for it.")
