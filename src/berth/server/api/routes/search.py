"""Finding objects by the start of their names and by how they stand, with no pass over those that are dormant."""

from heapq import nsmallest
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from berth.core.state.cluster import Cluster
from berth.core.status import views
from berth.model.api.status import Action, Object
from berth.model.errors import Invalid
from berth.model.names import Key, Kind
from berth.server.api.table import Query, Request, route
from berth.server.dashboard.actions import allowed_actions


class SearchQuery(Query, frozen=True, kw_only=True):
    prefix: Annotated[str, Meta(pattern="^[A-Za-z0-9_-]*$", max_length=63)] = ""
    only: Literal["active", "waiting", "failed"] | None = None
    """Those that have a live attempt, those that wait for room or a dependency, or those that were given up on."""
    limit: Annotated[int, Meta(ge=1, le=200)] = 50
    after: Annotated[str, Meta(pattern="^[a-z0-9_/-]*$", max_length=127)] = field(default="", name="continue")


class Match(Struct):
    object: Object
    actions: list[Action]
    """What this token may do to it."""


class Matches(Struct):
    items: list[Match]
    after: str | None = field(name="continue")


@route("GET", "/v1/search/{kind}")
async def search(request: Request, query: SearchQuery) -> Matches:
    """A page of the objects that match, by namespace and name. Follow `continue` until it is null."""
    kind, control = request.kind, request.control
    scope = query.scope if kind.namespaced else None
    request.grant.require_read(kind, scope)
    if kind.derived:
        raise Invalid(f"{kind}s cannot be searched. /v1/{kind.plural} lists them.")
    found = await _find(request, kind, scope, query)
    keys = found[: query.limit]

    def look(cluster: Cluster) -> list[Match]:
        present = ((key, shown) for key in keys if (shown := views.view(cluster, key)))
        return [Match(shown, allowed_actions(cluster, request.grant, key, None)) for key, shown in present]

    after = f"{keys[-1].namespace}/{keys[-1].name}" if len(found) > len(keys) else None
    return Matches(await control.preview(keys, look), after)


async def _find(request: Request, kind: Kind, scope: str | None, query: SearchQuery) -> list[Key]:
    """One more than is wanted, which tells whether there is a next page."""
    control, prefix, limit = request.control, query.prefix.lower(), query.limit + 1
    namespace, _, name = query.after.partition("/")
    after = Key(kind, namespace, name)
    await control.committed()
    if query.only in (None, "failed"):
        start = after if query.after else None
        return await control.store.search(kind, scope, start, limit, prefix=prefix, failed=query.only == "failed")
    cluster = control.cluster
    stands_so = _is_active if query.only == "active" else _is_waiting
    named = (key for key in cluster.objects if key.kind is kind and key > after and key.name.startswith(prefix))
    return nsmallest(limit, (key for key in named if scope in (None, key.namespace) and stands_so(cluster, key)))


def _is_active(cluster: Cluster, key: Key) -> bool:
    return bool(cluster.live(cluster.objects[key]))


def _is_waiting(cluster: Cluster, key: Key) -> bool:
    return cluster.pending.of(key) is not None or key in cluster.pending.on_dependencies
