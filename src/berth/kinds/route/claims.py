"""Who may have a host: one namespace, and never one whose Route would take requests that name another.

With no Route, a host's second label is its namespace. So a host whose second label is a namespace in use belongs to
that namespace, even if a Route had it first: otherwise a tenant could lie in wait for the next.
"""

import re

from berth.core.policy.base import Proposal
from berth.core.state.cluster import Cluster
from berth.kinds.route.spec import Route, RouteTls
from berth.model.link.sites import wildcard_over

MAX_PER_NAMESPACE = 100
MAX_ROUTES = 5000

TAKEN = "This host is not free: another namespace holds it or a wildcard that overlaps it, or its second label is one."

_PORT_LABEL = re.compile(r"p\d*")


def shadows(cluster: Cluster, route: Route) -> bool:
    _, second, *rest = route.spec.host.split(".")
    names_a_port = len(rest) > 1 and _PORT_LABEL.fullmatch(rest[0]) is not None
    return second != route.key.namespace and (names_a_port or second in cluster.namespaces)


def validate(proposal: Proposal, route: Route) -> None:
    cluster, key, host = proposal.cluster, route.key, route.spec.host
    routes = {each.key: each for each in cluster.settings(Route)}
    is_new = key not in routes
    routes |= {its: each for its, each in proposal.coming.items() if isinstance(each, Route)}
    own = [each for its, each in routes.items() if its.namespace == key.namespace]
    if is_new and (len(own) > MAX_PER_NAMESPACE or len(routes) > MAX_ROUTES):
        bound = f"a namespace can have {MAX_PER_NAMESPACE} Routes, and the cluster {MAX_ROUTES:,}"
        proposal.refuse(key, ("metadata", "name"), f"{bound}. Delete one, or use a wildcard.")

    others = (each for its, each in routes.items() if its.namespace != key.namespace)
    is_held = any(_overlap(host, each.spec.host) and not shadows(cluster, each) for each in others)
    arriving = {each.namespace for each in proposal.coming} - {key.namespace}
    if is_held or shadows(cluster, route) or host.split(".")[1] in arriving:
        proposal.refuse(key, ("spec", "host"), f"t{TAKEN[1:]} Choose another.")
    for sibling in (each for each in own if each.key != key and each.spec.host == host):
        _check_sharing(proposal, route, sibling)


def _overlap(host: str, other: str) -> bool:
    return other in (host, wildcard_over(host)) or host == wildcard_over(other)


def _check_sharing(proposal: Proposal, route: Route, sibling: Route) -> None:
    taken = {path.prefix for path in sibling.spec.site_paths}
    if prefix := next((path.prefix for path in route.spec.site_paths if path.prefix in taken), None):
        proposal.refuse(route.key, ("spec", "paths"), f'{sibling.key} has the prefix "{prefix}" of this host.')
    if len({route.spec.tls, sibling.spec.tls} - {RouteTls()}) > 1:
        cause = f"a host has one certificate, and {sibling.key} asks for another"
        proposal.refuse(route.key, ("spec", "tls"), f"{cause}. Leave `tls` out of one of them.")
