"""Lists of sandboxes. An id begins with the time of its creation, so the store's order of names is E2B's of starts."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from berth.model.errors import Invalid
from berth.model.names import Kind
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import sandbox
from berth.server.e2b.control import manifests, replies
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.sandbox import Sandbox, present
from berth.server.e2b.wire import read_query
from berth.server.operations.base import Context
from berth.server.operations.objects.reading import scan
from berth.store.store import Scan
from berth.system.clock import first_id_at

MAX_PAGE = 100
MAX_FILTERS = 32
CLOCK_SLACK_S = 60
"""Between the time in an id and that in its record."""

_PAUSED = '"pause":{"at":'
"""In a stored record. No user's text can match, since JSON escapes its quotes."""


class PageQuery(Struct, kw_only=True, rename="camel"):
    limit: Annotated[int, Meta(ge=1)] = MAX_PAGE
    next_token: Annotated[str, Meta(pattern=r"^[a-z0-9_-]{1,63}\Z")] | None = None


class _Query(PageQuery, kw_only=True):
    metadata: str = ""
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    template: Annotated[str, Meta(max_length=200)] | None = None
    order: Literal["asc", "desc"] = "desc"


async def list_sandboxes(context: Context, grant: Grant, http: web.Request) -> web.Response:
    def shown(box: Sandbox) -> replies.Listed | None:
        it = replies.listed(box)
        is_recent = query.started_after is None or it.started_at >= query.started_after
        is_wanted = it.state in states and metadata.items() <= it.metadata.items() and template in (None, it.template)
        return it if is_recent and is_wanted else None

    query, states = read_query(http, _Query), _states(http)
    metadata, template = _metadata(query.metadata), query.template and manifests.plain_name(query.template)
    found = sandboxes(
        context,
        grant,
        after=query.next_token,
        since=at.timestamp() - context.control.cluster.clock_offset_s if (at := query.started_after) else None,
        newest_first=query.order == "desc",
        containing=[*map(_as_stored, metadata.items()), *([_quoted(template)] if template else [])],
        lacking=[] if "paused" in states else [_PAUSED],
    )
    return await page(context, found, shown, query.limit)


async def page(
    context: Context, found: AsyncGenerator[Sandbox, None], shown: Callable[[Sandbox], object | None], limit: int
) -> web.Response:
    """It announces another page only if that has something in it."""
    items, last, following = list[object](), "", {}
    async with aclosing(found):
        async for box in found:
            if (item := shown(box)) is None:
                continue
            if len(items) >= min(limit, MAX_PAGE):
                following["X-Next-Token"] = last
                break
            items.append(item)
            last = box.id
    await context.control.committed()
    (response := json_response(items)).headers.update(following)
    return response


def sandboxes(
    context: Context,
    grant: Grant,
    *,
    after: str | None = None,
    since: float | None = None,
    newest_first: bool = True,
    containing: Sequence[str] = (),
    lacking: Sequence[str] = (),
) -> AsyncGenerator[Sandbox, None]:
    """At least those that were created since then, and have and lack these texts in their stored records."""
    lowest = first_id_at(since - CLOCK_SLACK_S).lower() if since else ""
    search = Scan(Kind.ACTOR, namespace_of(grant), lowest, None, newest_first, tuple(containing), tuple(lacking))
    return labelled(context, grant, search, after, sandbox.LABEL)


async def labelled(
    context: Context, grant: Grant, search: Scan, after: str | None, label: str
) -> AsyncGenerator[Sandbox, None]:
    search = search._replace(containing=(*search.containing, f'"{label}":'))
    async with aclosing(scan(context, grant, search, after)) as batches:
        async for records in batches:
            for box in list(filter(None, (present(context, grant, record, label) for record in records))):
                yield box


def _states(http: web.Request) -> set[str]:
    known = {"running", "paused"}
    states = {word for words in http.query.getall("state", []) for word in words.split(",") if word}
    if not states <= known:
        raise Invalid('A state is "running" or "paused".')
    return states or known


def _metadata(text: str) -> dict[str, str]:
    """It is a query within the query, whose names and values clients have quoted once more."""
    try:
        pairs = parse_qsl(text, keep_blank_values=True, strict_parsing=bool(text), max_num_fields=MAX_FILTERS)
    except ValueError:
        raise Invalid(f"The filter on metadata is not a query of at most {MAX_FILTERS} names and values.") from None
    return {unquote(name): unquote(value) for name, value in pairs}


def _as_stored(pair: tuple[str, str]) -> str:
    """It is JSON within the JSON of a record."""
    return _quoted(":".join(map(_quoted, pair)))[1:-1]


def _quoted(text: str) -> str:
    return msgspec.json.encode(text.encode(errors="replace").decode()).decode()
