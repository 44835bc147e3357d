"""A sandbox that exists: describing it, connecting to it, its timeout, pausing it and killing it."""

import asyncio
from contextlib import suppress

import msgspec
from aiohttp import web
from msgspec import field

from berth.model.errors import Conflict, NotFound, Unavailable
from berth.model.timeouts import stretched
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b.control import replies, settings
from berth.server.e2b.control.settings import DEFAULT_TIMEOUT_S, CpuCount, MemoryMB, Retention, Timeout
from berth.server.e2b.sandbox import START_TIMEOUT_S, Sandbox, find
from berth.server.e2b.wire import Request, no_content, read_json, unsupported
from berth.server.operations.actors import commands, lifecycle
from berth.server.operations.base import Context
from berth.server.operations.objects import changes

ANSWER_TIMEOUT_S = stretched(10.0)


class _Connect(Request, kw_only=True):
    timeout: Timeout = DEFAULT_TIMEOUT_S
    memory: bool = True
    cpu_count: CpuCount | None = None
    memory_mb: MemoryMB | None = field(default=None, name="memoryMB")


class _Timeout(Request):
    timeout: Timeout


class _Pause(Request):
    memory: bool = True
    require_healthy_guest: bool = False


class _Retention(Request):
    paused_retention_seconds: Retention | None


async def get(context: Context, grant: Grant, http: web.Request) -> web.Response:
    box = await find(context, grant, http.match_info["id"])
    shown = msgspec.to_builtins(replies.listed(box)) | replies.details(box, http)
    await context.control.committed()
    return json_response(shown)


async def connect(context: Context, grant: Grant, http: web.Request) -> web.Response:
    """One that is only asleep is left so."""
    asked, box = await read_json(http, _Connect), await find(context, grant, http.match_info["id"])
    size = replies.listed(box)
    if asked.cpu_count not in (None, size.cpu_count) or asked.memory_mb not in (None, size.memory_mb):
        raise unsupported("resuming a sandbox with another cpuCount or memoryMB")
    if box.is_running:
        with suppress(Conflict):  # It has been paused just now.
            await lifecycle.set_deadline(context, grant, box.key, seconds=asked.timeout, only_later=True)
            return json_response(replies.connection(box, http))
    if not asked.memory:
        await lifecycle.pause(context, grant, box.key, timeout_s=START_TIMEOUT_S, end_commands=True)
    await lifecycle.resume(context, grant, box.key, timeout_s=START_TIMEOUT_S, run_for_s=asked.timeout)
    return json_response(replies.connection(box, http), 201)


async def set_timeout(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked, box = await read_json(http, _Timeout), await find(context, grant, http.match_info["id"])
    if box.pause:
        raise NotFound(f'The sandbox "{box.id}" is paused. A connect resumes it, with a new timeout.')
    await lifecycle.set_deadline(context, grant, box.key, seconds=asked.timeout)
    return no_content()


async def pause(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked, box = await read_json(http, _Pause), await find(context, grant, http.match_info["id"])
    if not box.is_running:
        raise Conflict(f'The sandbox "{box.id}" is already paused.')
    if asked.require_healthy_guest:
        await _require_answer(box)
    await lifecycle.pause(context, grant, box.key, timeout_s=START_TIMEOUT_S, end_commands=not asked.memory)
    return no_content()


async def set_retention(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked, box = await read_json(http, _Retention), await find(context, grant, http.match_info["id"])
    kept_for = settings.retention(asked.paused_retention_seconds)
    with suppress(NotFound):  # It has been paused for longer than that.
        await changes.respecify(context, grant, box.key, lambda _: {"delete_after_pause": kept_for})
    return no_content()


async def kill(context: Context, grant: Grant, http: web.Request) -> web.Response:
    await changes.delete(context, grant, (await find(context, grant, http.match_info["id"])).key)
    return no_content()


async def health(context: Context, box: Sandbox, http: web.Request) -> web.Response:
    """One that sleeps is not woken to say that it would answer."""
    return no_content()


async def _require_answer(box: Sandbox) -> None:
    try:
        await asyncio.wait_for(commands.list_commands(box.context, box.grant, box.key), ANSWER_TIMEOUT_S)
    except TimeoutError:
        raise Unavailable(f'The sandbox "{box.id}" does not answer, so it was not paused.') from None
