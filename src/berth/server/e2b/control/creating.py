"""New sandboxes: from a template, from a snapshot, or as forks. One that cannot be started is deleted again."""

import asyncio
import hmac
import re
from contextlib import aclosing, suppress
from typing import Annotated

import msgspec
from aiohttp import web
from msgspec import Meta

from berth.core.state.cluster import Cluster
from berth.model.errors import BerthError, Conflict, Invalid, NotFound, TimedOut
from berth.model.names import Key, Kind
from berth.model.runtimes import RuntimeName
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import sandbox
from berth.server.e2b.control import listing, manifests, replies, settings, snapshots, volumes
from berth.server.e2b.control.settings import DEFAULT_TIMEOUT_S, NewSandbox, Timeout
from berth.server.e2b.control.turns import turn_at
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.sandbox import START_TIMEOUT_S, Sandbox, find
from berth.server.e2b.wire import Refused, Request, read_json, status_of, unsupported
from berth.server.operations.actors import lifecycle
from berth.server.operations.base import Context
from berth.server.operations.objects import changes
from berth.system.cancellation import shielded
from berth.system.clock import new_id

REPEATED_WITHIN_S = 3600
"""For so long an `Idempotency-Key` leads to the sandbox that it made, if that still exists."""
MAX_FORKS = 20

_REQUEST = "e2b/request"
"""An annotation: the idempotency key, and a digest of what came with it."""
_IDEMPOTENCY_KEY = re.compile(r"[A-Za-z0-9_-]{1,255}")


class _Forks(Request):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    count: Annotated[int, Meta(ge=1, le=MAX_FORKS)] = 1


async def create(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked = await read_json(http, NewSandbox)
    if (once := http.headers.get("Idempotency-Key")) is None:
        box = await _start(await _make(context, grant, asked, {}), asked.timeout)
    elif _IDEMPOTENCY_KEY.fullmatch(once):
        box = await shielded(_create_once(context, grant, asked, once))  # A client that has left will ask again.
    else:
        raise Invalid('An Idempotency-Key has 1 to 255 letters, digits, "-" and "_".')
    return json_response(replies.connection(box, http), 201)


async def fork(context: Context, grant: Grant, http: web.Request) -> web.Response:
    async def started(name: str) -> dict[str, object]:
        try:
            return {"sandbox": replies.connection(await _start(await find(context, grant, name), asked.timeout), http)}
        except BerthError as error:
            return {"error": {"code": status_of(error), "message": error.message}}

    asked, source = await read_json(http, _Forks), await find(context, grant, http.match_info["id"])
    kept = {name: text for name, text in source.annotations.items() if name != _REQUEST}
    forks = [manifests.fork_of(source, new_id().lower(), sandbox.LABEL, kept, {}) for _ in range(asked.count)]
    await lifecycle.fork_as(context, grant, source.key, forks, timeout_s=START_TIMEOUT_S)
    return json_response(await asyncio.gather(*(started(each.key.name) for each in forks)), 201)


async def _create_once(context: Context, grant: Grant, asked: NewSandbox, once: str) -> Sandbox:
    digest = hmac.digest(context.keyring.key_for("e2b"), msgspec.json.encode(asked, order="sorted"), "sha256").hex()
    async with turn_at(namespace_of(grant), _REQUEST, once):
        since = context.control.cluster.now - REPEATED_WITHIN_S
        async with aclosing(listing.sandboxes(context, grant, since=since, containing=[f'"{once}:'])) as candidates:
            async for box in candidates:
                its_key, _, its_digest = box.annotations.get(_REQUEST, "").partition(":")
                if its_key == once and its_digest != digest:
                    raise Conflict("This Idempotency-Key has already been used for another request.")
                if its_key == once:
                    return box
        return await _start(await _make(context, grant, asked, {_REQUEST: f"{once}:{digest}"}), asked.timeout)


async def _make(context: Context, grant: Grant, asked: NewSandbox, annotations: dict[str, str]) -> Sandbox:
    key = Key.of(Kind.ACTOR, new_id().lower(), namespace_of(grant))
    spec, env = settings.lifecycle(context, key.namespace, asked), asked.env_vars or {}

    def annotated(origin: str, variables: dict[str, str]) -> dict[str, str]:
        own = settings.annotations(context, key, asked.metadata or {}, variables)
        return annotations | own | {sandbox.ORIGIN: origin}

    if template := manifests.find_template(context, key.namespace, asked.template):
        if not (task := template.spec.task).runtime_can.isolated:
            raise Invalid(f"{template.key} does not run in a sandbox. Use one that has `runtime: gvisor`.")
        _require_runtime(context.control.cluster, task.runtime)
        spec |= {"template": template.metadata.name, **settings.machine(asked, task)}
        actor = manifests.actor(key, {sandbox.LABEL: ""}, annotated(manifests.plain_name(asked.template), env), spec)
        async with volumes.claimed(context, grant, [each.name for each in asked.volume_mounts or ()], key) as claims:
            await changes.apply(context, grant, [*claims, actor])
    elif snapshot := await snapshots.look_for(context, grant, asked.template):
        if asked.cpu_count or asked.memory_mb or asked.volume_mounts:
            raise unsupported("cpuCount, memoryMB or volumeMounts for a sandbox that starts from a snapshot")
        own = annotated(snapshots.id_of(snapshot), snapshot.env | env)
        copy = manifests.fork_of(snapshot, key.name, sandbox.LABEL, own, spec | manifests.TEMPLATES_EXPIRY)
        await lifecycle.fork_as(context, grant, snapshot.key, [copy], timeout_s=START_TIMEOUT_S)
    else:
        hint = "`berth get templates` lists them. Build a template on an image with `from_image('built:NAME')`"
        raise NotFound(f'The template or snapshot "{asked.template[:80]}" was not found. {hint}.')
    return await find(context, grant, key.name)


def _require_runtime(cluster: Cluster, runtime: RuntimeName | None) -> None:
    """With no node at all, one may be on its way."""
    nodes = [node.record.info for node in cluster.nodes.working.values()]
    if runtime and nodes and not any(runtime in node.runtimes for node in nodes):
        why = nodes[0].missing_runtimes.get(runtime, "It is not installed.")
        raise Conflict(f'No node can run a sandbox, which takes {runtime}. On "{nodes[0].name}": {why}')


async def _start(box: Sandbox, timeout_s: int) -> Sandbox:
    context, grant = box.context, box.grant
    try:
        await lifecycle.resume(context, grant, box.key, timeout_s=START_TIMEOUT_S, run_for_s=timeout_s)
    except BaseException as error:
        with suppress(BerthError):  # Then its deadline ends it.
            await changes.delete(context, grant, box.key)
        if isinstance(error, TimedOut):
            # Not `Unavailable`: a client would try again, and give up before it is told the cause.
            raise Refused(503, f"The sandbox could not be started. {error.message}") from None
        raise
    return box
