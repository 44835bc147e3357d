"""The API's real routes on loopback, in front of whatever stands in for the rest of the server."""

from contextlib import asynccontextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from berth.model.api.access import Role
from berth.server.api.responses import errors_as_json
from berth.server.api.routes import ROUTES
from berth.server.auth.grants import Grant
from berth.server.turns import Turns


class Anyone:
    """Takes a token for a node's name, and an empty one for an admin's."""

    def authenticate(self, node):
        return Grant(id="t", digest="", role=Role.AGENT if node else Role.ADMIN, created_at=0, node=node)

    def in_use(self, _grant, _abort):
        return nullcontext()


@web.middleware
async def _as_bearer(request, handler):
    """So that a test need send no `Authorization` header, or only a node's name in it."""
    headers = {**request.headers, "Authorization": f"Bearer {request.headers.get('Authorization', '')}"}
    return await handler(request.clone(headers=headers))


@asynccontextmanager
async def served(**parts):
    """`parts` are those of the server's context that the test's requests use."""
    application = web.Application(middlewares=[errors_as_json, _as_bearer])
    context = SimpleNamespace(tokens=Anyone(), turns=Turns(), **parts)
    for route in ROUTES:
        application.router.add_route(route.method, route.path, partial(route.serve, context))
    async with TestServer(application) as server, aiohttp.ClientSession(server.make_url("/")) as session:
        yield session
