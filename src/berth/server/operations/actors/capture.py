"""Waiting until the server has an actor's state: its snapshot, and copies of its volumes."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial

from berth.core.state.cluster import Cluster
from berth.kinds.actor import requests, volumes
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.requests import require_actor
from berth.model.errors import BerthError, Conflict, TimedOut
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S
from berth.model.names import Key
from berth.model.quantities import show_seconds
from berth.model.timeouts import stretched
from berth.server.auth.grants import Grant
from berth.server.control.feed import POLL_INTERVAL_S, wait_and_clear
from berth.server.operations.actors.commands import renew_keep_awake
from berth.server.operations.base import Context
from berth.server.operations.objects.reading import get_object
from berth.server.operations.objects.waits import describe_state
from berth.system.cancellation import shielded
from berth.system.clock import new_id, uptime

BRIEF_HOLD_S = stretched(5.0)
"""If its volumes take longer to copy, an actor runs on meanwhile, and is held again for what has changed since."""


@asynccontextmanager
async def fresh_state(context: Context, grant: Grant, key: Key, timeout_s: float) -> AsyncIterator[None]:
    """Enter when the server has the actor's memory and volumes of one instant, no older than this request."""
    deadline, renewals = uptime() + timeout_s, list[asyncio.Task[None]]()
    has_volumes = await context.control.read([key], lambda cluster: bool(require_actor(cluster, key).working_volumes))
    for patience_s in (BRIEF_HOLD_S, timeout_s):
        async with _held(context, key, deadline) if has_volumes else nullcontext():
            renewals += await _suspend_briefly(context, grant, key, deadline, timeout_s)
            if await _until(context, key, _is_copied, min(uptime() + patience_s, deadline)):
                await until_stored(context, key, deadline, timeout_s)
                yield
                break
        await until_copied(context, key, deadline, timeout_s)
    else:
        raise _not_copied(key, timeout_s)
    if renewals:
        await asyncio.wait(renewals)


async def until_stored(context: Context, key: Key, deadline: float, timeout_s: float) -> None:
    def is_stored(cluster: Cluster, actor: ActorRecord) -> bool:
        if actor.latest and actor.latest.snapshot.id in cluster.files.missing:
            raise Conflict(f"The server's store lacks the snapshot of {key}. Resume the actor, and suspend it again.")
        return actor.latest is None or actor.latest.stored

    if not await _until(context, key, is_stored, deadline):
        raise TimedOut(
            f"After {show_seconds(timeout_s)}, the snapshot of {key} has not reached the server. "
            "It is on its node only, which goes on trying, and whose status says what is wrong."
        )


async def until_copied(context: Context, key: Key, deadline: float, timeout_s: float) -> None:
    """Until the server has all that has been written to its volumes so far."""
    since = context.control.cluster.now
    await context.control.submit(requests.CopiesAsked(key))
    if not await _until(context, key, partial(_is_copied, since=since), deadline):
        raise _not_copied(key, timeout_s)


async def timed_out(context: Context, key: Key, timeout_s: float) -> TimedOut:
    shown = await get_object(context, key)
    return TimedOut(f"After {show_seconds(timeout_s)}, {key} is still {describe_state(shown)}")


def _not_copied(key: Key, timeout_s: float) -> TimedOut:
    cause = f"After {show_seconds(timeout_s)}, the volumes of {key} are still being copied to the server."
    return TimedOut(f"{cause} That goes on, so try again, or give it a longer timeout.")


def _is_copied(cluster: Cluster, actor: ActorRecord, since: float = math.inf) -> bool:
    volumes.require_copyable(cluster, actor)
    return all(each.current or each.copied_at >= since for each in actor.working_volumes.values())


async def _until(context: Context, key: Key, holds: Callable[[Cluster, ActorRecord], bool], deadline: float) -> bool:
    control = context.control
    with control.feed.subscribe(key) as changed:
        while not await control.read([key], lambda cluster: holds(cluster, require_actor(cluster, key))):
            if (left_s := deadline - uptime()) <= 0:
                return False
            await wait_and_clear(changed, min(left_s, POLL_INTERVAL_S))  # The loss of a node does not name it.
    return True


@asynccontextmanager
async def _held(context: Context, key: Key, deadline: float) -> AsyncIterator[None]:
    """The hold has a deadline of its own, in case this server does not live to end it."""
    hold = new_id()
    try:
        await context.control.submit(requests.HoldAsked(key, hold, deadline - uptime()))
        yield
    finally:
        with suppress(BerthError):
            await shielded(context.control.submit(requests.HoldAsked(key, hold)))


async def _suspend_briefly(
    context: Context, grant: Grant, key: Key, deadline: float, timeout_s: float
) -> list[asyncio.Task[None]]:
    """If it is awake. Returns the task that renews whatever kept it so."""
    control = context.control

    def is_awake(cluster: Cluster) -> bool:
        actor = require_actor(cluster, key)
        return bool(cluster.live(actor)) or any(each.recoverable for each in cluster.attempts_of(actor))

    if not await control.read([key], is_awake):
        return []
    event = requests.SuspendAsked(key, briefly=True, by=grant.who)
    suspend = asyncio.create_task(control.submit_and_wait(event, max(timeout_s, 2 * CHECKPOINT_TIMEOUT_S)))
    context.keep_awake.renewals.add(renewal := asyncio.create_task(_renew_after(suspend, context, key)))
    renewal.add_done_callback(context.keep_awake.renewals.remove)
    await asyncio.wait([suspend], timeout=max(deadline - uptime(), 0))
    if not (suspend.done() and suspend.result()):
        raise await timed_out(context, key, timeout_s)
    return [renewal]


async def _renew_after(suspend: Awaitable[bool], context: Context, key: Key) -> None:
    """A checkpoint ends the requests by which commands keep an actor awake, and may do so even if it fails."""

    def is_wanted(cluster: Cluster) -> bool:
        actor = cluster.objects.get(key)
        return isinstance(actor, ActorRecord) and not actor.suspend_asked and bool(actor.wake or cluster.live(actor))

    with suppress(BerthError):
        await suspend
    with suppress(BerthError):
        if await context.control.read([key], is_wanted):  # Or this would undo a suspend that came meanwhile.
            await renew_keep_awake(context, key)
