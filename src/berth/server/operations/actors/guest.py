"""One request to an actor's guest, through a tunnel. `commands` and `files` are built on this."""

import asyncio
import json
import random
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import urlencode

import msgspec

from berth.core.state.cluster import Cluster
from berth.guest import EXTENDED
from berth.kinds.actor.calls import CallArrived
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.revisions import revision_to_run
from berth.model.api.access import Power
from berth.model.api.status import Reason
from berth.model.errors import BerthError, Conflict, Forbidden, NotFound, Unavailable
from berth.model.names import Key
from berth.model.runtimes import CAPABILITIES, RuntimeName
from berth.model.timeouts import stretched
from berth.server.auth.derived_tokens import require_attempt
from berth.server.auth.grants import Grant
from berth.server.control.feed import wait_and_clear
from berth.server.control.loop import ControlLoop
from berth.server.nodes.exchanges import Exchange
from berth.server.operations.base import Chunks, Context
from berth.system.clock import uptime

T = TypeVar("T")

MAX_JSON_BYTES = 32 * 2**20
SHORT_BODY_BYTES = 8 * 1024
"""An idle tunnel takes this much without waiting for the guest to read."""
RECONNECT_TIMEOUT_S = stretched(10.0)

_UNKNOWN_REQUEST = "This actor's guest does not know"


class GuestRequest(NamedTuple):
    method: str
    target: str
    body: bytes | AsyncIterable[bytes] = b""
    keep_awake: bytes = b""
    """See `Tunnels.open`."""


def target(path: str, /, **query: str | int | None) -> str:
    given = {name: str(it).lower() if isinstance(it, bool) else it for name, it in query.items() if it is not None}
    return f"{path}?{urlencode(given, safe='/', errors='surrogateescape')}" if given else path


def extended(path: str, /, **query: str | int | None) -> str:
    """The target of a request that a guest of release 0.1.0 must refuse, since it would miss a part of it."""
    return EXTENDED + target(path, **query)


async def stream(context: Context, grant: Grant, key: Key, request: GuestRequest) -> Chunks:
    """The response's body as it comes. The request's must be `bytes`."""
    async with connect(context, grant, key, request) as exchange, AsyncExitStack() as stack:
        sending = exchange.request(request.method, request.target, request.body)
        if _is_short(request):
            await sending
        else:
            stack.callback(asyncio.create_task(sending).cancel)
        async for chunk in await stack.enter_async_context(aclosing(exchange.response())):
            yield chunk


async def call(context: Context, grant: Grant, key: Key, request: GuestRequest, shape: type[T]) -> T:
    """The response's JSON. If the request's body raises, so does this."""
    body = request.body if isinstance(request.body, bytes) else _while_valid(context, grant, request.body)
    async with connect(context, grant, key, request) as exchange:
        if _is_short(request):
            await exchange.request(request.method, request.target, body)
            return await read_json(exchange, key, shape)
        sending = asyncio.create_task(exchange.request(request.method, request.target, body))
        receiving = asyncio.create_task(read_json(exchange, key, shape))
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            return await receiving
        finally:
            for task in (sending, receiving):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # Marks it as seen.


def _is_short(request: GuestRequest) -> bool:
    return isinstance(request.body, bytes) and len(request.body) <= SHORT_BODY_BYTES


async def read_json(exchange: Exchange, key: Key, shape: type[T]) -> T:
    data = bytearray()
    async with aclosing(exchange.response()) as chunks:
        async for chunk in chunks:
            data += chunk
            if len(data) > MAX_JSON_BYTES:
                raise BerthError(f"The guest of {key} sent more than {MAX_JSON_BYTES >> 20} MiB. Ask for less.")
    try:
        # Not msgspec's decoder, which refuses the lone surrogates that stand for bytes that are not UTF-8.
        return msgspec.convert(json.loads(data), shape)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise malformed(key) from None


def malformed(key: Key) -> BerthError:
    return BerthError(f"The guest of {key} did not answer in its protocol. It may have acted.")


@asynccontextmanager
async def connect(context: Context, grant: Grant | None, key: Key, request: GuestRequest) -> AsyncIterator[Exchange]:
    """Wake the actor and reach its guest, if the caller has the power to. No grant means the server itself."""
    control = context.control
    await _wait_for_any_node(control)
    async with AsyncExitStack() as stack:
        # Not `read`, which would wait for other requests' commits. What is read here is only acted on, and not shown.
        # It stays in memory for the node's own request for the actor, which would otherwise read it again.
        with control.loaded(await control.fetch([key])):
            node = _begin_wake(context, grant, key)
            tunnel = await stack.enter_async_context(context.tunnels.open(node, key, request.keep_awake))
            exchange = Exchange(tunnel, key, partial(_require_valid, context, grant))
            reached = await exchange.granted()
        # The name may be another actor's by now.
        if (attempt := control.cluster.attempts.get(reached)) is None or attempt.launch.workload != key:
            raise Unavailable(f"{key} stopped just now. Try again.")
        _require_power(grant, key, attempt.launch.runtime)
        try:
            yield exchange
        except NotFound as error:
            if request.target.startswith(EXTENDED) and error.message.startswith(_UNKNOWN_REQUEST):
                raise _too_old(key) from None
            about_command = request.target.removeprefix(EXTENDED).startswith("/commands/")
            raise _with_rollback(error, control.cluster, key) if about_command else error from None


def _begin_wake(context: Context, grant: Grant | None, key: Key) -> str:
    """Returns the node that is to carry the call. A call that is refused wakes nothing."""
    cluster = context.control.cluster
    actor = cluster.objects.get(key)
    if not isinstance(actor, ActorRecord) or actor.deleting:
        raise NotFound(f"{key} does not exist." if actor is None else f"{key} is being deleted.")
    live = cluster.live(actor)
    _require_power(grant, key, live[0].launch.runtime if live else revision_to_run(cluster, actor).spec.task.runtime)
    node = _choose_node(cluster, actor)
    context.tunnels.require_room(key.namespace)
    if not live:
        context.control.step(CallArrived(key, node))
    return node


def _require_valid(context: Context, grant: Grant | None) -> None:
    if grant and grant.attempt:
        require_attempt(context.control.cluster.attempts, grant.attempt)


async def _while_valid(context: Context, grant: Grant, body: AsyncIterable[bytes]) -> Chunks:
    async for chunk in body:
        _require_valid(context, grant)
        yield chunk


def _too_old(key: Key) -> Conflict:
    return Conflict(
        f"{key} was started by an earlier release of Berth, whose guest cannot do this. Use a new actor, or give up "
        f"this one's memory with `berth actor resume {key.name} --fresh`. If its template is as old, change that first."
    )


def _with_rollback(error: NotFound, cluster: Cluster, key: Key) -> NotFound:
    """A command that passes a limit takes its sandbox with it, and the guest that comes back has never heard of it."""
    actor = cluster.objects.get(key)
    note = actor.note if isinstance(actor, ActorRecord) else None
    if note and note.reason not in (Reason.SUSPEND_FAILED, Reason.NOT_ANSWERING):
        return NotFound(f"{key} has no such command, and was stopped lately ({note.reason}). {note.message}")
    return error


def _require_power(grant: Grant | None, key: Key, runtime: RuntimeName | None) -> None:
    if grant and not (runtime and CAPABILITIES[runtime].isolated) and Power.PROCESS not in grant.powers:
        raise Forbidden(
            f"{key} is not in a sandbox, so its commands and files are the host's, which this token has no power "
            f"over. Use `runtime: gvisor`, or ask an admin for a token with `--allow {Power.PROCESS}`."
        )


async def _wait_for_any_node(control: ControlLoop) -> None:
    """After a restart the API is back a moment before the nodes, and a caller cannot safely repeat every request."""
    deadline = uptime() + RECONNECT_TIMEOUT_S
    with control.feed.subscribe(None) as changed:
        while (nodes := control.cluster.nodes) and not any(node.link for node in nodes.values()):
            if not await wait_and_clear(changed, deadline - uptime()):
                return


def _choose_node(cluster: Cluster, actor: ActorRecord) -> str:
    """Any will do, but the one that has the actor, or is likely to get it, saves a hop."""
    likely = [attempt.node for attempt in cluster.live(actor)] + (actor.chosen.nodes if actor.chosen else [])
    for name in likely:
        if (node := cluster.nodes.get(name)) and node.takes_work:
            return name
    if not (connected := [node for node in cluster.nodes.values() if node.link]):
        raise Unavailable(f"No node is connected, so {actor.key} is out of reach. See `berth get nodes`.")
    return random.choice([node for node in connected if node.takes_work] or connected).name
