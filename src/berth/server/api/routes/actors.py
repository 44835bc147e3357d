"""An actor's life: suspend and resume, forks, named snapshots, keeping it awake, and its token."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Annotated

from msgspec import Meta, Struct

from berth.core.events import Command
from berth.core.state.cluster import Cluster
from berth.kinds.actor.commands import (
    ForkAsked,
    KeepAwakeAsked,
    NameAsked,
    ResumeAsked,
    RollBackAsked,
    SuspendAsked,
    UnnameAsked,
    require_actor,
    require_room,
    require_vacant,
)
from berth.kinds.actor.record import ActorRecord, Source
from berth.model.api.access import Role
from berth.model.api.status import Object
from berth.model.errors import BerthError, Conflict, TimedOut
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S
from berth.model.names import Key, Kind, check_name
from berth.model.quantities import show_seconds
from berth.server.api.routes.guests import renew_vigils
from berth.server.api.routes.objects import get_object
from berth.server.api.routes.waits import present_state
from berth.server.api.table import Query, Request, Seconds, route
from berth.server.feed import rung
from berth.system.clock import uptime

MAX_AWAKE_S = 30 * 86400


class PatientQuery(Query, frozen=True, kw_only=True):
    timeout: Seconds = 60


class SuspendQuery(PatientQuery, frozen=True, kw_only=True):
    durable: bool = False


class ResumeQuery(PatientQuery, frozen=True, kw_only=True):
    source: Source = Source.LATEST


class ForkQuery(PatientQuery, frozen=True, kw_only=True):
    to: str
    snapshot: str | None = None


class RollbackQuery(PatientQuery, frozen=True, kw_only=True):
    snapshot: str


class AwakeQuery(PatientQuery, frozen=True, kw_only=True):
    seconds: Annotated[float, Meta(ge=0, le=MAX_AWAKE_S)]


class ActorToken(Struct):
    token: str
    router: str | None


@route("POST", "/v1/actors/{name}/suspend", Role.EDITOR)
async def suspend(request: Request, query: SuspendQuery) -> Object:
    """Suspend an actor, and reply when its snapshot is committed and its worker is free.

    With `durable`, reply only when the server has its copy too.
    """
    key, deadline = _key(request, query), uptime() + query.timeout
    suspended = await _operate(request, SuspendAsked(key, by=request.grant.who), query.timeout)
    if not query.durable:
        return suspended

    def rollbacks(cluster: Cluster) -> int:
        return require_actor(cluster, key).rollbacks

    before = await request.control.preview([key], rollbacks)
    await _until_stored(request, key, deadline, query.timeout)
    if await request.control.preview([key], rollbacks) > before:  # Then what is stored may be an older snapshot.
        raise Conflict(f"{key} was rolled back while its snapshot was being copied. Its status says to what.")
    return await get_object(request.control, key)


@route("POST", "/v1/actors/{name}/resume", Role.EDITOR)
async def resume(request: Request, query: ResumeQuery) -> Object:
    """Wake an actor, a crashed one too, and reply when it runs."""
    return await _operate(request, ResumeAsked(_key(request, query), query.source, by=request.grant.who), query.timeout)


@route("POST", "/v1/actors/{name}/fork", Role.EDITOR)
async def fork(request: Request, query: ForkQuery) -> Object:
    """Make a new actor from one's present state, or from a named snapshot. One that is awake pauses for a moment."""
    key, control = _key(request, query), request.control
    event = ForkAsked(key, check_name(query.to), query.snapshot, by=request.grant.who)
    twin = Key.of(Kind.ACTOR, query.to, key.namespace)
    await control.preview([twin], lambda cluster: require_vacant(cluster, key, query.to))
    async with _captured(request, key, query.timeout) if query.snapshot is None else nullcontext():
        await control.submit(event)
    return await get_object(control, twin)


@route("PUT", "/v1/actors/{name}/snapshots/{snapshot}", Role.EDITOR)
async def name_snapshot(request: Request, query: PatientQuery) -> Object:
    """Keep an actor's present state under a name, in place of any that has it."""
    key, name, control = _key(request, query), check_name(request.http.match_info["snapshot"]), request.control

    def has_never_run(cluster: Cluster) -> bool:
        require_room(actor := require_actor(cluster, key), name)
        return actor.latest is None and not (cluster.live(actor) or actor.failure)

    if await control.preview([key], has_never_run):
        await _operate(request, ResumeAsked(key, by=request.grant.who), query.timeout)
    async with _captured(request, key, query.timeout):
        await control.submit(NameAsked(key, name, by=request.grant.who))
    return await get_object(control, key)


@route("DELETE", "/v1/actors/{name}/snapshots/{snapshot}", Role.EDITOR)
async def delete_snapshot(request: Request, query: Query) -> Object:
    """Let go of a named snapshot. Forks that were made from it keep it."""
    key = _key(request, query)
    await request.control.submit(UnnameAsked(key, request.http.match_info["snapshot"], by=request.grant.who))
    return await get_object(request.control, key)


@route("POST", "/v1/actors/{name}/rollback", Role.EDITOR)
async def rollback(request: Request, query: RollbackQuery) -> Object:
    """Leave an actor suspended at a named snapshot. The state that it leaves becomes its previous snapshot."""
    event = RollBackAsked(_key(request, query), query.snapshot, by=request.grant.who)
    return await _operate(request, event, query.timeout)


@route("POST", "/v1/actors/{name}/keep-awake", Role.EDITOR)
async def keep_awake(request: Request, query: AwakeQuery) -> Object:
    """Wake an actor, and have it count as busy for so many seconds from now. Zero, or a suspend, ends that."""
    key = _key(request, query)
    await request.control.submit(KeepAwakeAsked(key, query.seconds, by=request.grant.who))
    if query.seconds:
        return await _operate(request, ResumeAsked(key, by=request.grant.who), query.timeout)
    return await get_object(request.control, key)


@route("POST", "/v1/actors/{name}/token", Role.EDITOR)
async def actor_token(request: Request, query: Query) -> ActorToken:
    """The token that routers demand for this actor, and a router's address. It is the same each time."""
    key = _key(request, query)

    def look(cluster: Cluster) -> ActorToken:
        actor = require_actor(cluster, key)
        own = (cluster.nodes[attempt.node] for attempt in cluster.live(actor))
        routers = (node.record.info.router for node in (*own, *cluster.nodes.values()) if node.takes_work)
        return ActorToken(request.services.actor_tokens.token(actor.uid), next(routers, None))

    return await request.control.preview([key], look)


def _key(request: Request, query: Query) -> Key:
    key = request.key(query, Kind.ACTOR)
    request.grant.require_write(key)
    return key


async def _operate(request: Request, event: Command, timeout_s: float) -> Object:
    if not await request.control.operate(event, timeout_s):
        raise await _late(request, event.key, timeout_s)
    return await get_object(request.control, event.key)


async def _late(request: Request, key: Key, timeout_s: float) -> TimedOut:
    shown = await get_object(request.control, key)
    return TimedOut(f"After {show_seconds(timeout_s)}, {key} is still {present_state(shown)}")


async def _until_stored(request: Request, key: Key, deadline: float, timeout_s: float) -> None:
    control = request.control

    def is_stored(cluster: Cluster) -> bool:
        latest = require_actor(cluster, key).latest
        return latest is None or latest.stored

    with control.feed.bell(key) as bell:
        while not await control.preview([key], is_stored):
            if not await rung(bell, deadline - uptime()):
                raise TimedOut(
                    f"After {show_seconds(timeout_s)}, the snapshot of {key} has not reached the server. "
                    "It is on its node only, which goes on trying, and whose status says what is wrong."
                )


@asynccontextmanager
async def _captured(request: Request, key: Key, timeout_s: float) -> AsyncIterator[None]:
    """Enter when the server has a snapshot that is no older than this request."""
    control, deadline = request.control, uptime() + timeout_s

    def is_awake(cluster: Cluster) -> bool:
        actor = require_actor(cluster, key)
        return bool(cluster.live(actor)) or any(each.recoverable for each in cluster.attempts_of(actor))

    renewal = None
    if await control.preview([key], is_awake):
        event = SuspendAsked(key, briefly=True, by=request.grant.who)
        suspend = asyncio.create_task(control.operate(event, max(timeout_s, 2 * CHECKPOINT_TIMEOUT_S)))
        renewal = request.services.tunnels.renew_vigils(_renew_after(suspend, request, key))
        await asyncio.wait([suspend], timeout=timeout_s)
        if not (suspend.done() and suspend.result()):
            raise await _late(request, key, timeout_s)
    await _until_stored(request, key, deadline, timeout_s)
    yield
    if renewal:
        await asyncio.wait([renewal])


async def _renew_after(suspend: Awaitable[bool], request: Request, key: Key) -> None:
    """A checkpoint cuts the calls by which commands keep an actor awake, and may do so even if it fails."""

    def is_wanted(cluster: Cluster) -> bool:
        actor = cluster.objects.get(key)
        return isinstance(actor, ActorRecord) and not actor.suspend_asked and bool(actor.wake or cluster.live(actor))

    with suppress(BerthError):
        await suspend
    with suppress(BerthError):
        if await request.control.preview([key], is_wanted):  # Or this would undo a suspend that came meanwhile.
            await renew_vigils(request, key)
