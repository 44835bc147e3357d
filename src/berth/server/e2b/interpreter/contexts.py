"""`/contexts`."""

import uuid

from aiohttp import web

from berth.server.api.responses import json_response
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Reply, Request, no_content, read_json
from berth.server.operations.actors import code
from berth.server.operations.base import Context

_ALWAYS_LISTED = ("python", "javascript")
"""E2B starts these with each sandbox. Here each starts at its first use."""


class NewContext(Request):
    language: str | None = None
    cwd: str | None = None


class Shown(Reply):
    id: str
    language: str
    cwd: str


async def create(context: Context, sandbox: Sandbox, http: web.Request) -> web.Response:
    asked = await read_json(http, NewContext)
    spec = code.ContextSpec(id=str(uuid.uuid4()), language=asked.language, cwd=asked.cwd, env=sandbox.env)
    return json_response(_shown(await code.create_context(context, sandbox.grant, sandbox.key, spec)))


async def listing(context: Context, sandbox: Sandbox, http: web.Request) -> web.Response:
    found = await code.list_contexts(context, sandbox.grant, sandbox.key)
    shown = {name: Shown(id=name, language=name, cwd=found.cwd) for name in _ALWAYS_LISTED}
    return json_response(list((shown | {each.id: _shown(each) for each in found.items}).values()))


async def restart(context: Context, sandbox: Sandbox, http: web.Request) -> web.Response:
    await code.restart_context(context, sandbox.grant, sandbox.key, http.match_info["id"])
    return no_content()


async def remove(context: Context, sandbox: Sandbox, http: web.Request) -> web.Response:
    await code.remove_context(context, sandbox.grant, sandbox.key, http.match_info["id"])
    return no_content()


def _shown(found: code.CodeContext) -> Shown:
    return Shown(id=found.id, language=found.language, cwd=found.cwd)
