"""One round of scheduling: serve the heads of lines in turn, and make room for those that may evict.

Quota and nodes are decided together and land in one commit, so nothing is ever admitted and then unplaceable.
"""

import heapq
from collections.abc import Iterable
from functools import cached_property
from itertools import count

from berth.core import attempts, observations
from berth.core.kinds.actor import explain_to_callers
from berth.core.kinds.base import Seat
from berth.core.kinds.catalog import policy_of
from berth.core.launches import ask_of, new_attempt, preference
from berth.core.nodes import routing
from berth.core.plans import contained, plan_of, vacancies
from berth.core.records import ActorRecord, Attempt, Workload
from berth.core.scheduling.eviction import choose_victims
from berth.core.scheduling.fitting import Blocker, Fit, Fitter
from berth.core.scheduling.pending import Line
from berth.core.scheduling.placement.room import Room
from berth.core.scheduling.preemption import Preemptor, victims_in
from berth.core.scheduling.quota.flavors import options
from berth.core.scheduling.quota.ledger import Account, When
from berth.core.scheduling.status import never_on_nodes
from berth.core.state import Cluster
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.link.messages import Want

MAX_PREEMPTORS_PER_LINE = 32

_WORTH_EVICTING_FOR = (Reason.WAITING_FOR_QUOTA, Reason.NO_CAPACITY)


class Round:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._now = Fitter(cluster, Room(cluster), When.NOW)
        self._promised: list[tuple[Fit, Account]] = []
        """Room that evictions under way will free, which nothing later in the round may take."""
        self._short_of_nodes: list[Line] = []

    @cached_property
    def _later(self) -> Fitter:
        room = Room(self._cluster)
        for attempt in self._cluster.vacating.values():
            room.suppose_ended(attempt)
        later = Fitter(self._cluster, room, When.LATER)
        later.to_retry = self._now.to_retry
        return later

    def run(self) -> None:
        cluster = self._cluster
        accounts = [account for tree in cluster.ledger.stirred for account in tree.accounts]
        for account in accounts:
            if account.holders and any(each.spec.stop == "drain" for each in account.lineage()):
                for victim in victims_in(account, set()):
                    self._evict(victim.attempts, f'Evicted: Queue "{account.name}" is being drained.')
        try:
            self._serve([None, *accounts])
        finally:
            for fit, account in self._promised:
                for fitter in (self._now, self._later):
                    fitter.suppose(fit, account, -1)
        for idle in choose_victims(cluster, self._short_of_nodes):
            attempts.checkpoint(cluster, idle, Want.EVICT)
        # A tree whose work lacks only quota can sleep until its own usage changes.
        cluster.ledger.stirred.clear()
        for queue in self._now.to_retry | {each.name: None for _, each in self._promised}:
            cluster.ledger.stir(queue)

    def _serve(self, accounts: Iterable[Account | None]) -> None:
        """Each queue offers its first line, and the queue with the best claim goes next."""
        turns, serial = [], count()
        for account in accounts:
            if lines := self._cluster.lines.in_queue(account.name if account else None):
                lines.sort(key=lambda line: line.order, reverse=True)
                turns.append((self._claim(account, lines[-1]), next(serial), account, lines))
        heapq.heapify(turns)
        while turns:
            _, _, account, lines = heapq.heappop(turns)
            line = lines.pop()
            if (blocked := self._try(account, line)) is None and line.arrivals:
                lines.append(line)
                lines.sort(key=lambda line: line.order, reverse=True)
            if account and account.spec.order == "strict" and self._holds_up_others(line, blocked):
                continue
            if lines:
                heapq.heappush(turns, (self._claim(account, lines[-1]), next(serial), account, lines))

    def _holds_up_others(self, line: Line, blocked: Reason | None) -> bool:
        """What can never fit holds up nobody, even in a strict queue."""
        if blocked is Reason.NO_CAPACITY and not line.ask.urgent:
            return never_on_nodes(self._cluster, line) is None
        return blocked is Reason.WAITING_FOR_QUOTA and not line.ask.urgent

    def _claim(self, account: Account | None, line: Line) -> tuple[object, ...]:
        urgency, preempting, *seniority = line.order
        borrows, share = False, 0.0
        if account and account.parent:
            demand = line.ask.demands[0]
            charges = next((each.charges(demand.count) for each in options(self._cluster, account, demand)[0]), {})
            borrows = account.borrows(charges, When.NOW)
            if borrows and account.spec.preemption.reclaim == "fairShare":
                share = max(each.share(When.NOW, charges) for each in account.lineage() if each.parent)
        return urgency, preempting, borrows, share, *seniority

    def _try(self, account: Account | None, line: Line) -> Reason | None:
        """None if its head has left the line; otherwise why not."""
        cluster, workload = self._cluster, self._cluster.workload(line.head)
        assert workload
        with contained(cluster, workload):
            found = self._now.fit(line.ask)
            if not isinstance(found, Blocker):
                self._place(workload, line, found)
                return None
            was = line.blocked, line.preempting
            line.blocked = found.reason
            promised = account and found.reason in _WORTH_EVICTING_FOR and self._preempt(account, line)
            line.preempting &= bool(promised)
            if found.reason is Reason.NO_CAPACITY and not promised:
                self._short_of_nodes.append(line)
            if was != (line.blocked, line.preempting):
                cluster.show(line.head)
                if isinstance(workload, ActorRecord):
                    explain_to_callers(cluster, workload)
            return found.reason
        return None

    def _preempt(self, account: Account, line: Line) -> bool:
        policy, promised, evicted = account.spec.preemption, False, False
        if line.ask.urgent or not (line.ask.may_evict or (policy.within_queue, policy.reclaim) != ("never", "never")):
            return False
        for arrival in line.arrivals[: 1 if account.spec.order == "strict" else MAX_PREEMPTORS_PER_LINE]:
            fit = self._later.fit(line.ask) if line.preempting else None
            found = ([], fit) if isinstance(fit, list) else Preemptor(self._later, account, line.ask, arrival).find()
            if found is None:
                break
            victims, fit = found
            for victim in victims:
                whose = "of higher priority" if victim.account is account else f'of Queue "{account.name}"'
                self._evict(victim.attempts, f"Preempted by {arrival.key}, {whose}.")
                if victim.account is not account:
                    account.tree.reclaimers.add(arrival.uid)
            for fitter in (self._now, self._later):
                fitter.suppose(fit, account, +1)
            self._promised.append((fit, account))
            promised, evicted = True, evicted or bool(victims)
        line.preempting = promised and (evicted or line.preempting)
        return promised

    def _evict(self, victims: list[Attempt], words: str) -> None:
        cluster, room, ending = self._cluster, self._later.room, Ending(Reason.PREEMPTED, words)
        workload = cluster.owner(victims[0])
        assert workload
        policy_of(workload).preempted(cluster, workload, ending)
        tree = cluster.ledger.accounts[victims[0].queue or ""].tree
        if workload.uid in tree.reclaimers:
            tree.barred.add(workload.uid)
        for attempt in victims:
            room.suppose_ended(attempt)
            if attempt.launch.can_checkpoint and attempt.phase is Phase.RUNNING:
                attempts.checkpoint(cluster, attempt, Want.SUSPEND)
            else:
                attempts.stop(cluster, attempt, ending)

    def _place(self, workload: Workload, line: Line, fit: Fit) -> None:
        cluster, policy = self._cluster, policy_of(workload)
        cluster.lines.leave(workload.key)
        cluster.save(workload)
        plan = plan_of(cluster, workload)
        vacant, _ = vacancies(cluster, workload, plan)
        ask, places = ask_of(cluster, workload, plan, vacant) if vacant else (None, [])
        if ask != line.ask:
            return  # Its needs changed while it stood in line. It is planned again, and joins the right one.
        if (rank := preference(cluster, workload, vacant[0], plan.run[vacant[0]])) and isinstance(
            better := self._now.fit(line.ask, rank), list
        ):
            fit = better
        seats = {
            place: Seat(node, seating.option, seating.domain(node), cores)
            for seating, its_places in zip(fit, places, strict=True)
            for place, node, cores in zip(its_places, seating.nodes, seating.cores, strict=False)
        }
        policy.admitted(cluster, workload, seats)
        for lost in [attempt for attempt in cluster.attempts_of(workload) if attempt.phase is Phase.LOST]:
            replaced = (place for place in seats if place.slot == lost.slot)
            if any(place.generation == lost.generation or not plan.overlap for place in replaced):
                cluster.disown(lost)
        for place, seat in seats.items():
            attempt = new_attempt(cluster, workload, place, plan.run[place], seat, line.ask)
            cluster.add(attempt)
            observations.placed(cluster, attempt)
            attempts.arm(cluster, attempt)
            cluster.order(attempt)
            policy.placed(cluster, workload, attempt)
        for needed in attempt.launch.services_needed:
            routing.publish(cluster, needed.host, cluster.workload(needed))
