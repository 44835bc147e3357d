"""Why pending work waits. It is worked out when a user asks, by the scheduler's own code."""

from berth.core.placement.fitting import Blocker, Fitter
from berth.core.placement.room import Room
from berth.core.state.cluster import Cluster
from berth.core.state.ledger import When
from berth.core.state.pending import PendingGroup
from berth.model.api.status import Reason
from berth.model.attempts import Ending


def why_waiting(cluster: Cluster, group: PendingGroup) -> Ending:
    if group.explained is None or group.explained[0] != cluster.identity.revision or cluster.outcome.changed:
        group.explained = cluster.identity.revision, _explain(cluster, group)
    return group.explained[1]


def _explain(cluster: Cluster, group: PendingGroup) -> Ending:
    if group.preempting:
        return Ending(Reason.WAITING_FOR_PREEMPTION, "It waits for the work that it has evicted to stop.")
    found = Fitter(cluster, Room(cluster), When.NOW).fit(group.request)
    if not isinstance(found, Blocker):
        return _behind(cluster, group)
    words = found.words()
    if found.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA) and (never := never_on_nodes(cluster, group)):
        # Groups are placed one after another, which proves nothing about other packings.
        verdict = "No place was found for its groups" if group.request.demands[1:] else "It can never fit"
        cause = never if found.reason is Reason.WAITING_FOR_QUOTA else words
        return Ending(
            Reason.NO_CAPACITY, f"{cause} {verdict} on the nodes that there are now, even if they were empty."
        )
    return Ending(found.reason, words)


def never_on_nodes(cluster: Cluster, group: PendingGroup) -> str | None:
    if not any(node.takes_work for node in cluster.nodes.values()):
        return None
    found = Fitter(cluster, Room(cluster, emptied=True), When.EMPTY).fit(group.request)
    return found.words() if isinstance(found, Blocker) and found.reason is Reason.NO_CAPACITY else None


def _behind(cluster: Cluster, group: PendingGroup) -> Ending:
    first = min(cluster.pending.in_queue(group.request.queue), key=lambda each: each.order)
    if group.request.queue and first is not group:
        return Ending(
            Reason.WAITING_FOR_QUOTA, f'It would fit, but {first.head} is ahead in Queue "{group.request.queue}".'
        )
    return Ending(Reason.NO_CAPACITY, "The room that is free is promised to work that has evicted others for it.")
