"""The three sorts of route, by what a caller must show. Each turns what its handler raises into E2B's error.

A handler that has begun a streamed response must itself deal with what is raised after that.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import KW_ONLY, dataclass

from aiohttp import web

from berth.server.api.admission import admitted
from berth.server.api.route import watch_client
from berth.server.auth.grants import Grant
from berth.server.e2b import credentials
from berth.server.e2b.credentials import Purpose
from berth.server.e2b.sandbox import Sandbox, find_running
from berth.server.e2b.wire import error_response
from berth.server.operations.base import Context

Response = Awaitable[web.StreamResponse]


@dataclass
class Route:
    method: str
    path: str

    async def serve(self, context: Context, http: web.Request) -> web.StreamResponse:
        try:
            return await self._handle(context, http)
        except Exception as error:
            return error_response(http, error)

    async def _handle(self, context: Context, http: web.Request) -> web.StreamResponse:
        raise NotImplementedError


@dataclass
class WithKey(Route):
    """On the control plane."""

    handler: Callable[[Context, Grant, web.Request], Response]

    async def _handle(self, context: Context, http: web.Request) -> web.StreamResponse:
        async with acting(context, grant := credentials.authenticate(context, http), http):
            return await self.handler(context, grant, http)


@dataclass
class InSandbox(Route):
    """Of envd or the interpreter. A sandbox that is paused or gone gives 502."""

    handler: Callable[[Context, Sandbox, web.Request], Response]
    _: KW_ONLY
    by_traffic_token: bool = False
    """Clients send no access token in this call."""

    async def _handle(self, context: Context, http: web.Request) -> web.StreamResponse:
        sandbox_id, token = http.headers.get("E2b-Sandbox-Id", ""), http.headers.get("X-Access-Token", "")
        if self.by_traffic_token and not token:
            token = http.headers.get("E2B-Traffic-Access-Token", "").partition(".")[2]
            grant = credentials.redeem(context, token, sandbox_id, Purpose.TRAFFIC)
        else:
            grant = credentials.redeem(context, token, sandbox_id)
        async with acting(context, grant, http):
            return await self.handler(context, await find_running(context, grant, sandbox_id), http)


@dataclass
class SelfChecked(Route):
    """Its handler finds the caller's grant, as in a signed URL, and then does its work inside `acting`."""

    handler: Callable[[Context, web.Request], Response]

    async def _handle(self, context: Context, http: web.Request) -> web.StreamResponse:
        return await self.handler(context, http)


@asynccontextmanager
async def acting(context: Context, grant: Grant, http: web.Request) -> AsyncIterator[None]:
    """Cuts the request if its key is revoked, or its client vanishes."""
    watching = asyncio.create_task(watch_client(http))
    try:
        async with admitted(context, grant, http):
            yield
    finally:
        watching.cancel()
