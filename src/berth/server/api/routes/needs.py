"""What a supplier of nodes asks."""

from berth.core.scheduling.needs import needs
from berth.model.api.needs import Needs
from berth.server.api.table import Request, route


@route("GET", "/v1/needs")
async def get_needs(request: Request) -> Needs:
    """The waiting work that lacks only nodes, and the room on each node."""
    request.grant.require_namespace(None)
    return await request.control.preview([], needs)
