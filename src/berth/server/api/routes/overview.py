"""The cluster at a glance."""

from berth.server.api.table import Query, Request, route
from berth.server.dashboard.census import Overview, take_census


@route("GET", "/v1/overview")
async def overview(request: Request, query: Query) -> Overview:
    """What is failing or waiting, and why, and how many objects are in each state."""
    request.grant.require_namespace(query.scope)
    return await take_census(request.control, query.scope)
