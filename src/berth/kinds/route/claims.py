"""Who may have a host: one namespace, and never one whose Route would take the requests that name another.

With no Route, a host's second label is its namespace. Where that form is certain, as under `localhost`, the host is
**reserved**: it goes to that namespace once that is in use, even if a Route had it first, so that no tenant can
lie in wait. Any other host is judged when it is claimed, and is then its holder's until an admin gives it to another.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property

from berth.core.policy.base import Proposal
from berth.core.state.cluster import Cluster
from berth.core.tenants.hosts import GivenHosts, proposed_quotas
from berth.kinds.route.spec import Route, RouteTls
from berth.model.link.sites import wildcard_over
from berth.model.spec.cluster_objects import Quota

MAX_PER_NAMESPACE = 100
MAX_ROUTES = 5000

ADVICE = "Choose another host, or ask an admin to list it in the `hosts` of this namespace's Quota."
HELD = "another namespace holds it, or a wildcard that overlaps it"
_NAMES_ANOTHER = "it has the form NAME.NAMESPACE, and is for another namespace's workloads"

_PORT_LABEL = re.compile(r"p\d*")
_BUILT_IN_DOMAINS = ("localhost", "actors.resources.substrate.ate.dev")


@dataclass
class Stopped:
    """A Route that is not served, since its host is another's."""

    cause: str


class Rights:
    """What namespaces, Quotas and nodes have to say about hosts, whatever Routes there are."""

    def __init__(self, cluster: Cluster, quotas: Iterable[Quota], arriving: Collection[str] = ()) -> None:
        self.given = GivenHosts(quotas)
        self._cluster, self._arriving = cluster, arriving

    def objection(self, route: Route) -> str | None:
        """Why it cannot be served, however long it has been."""
        if self.given.owners(route.spec.host) - {route.key.namespace}:
            return HELD
        if not (named := self.other_named_by(route)):
            return None
        _, _, *rest = route.spec.host.split(".")
        names_a_port = bool(rest and _PORT_LABEL.fullmatch(rest[0]))
        is_reserved = names_a_port or (self.is_in_use(named) and self._is_for_workloads(".".join(rest)))
        return _NAMES_ANOTHER if is_reserved else None

    def objection_to_new(self, route: Route) -> str | None:
        """Routers may be reached below a domain that nobody has listed, though not below one such as `com`."""
        named = self.other_named_by(route)
        return _NAMES_ANOTHER if named and self.is_in_use(named) and route.spec.host.count(".") != 2 else None

    def other_named_by(self, route: Route) -> str | None:
        """Its host's second label, unless that is its own namespace or an admin has set that aside."""
        host, namespace = route.spec.host, route.key.namespace
        return None if (second := host.split(".")[1]) == namespace or self.given.names(host, namespace) else second

    def is_in_use(self, namespace: str) -> bool:
        return namespace in self._cluster.namespaces or namespace in self._arriving

    def _is_for_workloads(self, domain: str) -> bool:
        return domain.endswith(".localhost") or domain in self._domains

    @cached_property
    def _domains(self) -> set[str]:
        return router_domains(self._cluster)


class Holders:
    """The namespace that has each host, for finding overlaps."""

    def __init__(self, routes: Iterable[Route] = ()) -> None:
        self._exactly: dict[str, set[str]] = {}
        self._within: dict[str, set[str]] = {}
        for route in routes:
            self.add(route)

    def add(self, route: Route) -> None:
        self._exactly.setdefault(route.spec.host, set()).add(route.key.namespace)
        self._within.setdefault(wildcard_over(route.spec.host), set()).add(route.key.namespace)

    def objection(self, route: Route) -> str | None:
        host = route.spec.host
        holders = (self._exactly.get(host), self._exactly.get(wildcard_over(host)), self._within.get(host))
        return HELD if any(each - {route.key.namespace} for each in holders if each) else None


def router_domains(cluster: Cluster) -> set[str]:
    """Those below which clients are known to write `NAME.NAMESPACE`."""
    listed = (domain for node in cluster.nodes.values() for domain in node.record.info.router_domains)
    return {*_BUILT_IN_DOMAINS, *listed}


def served(cluster: Cluster) -> Iterable[Route]:
    stopped = cluster.table(Stopped)
    return (each for each in cluster.settings(Route) if each.key.host not in stopped)


def validate(proposal: Proposal, route: Route) -> None:
    cluster, key, host = proposal.cluster, route.key, route.spec.host
    routes = {each.key: each for each in cluster.settings(Route)}
    is_new = key not in routes
    routes |= (coming := {its: each for its, each in proposal.coming.items() if isinstance(each, Route)})
    own = [each for its, each in routes.items() if its.namespace == key.namespace]
    if is_new and (len(own) > MAX_PER_NAMESPACE or len(routes) > MAX_ROUTES):
        bound = f"a namespace can have {MAX_PER_NAMESPACE} Routes, and the cluster {MAX_ROUTES:,}"
        proposal.refuse(key, ("metadata", "name"), f"{bound}. Delete one, or use a wildcard.")

    rights = Rights(cluster, proposed_quotas(proposal), {each.namespace for each in proposal.coming})
    standing = {each.key: each for each in served(cluster)} | coming
    rivals = (each for each in standing.values() if _overlap(route, each) and not rights.objection(each))
    cause = rights.objection(route) or Holders(rivals).objection(route)
    if cause := cause or (None if _is_held(cluster, route) else rights.objection_to_new(route)):
        proposal.refuse(key, ("spec", "host"), f"this host is not free: {cause}. {ADVICE}")
    for sibling in (each for each in own if each.key != key and each.spec.host == host):
        _check_sharing(proposal, route, sibling)


def validate_for_tenant(proposal: Proposal, route: Route) -> None:
    """Nothing tells `example.com` from the bare `NAME.NAMESPACE` of a later namespace, so an admin has to."""
    host = route.spec.host
    if host.count(".") > 1 or host.endswith(".localhost") or _is_held(proposal.cluster, route):
        return
    if Rights(proposal.cluster, proposed_quotas(proposal)).other_named_by(route):
        cause = "a host of two labels could be another namespace's NAME.NAMESPACE"
        proposal.refuse(route.key, ("spec", "host"), f"{cause}. {ADVICE}")


def _is_held(cluster: Cluster, route: Route) -> bool:
    """Whether its namespace has this very host already."""
    return (site := cluster.sites.get(route.spec.host)) is not None and site.namespace == route.key.namespace


def _overlap(route: Route, other: Route) -> bool:
    host, its = route.spec.host, other.spec.host
    return its in (host, wildcard_over(host)) or host == wildcard_over(its)


def _check_sharing(proposal: Proposal, route: Route, sibling: Route) -> None:
    taken = {path.prefix for path in sibling.spec.site_paths}
    if prefix := next((path.prefix for path in route.spec.site_paths if path.prefix in taken), None):
        proposal.refuse(route.key, ("spec", "paths"), f'{sibling.key} has the prefix "{prefix}" of this host.')
    if len({route.spec.tls, sibling.spec.tls} - {RouteTls()}) > 1:
        cause = f"a host has one certificate, and {sibling.key} asks for another"
        proposal.refuse(route.key, ("spec", "tls"), f"{cause}. Leave `tls` out of one of them.")
