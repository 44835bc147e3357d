"""What Prometheus scrapes from the leader. A standby has a shorter page of its own."""

from contextlib import suppress

from aiohttp import web

from berth.model.errors import Unavailable
from berth.server.api import readiness
from berth.server.api.table import Request, route
from berth.server.metrics import levels, totals
from berth.server.metrics.page import CONTENT_TYPE, Page

METRICS_PATH = "/metrics"


@route("GET", METRICS_PATH, sends=CONTENT_TYPE)
async def metrics(request: Request) -> web.Response:
    """The metrics of this server and its cluster. They name every namespace's work, so a token for one will not do."""
    request.grant.require_namespace(None)
    services, control, page = request.services, request.control, Page()
    with suppress(Unavailable):  # A server that has lost its state still tells of itself.
        page = await control.preview([], lambda cluster: levels.of_cluster(cluster, control.peers.vitals))
    checks = readiness.of_leader(services)
    totals.of_server(page, services.disks[0], services.loop_lag, checks, leads=not control.deposed)
    totals.of_meters(page, control.meters)
    return await page.response()
