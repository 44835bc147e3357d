"""Changing what an actor may call, while it is awake too."""

from typing import Any

from msgspec import Struct

from berth.core.state.cluster import Cluster
from berth.core.workloads import outbound
from berth.kinds.actor.requests import require_actor
from berth.model.api.status import Object
from berth.model.errors import BerthError, TimedOut
from berth.model.names import Key, Kind
from berth.model.quantities import show_seconds
from berth.server.auth.grants import Grant
from berth.server.control.feed import POLL_INTERVAL_S, wait_and_clear
from berth.server.operations.base import Context, Seconds, writes
from berth.server.operations.objects.changes import respecify
from berth.server.operations.objects.reading import get_object
from berth.system.clock import uptime


class OutboundChoice(Struct, forbid_unknown_fields=True):
    outbound: str | list[str] | dict[str, Any]
    """As in a manifest."""


@writes(Kind.ACTOR)
async def set_outbound(
    context: Context, grant: Grant, key: Key, body: OutboundChoice, *, timeout_s: Seconds = 60
) -> Object:
    """Give an actor an outbound rule of its own, and reply when that is in force. One that sleeps is not woken."""
    deadline, control = uptime() + timeout_s, context.control

    def delay(cluster: Cluster) -> str | None:
        for attempt in cluster.attempts_of(require_actor(cluster, key)):
            if cause := outbound.delay(cluster, attempt):
                if outbound.failure(cluster, attempt):
                    raise BerthError(f"The rule of {key} is stored, but not in force. {cause}")
                return cause
        return None

    await respecify(context, grant, key, lambda _: {"outbound": body.outbound})
    with control.feed.subscribe(key) as changed:
        while cause := await control.read([key], delay):
            if (left_s := deadline - uptime()) <= 0:
                raise TimedOut(
                    f"The rule of {key} is stored, but not in force after {show_seconds(timeout_s)}. {cause}"
                )
            await wait_and_clear(changed, min(left_s, POLL_INTERVAL_S))
    return await get_object(context, key)
