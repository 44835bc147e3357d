"""E2B's snapshots. Each is a fork that stays paused: it shares its source's pages, outlives it, and can be forked."""

import re

from aiohttp import web
from msgspec import field

from berth.model.errors import Conflict, Invalid
from berth.model.names import Kind
from berth.model.quantities import NEVER
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import sandbox
from berth.server.e2b.control import listing, manifests
from berth.server.e2b.control.listing import PageQuery
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.sandbox import START_TIMEOUT_S, Sandbox, find
from berth.server.e2b.wire import Reply, Request, read_json, read_query
from berth.server.operations.actors import lifecycle
from berth.server.operations.base import Context
from berth.store.store import Scan
from berth.system.clock import new_id

LABEL = "e2b/snapshot"

_PREFIX = "snapshot-"
_NAME = re.compile(r"[a-z0-9_-]{1,54}")
_SOURCE, _NAMED = "e2b/source", "e2b/name"
_KEPT_FOR_GOOD = {
    "deadline": None,
    "autoResume": False,
    **dict.fromkeys(("lifetime", "deleteAfterIdle", "deleteAfterPause"), NEVER),
}


class _NewSnapshot(Request):
    name: str | None = None
    memory: bool = True


class _Query(PageQuery, kw_only=True):
    source: str | None = field(default=None, name="sandboxID")
    name: str | None = None


class _Snapshot(Reply):
    id: str = field(name="snapshotID")
    names: list[str]


async def create(context: Context, grant: Grant, http: web.Request) -> web.Response:
    """One that has the name of an earlier one replaces that."""
    asked, source = await read_json(http, _NewSnapshot), await find(context, grant, http.match_info["id"])
    name = manifests.plain_name(asked.name) if asked.name else new_id().lower()
    if not _NAME.fullmatch(name):
        raise Invalid(f'{name[:80]!r} is not a snapshot\'s name. Use 1 to 54 letters, digits, "-" and "_", and no tag.')
    if manifests.find_template(context, source.key.namespace, name):
        raise Conflict(f'A template has the name "{name}". Choose another.')
    if await context.control.fetch([source.key._replace(name=_PREFIX + name)]) and not await look_for(
        context, grant, name
    ):
        raise Conflict(f'The actor "{_PREFIX}{name}" exists, and is no snapshot. Choose another name.')
    annotations = {_SOURCE: source.id} | ({_NAMED: name} if asked.name else {})
    annotations |= {each: text for each, text in source.annotations.items() if each == sandbox.ENV}
    kept = manifests.fork_of(source, _PREFIX + name, LABEL, annotations, _KEPT_FOR_GOOD)
    await lifecycle.fork_as(
        context, grant, source.key, [kept], timeout_s=START_TIMEOUT_S, paused=True, end_commands=not asked.memory
    )
    return json_response(_Snapshot(name, [name] if asked.name else []), 201)


async def list_snapshots(context: Context, grant: Grant, http: web.Request) -> web.Response:
    def shown(snapshot: Sandbox) -> _Snapshot | None:
        own = snapshot.annotations
        is_wanted = query.source in (None, own.get(_SOURCE)) and name in (None, id_of(snapshot))
        return _Snapshot(id_of(snapshot), [own[_NAMED]] if _NAMED in own else []) if is_wanted else None

    query = read_query(http, _Query)
    name = manifests.plain_name(query.name) if query.name else None
    texts = tuple(each for each in (query.source, name) if each and _NAME.fullmatch(each))
    search = Scan(Kind.ACTOR, namespace_of(grant), _PREFIX, _PREFIX + "~", descending=True, containing=texts)
    return await listing.page(
        context, listing.labelled(context, grant, search, query.next_token, LABEL), shown, query.limit
    )


async def look_for(context: Context, grant: Grant, snapshot_id: str) -> Sandbox | None:
    return await sandbox.look_for(context, grant, _PREFIX + manifests.plain_name(snapshot_id), LABEL)


def id_of(snapshot: Sandbox) -> str:
    return snapshot.id.removeprefix(_PREFIX)
