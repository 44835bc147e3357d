"""A queue's status and its place in a tree of queues, and what follows when any of these kinds changes."""

import math
from collections import Counter

from berth.core.policy.base import Notes, Policy, Proposal
from berth.core.policy.handlers import Handlers
from berth.core.records.objects import SchedulingRecord, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import Account, FlavorResource, When
from berth.core.tenants import charging
from berth.model.api.status import Reason, State, Status, View
from berth.model.names import Key, Kind
from berth.model.quantities import amount, show_amount
from berth.model.spec.cluster_objects import Flavor, Queue

MAX_QUEUE_DEPTH = 16


class QuotaUse(View, kw_only=True):
    flavor: str | None
    resource: str
    nominal: str
    used: str
    """By this queue and all below it."""
    borrowed: str


class QueueStatus(Status, kw_only=True):
    usage: list[QuotaUse] = []
    running: int = 0
    waiting: int = 0
    share: float | None = 0
    """What it borrows of its dominant resource, as a part of its tree's, over its weight. Null is infinite."""


class QuotaHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        cluster.rebuild_ledger()
        charging.review(cluster)


class ReferenceHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        """Pending work may have another queue or priority now. What runs stays in the queue that admitted it."""
        cluster.dirty.workloads |= dict.fromkeys(workload.key for workload in cluster.each(Workload))


class QuotaPolicy(Policy[SchedulingRecord]):
    record, handlers = SchedulingRecord, QuotaHandlers()


class ReferencePolicy(Policy[SchedulingRecord]):
    record, handlers = SchedulingRecord, ReferenceHandlers()


class QueuePolicy(QuotaPolicy):
    status_type = QueueStatus

    def validate(self, proposal: Proposal, queue: Queue, /) -> None:
        _check_parents(proposal, queue)
        _check_lending(proposal, queue)

    def status(self, cluster: Cluster, queue: SchedulingRecord, /) -> QueueStatus:
        return queue_status(cluster, cluster.ledger.accounts[queue.key.name], queue.generation)

    def explain(self, cluster: Cluster, queue: SchedulingRecord, status: Status, target: str, /) -> Notes:
        return Notes(waiting=sorted(cluster.pending.in_queue(queue.key.name), key=lambda group: group.order))


def _check_parents(proposal: Proposal, queue: Queue) -> None:
    names, ancestor, path = [queue.key.name], proposal.new(queue.key), ("spec", "parent")
    while isinstance(ancestor, Queue) and ancestor.spec.parent:
        names.append(ancestor.spec.parent.lower())
        if names[-1] in names[:-1]:
            proposal.refuse(queue.key, path, f"these form a cycle: {' -> '.join(names)}. Remove a parent.")
        if len(names) > MAX_QUEUE_DEPTH:
            proposal.refuse(queue.key, path, f"it has over {MAX_QUEUE_DEPTH} ancestors. Use fewer levels.")
        ancestor = proposal.new(Key.of(Kind.QUEUE, names[-1]))


def _check_lending(proposal: Proposal, queue: Queue) -> None:
    """A parent lends what its children do too, so only a queue with none is held to its own nominal quota."""
    account = proposal.cluster.ledger.accounts.get(queue.key.name)
    parents = (each.spec.parent or "" for each in proposal.coming.values() if isinstance(each, Queue))
    for index, quota in enumerate(queue.spec.quota):
        for resource, limits in quota.resources.items():
            if amount(resource, limits.lending_limit or "0") <= amount(resource, limits.nominal):
                continue
            if (account and account.children) or queue.key.name in map(str.lower, parents):
                return
            path = ("spec", "quota", index, "resources", resource, "lendingLimit")
            proposal.refuse(queue.key, path, f"it cannot lend more than its nominal {limits.nominal}. Lower it.")


def queue_status(cluster: Cluster, account: Account, generation: int) -> QueueStatus:
    subtree, used = account.subtree(), Counter[FlavorResource]()
    for each in subtree:
        # What a child uses of its kept quota is not passed up to its parent.
        used += each.used[When.NOW] if each is account else each.used[When.NOW] & Counter(each.kept)
    limited = (pair for pair in (*account.pool, *used) if pair[1] in account.tree.limited)
    pairs = dict.fromkeys((*account.nominal, *limited))
    share = account.share(When.NOW) if account.parent else 0
    status = QueueStatus(
        state=State.READY,
        observed_generation=generation,
        usage=[_use(account, pair, used[pair]) for pair in pairs],
        running=len({attempt.owner for each in subtree for attempt in each.holders.values()}),
        waiting=sum(len(group.waiters) for each in subtree for group in cluster.pending.in_queue(each.name)),
        share=None if math.isinf(share) else round(share, 4),
    )
    if missing := [name for name in account.listed if name and cluster.setting(Flavor, name) is None]:
        status.reason, status.message = Reason.QUEUE_UNUSABLE, f'{Kind.FLAVOR} "{missing[0]}" does not exist.'
    if stopped := account.stopped_by:
        status.reason, status.message = Reason.QUEUE_STOPPED, f'Queue "{stopped.name}" is set to {stopped.spec.stop}.'
    return status


def _use(account: Account, pair: FlavorResource, used: int) -> QuotaUse:
    flavor, resource = pair
    nominal = sum(each.nominal.get(pair, 0) for each in account.subtree())
    borrowed = max(0, account.used[When.NOW][pair] - account.pool[pair]) if account.parent else 0
    return QuotaUse(
        flavor=flavor or None,
        resource=resource,
        nominal=show_amount(resource, nominal),
        used=show_amount(resource, used),
        borrowed=show_amount(resource, borrowed),
    )


POLICIES = {
    Kind.QUEUE: QueuePolicy(),
    **dict.fromkeys((Kind.FLAVOR, Kind.TOPOLOGY), QuotaPolicy()),
    **dict.fromkeys((Kind.QUEUE_ALIAS, Kind.PRIORITY_CLASS), ReferencePolicy()),
}
