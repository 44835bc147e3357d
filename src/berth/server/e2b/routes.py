"""The tables of E2B's routes. `route` says what each sort of line demands of a caller."""

from functools import partial

from aiohttp import web

from berth.net.e2b import API_PATH, SANDBOX_PATH
from berth.server.e2b import network
from berth.server.e2b.control import lifecycle
from berth.server.e2b.envd import routes as envd
from berth.server.e2b.envd import signatures
from berth.server.e2b.interpreter import contexts, execute
from berth.server.e2b.route import InSandbox, Route, SelfChecked, WithKey
from berth.server.e2b.wire import Refused
from berth.server.operations.base import Context

_SANDBOX = "/sandboxes/{id}"

CONTROL_PLANE: list[Route] = [
    # Sandboxes.
    WithKey("POST", "/sandboxes", lifecycle.create),
    WithKey("POST", "/v2/sandboxes", lifecycle.create),
    WithKey("POST", _SANDBOX + "/connect", lifecycle.connect),
    WithKey("POST", "/v2" + _SANDBOX + "/connect", lifecycle.connect),
    WithKey("DELETE", _SANDBOX, lifecycle.kill),
    WithKey("PUT", _SANDBOX + "/network", network.update),
    # Templates.
]

IN_SANDBOX: list[Route] = [
    InSandbox("GET", "/health", lifecycle.health),
    *envd.ROUTES,
    # The interpreter.
    InSandbox("POST", "/execute", execute.execute),
    InSandbox("GET", "/contexts", contexts.listing, by_traffic_token=True),
    InSandbox("POST", "/contexts", contexts.create, by_traffic_token=True),
    InSandbox("POST", "/contexts/{id}/restart", contexts.restart, by_traffic_token=True),
    InSandbox("DELETE", "/contexts/{id}", contexts.remove, by_traffic_token=True),
]


def mount(application: web.Application, context: Context) -> None:
    unknown = SelfChecked("*", "/{rest:.*}", _refuse)
    # Clients build a signed URL on the origin alone.
    tables = {API_PATH: [*CONTROL_PLANE, unknown], SANDBOX_PATH: [*IN_SANDBOX, unknown], "": signatures.routes()}
    application.on_response_prepare.append(signatures.allow_any_origin)
    for prefix, routes in tables.items():
        for route in routes:
            application.router.add_route(route.method, prefix + route.path, partial(route.serve, context))


async def _refuse(context: Context, http: web.Request) -> web.Response:
    # Not 404, which clients take to be about a sandbox or a file.
    raise Refused(501, f"Berth does not serve {http.method} /{http.match_info['rest'][:80]} of E2B's protocol.")
