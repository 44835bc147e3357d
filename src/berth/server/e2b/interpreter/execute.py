"""`/execute`. A client cannot attach again, so the server does that for it when a fork or a drain cuts the way in."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from importlib.resources import files

import msgspec
from aiohttp import web

from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Unavailable
from berth.model.executions import MAX_LINE_BYTES
from berth.net.lines import Lines
from berth.server.api.responses import JSON_LINES, send_stream
from berth.server.api.route import abort
from berth.server.e2b.interpreter import events
from berth.server.e2b.sandbox import Sandbox, find_running
from berth.server.e2b.wire import Refused, read_json
from berth.server.nodes.exchanges import Interrupted
from berth.server.operations.actors import code
from berth.server.operations.base import Chunks, Context
from berth.system.cancellation import shielded
from berth.system.clock import new_id

MAX_TRIES = 5
"""In a row, with nothing received."""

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
        return await send_stream(http, _Execution(context, sandbox, spec).events(), JSON_LINES, lambda: None)
    except Refused:
        abort(http)  # By a broken connection, clients know that a sandbox has ended under their code.
        raise


class _Execution:
    def __init__(self, context: Context, sandbox: Sandbox, spec: code.ExecutionSpec) -> None:
        self._context, self._sandbox, self._spec = context, sandbox, spec
        self._lines = self._failures = 0
        self._has_begun = self._has_ended = False

    async def events(self) -> Chunks:
        try:
            while not self._has_ended:
                try:
                    async with aclosing(self._follow()) as batches:
                        async for batch in batches:
                            yield batch
                except BerthError as error:
                    await self._recover_from(error)
        except (asyncio.CancelledError, GeneratorExit):
            if not self._has_ended:
                with suppress(BerthError):
                    await shielded(self._interrupt())
            raise

    async def _follow(self) -> AsyncGenerator[bytes, None]:
        where = self._context, self._sandbox.grant, self._sandbox.key
        if self._has_begun:
            source = code.follow_execution(*where, self._spec["id"], offset=self._lines)
        else:
            source = code.run_code(*where, self._spec)
        lines = Lines(MAX_LINE_BYTES)
        async with aclosing(source) as chunks:
            async for chunk in chunks:
                self._has_begun, whole = True, lines.feed(chunk)
                if batch := [event for line in whole for event in events.translate(line)]:
                    self._lines += sum(map(bool, whole))
                    self._failures, self._has_ended = 0, batch[-1] is events.END
                    yield b"".join(batch)
        if not self._has_ended:
            raise BerthError("The sandbox's guest ended its answer early.")

    async def _recover_from(self, error: BerthError) -> None:
        """Raises unless it is worth another try."""
        self._failures += 1
        if self._has_ended:
            return
        await find_running(self._context, self._sandbox.grant, self._sandbox.id)
        was_cut = isinstance(error, Interrupted) or (self._has_begun and isinstance(error, Unavailable))
        if not was_cut or self._failures >= MAX_TRIES:
            raise error
        await asyncio.sleep(back_off_s(self._failures))

    async def _interrupt(self) -> None:
        await code.interrupt_execution(self._context, self._sandbox.grant, self._sandbox.key, self._spec["id"])
