"""The tables of E2B's routes. `route` says what each sort of line demands of a caller."""

from functools import partial

from aiohttp import web

from berth.net.e2b import API_PATH, SANDBOX_PATH
from berth.server.e2b import network
from berth.server.e2b.control import creating, lifecycle, listing, metrics, snapshots, volume_contents, volumes
from berth.server.e2b.envd import routes as envd
from berth.server.e2b.envd import signatures
from berth.server.e2b.interpreter import contexts, execute
from berth.server.e2b.route import InSandbox, Route, SelfChecked, WithKey
from berth.server.e2b.templates import builds, catalog
from berth.server.e2b.wire import Refused
from berth.server.operations.base import Context

_SANDBOX = "/sandboxes/{id}"
_CONTENTS = "/volumecontent/{id}"

CONTROL_PLANE: list[Route] = [
    # Sandboxes. Older clients leave out `/v2`.
    WithKey("POST", "/sandboxes", creating.create),
    WithKey("POST", "/v2/sandboxes", creating.create),
    WithKey("GET", "/v2/sandboxes", listing.list_sandboxes),
    WithKey("GET", _SANDBOX, lifecycle.get),
    WithKey("DELETE", _SANDBOX, lifecycle.kill),
    WithKey("POST", _SANDBOX + "/connect", lifecycle.connect),
    WithKey("POST", "/v2" + _SANDBOX + "/connect", lifecycle.connect),
    WithKey("POST", _SANDBOX + "/timeout", lifecycle.set_timeout),
    WithKey("POST", _SANDBOX + "/pause", lifecycle.pause),
    WithKey("PUT", _SANDBOX + "/paused-retention", lifecycle.set_retention),
    WithKey("PUT", _SANDBOX + "/network", network.update),
    WithKey("GET", _SANDBOX + "/metrics", metrics.get),
    WithKey("POST", _SANDBOX + "/fork", creating.fork),
    WithKey("POST", _SANDBOX + "/snapshots", snapshots.create),
    WithKey("GET", "/snapshots", snapshots.list_snapshots),
    # Volumes.
    WithKey("POST", "/volumes", volumes.create),
    WithKey("GET", "/volumes", volumes.list_volumes),
    WithKey("GET", "/volumes/{id}", volumes.get),
    WithKey("DELETE", "/volumes/{id}", volumes.delete),
    SelfChecked("GET", _CONTENTS + "/path", volume_contents.describe),
    SelfChecked("PATCH", _CONTENTS + "/path", volume_contents.change),
    SelfChecked("DELETE", _CONTENTS + "/path", volume_contents.remove),
    SelfChecked("GET", _CONTENTS + "/dir", volume_contents.list_folder),
    SelfChecked("POST", _CONTENTS + "/dir", volume_contents.make_folder),
    SelfChecked("GET", _CONTENTS + "/file", volume_contents.read_file),
    SelfChecked("PUT", _CONTENTS + "/file", volume_contents.write_file),
    # Templates.
    WithKey("POST", "/v3/templates", builds.create),
    WithKey("GET", "/templates/{id}/files/{hash}", builds.offer_upload),
    SelfChecked("PUT", builds.UPLOAD_PATH, builds.take_upload),
    WithKey("POST", "/v2/templates/{id}/builds/{build}", builds.start),
    WithKey("GET", "/templates/{id}/builds/{build}/status", builds.status),
    WithKey("GET", "/templates", catalog.list_templates),
    WithKey("GET", "/v2/templates", catalog.list_templates),
    WithKey("GET", "/templates/aliases/{alias}", catalog.find_alias),
    WithKey("POST", "/templates/tags", catalog.assign_tags),
    WithKey("DELETE", "/templates/tags", catalog.remove_tags),
    WithKey("GET", "/templates/{id}/tags", catalog.list_tags),
    WithKey("DELETE", "/templates/{id}", catalog.delete),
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
