"""Some of the API's real routes on loopback, in front of whatever stands in for the rest of the server."""

from contextlib import asynccontextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from berth.model.api.access import Role
from berth.server.api.table import ROUTES, errors_as_json
from berth.server.auth.grants import Grant


class Anyone:
    """Takes the `Authorization` header for a node's name, and its absence for an admin."""

    def check(self, node):
        return Grant(id="t", digest="", role=Role.AGENT if node else Role.ADMIN, created_at=0, node=node)

    def in_use(self, _grant, _cut):
        return nullcontext()


@asynccontextmanager
async def served(module, **services):
    application = web.Application(middlewares=[errors_as_json])
    for route in ROUTES:
        if route.handler.__module__ == module.__name__:
            handler = partial(route.serve, SimpleNamespace(tokens=Anyone(), **services))
            application.router.add_route(route.method, route.path, handler)
    async with TestServer(application) as server, aiohttp.ClientSession(server.make_url("/")) as session:
        yield session
