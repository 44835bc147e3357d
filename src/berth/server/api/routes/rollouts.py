"""Scaling a service and going back to an earlier version. Each is an apply of the spec that results."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from berth.core.state.cluster import Cluster
from berth.kinds.service.record import ServiceRecord
from berth.kinds.service.spec import ServiceSpec, runs_alike
from berth.model.api.access import Role
from berth.model.api.status import Object, View
from berth.model.errors import Conflict, NotFound
from berth.model.names import Key, Kind
from berth.server.api.routes.changes import respecify
from berth.server.api.table import Count, Query, Request, route


class ScaleQuery(Query, frozen=True, kw_only=True):
    replicas: Annotated[int, Meta(ge=0)]


class UndoQuery(Query, frozen=True, kw_only=True):
    generation: Count | None = None


class VersionView(View, kw_only=True):
    generation: int
    created_at: datetime
    current: bool
    proven: bool
    spec: Any
    """A Service's or a Stream's."""


class Versions(Struct):
    items: list[VersionView]


@route("POST", "/v1/services/{name}/scale", Role.EDITOR)
async def scale(request: Request, query: ScaleQuery) -> Object:
    """Change the number of replicas. Those that stay are not restarted."""
    return await respecify(request, request.key(query, Kind.SERVICE), lambda _: {"replicas": query.replicas})


@route("POST", "/v1/services/{name}/undo", Role.EDITOR)
async def undo(request: Request, query: UndoQuery) -> Object:
    """Go back to a generation's spec, by default the last that worked. The number of replicas stays."""
    key = request.key(query, Kind.SERVICE)
    return await respecify(request, key, lambda cluster: asdict(_earlier_spec(cluster, key, query.generation)))


@route("GET", "/v1/services/{name}/versions")
async def versions(request: Request, query: Query) -> Versions:
    """The versions that `undo` can go back to, and last the current one."""
    key = request.key(query, Kind.SERVICE)

    def look(cluster: Cluster) -> list[VersionView]:
        service = cluster.require(ServiceRecord, key)
        return [
            VersionView(
                generation=each.generation,
                created_at=cluster.moment(each.created_at),
                current=each.generation == service.version,
                proven=each.proven,
                spec=each.spec,
            )
            for each in service.revisions
        ]

    return Versions(await request.control.preview([key], look))


def _earlier_spec(cluster: Cluster, key: Key, generation: int | None) -> ServiceSpec:
    service = cluster.require(ServiceRecord, key)
    now = service.manifest.spec
    if generation is None:
        others = [each for each in service.revisions if not runs_alike(each.spec, now)]
        if not (found := [each for each in others if each.proven] or others):
            raise Conflict(f"{service.key} has had no other spec. A changed Config or Secret is undone by applying it.")
    elif not (found := [each for each in service.revisions if each.generation == generation]):
        raise NotFound(f"{service.key} keeps no generation {generation}. `berth rollout history` lists those it does.")
    return replace(found[-1].spec, replicas=now.replicas)
