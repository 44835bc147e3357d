"""Suspending jobs and stopping queues. Each is an apply of the spec with one field changed."""

from typing import Literal

from berth.model.api.access import Role
from berth.model.api.status import Object
from berth.model.names import Kind
from berth.server.api.routes.changes import respecify
from berth.server.api.table import Query, Request, route


class StopQuery(Query, frozen=True, kw_only=True):
    stop: Literal["none", "hold", "drain"]


@route("POST", "/v1/jobs/{name}/suspend", Role.EDITOR)
async def suspend_job(request: Request, query: Query) -> Object:
    """Stop a job's members, or checkpoint them, and keep it out of line."""
    return await respecify(request, request.key(query, Kind.JOB), lambda _: {"suspend": True})


@route("POST", "/v1/jobs/{name}/resume", Role.EDITOR)
async def resume_job(request: Request, query: Query) -> Object:
    """Put a suspended job back in line."""
    return await respecify(request, request.key(query, Kind.JOB), lambda _: {"suspend": False})


@route("POST", "/v1/queues/{name}/stop", Role.ADMIN)
async def stop_queue(request: Request, query: StopQuery) -> Object:
    """Admit nothing (`hold`), also evict what runs (`drain`), or go on (`none`)."""
    return await respecify(request, request.key(query, Kind.QUEUE), lambda _: {"stop": query.stop})
