"""Tells routers where hosts are served on other nodes.

A node follows a host once a request for it has waited there. It follows a service from the start if it runs a replica
or a dependent, or has a TCP port for it, since it must get through while the server is away. What it is told may be
out of date by the time it is used, which is safe: the last hop serves only the very attempt that was named.
"""

from berth.core.records import ActorRecord, Attempt, ServiceRecord, Workload
from berth.core.state import Cluster, Node
from berth.model.attempts import Guard
from berth.model.link.messages import Endpoint


def follow(cluster: Cluster, node: Node, host: str, *, told_before: bool = False) -> None:
    """Begin to follow, or ask again: a node that asks has lost, or may have lost, whatever it was told."""
    if node.link:
        node.link.endpoints[host] = None if told_before else []
        cluster.audience.setdefault(host, {})[node.name] = node


def forget(cluster: Cluster, node: Node) -> None:
    for host in node.link.endpoints if node.link else ():
        del cluster.audience[host][node.name]
        if not cluster.audience[host]:
            del cluster.audience[host]


def publish(cluster: Cluster, host: str, workload: Workload | None) -> None:
    """Bring those who follow a host up to date with the workload that has its name, if one has."""
    live = cluster.live(workload) if workload else []
    serving = [(attempt, cluster.nodes[attempt.node]) for attempt in live if attempt.takes_requests]
    for node in _concerned(cluster, workload) if isinstance(workload, ServiceRecord) else ():
        if node.link and host not in node.link.endpoints:
            follow(cluster, node, host)
    endpoints = [Endpoint(attempt.id, node.name, node.record.info.peer, _guard(attempt)) for attempt, node in serving]
    over = workload is None or (isinstance(workload, ActorRecord) and not (serving or workload.wish))
    for node in (cluster.audience.pop(host, {}) if over else cluster.audience.get(host, {})).values():
        assert node.link
        elsewhere = [endpoint for endpoint in endpoints if endpoint.node != node.name]
        if elsewhere != node.link.endpoints[host]:
            node.link.endpoints[host] = cluster.news_for(node).endpoints[host] = elsewhere
        if over:
            del node.link.endpoints[host]


def _guard(attempt: Attempt) -> Guard:
    return attempt.launch.actor.guard if attempt.launch.actor else Guard()


def _concerned(cluster: Cluster, service: ServiceRecord) -> list[Node]:
    if service.manifest.spec.tcp_port:
        return list(cluster.nodes.values())
    dependents = filter(None, map(cluster.workload, cluster.dependents.interested_in(service.key)))
    return [cluster.nodes[attempt.node] for workload in (service, *dependents) for attempt in cluster.live(workload)]
