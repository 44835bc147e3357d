"""Tells routers where hosts are served on other nodes, and answers the requests that wait for one.

Every node is told of every service and stream, since it must get through while the server is away. It follows an actor
once a request for that has waited there. What it is told may be out of date by the time it is used, which is safe: the
last hop serves only the very attempt that was named.
"""

from berth.core.policy.base import policy_of
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.model.api.status import Reason, State
from berth.model.attempts import Ending
from berth.model.directory import is_member_host
from berth.model.errors import NotFound
from berth.model.link.messages import Endpoint, Guarded, WakeDelayed, WakeRefused
from berth.model.names import ROUTED, Key

DEAD_ENDS = (Reason.EXCEEDS_QUOTA, Reason.QUEUE_UNUSABLE)
"""No wait ends these, but only a change that somebody makes. So a caller is refused at once."""


def keys_of(host: str) -> list[Key]:
    """What a host may name. At most one of them exists."""
    name, _, namespace = host.partition(".")
    return [Key.of(kind, name, namespace) for kind in ROUTED]


def find(cluster: Cluster, host: str) -> Workload | None:
    return next(filter(None, map(cluster.workload, keys_of(host))), None)


def take_request(cluster: Cluster, node: Node, host: str, *, vouched: bool, stranger: bool) -> None:
    """A request for `host` waits on this node."""
    if is_member_host(host):
        return  # The node hears of it unasked, as soon as it has a place.
    if (workload := find(cluster, host)) is None or workload.deleting:
        name, _, namespace = host.partition(".")
        words = f'There is no actor, service or stream "{name}" in the namespace "{namespace}". Ask for NAME.NAMESPACE.'
        cluster.send(node, WakeRefused(host, 404, NotFound.code, words))
        return
    policy = policy_of(cluster, workload)
    exposed = stranger or node.record.info.router_exposed
    if not vouched and (guard := policy.guard(cluster, workload)).applies(exposed=exposed):
        cluster.send(node, Guarded(host, guard))
        return
    follow(cluster, node, host)
    if not policy.handlers.on_request(cluster, workload, node):
        _explain_unready(cluster, node, workload)
    publish(cluster, host, workload)


def _explain_unready(cluster: Cluster, node: Node, workload: Workload) -> None:
    if any(attempt.takes_requests for attempt in cluster.live(workload)):
        return
    status = policy_of(cluster, workload).status(cluster, workload)
    wanted, host = workload.slot_count, workload.key.host
    reason = status.reason or Reason.NOT_READY
    message = f"{workload.key} is {status.state}, with no ready replica. {status.message or ''}".strip()
    if status.state in (State.FAILED, State.SUCCEEDED, State.SUSPENDED) or not wanted:
        is_over = wanted and status.state is not State.SUSPENDED
        cluster.send(node, WakeRefused(host, 502 if is_over else 503, reason, message))
    else:
        cluster.send(node, WakeDelayed(host, reason, message))


def word_of_wait(key: Key, cause: Ending) -> WakeDelayed | WakeRefused:
    if cause.reason in DEAD_ENDS:
        return WakeRefused(key.host, 502, cause.reason, f"{key} cannot start ({cause.reason}): {cause.message}")
    return WakeDelayed(key.host, cause.reason, cause.message)


def tell_callers(cluster: Cluster, key: Key, message: WakeDelayed | WakeRefused) -> None:
    for node in filter(None, map(cluster.nodes.get, cluster.routes.callers.get(key, ()))):
        cluster.send(node, message)


def follow(cluster: Cluster, node: Node, host: str, *, told_before: bool = False) -> None:
    """Begin to follow, or ask again: a node that asks has lost, or may have lost, whatever it was told."""
    if node.link:
        node.link.endpoints[host] = None if told_before else []
        cluster.routes.subscribers.setdefault(host, {})[node.name] = node


def forget(cluster: Cluster, node: Node) -> None:
    for host in node.link.endpoints if node.link else ():
        del cluster.routes.subscribers[host][node.name]
        if not cluster.routes.subscribers[host]:
            del cluster.routes.subscribers[host]


def publish(cluster: Cluster, host: str, workload: Workload | None) -> None:
    """Bring those who follow a host up to date with the workload that has its name, if one has."""
    is_replicated = workload is not None and not workload.key.kind.dormant
    if not (is_replicated or host in cluster.routes.replicas or host in cluster.routes.subscribers):
        return
    live = cluster.live(workload) if workload else []
    serving = [(attempt, cluster.nodes[attempt.node]) for attempt in live if attempt.takes_requests]
    endpoints = [Endpoint(each.id, node.name, node.record.info.peer, each.launch.guard) for each, node in serving]
    _broadcast(cluster, host, endpoints if is_replicated else [])
    over = workload is None or not (serving or workload.wanted)
    subscribers = cluster.routes.subscribers.pop(host, {}) if over else cluster.routes.subscribers.get(host, {})
    for node in subscribers.values():
        assert node.link
        elsewhere = _elsewhere(node, endpoints)
        if elsewhere != node.link.endpoints[host]:
            node.link.endpoints[host] = cluster.nodes.news_for(node).endpoints[host] = elsewhere
        if over:
            del node.link.endpoints[host]


def _broadcast(cluster: Cluster, host: str, replicas: list[Endpoint]) -> None:
    if replicas == (before := cluster.routes.replicas.get(host, [])):
        return
    cluster.routes.replicas[host] = replicas
    if not replicas:
        del cluster.routes.replicas[host]
    for node in cluster.nodes.connections.values():
        if (elsewhere := _elsewhere(node, replicas)) != _elsewhere(node, before):
            cluster.nodes.news_for(node).endpoints[host] = elsewhere


def greet(cluster: Cluster, node: Node, following: list[str]) -> None:
    """Tell a node that has just connected of all replicas, and what has become of the hosts that it knew."""
    news, replicas = cluster.nodes.news_for(node), cluster.routes.replicas
    news.endpoints.update({host: _elsewhere(node, its) for host, its in replicas.items()})
    for host in following:
        if host not in replicas:
            follow(cluster, node, host, told_before=True)
            publish(cluster, host, find(cluster, host))


def _elsewhere(node: Node, endpoints: list[Endpoint]) -> list[Endpoint]:
    return [endpoint for endpoint in endpoints if endpoint.node != node.name]
