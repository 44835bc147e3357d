"""The aiohttp application: the table of routes, the few that take no token, and how it is shut down."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Middleware

from berth.net import health
from berth.net.trust import AUTHORITY_PATH
from berth.server import dashboard
from berth.server.api import openapi
from berth.server.api.admission import metering
from berth.server.api.responses import errors_as_json, json_response, malformed
from berth.server.api.routes import ROUTES
from berth.server.operations.base import Context
from berth.server.operations.cluster.status import readiness

SHUTDOWN_GRACE_S = 0.2
"""How long a request that is under way has to finish, once the API closes."""
_SHUTDOWN_TIMEOUT_S = 5.0


def create(context: Context, *middlewares: Middleware) -> web.Application:
    async def describe_api(_: web.Request) -> web.Response:
        return json_response(openapi.document())

    async def show_authority(_: web.Request) -> web.Response:
        return web.Response(text=context.authority.certificate, content_type=openapi.PEM)

    async def checks() -> dict[str, bool]:
        return readiness(context)

    application = web.Application(middlewares=[metering(context.turns), errors_as_json, *middlewares])
    application.router.add_get(openapi.DOCUMENT_PATH, describe_api)
    application.router.add_get(AUTHORITY_PATH, show_authority)
    health.mount(application, checks)
    dashboard.mount(application, context)
    for route in ROUTES:
        application.router.add_route(route.method, route.path, partial(route.serve, context))
    return application


class _Protocol(web.RequestHandler):
    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp would log a request that is not HTTP as a fault of the server's, and quote it back as text."""
        if isinstance(exc, HttpProcessingError):
            return malformed(exc)
        return super().handle_error(request, status, exc, message)


@asynccontextmanager
async def serving(application: web.Application) -> AsyncIterator[Callable[[], asyncio.Protocol]]:
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_TIMEOUT_S)
    await runner.setup()
    assert runner.server
    try:
        options: dict[str, Any] = {"access_log": None, "auto_decompress": False}
        yield partial(_Protocol, runner.server, loop=asyncio.get_running_loop(), **options)
    finally:
        # Not left to aiohttp's own timeout, which raises if it fires just as a handler ends.
        timer = asyncio.get_running_loop().call_later(SHUTDOWN_GRACE_S, _abort_connections, runner.server)
        await runner.cleanup()
        timer.cancel()


def _abort_connections(server: web.Server) -> None:
    """That cancels their handlers."""
    for connection in server.connections:
        if connection.transport:
            connection.transport.abort()
