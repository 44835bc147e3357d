"""The cluster's status, readiness, events, metrics, and what it needs of a supplier of nodes."""

from contextlib import suppress
from typing import Annotated

from msgspec import Meta

from berth.core.nodes import restoring
from berth.core.scheduling.needs import needs
from berth.core.status.redaction import redact_event, redact_lines
from berth.core.workloads.disks import describe_disks
from berth.model.api.access import Role
from berth.model.api.needs import Needs
from berth.model.api.status import Event, View
from berth.model.errors import Unavailable
from berth.model.names import DEFAULT_NAMESPACE, Kind
from berth.model.version import VERSION
from berth.net.health import has_free_space
from berth.server.auth.grants import Grant
from berth.server.control.feed import wait_and_clear
from berth.server.metrics.cluster import cluster_gauges
from berth.server.metrics.scrape import Scrape
from berth.server.operations.base import HEARTBEAT_S, Batches, Context, Count, require_scope, requires

MAX_NODES_WARNED_OF = 10


class ServerStatus(View, kw_only=True):
    api: str
    router: str | None
    ready: bool
    version: str
    nodes: int
    ready_nodes: int
    message: str | None
    standbys: list[str] | None = None
    """On PostgreSQL, the other servers. `api` is the leader."""
    warnings: list[str]
    """What puts data at risk: disks that are nearly full, asynchronous replication, and missing snapshots."""


@requires(Role.VIEWER)
async def status(context: Context, grant: Grant) -> ServerStatus:
    """Whether the server can take work, and where it and a router listen."""
    cluster, own = context.control.cluster, context.own_node
    first = cluster.nodes.working.get(own or "") or next(iter(cluster.nodes.working.values()), None)
    notice, nodes, ready_nodes = restoring.notice(cluster), len(cluster.nodes), len(cluster.nodes.working)
    ready = notice is None and (own is None or (first is not None and first.name == own))
    warnings = context.disks.warnings(cluster, own)
    warnings += describe_disks(list(cluster.nodes.under_pressure.values()), MAX_NODES_WARNED_OF)
    warnings += context.database_warnings()
    if missing := len(cluster.files.missing):
        store = "The snapshot store" if grant.namespace else context.snapshots.archive.title
        warnings.append(f"{store} lacks {missing} of the snapshots on record. `berth check` names them.")
    await context.control.committed()
    return ServerStatus(
        api=context.address,
        router=first.record.info.router if first else None,
        ready=ready,
        version=VERSION,
        nodes=nodes,
        ready_nodes=ready_nodes,
        message=None if ready else notice or f'Its own node, "{own}", is not taking work.',
        standbys=context.standbys(),
        warnings=redact_lines(warnings, grant.namespace),
    )


@requires(Role.VIEWER)
async def events(
    context: Context,
    grant: Grant,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    kind: str | None = None,
    name: str | None = None,
    after: Count | None = None,
    limit: Annotated[int, Meta(ge=1, le=20_000)] = 1000,
    watch: bool = False,
) -> Batches[Event]:
    """Events, oldest first. Those of nodes and pools belong to every namespace."""
    control, scope = context.control, require_scope(grant, namespace)
    namespaces, kind, name = None if scope is None else (scope, ""), kind and Kind.parse(kind), name and name.lower()
    with control.feed.subscribe(None) as changed:
        while True:
            newest = control.feed.event_seq
            found = await control.store.events(after, limit, namespaces, kind, name)
            yield [redact_event(each, grant.namespace) for each in found]
            if not watch:
                return
            more = after is not None and len(found) == limit
            after = max(after or 0, 0 if more else newest, found[-1].seq if found else 0)
            while not more and control.feed.event_seq <= after:
                if not await wait_and_clear(changed, HEARTBEAT_S):
                    yield None


@requires(Role.VIEWER, cluster_wide=True)
async def get_needs(context: Context, grant: Grant) -> Needs:
    """The waiting work that lacks only nodes, and the room on each node."""
    return await context.control.read([], needs)


@requires(Role.METRICS, cluster_wide=True)
async def metrics(context: Context, grant: Grant) -> bytes:
    """The metrics of this server and its cluster. They name every namespace's work, so a token for one will not do."""
    control, scrape = context.control, Scrape()
    with suppress(Unavailable):  # A server that has lost its state still reports on itself.
        scrape = await control.read([], lambda cluster: cluster_gauges(cluster, control.links.node_metrics))
    scrape.add_server(context.disks.folders[0], context.loop_lag, readiness(context), leads=not control.deposed)
    scrape.add_server_disks(context.disks.latest)
    control.meters.collect(scrape)
    return await scrape.render()


def readiness(context: Context) -> dict[str, bool]:
    """The checks that the leader must pass to take work. They are public, so this takes no grant."""
    control, own = context.control, context.own_node
    try:
        cluster = control.cluster
    except Unavailable:
        cluster = None
    checks = {
        "leader": not control.deposed,
        "store": cluster is not None,
        "disk": has_free_space(*context.disks.folders),
        "restore": not (cluster and cluster.on_hold),
    }
    if own:
        checks["node"] = bool(cluster and own in cluster.nodes and cluster.nodes[own].takes_work)
    return checks
