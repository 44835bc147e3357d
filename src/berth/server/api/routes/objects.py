"""Reading objects: one, a page of them, or their changes as they come."""

from itertools import dropwhile, islice
from typing import Annotated

from msgspec import Meta, Struct, field

from berth.core.state.cluster import Cluster
from berth.core.status import views
from berth.core.status.explain import explain
from berth.model.api.status import Description, Explanation, Object
from berth.model.errors import Invalid, NotFound
from berth.model.names import Key, Kind
from berth.server.api.table import Count, Query, Request, Stream, route
from berth.server.control import Control
from berth.server.operations.watch import Watch

EVENTS_DESCRIBED = 20


class Selection(Query, frozen=True, kw_only=True):
    selector: str = ""

    def labels(self) -> dict[str, str]:
        terms = [term.partition("=") for term in self.selector.split(",") if term]
        if wrong := [label for label, equals, _ in terms if not equals or label.endswith("!")]:
            raise Invalid(f'"{wrong[0][:80]}" is not a selector. Write label=value, and commas between several.')
        return {label.strip(): value.lstrip("=").strip() for label, _, value in terms}


class ListQuery(Selection, frozen=True, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 500
    after: str = field(default="", name="continue")


class WatchQuery(Selection, frozen=True, kw_only=True):
    name: str | None = None
    revision: Count | None = None


class Page(Struct):
    items: list[Object]
    revision: int
    after: str | None = field(name="continue")


def require_view(cluster: Cluster, key: Key) -> Object:
    if (shown := views.view(cluster, key)) is None:
        raise NotFound(f"{key} does not exist.")
    return shown


async def get_object(control: Control, key: Key) -> Object:
    return await control.preview([key], lambda cluster: require_view(cluster, key))


@route("GET", "/v1/watch/{kind}")
async def watch(request: Request, query: WatchQuery) -> Stream:
    """Objects as they change, one to a line, from a list's revision on."""
    kind, control, labels = request.kind, request.control, query.labels()
    scope = query.scope if kind.namespaced else None
    request.grant.require_read(kind, scope)

    def concerns(key: Key) -> bool:
        return key.kind is kind and scope in (None, key.namespace) and (query.name or key.name).lower() == key.name

    revision = control.feed.revision if query.revision is None else query.revision
    return Stream(Watch(control, request.grant, kind, concerns, labels).lines(revision))


@route("GET", "/v1/{kind}")
async def list_objects(request: Request, query: ListQuery) -> Page:
    """A page of objects. Follow `continue` until it is null; with a selector, a page may be empty."""
    kind, control, labels = request.kind, request.control, query.labels()
    scope = query.scope if kind.namespaced else None
    request.grant.require_read(kind, scope)
    namespace, _, name = query.after.partition("/")
    after, revision = Key(kind, namespace, name) if query.after else None, control.feed.revision
    if kind.derived:
        shown, last = _derived_page(control.cluster, kind, after, query.limit)
    else:
        await control.committed()
        records, last = await control.page(kind, scope, after, query.limit)
        control.settle()
        cluster = control.cluster
        shown = [views.view_record(cluster, record) for record in records if not control.has_removed(record)]
    await control.committed()
    items = [request.grant.screen(each) for each in shown if labels.items() <= each.metadata.labels.items()]
    return Page(items, revision, f"{last.namespace}/{last.name}" if last else None)


def _derived_page(cluster: Cluster, kind: Kind, after: Key | None, limit: int) -> tuple[list[Object], Key | None]:
    policy = views.derived(cluster, kind)
    remaining = dropwhile(lambda key: after and policy.rank(key) <= policy.rank(after), policy.keys(cluster))
    keys = list(islice(remaining, limit))
    return [require_view(cluster, key) for key in keys], keys[-1] if len(keys) == limit else None


@route("GET", "/v1/{kind}/{name}")
async def get(request: Request, query: Query) -> Object:
    """One object, with its status."""
    return request.grant.screen(await get_object(request.control, request.key(query)))


@route("GET", "/v1/{kind}/{name}/describe")
async def describe(request: Request, query: Query) -> Description:
    """An object with its past attempts and latest events."""
    key, control = request.key(query), request.control
    shown, history = await control.preview(
        [key], lambda cluster: (require_view(cluster, key), views.history(cluster, cluster.objects.get(key)))
    )
    events = await control.store.events(None, EVENTS_DESCRIBED, [key.namespace], key.kind, key.name)
    born = shown.metadata.created_at
    own = [each for each in events if born and each.time >= born]
    return Description(object=request.grant.screen(shown), history=history, events=own)


@route("GET", "/v1/{kind}/{name}/why")
async def why(request: Request, query: Query) -> Explanation:
    """Why an object is in its state, and what can be done."""
    key = request.key(query)
    return await request.control.preview(
        [key], lambda cluster: explain(cluster, require_view(cluster, key), cluster.objects.get(key))
    )
