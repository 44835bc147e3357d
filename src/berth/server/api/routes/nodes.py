"""Taking a node out of service, and putting it back."""

from berth.core.events import CordonAsked, DrainAsked
from berth.core.nodes.maintenance import left_to_drain
from berth.model.api.access import Role
from berth.model.api.status import Object
from berth.model.errors import TimedOut
from berth.model.names import Key, Kind
from berth.model.quantities import show_seconds
from berth.server.api.routes.objects import get_object
from berth.server.api.table import Query, Request, Seconds, route
from berth.server.feed import rung
from berth.system.clock import uptime


class DrainQuery(Query, frozen=True, kw_only=True):
    timeout: Seconds = 600


def _node(request: Request, query: Query) -> Key:
    key = request.key(query, Kind.NODE)
    request.grant.require_write(key)
    return key


@route("POST", "/v1/nodes/{name}/cordon", Role.ADMIN)
async def cordon(request: Request, query: Query) -> Object:
    """Place no new work on a node."""
    await request.control.submit(CordonAsked(key := _node(request, query), True, by=request.grant.who))
    return await get_object(request.control, key)


@route("POST", "/v1/nodes/{name}/uncordon", Role.ADMIN)
async def uncordon(request: Request, query: Query) -> Object:
    """Let a node take work again."""
    await request.control.submit(CordonAsked(key := _node(request, query), False, by=request.grant.who))
    return await get_object(request.control, key)


@route("POST", "/v1/nodes/{name}/drain", Role.ADMIN)
async def drain(request: Request, query: DrainQuery) -> Object:
    """Cordon a node and empty it. Replies once its tasks have left and its snapshots are on the server."""
    key, control, deadline = _node(request, query), request.control, uptime() + query.timeout
    with control.feed.bell(key) as bell:
        await control.submit(DrainAsked(key, by=request.grant.who))
        while left := await control.preview([], lambda cluster: left_to_drain(cluster, key)):
            if not await rung(bell, deadline - uptime()):
                raise TimedOut(f"After {show_seconds(query.timeout)}, {key} is still draining: {left}")
    return await get_object(control, key)
