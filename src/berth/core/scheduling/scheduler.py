"""One round of scheduling: serve the heads of pending groups in turn, and make room for those that may evict.

Quota and nodes are decided together and land in one commit, so nothing is ever admitted and then unplaceable.
"""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import count, islice

from berth.core.placement.fitting import Blocker, Fit, Fitter, never_on_nodes
from berth.core.placement.flavors import options
from berth.core.placement.room import Room, first_found, no_preference
from berth.core.policy.base import policy_of
from berth.core.policy.plan import Placement
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.scheduling import shares
from berth.core.scheduling.preemption import Preemptor, Victim, idle_victims, victims_in
from berth.core.state.cluster import Cluster, SharesDue
from berth.core.state.ledger import Account, When
from berth.core.state.pending import PendingGroup
from berth.core.workloads import attempts, routing
from berth.core.workloads.launches import new_attempt, preference, request_for
from berth.core.workloads.plans import isolating_errors, plan_of, vacancies
from berth.core.workloads.status import why_not_running
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.link.messages import Want
from berth.model.names import Key, Kind

MAX_PREEMPTORS_PER_GROUP = 32

_WORTH_EVICTING_FOR = (Reason.WAITING_FOR_QUOTA, Reason.NO_CAPACITY)


def _is_placed_afresh(group: PendingGroup) -> bool:
    """Work that sleeps and wakes nearly always has a node of its choice, so its first fit is only a test."""
    return group.request.evicts_idle


class Round:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._now = Fitter(cluster, Room(cluster), When.NOW)
        self._promised: list[tuple[Fit, Account | None]] = []
        """Room that evictions under way will free, which nothing later in the round may take."""
        self._short_of_nodes: list[PendingGroup] = []

    @cached_property
    def _later(self) -> Fitter:
        later = Fitter(self._cluster, Room.later(self._cluster), When.LATER)
        later.to_retry = self._now.to_retry
        return later

    def run(self) -> None:
        cluster = self._cluster
        accounts = [account for tree in cluster.ledger.dirty for account in tree.accounts]
        for account in accounts:
            if account.holders and any(each.spec.stop == "drain" for each in account.lineage()):
                for victim in victims_in(cluster, account, set()):
                    self._evict(victim.attempts, f'Evicted: Queue "{account.name}" is being drained.')
        try:
            self._serve_owed()
            self._serve([None, *accounts])
            self._claim_shares()
        finally:
            for fit, charged in self._promised:
                for fitter in (self._now, self._later):
                    fitter.suppose(fit, charged, -1)
        for idle in idle_victims(cluster, self._short_of_nodes):
            attempts.checkpoint(cluster, idle, Want.EVICT)
        # A tree whose work lacks only quota can sleep until its own usage changes.
        cluster.ledger.dirty.clear()
        for queue in self._now.to_retry | {each.name: None for _, each in self._promised if each}:
            cluster.ledger.mark_dirty(queue)

    def _serve_owed(self) -> None:
        """Room that was claimed as a namespace's share goes to whoever claimed it, however many have waited longer."""
        cluster, owed = self._cluster, self._cluster.pending.owed
        for key, victims in owed.items():
            owed[key] = [each for each in victims if each.id in cluster.attempts.vacating]
        for key, victims in list(owed.items()):
            group, workload = cluster.pending.of(key), cluster.workload(key)
            assert group
            assert workload
            with isolating_errors(cluster, workload):
                if isinstance(fit := self._now.fit(group.request, first_found), list):
                    self._place(workload, group, fit)
                elif victims and isinstance(fit := self._fit_without(group), list):
                    self._promise(fit, cluster.ledger.accounts.get(group.request.queue or ""))
                else:
                    owed[key] = []

    def _fit_without(self, group: PendingGroup) -> Fit | Blocker:
        with self._once_given_way():
            return self._now.fit(group.request, first_found)

    @contextmanager
    def _once_given_way(self) -> Iterator[None]:
        """Each promise is taken from the room at once, so a further one is judged with every victim supposed gone."""
        leaving = [each for its in self._cluster.pending.owed.values() for each in its]
        for attempt in leaving:
            self._now.room.suppose_ended(attempt)
        try:
            yield
        finally:
            for attempt in leaving:
                self._now.room.suppose_ended(attempt, False)

    def _claim_shares(self) -> None:
        """The namespace that holds least goes first."""
        if not (cluster := self._cluster).pools.taken:
            return
        groups = [each for each in self._short_of_nodes if shares.is_contested(cluster, each.request.namespace)]
        if groups and cluster.timers.get(SharesDue()) is None:
            cluster.timers.set(SharesDue(), cluster.now + shares.LOOK_AGAIN_S)
        groups = [each for each in groups if cluster.now >= each.next_claim_at]
        groups.sort(key=lambda each: (shares.Shares(cluster, each.request).load, each.order))
        for group in groups:
            for waiter in islice(cluster.pending.unpromised(group), MAX_PREEMPTORS_PER_GROUP):
                if not self._claim_share(group, waiter.key):
                    break

    def _claim_share(self, group: PendingGroup, key: Key) -> bool:
        cluster, loads = self._cluster, shares.Shares(self._cluster, group.request)
        with self._once_given_way():
            if (found := loads.claim(self._now, group, key)) is None:
                return False
        victims, fit = found
        self._promise(fit, cluster.ledger.accounts.get(group.request.queue or ""))
        for victim in (each for each in victims if each.id not in cluster.attempts.vacating):
            if victim.phase is Phase.STARTING:
                attempts.stop(cluster, victim, Ending(Reason.PREEMPTED, "Stopped to give another namespace its share."))
            elif loads.must_give_way(victim, key):
                victim.giving_way = True
                attempts.checkpoint(cluster, victim, Want.SUSPEND)
                words = f"{victim.launch.workload} gives way to {key}."
                cluster.record_event(Key.of(Kind.WORKER_POOL, victim.pool or ""), "GaveWay", words)
            else:
                attempts.checkpoint(cluster, victim, Want.EVICT)
        cluster.pending.owed[key] = victims
        cluster.mark_changed(key)
        return True

    def _promise(self, fit: Fit, account: Account | None) -> None:
        for fitter in (self._now, self._later):
            fitter.suppose(fit, account, +1)
        self._promised.append((fit, account))

    def _serve(self, accounts: Iterable[Account | None]) -> None:
        """Each queue offers its first group, and the queue with the best claim goes next."""
        turns, serial = [], count()
        for account in accounts:
            if groups := self._cluster.pending.in_queue(account.name if account else None):
                groups.sort(key=lambda group: group.order, reverse=True)
                turns.append((self._claim(account, groups[-1]), next(serial), account, groups))
        heapq.heapify(turns)
        while turns:
            _, _, account, groups = heapq.heappop(turns)
            group = groups.pop()
            if (blocked := self._try(account, group)) is None and group.waiters:
                groups.append(group)
                groups.sort(key=lambda group: group.order, reverse=True)
            if account and account.spec.order == "strict" and self._holds_up_others(group, blocked):
                continue
            if groups:
                heapq.heappush(turns, (self._claim(account, groups[-1]), next(serial), account, groups))

    def _holds_up_others(self, group: PendingGroup, blocked: Reason | None) -> bool:
        """What can never fit holds up nobody, even in a strict queue."""
        if blocked is Reason.NO_CAPACITY and not group.request.urgent:
            return never_on_nodes(self._cluster, group) is None
        return blocked is Reason.WAITING_FOR_QUOTA and not group.request.urgent

    def _claim(self, account: Account | None, group: PendingGroup) -> tuple[object, ...]:
        urgency, preempting, *seniority = group.order
        borrows, share = False, 0.0
        if account and account.parent:
            demand = group.request.demands[0]
            charges = next((each.charges(demand.count) for each in options(self._cluster, account, demand)[0]), {})
            borrows = account.borrows(charges, When.NOW)
            if borrows and account.spec.preemption.reclaim == "fairShare":
                share = max(each.share(When.NOW, charges) for each in account.lineage() if each.parent)
        return urgency, preempting, borrows, share, *seniority

    def _try(self, account: Account | None, group: PendingGroup) -> Reason | None:
        """None if its head has left the group; otherwise why not."""
        cluster, workload = self._cluster, self._cluster.workload(group.head)
        assert workload
        with isolating_errors(cluster, workload):
            found = self._now.fit(group.request, first_found if _is_placed_afresh(group) else no_preference)
            if not isinstance(found, Blocker):
                self._place(workload, group, found)
                return None
            was = group.blocked, group.preempting
            group.blocked = found.reason
            promised = account and found.reason in _WORTH_EVICTING_FOR and self._preempt(account, group)
            group.preempting &= bool(promised)
            if found.reason is Reason.NO_CAPACITY and not promised:
                self._short_of_nodes.append(group)
            if was != (group.blocked, group.preempting):
                cluster.mark_changed(group.head)
                if (key := workload.key) in cluster.routes.callers and (cause := why_not_running(cluster, workload)):
                    routing.tell_callers(cluster, key, routing.word_of_wait(key, cause))
            return found.reason
        return None

    def _preempt(self, account: Account, group: PendingGroup) -> bool:
        policy, promised, evicted = account.spec.preemption, False, False
        may_evict = group.request.evicts_idle or (policy.within_queue, policy.reclaim) != ("never", "never")
        if group.request.urgent or not may_evict:
            return False
        most = 1 if account.spec.order == "strict" else MAX_PREEMPTORS_PER_GROUP
        for waiter in list(islice(self._cluster.pending.unpromised(group), most)):
            fit = self._later.fit(group.request) if group.preempting else None
            found = (
                ([], fit) if isinstance(fit, list) else Preemptor(self._later, account, group.request, waiter).find()
            )
            if found is None:
                break
            victims, fit = found
            for victim in victims:
                self._evict(victim.attempts, self._blame(victim, account, waiter.key))
                if victim.account is not account:
                    account.tree.reclaimers.add(waiter.uid)
            self._promise(fit, account)
            promised, evicted = True, evicted or bool(victims)
        group.preempting = promised and (evicted or group.preempting)
        return promised

    def _blame(self, victim: Victim, account: Account, by: Key) -> str:
        """What the victim is told. Of another namespace's work, only the queue's events say more."""
        evicted = victim.attempts[0].launch.workload
        if evicted.namespace == by.namespace:
            whose = "of higher priority" if victim.account is account else f'of Queue "{account.name}"'
            return f"Preempted by {by}, {whose}."
        self._cluster.record_event(Key.of(Kind.QUEUE, account.name), Reason.PREEMPTED, f"{by} evicts {evicted}.")
        return f"Preempted by {by.seen_from(evicted.namespace)}."

    def _evict(self, victims: list[Attempt], words: str) -> None:
        cluster, room, ending = self._cluster, self._later.room, Ending(Reason.PREEMPTED, words)
        workload = cluster.owner(victims[0])
        assert workload
        policy_of(cluster, workload).handlers.on_preempted(cluster, workload, ending)
        tree = cluster.ledger.accounts[victims[0].queue or ""].tree
        if workload.uid in tree.reclaimers:
            tree.barred.add(workload.uid)
        for attempt in victims:
            room.suppose_ended(attempt)
            if attempt.launch.can_checkpoint and attempt.phase is Phase.RUNNING:
                attempts.checkpoint(cluster, attempt, Want.SUSPEND)
            else:
                attempts.stop(cluster, attempt, ending)

    def _place(self, workload: Workload, group: PendingGroup, fit: Fit) -> None:
        cluster = self._cluster
        cluster.pending.leave(workload.key)
        cluster.save(workload)
        plan = plan_of(cluster, workload)
        vacant, _ = vacancies(cluster, workload, plan)
        request, slot_keys = request_for(cluster, workload, plan, vacant) if vacant else (None, [])
        if request != group.request:
            return  # Its needs changed while it waited. It is planned again, and joins the right group.
        rank = preference(cluster, workload, vacant[0], plan.run[vacant[0]])
        rank = rank or (no_preference if _is_placed_afresh(group) else None)
        if rank and isinstance(better := self._now.fit(group.request, rank), list):
            fit = better
        placements = {
            slot_key: Placement(node, assignment.option, assignment.domain(node), cores)
            for assignment, its_slots in zip(fit, slot_keys, strict=True)
            for slot_key, node, cores in zip(its_slots, assignment.nodes, assignment.cores, strict=False)
        }
        policy_of(cluster, workload).handlers.on_placed(cluster, workload, placements)
        for lost in [attempt for attempt in cluster.attempts_of(workload) if attempt.phase is Phase.LOST]:
            replaced = (slot_key for slot_key in placements if slot_key.slot == lost.slot)
            if any(slot_key.generation == lost.generation or not plan.overlap for slot_key in replaced):
                cluster.disown(lost)
        for slot_key, placement in placements.items():
            attempt = new_attempt(cluster, workload, slot_key, plan.run[slot_key], placement, group.request)
            attempts.start(cluster, workload, attempt)
        for needed in attempt.launch.services_needed:
            routing.publish(cluster, needed.host, cluster.workload(needed))
