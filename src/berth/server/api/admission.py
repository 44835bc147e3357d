"""Letting a call in: it waits for its namespace's turn, and holds one of that namespace's share of the connections."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from contextvars import ContextVar
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from berth.server import turns
from berth.server.api.connections import Connection
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context

_has_token: ContextVar[bool] = ContextVar("has_token", default=False)


def metering(shares: turns.Turns) -> Middleware:
    """Around every request, whatever its protocol. aiohttp gives each a task, and so a context, of its own."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        with connection.request() if (connection := Connection.of(request.transport)) else nullcontext():
            response = await turns.metered(handler(request))
            if not _has_token.get():
                await shares.after_anonymous(request.remote or "")
            return response

    return middleware


@asynccontextmanager
async def admitted(context: Context, grant: Grant, http: web.Request) -> AsyncIterator[None]:
    """Spans a call whose token is good. It is cut if that is revoked."""
    _has_token.set(True)
    with context.tokens.in_use(grant, partial(abort, http)):
        connection = Connection.of(http.transport)
        if grant.namespace:
            if connection:
                connection.identify(grant.namespace)
            await context.turns.begin(grant.namespace)
        with connection.busy(grant.namespace) if connection else nullcontext():
            yield


def abort(http: web.Request) -> None:
    """Losing its connection cancels a handler."""
    if http.transport:
        http.transport.abort()
