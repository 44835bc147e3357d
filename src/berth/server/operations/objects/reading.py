"""Reading objects: one, a page of them, or those that a search finds."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from heapq import nsmallest
from itertools import dropwhile, islice
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from berth.core.policy.base import policy_for
from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.core.status import views
from berth.core.status.explain import explain
from berth.core.status.redaction import redact_event
from berth.model.api.access import Role
from berth.model.api.status import Action, Description, Explanation, Object, View
from berth.model.errors import Forbidden, Invalid, NotFound
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.server.auth.grants import Grant
from berth.server.control.loop import ControlLoop
from berth.server.operations.base import Context, reads, require_scope, requires
from berth.store.store import Scan

EVENTS_DESCRIBED = 20
RECORDS_AT_ONCE = 128

Filter = Literal["active", "waiting", "failed"]
"""Those that have a live attempt, those that wait for room or a dependency, or those that were given up on."""


class Page(Struct):
    items: list[Object]
    revision: int
    cursor: str | None = field(name="continue")


def require_view(cluster: Cluster, key: Key) -> Object:
    if (shown := views.view(cluster, key)) is None:
        raise NotFound(f"{key} does not exist.")
    return shown


async def get_object(context: Context, key: Key) -> Object:
    """What an operation that has changed an object returns."""
    return await context.control.read([key], lambda cluster: require_view(cluster, key))


async def get_objects(control: ControlLoop, keys: Iterable[Key]) -> list[tuple[Key, Object | None]]:
    return await control.read(keys, lambda cluster: [(key, views.view(cluster, key)) for key in keys])


def _cursor_after(key: Key) -> str:
    return f"{key.namespace}/{key.name}"


def _parse_cursor(kind: Kind, cursor: str) -> Key | None:
    namespace, _, name = cursor.partition("/")
    return Key(kind, namespace, name) if cursor else None


def parse_selector(selector: str) -> dict[str, str]:
    terms = [term.partition("=") for term in selector.split(",") if term]
    if wrong := [label for label, equals, _ in terms if not equals or label.endswith("!")]:
        raise Invalid(f'"{wrong[0][:80]}" is not a selector. Write label=value, and commas between several.')
    return {label.strip(): value.lstrip("=").strip() for label, _, value in terms}


@requires(Role.VIEWER)
async def list_objects(
    context: Context,
    grant: Grant,
    kind: Kind,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    selector: str = "",
    limit: Annotated[int, Meta(ge=1, le=1000)] = 500,
    cursor: str = "",
) -> Page:
    """A page of objects. Follow `continue` until it is null; with a selector, a page may be empty."""
    control, labels, scope = context.control, parse_selector(selector), require_scope(grant, namespace, kind)
    after, revision = _parse_cursor(kind, cursor), control.feed.revision
    if kind.derived:
        shown, last = _derived_page(control.cluster, kind, after, limit)
    else:
        await control.committed()
        records, last = await control.page(kind, scope, after, limit)
        control.settle()
        cluster = control.cluster
        shown = [views.view_record(cluster, record) for record in records if not control.has_removed(record)]
    await control.committed()
    items = [grant.redact(each) for each in shown if labels.items() <= each.metadata.labels.items()]
    return Page(items, revision, _cursor_after(last) if last else None)


async def scan(
    context: Context, grant: Grant, wanted: Scan, after: str | None = None
) -> AsyncGenerator[list[Stored], None]:
    """The records that match, a few at a time, as they stand when each lot is given. It takes what a list takes."""
    grant.require(Role.VIEWER)
    grant.require_read(wanted.kind, wanted.namespace)
    await context.control.committed()
    while True:
        keys, after = await context.control.store.scan(wanted, after, RECORDS_AT_ONCE)
        records = {record.key: record for record in await context.control.fetch(keys)}
        yield [records[key] for key in keys if key in records]
        if after is None:
            return


def _derived_page(cluster: Cluster, kind: Kind, after: Key | None, limit: int) -> tuple[list[Object], Key | None]:
    policy = views.derived(cluster, kind)
    remaining = dropwhile(lambda key: after and policy.rank(key) <= policy.rank(after), policy.keys(cluster))
    keys = list(islice(remaining, limit))
    return [require_view(cluster, key) for key in keys], keys[-1] if len(keys) == limit else None


@reads()
async def get(context: Context, grant: Grant, key: Key) -> Object:
    """One object, with its status."""
    return grant.redact(await get_object(context, key))


@reads()
async def describe(context: Context, grant: Grant, key: Key) -> Description:
    """An object with its past attempts and latest events."""
    control = context.control
    shown, history = await control.read(
        [key], lambda cluster: (require_view(cluster, key), views.history(cluster, cluster.objects.get(key)))
    )
    events = await control.store.events(None, EVENTS_DESCRIBED, [key.namespace], key.kind, key.name)
    created_at = shown.metadata.created_at
    own = [redact_event(each, grant.namespace) for each in events if created_at and each.time >= created_at]
    return Description(object=grant.redact(shown), history=history, events=own)


@reads()
async def why(context: Context, grant: Grant, key: Key) -> Explanation:
    """Why an object is in its state, and what can be done."""

    def read(cluster: Cluster) -> Explanation:
        warnings = context.disks.warnings(cluster, context.own_node)
        shown = grant.redact(require_view(cluster, key))
        return explain(cluster, shown, cluster.objects.get(key), warnings, grant.namespace)

    return await context.control.read([key], read)


class Actions(View, kw_only=True):
    items: list[Action]


@reads()
async def actions(context: Context, grant: Grant, key: Key) -> Actions:
    """What this token may do to an object."""

    def read(cluster: Cluster) -> Actions:
        require_view(cluster, key)
        return Actions(items=_allowed_actions(cluster, grant, key, context.own_node))

    return await context.control.read([key], read)


def _allowed_actions(cluster: Cluster, grant: Grant, key: Key, own_node: str | None) -> list[Action]:
    """Whatever state the object is in, by asking the grant what those operations will ask. It must be in memory."""
    offered, allowed = policy_for(cluster, key.kind).actions, []
    with suppress(Forbidden):
        grant.require_write(key)
        allowed = [Action.DELETE]
        # The others may apply the spec again, which takes every power over the host that it uses.
        if record := cluster.objects.get(key):
            grant.require_powers(record.manifest)
        allowed = list(offered)
    is_own_node = key == (Kind.NODE, "", own_node)
    return [action for action in offered if action in allowed and not (action is Action.DELETE and is_own_node)]


class Match(Struct):
    object: Object
    actions: list[Action]
    """What this token may do to it."""


class Matches(Struct):
    items: list[Match]
    cursor: str | None = field(name="continue")


@requires(Role.VIEWER)
async def search(
    context: Context,
    grant: Grant,
    kind: Kind,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    prefix: Annotated[str, Meta(pattern="^[A-Za-z0-9_-]*$", max_length=63)] = "",
    only: Filter | None = None,
    limit: Annotated[int, Meta(ge=1, le=200)] = 50,
    cursor: Annotated[str, Meta(pattern="^[a-z0-9_/-]*$", max_length=127)] = "",
) -> Matches:
    """A page of the objects that match, by namespace and name. Follow `continue` until it is null."""
    control, scope = context.control, require_scope(grant, namespace, kind)
    if kind.derived:
        raise Invalid(f"{kind}s cannot be searched. /v1/{kind.plural} lists them.")
    after, prefix = _parse_cursor(kind, cursor), prefix.lower()
    await control.committed()
    # One more than is wanted, which tells whether there is a next page.
    if only in (None, "failed"):
        found = await control.store.search(kind, scope, after, limit + 1, prefix=prefix, failed=only == "failed")
    else:
        cluster, passes = control.cluster, _is_active if only == "active" else _is_waiting
        named = (key for key in cluster.objects if key.kind is kind and key.name.startswith(prefix))
        remaining = (key for key in named if scope in (None, key.namespace) and (after is None or key > after))
        found = nsmallest(limit + 1, (key for key in remaining if passes(cluster, key)))
    keys = found[:limit]

    def read(cluster: Cluster) -> list[Match]:
        present = ((key, shown) for key in keys if (shown := views.view(cluster, key)))
        return [Match(grant.redact(shown), _allowed_actions(cluster, grant, key, None)) for key, shown in present]

    return Matches(await control.read(keys, read), _cursor_after(keys[-1]) if len(found) > len(keys) else None)


def _is_active(cluster: Cluster, key: Key) -> bool:
    return bool(cluster.live(cluster.objects[key]))


def _is_waiting(cluster: Cluster, key: Key) -> bool:
    return cluster.pending.of(key) is not None or key in cluster.pending.on_dependencies
