"""Streams: scaling a stage, resubmitting a worker, going back to a version, and discovery."""

from collections.abc import AsyncGenerator
from typing import Any

from msgspec.structs import asdict, replace

from berth.core.state.cluster import Cluster
from berth.kinds.stream.handlers import ResubmitAsked
from berth.kinds.stream.record import StreamRecord
from berth.kinds.stream.spec import StreamSpec, stage_named
from berth.kinds.stream.status import discovery
from berth.model.api.access import Role
from berth.model.api.status import Object
from berth.model.errors import Conflict, NotFound
from berth.model.names import Key, Kind
from berth.server.api.routes.changes import respecify
from berth.server.api.routes.objects import get_object
from berth.server.api.routes.rollouts import UndoQuery, Versions, VersionView
from berth.server.api.table import KEEP_ALIVE_S, Count, Query, Request, Stream, json_line, route
from berth.server.feed import rung


class StageQuery(Query, frozen=True, kw_only=True):
    stage: str | None = None
    """It may be left out if there is only one."""


class ScaleStageQuery(StageQuery, frozen=True, kw_only=True):
    workers: Count


class ResubmitQuery(StageQuery, frozen=True, kw_only=True):
    index: Count


class DiscoveryQuery(Query, frozen=True, kw_only=True):
    watch: bool = False


@route("POST", "/v1/streams/{name}/scale", Role.EDITOR)
async def scale_stage(request: Request, query: ScaleStageQuery) -> Object:
    """Change the number of a stage's workers. The highest indexes come and go, and the others run on."""
    key = request.key(query, Kind.STREAM)

    def resized(cluster: Cluster) -> dict[str, Any]:
        stream = cluster.require(StreamRecord, key)
        spec = stream.manifest.spec
        chosen = stage_named(key, spec, query.stage)
        size = stream.runs[-1].sizes.get(chosen.name) if stream.runs else None
        if chosen.autoscale and chosen.workers == query.workers and size not in (None, query.workers):
            raise Conflict(
                f'Stage "{chosen.name}" already has `workers: {chosen.workers}`, and autoscaling has taken it to '
                f"{size}. Name another number, or change the bounds in `autoscale`."
            )
        return {
            "stages": tuple(replace(each, workers=query.workers) if each is chosen else each for each in spec.stages)
        }

    return await respecify(request, key, resized)


@route("POST", "/v1/streams/{name}/resubmit", Role.EDITOR)
async def resubmit(request: Request, query: ResubmitQuery) -> Object:
    """Replace one worker with a new attempt. It spends no budget."""
    key = request.key(query, Kind.STREAM)
    request.grant.require_write(key)
    await request.control.submit(ResubmitAsked(key, query.stage, query.index, by=request.grant.who))
    return await get_object(request.control, key)


@route("POST", "/v1/streams/{name}/undo", Role.EDITOR)
async def undo_stream(request: Request, query: UndoQuery) -> Object:
    """Go back to a generation's spec, by default the last that worked."""
    key = request.key(query, Kind.STREAM)
    return await respecify(request, key, lambda cluster: asdict(_earlier_spec(cluster, key, query.generation)))


@route("GET", "/v1/streams/{name}/versions")
async def stream_versions(request: Request, query: Query) -> Versions:
    """The versions that `undo` can go back to, and last the current one."""
    key = request.key(query, Kind.STREAM)
    kept = await request.control.preview([key], lambda cluster: list(cluster.require(StreamRecord, key).revisions))
    return Versions(
        [
            VersionView(
                generation=each.generation,
                created_at=request.control.cluster.moment(each.created_at),
                current=each is kept[-1],
                proven=each.proven,
                spec=each.spec,
            )
            for each in kept
        ]
    )


@route("GET", "/v1/streams/{name}/workers")
async def discover(request: Request, query: DiscoveryQuery) -> Stream:
    """Each stage's started workers, on one line; with `watch`, on another at each change."""
    key, control = request.key(query, Kind.STREAM), request.control

    async def lines() -> AsyncGenerator[bytes, None]:
        sent = b""
        with control.feed.bell(key) as bell:
            while True:
                try:
                    view = await control.preview(
                        [key], lambda cluster: discovery(cluster, cluster.require(StreamRecord, key))
                    )
                except NotFound:
                    if sent:
                        return
                    raise
                line = json_line(view)
                yield b"\n" if line == sent else line
                if not query.watch:
                    return
                sent = line
                await rung(bell, KEEP_ALIVE_S)

    return Stream(lines())


def _earlier_spec(cluster: Cluster, key: Key, generation: int | None) -> StreamSpec:
    stream = cluster.require(StreamRecord, key)
    if generation is None:
        others = stream.revisions[:-1]
        if not (found := [each for each in others if each.proven] or others):
            raise Conflict(f"{stream.key} has had no other spec. A changed Config or Secret is undone by applying it.")
    elif not (found := [each for each in stream.revisions if each.generation == generation]):
        raise NotFound(f"{stream.key} keeps no generation {generation}. `berth rollout history` lists those it does.")
    return found[-1].spec
