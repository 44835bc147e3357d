"""What `berth why` says of work that waits: its place, who holds what it waits for, and what it is charged."""

from heapq import nsmallest

from berth.core.placement.room import Room
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup
from berth.model.api.status import Reason
from berth.model.attempts import Phase
from berth.model.names import Key
from berth.model.quantities import show_amount, show_seconds

MAX_HOLDERS_SHOWN = 5


def explain(cluster: Cluster, key: Key, group: PendingGroup, reader: str | None) -> list[str]:
    """`reader` is the one namespace that the reader may see, or None."""
    request, (position, waiting) = group.request, cluster.pending.position_of(key)
    where = f'in Queue "{request.queue}"' if request.queue else "for the same room"
    lines = [f"It is number {position} of {waiting} that wait {where}."]
    if request.queue:
        first = min(cluster.pending.in_queue(request.queue), key=lambda each: each.order).head
        if reader is None and first.namespace != key.namespace:
            lines.append(f"The first is {first}.")
        lines += _charges(cluster, group)
    return lines + _holders(cluster, group, reader)


def _charges(cluster: Cluster, group: PendingGroup) -> list[str]:
    request, lines = group.request, []
    if (default := cluster.tenants.queues.get(request.namespace)) and default.name == request.queue:
        cause = "its namespace's Quota names that" if default.imposed else "that lists its namespace"
        lines.append(f'It is charged to Queue "{request.queue}", as {cause}.')
    if charged := request.demands[0].charged:
        amounts = " and ".join(f"{resource}={show_amount(resource, count)}" for resource, count in charged)
        lines.append(
            f"Under a Quota it is charged what it could use: {amounts}. Its `resources` and `limits` set that."
        )
    return lines


def _holders(cluster: Cluster, group: PendingGroup, reader: str | None) -> list[str]:
    """The actors that would make way for it if they were idle."""
    request, pool = group.request, group.request.demands[0].pool
    if not request.evicts_idle or group.blocked not in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA):
        return []
    holders = [each for workers in cluster.pools.taken.values() for each in workers.values()]
    if group.blocked is Reason.WAITING_FOR_QUOTA:
        holders, what = [each for each in holders if each.queue == request.queue], "some of that quota"
    elif pool and (free := Room(cluster).free_workers(pool)) is not None and free <= 0:
        holders, what = [each for each in holders if each.pool == pool], "a worker"
    else:
        what = "room on a node"
    own = [each for each in holders if reader in (None, each.namespace)]
    first = nsmallest(MAX_HOLDERS_SHOWN, own, key=lambda each: each.began_at)
    lines = [f"{each.launch.workload} holds {what}, and {_cause(cluster, each)}." for each in first]
    if more := len(own) - len(first):
        lines.append(f"Further actors that hold {what}: {more}.")
    if others := len(holders) - len(own):
        lines.append(f"Actors of other namespaces that hold {what}: {others}. Those above their share give way.")
    return lines


def _cause(cluster: Cluster, attempt: Attempt) -> str:
    if attempt.phase is not Phase.RUNNING:
        return "is being suspended" if attempt.id in cluster.attempts.vacating else "is starting"
    if cluster.nodes[attempt.node].link is None:
        return f'is on node "{attempt.node}", which is not connected'
    if attempt.id in cluster.pools.idle.get(attempt.pool or "", ()):
        return f"has been idle for {show_seconds(cluster.now - attempt.idle_since)}"
    if attempt.unsavable:
        return "could not be saved"
    if attempt.awake_until > cluster.now:
        return f"is kept awake for another {show_seconds(attempt.awake_until - cluster.now)}"
    if attempt.work:
        return f"is at work: {attempt.work}"
    return "has a request in flight, such as an open WebSocket, an event stream or a command"
