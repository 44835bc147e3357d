"""An actor's lifecycle: suspend, pause and resume, its deadline, forks, snapshots, keeping it awake, its token."""

from contextlib import nullcontext
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct

from berth.core.events import KindRequest
from berth.core.state.cluster import Cluster
from berth.core.tenants import quotas
from berth.kinds.actor import requests
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import require_actor
from berth.kinds.actor.spec import Actor
from berth.kinds.route.sites import host_of_actor
from berth.model.api.status import Object
from berth.model.errors import Conflict
from berth.model.names import Key, Kind, check_name
from berth.model.spec.fields import Port
from berth.net.e2b import wildcard_domain
from berth.server.auth.grants import Grant
from berth.server.operations.actors.capture import fresh_state, timed_out, until_copied, until_stored
from berth.server.operations.base import Context, Seconds, writes
from berth.server.operations.objects.reading import get_object
from berth.system.clock import uptime

AwakeSeconds = Annotated[float, Meta(ge=0, le=30 * 86400)]


class ActorToken(Struct):
    token: str
    router: str | None
    url: str | None = None
    """The address of the port that was asked for, if a wildcard Route gives it one."""


@writes(Kind.ACTOR)
async def suspend(
    context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 60, durable: bool = False
) -> Object:
    """Suspend an actor, and reply when its snapshot is committed and its worker is free.

    With `durable`, reply only when the server has its copy too, and those of its volumes.
    """
    deadline = uptime() + timeout_s
    suspended = await _transition(context, requests.SuspendAsked(key, by=grant.who), timeout_s)
    if not durable:
        return suspended

    def rollbacks(cluster: Cluster) -> int:
        return require_actor(cluster, key).rollbacks

    before = await context.control.read([key], rollbacks)
    await until_stored(context, key, deadline, timeout_s)
    await until_copied(context, key, deadline, timeout_s)
    if await context.control.read([key], rollbacks) > before:  # Then what is stored may be an older snapshot.
        raise Conflict(f"{key} was rolled back while its snapshot was being copied. Its status says to what.")
    return await get_object(context, key)


@writes(Kind.ACTOR)
async def pause(
    context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 60, end_commands: bool = False
) -> Object:
    """Suspend an actor so that nothing wakes it until it is resumed. With `endCommands` it keeps only its files."""
    return await _transition(context, requests.PauseAsked(key, end_commands, by=grant.who), timeout_s)


@writes(Kind.ACTOR)
async def resume(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    timeout_s: Seconds = 60,
    source: Source = Source.LATEST,
    run_for_s: Seconds | None = None,
) -> Object:
    """Wake an actor, even a paused or crashed one, and reply when it runs. `runFor` sets its deadline from then."""
    return await _transition(context, requests.ResumeAsked(key, source, run_for_s, by=grant.who), timeout_s)


@writes(Kind.ACTOR)
async def set_deadline(
    context: Context, grant: Grant, key: Key, *, seconds: Seconds, only_later: bool = False
) -> Object:
    """Move an actor's deadline to so many seconds from now. It is not woken."""
    await context.control.submit(requests.DeadlineAsked(key, seconds, only_later, by=grant.who))
    return await get_object(context, key)


@writes(Kind.ACTOR)
async def fork(
    context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 60, to: str, snapshot: str | None = None
) -> Object:
    """Make a new actor from one's present state, or from a named snapshot. One that is awake pauses for a moment."""
    control = context.control
    event = requests.ForkAsked(key, check_name(to), snapshot, by=grant.who)
    target = Key.of(Kind.ACTOR, to, key.namespace)
    await control.read([target], lambda cluster: requests.require_vacant(cluster, key, to))
    await _require_quota(context, [target])
    async with fresh_state(context, grant, key, timeout_s) if snapshot is None else nullcontext():
        await control.submit(event)
    return await get_object(context, target)


async def fork_as(
    context: Context,
    grant: Grant,
    key: Key,
    forks: list[Actor],
    *,
    timeout_s: float = 60,
    paused: bool = False,
    end_commands: bool = False,
) -> None:
    """Fork an actor several times at one instant, each with a manifest of its own. It takes what `fork` takes.

    A fork that is `paused` replaces a paused actor of its name.
    """
    grant.require_write(key)
    await _require_quota(context, [each.key for each in forks])
    async with fresh_state(context, grant, key, timeout_s):
        await _require_quota(context, [each.key for each in forks])
        for each in forks:
            event = requests.ForkAsked(key, each.metadata.name, None, each, paused, end_commands, by=grant.who)
            await context.control.submit(event)
    await context.control.committed()


async def _require_quota(context: Context, forks: list[Key]) -> None:
    """For all of them, so that no actor is suspended in vain and no request is half met."""

    def check(cluster: Cluster) -> None:
        quotas.require_actors(cluster, forks[0].namespace, sum(each not in cluster.objects for each in forks))

    if forks[0].namespace in context.control.cluster.quotas:
        await context.control.read(forks, check)


@writes(Kind.ACTOR)
async def name_snapshot(context: Context, grant: Grant, key: Key, name: str, *, timeout_s: Seconds = 60) -> Object:
    """Keep an actor's present state under a name, in place of any that has it."""
    name, control = check_name(name), context.control

    def has_never_run(cluster: Cluster) -> bool:
        requests.require_room(cluster, actor := require_actor(cluster, key), name)
        return actor.latest is None and not (cluster.live(actor) or actor.failure)

    if await control.read([key], has_never_run):
        await _transition(context, requests.ResumeAsked(key, by=grant.who), timeout_s)
    async with fresh_state(context, grant, key, timeout_s):
        await control.submit(requests.NameAsked(key, name, by=grant.who))
    return await get_object(context, key)


@writes(Kind.ACTOR)
async def delete_snapshot(context: Context, grant: Grant, key: Key, name: str) -> Object:
    """Let go of a named snapshot. Forks that were made from it keep it."""
    await context.control.submit(requests.UnnameAsked(key, name, by=grant.who))
    return await get_object(context, key)


@writes(Kind.ACTOR)
async def rollback(context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 60, snapshot: str) -> Object:
    """Leave an actor suspended at a named snapshot. The state that it leaves becomes its previous snapshot."""
    return await _transition(context, requests.RollBackAsked(key, snapshot, by=grant.who), timeout_s)


@writes(Kind.ACTOR)
async def keep_awake(
    context: Context, grant: Grant, key: Key, *, timeout_s: Seconds = 60, seconds: AwakeSeconds
) -> Object:
    """Wake an actor, and have it count as busy for so many seconds from now. Zero, or a suspend, ends that."""
    await context.control.submit(requests.KeepAwakeAsked(key, seconds, by=grant.who))
    if seconds:
        return await _transition(context, requests.ResumeAsked(key, by=grant.who), timeout_s)
    return await get_object(context, key)


@writes(Kind.ACTOR)
async def actor_token(context: Context, grant: Grant, key: Key, *, port: Port | None = None) -> ActorToken:
    """The token that routers demand for this actor, and a router's address. It is the same each time."""

    def read(cluster: Cluster) -> ActorToken:
        actor = require_actor(cluster, key)
        own = (cluster.nodes[attempt.node] for attempt in cluster.live(actor))
        routers = (node.record.info.router for node in (*own, *cluster.nodes.values()) if node.takes_work)
        router, host = next(routers, None), host_of_actor(cluster, key, port)
        url = f"https://{wildcard_domain(host, urlsplit(router).port or 443)}" if router and host else None
        return ActorToken(context.actor_tokens.token(actor.uid), router, url)

    return await context.control.read([key], read)


async def _transition(context: Context, event: KindRequest, timeout_s: float) -> Object:
    if not await context.control.submit_and_wait(event, timeout_s):
        raise await timed_out(context, event.key, timeout_s)
    return await get_object(context, event.key)
