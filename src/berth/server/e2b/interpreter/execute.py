"""`/execute`."""

from contextlib import aclosing
from importlib.resources import files

import msgspec
from aiohttp import web

from berth.model.errors import BerthError
from berth.server.api.admission import abort
from berth.server.api.responses import JSON_LINES, send_stream
from berth.server.e2b.interpreter import events
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import read_json
from berth.server.operations.actors import code
from berth.server.operations.actors.following import follow_code, require_unpaused
from berth.server.operations.base import Chunks, Context
from berth.system.clock import new_id

_SETUP_CODE = {"python": f"exec({files(__package__).joinpath('inside/conventions.py').read_text()!r}, {{}})"}


class NewExecution(msgspec.Struct, forbid_unknown_fields=True):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


async def execute(context: Context, sandbox: Sandbox, http: web.Request) -> web.StreamResponse:
    asked = await read_json(http, NewExecution)
    spec = code.ExecutionSpec(
        id=new_id(),
        code=asked.code,
        context=asked.context_id,
        language=asked.language,
        env=asked.env_vars or {},
        setup=code.Setup(env=sandbox.env, code=_SETUP_CODE),
    )
    try:
        return await send_stream(http, _events(context, sandbox, spec), JSON_LINES, lambda: None)
    except BerthError:
        try:
            await require_unpaused(context, sandbox.key)
        except BerthError:
            abort(http)  # By a broken connection, clients know that a sandbox has stopped under their code.
        raise


async def _events(context: Context, sandbox: Sandbox, spec: code.ExecutionSpec) -> Chunks:
    batch: list[bytes] = []
    async with aclosing(follow_code(context, sandbox.grant, sandbox.key, spec)) as batches:
        async for lines in batches:
            yield b"".join(batch := [event for line in lines for event in events.translate(line)])
    if batch[-1:] != [events.END]:
        raise BerthError("The sandbox's guest ended its answer early.")
