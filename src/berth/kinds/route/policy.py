"""A Route's status. It is ready once its targets exist, and every router has it with a valid certificate."""

from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from berth.core.policy.base import Notes, Policy, Proposal
from berth.core.state.cluster import Cluster
from berth.kinds.route import claims, sites
from berth.kinds.route.record import Certificate, CertificateRecord, RouteRecord
from berth.kinds.route.sites import Claim, RouteHandlers
from berth.kinds.route.spec import Route, RoutePath
from berth.model.api.status import Object, Reason, State, Status, moment, show_moment
from berth.model.directory import listing_id
from berth.model.names import Key, Kind

EXPIRY_WARNING_S = 14 * 86400
"""For a certificate that Berth does not renew."""
MAX_NODES_NAMED = 5

_STATES = (State.FAILED, State.PENDING, State.READY)


class RouteStatus(Status, kw_only=True):
    certificate: str | None = None
    """Where the one that routers show came from: `cluster`, `acme` or `secret/NAME`."""
    expires_at: datetime | None = None
    renew_at: datetime | None = None


class _Finding(NamedTuple):
    state: State
    reason: Reason
    message: str


class RoutePolicy(Policy[RouteRecord]):
    record, side_rows, status_type, handlers = RouteRecord, (CertificateRecord,), RouteStatus, RouteHandlers()

    def validate(self, proposal: Proposal, route: Route, /) -> None:
        claims.validate(proposal, route)

    def validate_for_tenant(self, proposal: Proposal, route: Route, /) -> None:
        claims.validate_for_tenant(proposal, route)

    def note_on_creation(self, proposal: Proposal, route: Route, /) -> str | None:
        namespace = route.key.namespace
        routes = chain(proposal.cluster.settings(Route), proposal.coming.values())
        if next(each for each in routes if each.kind is Kind.ROUTE and each.key.namespace == namespace) is not route:
            return None
        return (
            f'This is the first Route of the namespace "{namespace}", which now publishes only what Routes lead to. '
            f"From other machines, a service or a stream at NAME.{namespace} needs its token (`berth token get`), "
            "unless you give it `access: public`."
        )

    def status(self, cluster: Cluster, record: RouteRecord, /) -> RouteStatus:
        route, status = record.manifest, RouteStatus(state=State.READY, observed_generation=record.generation)
        if findings := sorted(_findings(cluster, route), key=lambda each: _STATES.index(each.state)):
            status.state, status.reason, _ = findings[0]
            status.message = "\n".join(each.message for each in findings)
        if status.reason is not Reason.HOST_TAKEN and (held := _held(cluster, route.spec.host)):
            status.certificate, status.expires_at = held.source.name, moment(held.expires_at)
            status.renew_at = moment(held.renew_at) if held.renew_at else None
        return status

    def is_settled(self, shown: Object, /) -> bool:
        """A target may be applied later."""
        return shown.status.state is State.READY or shown.status.reason is Reason.TARGET_MISSING

    def explain(self, cluster: Cluster, record: RouteRecord, status: Status, target: str, /) -> Notes:
        if status.reason is Reason.HOST_TAKEN:
            return Notes(advice=claims.ADVICE)
        lines = []
        if held := _held(cluster, record.manifest.spec.host):
            renewal = f", and is renewed at {show_moment(held.renew_at)}" if held.renew_at else ""
            lines.append(f"Its certificate, from {held.source.name}, ends at {show_moment(held.expires_at)}{renewal}.")
        if old := sorted(node.name for node in cluster.nodes.values() if not node.record.info.serves_sites):
            lines.append(f"The agents of these nodes are too old to serve Routes: {_some(old)}.")
        advice = "Mend the cause, and it gets its certificate by itself." if status.state is State.FAILED else None
        return Notes(after=lines, advice=advice)


def _held(cluster: Cluster, host: str) -> Certificate | None:
    record = cluster.table(CertificateRecord).get(host)
    return record.held if record else None


def _findings(cluster: Cluster, route: Route) -> Iterator[_Finding]:
    if stopped := cluster.table(claims.Stopped).get(route.key.host):
        yield _Finding(State.FAILED, Reason.HOST_TAKEN, f"It is not served, as its host is not free: {stopped.cause}.")
        return
    if (claim := cluster.table(Claim).get(host := route.spec.host)) is None:
        yield _Finding(State.PENDING, Reason.UPDATING, "Routers get it once the restore is confirmed.")
        return
    yield from _of_certificate(cluster, host, claim)
    if behind := sites.nodes_behind(cluster, host):
        yield _Finding(
            State.PENDING, Reason.UPDATING, f"The routers of these nodes have yet to confirm it: {_some(behind)}."
        )
    for path in route.spec.paths:
        if lack := _lack_of_target(cluster, route, path):
            yield _Finding(State.PENDING, Reason.TARGET_MISSING, f'{path.prefix} leads to "{path.to}", {lack}.')


def _lack_of_target(cluster: Cluster, route: Route, path: RoutePath) -> str | None:
    directory, key = cluster.routes.directory, Key.of(Kind.SERVICE_ALIAS, path.to, route.key.namespace)
    if alias := directory.listings.get(listing_id(key)):
        if not (alias.to or directory.selected_by(alias)):
            return "an alias that selects no service"
        if len(alias.ports) > 1 and path.port is None:
            return "an alias with several ports. Choose one with `port`"
    else:
        target = next(filter(None, map(cluster.workload, route.candidates(path.to))), None)
        if target is None or target.deleting:
            return "and the namespace has no alias, service, stream or actor of that name"
        if path.port and target.key.kind is not Kind.SERVICE:
            has_port = target.key.kind is Kind.ACTOR and path.port.isdecimal()
            return None if has_port else f'which offers no port "{path.port}"'
    if directory.backends(key.host, path.port) == []:
        return f'which offers no port "{path.port}"' if path.port else "whose `targetPort` no service has"
    return None


def _of_certificate(cluster: Cluster, host: str, claim: Claim) -> Iterator[_Finding]:
    source, record, held = claim.source(cluster), cluster.table(CertificateRecord).get(host), _held(cluster, host)
    left_s = held.expires_at - cluster.time_of_day if held else 0
    if record and (failure := record.failure) and failure.source == source:
        is_served = held is not None and held.source.name == source.name and left_s > 0
        retry = "" if claim.lead.secret else f" The next try is at {show_moment(failure.retry_at)}."
        kept = " Routers keep the certificate that they have." if left_s > 0 else ""
        yield _Finding(
            State.READY if is_served else State.FAILED, Reason.CERTIFICATE_FAILED, failure.message + kept + retry
        )
    elif held is None or held.source != source:
        yield _Finding(State.PENDING, Reason.WAITING_FOR_CERTIFICATE, f"It waits for a certificate from {source.name}.")
        return
    if held and left_s <= 0:
        yield _Finding(
            State.FAILED, Reason.CERTIFICATE_FAILED, f"Its certificate expired at {show_moment(held.expires_at)}."
        )
    elif held and held.renew_at is None and left_s < EXPIRY_WARNING_S:
        words = f"Its certificate expires at {show_moment(held.expires_at)}. Put a newer one in its Secret."
        yield _Finding(State.READY, Reason.CERTIFICATE_EXPIRING, words)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - MAX_NODES_NAMED} more" if len(names) > MAX_NODES_NAMED else ""
    return ", ".join(names[:MAX_NODES_NAMED]) + more


POLICIES = {Kind.ROUTE: RoutePolicy()}
