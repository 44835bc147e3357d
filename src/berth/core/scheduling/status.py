"""What users are told of waiting work and of queues. It is worked out when they ask, by the scheduler's own code."""

import math
from collections import Counter

from berth.core.scheduling.fitting import Blocker, Fitter
from berth.core.scheduling.pending import Line
from berth.core.scheduling.placement.room import Room
from berth.core.scheduling.quota.flavors import flavor_spec
from berth.core.scheduling.quota.ledger import Account, Pair, When
from berth.core.state import Cluster
from berth.model.api.status import QueueStatus, QuotaUse, Reason, State
from berth.model.attempts import Ending
from berth.model.names import Kind
from berth.model.quantities import show_amount


def why_waiting(cluster: Cluster, line: Line) -> Ending:
    if line.explained is None or line.explained[0] != cluster.identity.revision or cluster.outcome.changed:
        line.explained = cluster.identity.revision, _explain(cluster, line)
    return line.explained[1]


def _explain(cluster: Cluster, line: Line) -> Ending:
    if line.preempting:
        return Ending(Reason.WAITING_FOR_PREEMPTION, "It waits for the work that it has evicted to stop.")
    found = Fitter(cluster, Room(cluster), When.NOW).fit(line.ask)
    if not isinstance(found, Blocker):
        return _behind(cluster, line)
    words = found.words()
    if found.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA) and (never := never_on_nodes(cluster, line)):
        # Groups are placed one after another, which proves nothing about other packings.
        verdict = "No place was found for its groups" if line.ask.demands[1:] else "It can never fit"
        cause = never if found.reason is Reason.WAITING_FOR_QUOTA else words
        return Ending(
            Reason.NO_CAPACITY, f"{cause} {verdict} on the nodes that there are now, even if they were empty."
        )
    return Ending(found.reason, words)


def never_on_nodes(cluster: Cluster, line: Line) -> str | None:
    if not any(node.takes_work for node in cluster.nodes.values()):
        return None
    found = Fitter(cluster, Room(cluster, emptied=True), When.EMPTY).fit(line.ask)
    return found.words() if isinstance(found, Blocker) and found.reason is Reason.NO_CAPACITY else None


def _behind(cluster: Cluster, line: Line) -> Ending:
    first = min(cluster.lines.in_queue(line.ask.queue), key=lambda each: each.order)
    if line.ask.queue and first is not line:
        return Ending(Reason.WAITING_FOR_QUOTA, f'It would fit, but {first.head} is ahead in Queue "{line.ask.queue}".')
    return Ending(Reason.NO_CAPACITY, "The room that is free is promised to work that has evicted others for it.")


def queue_status(cluster: Cluster, account: Account, generation: int) -> QueueStatus:
    subtree, used = account.subtree(), Counter[Pair]()
    for each in subtree:
        # What a child uses of its kept quota is not passed up to its parent.
        used += each.used[When.NOW] if each is account else each.used[When.NOW] & Counter(each.kept)
    pairs = dict.fromkeys(
        (*account.nominal, *(pair for pair in (*account.pool, *used) if pair[1] in account.tree.limited))
    )
    share = account.share(When.NOW) if account.parent else 0
    status = QueueStatus(
        state=State.READY,
        observed_generation=generation,
        usage=[_use(account, pair, used[pair]) for pair in pairs],
        running=len({attempt.owner for each in subtree for attempt in each.holders.values()}),
        waiting=sum(len(line.arrivals) for each in subtree for line in cluster.lines.in_queue(each.name)),
        share=None if math.isinf(share) else round(share, 4),
    )
    if missing := [name for name in account.listed if name and flavor_spec(cluster, name) is None]:
        status.reason, status.message = Reason.QUEUE_UNUSABLE, f'{Kind.FLAVOR} "{missing[0]}" does not exist.'
    if stopped := account.stopped_by:
        status.reason, status.message = Reason.QUEUE_STOPPED, f'Queue "{stopped.name}" is set to {stopped.spec.stop}.'
    return status


def _use(account: Account, pair: Pair, used: int) -> QuotaUse:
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
