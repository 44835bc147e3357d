"""Scaling, rolling back and suspending services, streams, jobs and queues. Most are an apply of a changed spec."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from berth.core.events import KindRequest
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.kinds.service.handlers import ServiceRestartAsked
from berth.kinds.service.record import ServiceRecord
from berth.kinds.service.spec import runs_alike
from berth.kinds.stream.handlers import ResubmitAsked, StreamRestartAsked
from berth.kinds.stream.record import StreamRecord
from berth.kinds.stream.spec import stage_named
from berth.kinds.stream.status import discovery
from berth.model.api.access import Role
from berth.model.api.status import Object, View
from berth.model.api.streams import Discovery
from berth.model.errors import Conflict, NotFound
from berth.model.guards import subscriber_of
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.control.feed import wait_and_clear
from berth.server.operations.base import HEARTBEAT_S, Batches, Context, Count, reads, writes
from berth.server.operations.objects.changes import respecify
from berth.server.operations.objects.reading import get_object


class VersionView(View, kw_only=True):
    generation: int
    created_at: datetime
    current: bool
    proven: bool
    spec: Any
    """A Service's or a Stream's."""


class RouterToken(Struct):
    token: str


class Versions(Struct):
    items: list[VersionView]


@writes(Kind.SERVICE)
async def scale(context: Context, grant: Grant, key: Key, *, replicas: Annotated[int, Meta(ge=0)]) -> Object:
    """Change the number of replicas. Those that stay are not restarted."""
    return await respecify(context, grant, key, lambda _: {"replicas": replicas})


@writes(Kind.SERVICE)
async def undo(context: Context, grant: Grant, key: Key, *, generation: Count | None = None) -> Object:
    """Go back to a generation's spec, by default the last that worked. Its `replicas` and `access` stay."""

    def earlier(cluster: Cluster) -> dict[str, Any]:
        service = cluster.require(ServiceRecord, key)
        spec = service.manifest.spec
        others = [each for each in service.revisions if not runs_alike(each.spec, spec)]
        if generation is None and others and service.revisions[-2] not in others:
            mend = "Apply its old value again, or name a generation from `berth rollout history`."
            raise Conflict(
                f"The last change to {key} was to a Config or a Secret, or a restart, which has no undo. {mend}"
            )
        return _spec_to_restore(service, others, generation) | {"replicas": spec.replicas, "access": spec.access}

    return await respecify(context, grant, key, earlier)


@writes(Kind.SERVICE)
async def restart_service(context: Context, grant: Grant, key: Key) -> Object:
    """Replace every replica, as an update would. One that has failed is tried again."""
    return await _restart(context, grant, ServiceRestartAsked(key, by=grant.who))


@reads(Kind.SERVICE)
async def versions(context: Context, grant: Grant, key: Key) -> Versions:
    """The versions that `undo` can go back to, and last the current one."""

    def read(cluster: Cluster) -> Versions:
        service = cluster.require(ServiceRecord, key)
        return _versions(cluster, service, service.version)

    return await context.control.read([key], read)


@writes(Kind.SERVICE)
async def service_token(context: Context, grant: Grant, key: Key) -> RouterToken:
    """The token that routers take for this service. It is the same each time."""
    uid = await context.control.read([key], lambda cluster: cluster.require(ServiceRecord, key).uid)
    return RouterToken(context.actor_tokens.token(uid))


@reads(Kind.STREAM)
async def stream_token(context: Context, grant: Grant, key: Key, *, subscribe: bool = False) -> RouterToken:
    """The token that routers take for this stream. With `subscribe` it is good only for that; without, for editors."""
    if not subscribe:
        grant.require_write(key)
    uid = await context.control.read([key], lambda cluster: cluster.require(StreamRecord, key).uid)
    return RouterToken(context.actor_tokens.token(subscriber_of(uid) if subscribe else uid))


@writes(Kind.STREAM)
async def scale_stage(context: Context, grant: Grant, key: Key, *, stage: str | None = None, workers: Count) -> Object:
    """Change the number of a stage's workers. The highest indexes come and go, and the others run on."""

    def resized(cluster: Cluster) -> dict[str, Any]:
        stream = cluster.require(StreamRecord, key)
        spec = stream.manifest.spec
        chosen = stage_named(key, spec, stage)
        size = stream.runs[-1].sizes.get(chosen.name) if stream.runs else None
        if chosen.autoscale and chosen.workers == workers and size not in (None, workers):
            raise Conflict(
                f'Stage "{chosen.name}" already has `workers: {chosen.workers}`, and autoscaling has taken it to '
                f"{size}. Name another number, or change the bounds in `autoscale`."
            )
        return {"stages": tuple(replace(each, workers=workers) if each is chosen else each for each in spec.stages)}

    return await respecify(context, grant, key, resized)


@writes(Kind.STREAM)
async def resubmit(context: Context, grant: Grant, key: Key, *, stage: str | None = None, index: Count) -> Object:
    """Replace one worker with a new attempt. It spends no budget."""
    await context.control.submit(ResubmitAsked(key, stage, index, by=grant.who))
    return await get_object(context, key)


@writes(Kind.STREAM)
async def restart_stream(context: Context, grant: Grant, key: Key) -> Object:
    """Replace every worker, as an update would. One that has failed or ended runs again."""
    return await _restart(context, grant, StreamRestartAsked(key, by=grant.who))


@writes(Kind.STREAM)
async def undo_stream(context: Context, grant: Grant, key: Key, *, generation: Count | None = None) -> Object:
    """Go back to a generation's spec, by default the last that worked. Its `access` stays."""

    def earlier(cluster: Cluster) -> dict[str, Any]:
        stream = cluster.require(StreamRecord, key)
        return _spec_to_restore(stream, stream.revisions[:-1], generation) | {"access": stream.manifest.spec.access}

    return await respecify(context, grant, key, earlier)


@reads(Kind.STREAM)
async def stream_versions(context: Context, grant: Grant, key: Key) -> Versions:
    """The versions that `undo` can go back to, and last the current one."""
    return await context.control.read([key], lambda cluster: _versions(cluster, cluster.require(StreamRecord, key)))


@reads(Kind.STREAM)
async def discover(context: Context, grant: Grant, key: Key, *, watch: bool = False) -> Batches[Discovery]:
    """Each stage's started workers; with `watch`, again at each change, until the stream is deleted."""
    control, sent = context.control, None
    with control.feed.subscribe(key) as changed:
        while True:
            try:
                view = await control.read([key], lambda cluster: discovery(cluster, cluster.require(StreamRecord, key)))
            except NotFound:
                if sent:
                    return
                raise
            yield None if view == sent else [view]
            if not watch:
                return
            sent = view
            await wait_and_clear(changed, HEARTBEAT_S)


@writes(Kind.JOB)
async def suspend_job(context: Context, grant: Grant, key: Key) -> Object:
    """Stop a job's members, or checkpoint them, and keep it out of line."""
    return await respecify(context, grant, key, lambda _: {"suspend": True})


@writes(Kind.JOB)
async def resume_job(context: Context, grant: Grant, key: Key) -> Object:
    """Put a suspended job back in line."""
    return await respecify(context, grant, key, lambda _: {"suspend": False})


@reads(Kind.QUEUE, Role.ADMIN)
async def stop_queue(context: Context, grant: Grant, key: Key, *, stop: Literal["none", "hold", "drain"]) -> Object:
    """Admit nothing (`hold`), also evict what runs (`drain`), or go on (`none`)."""
    return await respecify(context, grant, key, lambda _: {"stop": stop})


async def _restart(context: Context, grant: Grant, event: KindRequest) -> Object:
    """It takes what an apply takes."""

    def check(cluster: Cluster) -> None:
        if (workload := cluster.require(Workload, event.key)).deleting:
            raise Conflict(f"{event.key} is being deleted.")
        grant.require_powers(workload.manifest)

    await context.control.submit(event, check)
    return await get_object(context, event.key)


def _versions(cluster: Cluster, record: ServiceRecord | StreamRecord, current: int | None = None) -> Versions:
    """By default the last is the current one."""
    views = [
        VersionView(
            generation=each.generation,
            created_at=cluster.moment(each.created_at),
            current=each is record.revisions[-1] if current is None else each.generation == current,
            proven=each.proven,
            spec=each.spec,
        )
        for each in record.revisions
    ]
    return Versions(views)


def _spec_to_restore(record: ServiceRecord | StreamRecord, others: list[Any], generation: int | None) -> dict[str, Any]:
    """`others` are its versions that differ from the current one."""
    if generation is None:
        if not (found := [each for each in others if each.proven] or others):
            raise Conflict(f"{record.key} has had no other spec. A changed Config or Secret is undone by applying it.")
    elif not (found := [each for each in record.revisions if each.generation == generation]):
        raise NotFound(f"{record.key} keeps no generation {generation}. `berth rollout history` lists those it does.")
    return asdict(found[-1].spec)
