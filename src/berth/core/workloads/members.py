"""Tells routers where each slot that has a name of its own runs, whether or not it is ready.

Every node hears of a service's replicas. Only a gang's members can call one another, so only their nodes hear of those.
"""

from collections.abc import Iterable

from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.indexes import Members
from berth.core.state.nodes import Node
from berth.model.directory import member_route
from berth.model.link.messages import Endpoint


def publish(cluster: Cluster, workload: Workload) -> None:
    named = [(each, each.launch.member) for each in cluster.live(workload) if each.launch.member]
    if not (named or workload.key in cluster.routes.members):
        return
    is_gang = all(member.gang_size for _, member in named)
    now = Members(audience={attempt.node for attempt, _ in named} if is_gang else None)
    # During a rolling update a slot has two attempts. Other nodes are told of the older one for as long as that runs.
    for attempt, member in sorted(named, key=lambda pair: (pair[0].ending is None, -pair[0].began_at)):
        node = cluster.nodes[attempt.node]
        now.places[member.host] = Endpoint(member_route(attempt.id), node.name, node.record.info.peer)
    before = cluster.routes.members.pop(workload.key, Members(audience=set()))
    if named:
        cluster.routes.members[workload.key] = now
    if now == before:
        return
    hosts = list(before.places | now.places)
    moved = [host for host in hosts if before.places.get(host) != now.places.get(host)]
    names = cluster.nodes if now.audience is None or before.audience is None else sorted(now.audience | before.audience)
    for node in filter(None, map(cluster.nodes.get, names)):
        _tell(cluster, node, now, moved if now.concern(node) == before.concern(node) else hosts)


def greet(cluster: Cluster, node: Node) -> None:
    for members in cluster.routes.members.values():
        if members.concern(node):
            _tell(cluster, node, members, members.places)


def _tell(cluster: Cluster, node: Node, members: Members, hosts: Iterable[str]) -> None:
    for host in hosts:
        place = members.places.get(host) if members.concern(node) else None
        cluster.nodes.news_for(node).endpoints[host] = [place] if place and place.node != node.name else []
