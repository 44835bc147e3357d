"""Derives each host's site from its Routes and its certificate."""

import re
from dataclasses import dataclass

from berth.core.policy.handlers import Handlers
from berth.core.records.objects import DataRecord
from berth.core.state.cluster import Cluster
from berth.kinds.route import claims
from berth.kinds.route.record import ACME, CLUSTER, CertificateRecord, Source
from berth.kinds.route.spec import Route, RouteTls
from berth.model.link.sites import WILDCARD, Site
from berth.model.names import Key
from berth.model.spec.cluster_objects import Quota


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

    def on_nodes_changed(self, cluster: Cluster) -> None:
        if cluster.table(_Indexed) and claims.router_domains(cluster) != cluster.sites.router_domains:
            _settle_claims(cluster)


def _index(cluster: Cluster) -> None:
    indexed, routes = cluster.table(_Indexed), {each.key.host: each for each in cluster.settings(Route)}
    for name in sorted(indexed.keys() - routes.keys()):
        _refer(cluster, gone := indexed.pop(name).route.key, [], [], [])
        cluster.sites.forget(gone)
    for name, route in routes.items():
        if name not in indexed or indexed[name].route is not route:
            indexed[name] = _Indexed(route)
            _refer(cluster, route.key, route.targets, route.aliases, [route.secret] if route.secret else [])


def _refer(cluster: Cluster, route: Key, targets: list[Key], aliases: list[Key], secrets: list[Key]) -> None:
    """A target stays in memory, so that the status can tell whether it exists. The Secret cannot be deleted."""
    cluster.dirty.watchers.set(route, [*aliases, *secrets])
    for key in cluster.dependents.set(route, [*targets, *secrets]):
        if key.kind.dormant and (target := cluster.workload(key)):
            cluster.save(target)


def _claims(cluster: Cluster) -> dict[str, Claim]:
    """Also notes which Routes are stopped. One whose host is free again takes nothing from whoever has it by now."""
    rights, holders, found = claims.Rights(cluster, cluster.settings(Quota)), claims.Holders(), dict[str, Claim]()
    stopped = cluster.table(claims.Stopped)
    were_stopped = dict(stopped)
    stopped.clear()
    for route in sorted(cluster.settings(Route), key=lambda each: (not _is_incumbent(cluster, each), each.key)):
        if cause := rights.objection(route) or holders.objection(route):
            stopped[route.key.host] = claims.Stopped(cause)
        else:
            holders.add(route)
            found.setdefault(route.spec.host, Claim([])).routes.append(route)
        if stopped.get(route.key.host) != were_stopped.get(route.key.host):
            cluster.mark_changed(route.key)
    return found


def _is_incumbent(cluster: Cluster, route: Route) -> bool:
    """A server that has just started goes by the host's certificate."""
    record = cluster.table(CertificateRecord).get(route.spec.host)
    holder = cluster.sites.get(route.spec.host) or (record.route if record else None)
    return holder is not None and holder.namespace == route.key.namespace


def _settle_claims(cluster: Cluster) -> None:
    before, after = cluster.table(Claim), _claims(cluster)
    cluster.sites.router_domains = claims.router_domains(cluster)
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
    wildcards = (each for each in claims.served(cluster) if each.key.namespace == namespace and not each.spec.paths)
    first = min(wildcards, key=lambda each: each.key, default=None)
    return first.spec.host.removeprefix(WILDCARD) if first else None


def host_of_actor(cluster: Cluster, actor: Key, port: int | None) -> str | None:
    """Under its namespace's wildcard, if routers can serve that and would take the host for this actor's."""
    if (domain := actors_domain(cluster, actor.namespace)) is None:
        return None
    label, site = f"{port}-{actor.name}" if port else actor.name, cluster.sites.get(WILDCARD + domain)
    is_misread = len(label) > 63 or (not port and re.match(r"\d{1,5}-.", label)) or f"{label}.{domain}" in cluster.sites
    return f"{label}.{domain}" if site and site.chain and not is_misread else None
