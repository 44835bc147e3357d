"""Routes about the cluster as a whole: its status, its events, and the check of its promise."""

from collections.abc import AsyncGenerator
from typing import Annotated

from msgspec import Meta

from berth.core.nodes import restoring
from berth.model.api.status import View
from berth.model.names import Kind
from berth.model.version import VERSION
from berth.server.api.table import KEEP_ALIVE_S, Count, Query, Request, Stream, json_line, route
from berth.server.feed import rung
from berth.server.operations.consistency import Findings, audit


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


class EventQuery(Query, frozen=True, kw_only=True):
    kind: str | None = None
    name: str | None = None
    after: Count | None = None
    limit: Annotated[int, Meta(ge=1, le=20_000)] = 1000
    watch: bool = False


@route("GET", "/v1/status")
async def status(request: Request) -> ServerStatus:
    """Whether the server can take work, and where it and a router listen."""
    cluster, own = request.control.cluster, request.services.own_node
    first = cluster.nodes.working.get(own or "") or next(iter(cluster.nodes.working.values()), None)
    notice, nodes, ready_nodes = restoring.notice(cluster), len(cluster.nodes), len(cluster.nodes.working)
    ready = notice is None and (own is None or (first is not None and first.name == own))
    await request.control.committed()
    return ServerStatus(
        api=request.services.address,
        router=first.record.info.router if first else None,
        ready=ready,
        version=VERSION,
        nodes=nodes,
        ready_nodes=ready_nodes,
        message=None if ready else notice or f'Its own node, "{own}", is not taking work.',
        standbys=request.services.standbys(),
    )


@route("GET", "/v1/events")
async def events(request: Request, query: EventQuery) -> Stream:
    """Events, one to a line, oldest first. Those of nodes and pools belong to every namespace."""
    control, scope = request.control, query.scope
    request.grant.require_namespace(scope)
    kind, name = query.kind and Kind.parse(query.kind), query.name and query.name.lower()
    namespaces = None if scope is None else (scope, "")

    async def lines() -> AsyncGenerator[bytes, None]:
        after = query.after
        with control.feed.bell(None) as bell:
            while True:
                newest = control.feed.event_seq
                found = await control.store.events(after, query.limit, namespaces, kind, name)
                yield b"".join(map(json_line, found))
                if not query.watch:
                    return
                more = after is not None and len(found) == query.limit
                after = max(after or 0, 0 if more else newest, found[-1].seq if found else 0)
                while not more and control.feed.event_seq <= after:
                    if not await rung(bell, KEEP_ALIVE_S):
                        yield b"\n"

    return Stream(lines())


@route("GET", "/v1/check")
async def check(request: Request) -> Findings:
    """Compare the records with the hosts."""
    request.grant.require_namespace(None)
    return await audit(request.control, request.services.vault)
