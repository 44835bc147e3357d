"""Setting and cancelling an actor's alarms: for a user, and for a node on behalf of an actor that it runs."""

import secrets

from msgspec import Struct

from berth.core.events import KindRequest
from berth.core.lifecycle import SETTLED
from berth.core.state.cluster import Cluster
from berth.kinds.actor.alarms import AlarmView, views
from berth.kinds.actor.requests import AlarmAsked, CancelAlarmAsked, require_actor
from berth.model.api.access import Role
from berth.model.errors import Conflict
from berth.model.names import Key, Kind, check_name
from berth.model.quantities import seconds
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context, requires, writes
from berth.validation.tasks import check_url_path


class Alarms(Struct):
    items: list[AlarmView]


class AlarmSet(Struct):
    name: str


@writes(Kind.ACTOR)
async def set_alarm(
    context: Context, grant: Grant, key: Key, *, delay: str, path: str | None = None, name: str | None = None
) -> AlarmSet:
    """Wake an actor after a duration, and POST to `path` if there is one. It replaces an alarm of the same name."""
    await _commit(context, event := _alarm(key, delay, path, name))
    return AlarmSet(event.name)


@writes(Kind.ACTOR)
async def cancel_alarm(context: Context, grant: Grant, key: Key, name: str) -> None:
    """Remove an alarm, whether it waits or has failed."""
    await _commit(context, CancelAlarmAsked(key, name))


@requires(Role.AGENT, node_only=True)
async def set_own_alarm(
    context: Context, grant: Grant, attempt: str, *, delay: str, path: str | None = None, name: str | None = None
) -> AlarmSet:
    """Set an alarm for the actor that the node runs in this attempt. That of a template's trial run is dropped."""
    event = _alarm(_workload_of(context.control.cluster, grant, attempt), delay, path, name)
    if event.key.kind is Kind.ACTOR:
        await _commit(context, event)
    return AlarmSet(event.name)


@requires(Role.AGENT, node_only=True)
async def cancel_own_alarm(context: Context, grant: Grant, attempt: str, *, name: str) -> None:
    """Remove an alarm of the actor that the node runs in this attempt."""
    await _commit(context, CancelAlarmAsked(_workload_of(context.control.cluster, grant, attempt), name))


@requires(Role.AGENT, node_only=True)
async def own_alarms(context: Context, grant: Grant, attempt: str) -> Alarms:
    """The alarms of the actor that the node runs in this attempt."""

    def read(cluster: Cluster) -> Alarms:
        key = _workload_of(cluster, grant, attempt)
        return Alarms(views(cluster, require_actor(cluster, key)) if key.kind is Kind.ACTOR else [])

    return await context.control.read([], read)


def _alarm(key: Key, delay: str, path: str | None, name: str | None) -> AlarmAsked:
    if path is not None:
        check_url_path(path, ())
    return AlarmAsked(key, secrets.token_hex(5) if name is None else check_name(name).lower(), seconds(delay), path)


def _workload_of(cluster: Cluster, grant: Grant, attempt_id: str) -> Key:
    """Only a live attempt speaks for its actor, which fences off one that has been replaced."""
    attempt = cluster.attempts.get(attempt_id)
    if attempt is None or attempt.node != grant.node or attempt.phase in SETTLED:
        raise Conflict(f"This node runs no attempt {attempt_id[:80]}.")
    return attempt.launch.workload


async def _commit(context: Context, event: KindRequest) -> None:
    await context.control.submit(event)
    await context.control.committed()
