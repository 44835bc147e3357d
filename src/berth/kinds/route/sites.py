"""Derives each host's site from its Routes and its certificate."""

from collections.abc import Iterable
from dataclasses import dataclass

from berth.core.policy.handlers import Handlers
from berth.core.records.objects import DataRecord
from berth.core.state.cluster import Cluster
from berth.kinds.route import claims
from berth.kinds.route.record import ACME, CLUSTER, CertificateRecord, Source
from berth.kinds.route.spec import Route, RouteTls
from berth.model.link.sites import WILDCARD, Site
from berth.model.names import Key


@dataclass
class Claim:
    """The Routes that serve one host, in the order of their names. They are of one namespace."""

    routes: list[Route]

    @property
    def lead(self) -> Route:
        """The one that says where the certificate comes from."""
        return next((each for each in self.routes if each.spec.tls != RouteTls()), self.routes[0])

    def source(self, cluster: Cluster) -> Source:
        if (key := self.lead.secret) is None:
            return Source(ACME if self.lead.spec.tls.acme else CLUSTER)
        secret = cluster.get(DataRecord, key)
        return Source(f"secret/{key.name}", f"{secret.uid}/{secret.generation}" if secret else "")


@dataclass
class _Indexed:
    """A Route as its references were last indexed."""

    route: Route


class RouteHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        _index(cluster)
        _settle_claims(cluster)

    def on_resumed(self, cluster: Cluster) -> None:
        self.on_changed(cluster)

    def on_namespaces_changed(self, cluster: Cluster) -> None:
        _settle_claims(cluster)


def _index(cluster: Cluster) -> None:
    indexed, routes = cluster.table(_Indexed), {each.key.host: each for each in cluster.settings(Route)}
    for name in sorted(indexed.keys() - routes.keys()):
        _refer(cluster, gone := indexed.pop(name).route.key, [], [])
        cluster.sites.forget(gone)
    for name, route in routes.items():
        if name not in indexed or indexed[name].route is not route:
            indexed[name] = _Indexed(route)
            _refer(cluster, route.key, route.targets, [route.secret] if route.secret else [])


def _refer(cluster: Cluster, route: Key, targets: list[Key], secrets: list[Key]) -> None:
    """A target stays in memory, so that the status can tell whether it exists. The Secret cannot be deleted."""
    cluster.dirty.watchers.set(route, secrets)
    for key in cluster.dependents.set(route, [*targets, *secrets]):
        if key.kind.dormant and (target := cluster.workload(key)):
            cluster.save(target)


def _settle_claims(cluster: Cluster) -> None:
    before, after = cluster.table(Claim), dict[str, Claim]()
    for route in sorted(cluster.settings(Route), key=lambda each: each.key):
        if not claims.shadows(cluster, route):
            after.setdefault(route.spec.host, Claim([])).routes.append(route)
    for host in sorted({*before, *after, *cluster.table(CertificateRecord)}):
        old, new = before.pop(host, None), after.get(host)
        if new:
            before[host] = new
        if new is None or old != new:
            publish(cluster, host)
            for route in (each for claim in (old, new) if claim for each in claim.routes):
                cluster.mark_changed(route.key)


def publish(cluster: Cluster, host: str) -> None:
    claim, certificates = cluster.table(Claim).get(host), cluster.table(CertificateRecord)
    if host in certificates and not (claim and claim.lead.key.namespace == certificates[host].route.namespace):
        cluster.erase(certificates.pop(host))
    if claim is None:
        cluster.sites.put(host, None)
        return
    record = certificates.get(host)
    held = record.held if record else None
    site = Site(
        namespace=claim.lead.key.namespace,
        paths=tuple(path for route in claim.routes for path in route.spec.site_paths),
        chain=held.chain if held else "",
        key=held.key if held else "",
        challenges=record.challenges if record else {},
    )
    cluster.sites.put(host, site, (route.key for route in claim.routes))


def nodes_behind(cluster: Cluster, host: str) -> list[str]:
    """Those whose routers are yet to confirm the site, and are worth waiting for."""
    present = (node for node in cluster.nodes.values() if node.record.info.serves_sites and not node.record.absence)
    return sorted(node.name for node in present if not cluster.sites.is_on(node, host))


def actors_domain(cluster: Cluster, namespace: str) -> str | None:
    """The domain under which a wildcard names a namespace's actors. Of several, that of the first Route by name."""
    wildcards = (
        each for each in _routes_of(cluster, namespace) if not (each.spec.paths or claims.shadows(cluster, each))
    )
    first = min(wildcards, key=lambda each: each.key, default=None)
    return first.spec.host.removeprefix(WILDCARD) if first else None


def _routes_of(cluster: Cluster, namespace: str) -> Iterable[Route]:
    return (each for each in cluster.settings(Route) if each.metadata.namespace == namespace)
