"""Commands inside an actor. Their output is a stream of the guest protocol's frames, which is a public format."""

import asyncio
import json
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Required, TypedDict
from urllib.parse import quote

from msgspec import Struct

from berth.guest import EXTENDED
from berth.model.errors import BerthError
from berth.model.names import Key, Kind
from berth.model.timeouts import stretched
from berth.server.auth.grants import Grant
from berth.server.nodes.exchanges import request_head
from berth.server.operations.actors.guest import GuestRequest, call, connect, extended, read_json, stream, target
from berth.server.operations.base import Chunks, Context, Count, writes

LISTING_TIMEOUT_S = stretched(10.0)


class CommandSpec(TypedDict, total=False):
    """The guest validates it."""

    id: Required[str]
    command: Required[list[str]]
    env: dict[str, str]
    cwd: str | None
    timeout: float | None
    tty: dict[str, int] | None
    """`rows` and `cols`."""
    stdin: bool
    background: bool
    user: str | None
    login: bool
    """Leave out the variables that Berth sets for the task's own program."""
    follow: bool
    """Send a background command's output too, from its first byte."""
    spareChildren: bool
    """The time limit kills only the command's own process."""
    labels: dict[str, str]


_FIRST_FIELDS = {"id", "command", "env", "cwd", "timeout", "tty", "stdin", "background"}
"""Those that a guest of release 0.1.0 knows."""


class CommandStatus(Struct, rename="camel"):
    id: str
    command: list[str]
    pid: int
    background: bool
    tty: bool
    running: bool
    exit_code: int | None
    timed_out: bool
    out_of_memory: bool = False
    signal: int | None = None
    labels: dict[str, str] = {}


class Commands(Struct):
    items: list[CommandStatus]


@writes(Kind.ACTOR)
def start_command(context: Context, grant: Grant, key: Key, spec: CommandSpec, *, keep_awake: bool = False) -> Chunks:
    """Run a command in an actor, and stream its output. With `keep_awake` the actor stays awake until it exits."""
    if keep_awake:
        context.keep_awake.add(key, spec["id"])
    body = json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
    path = extended("/commands") if any(spec.get(name) for name in spec.keys() - _FIRST_FIELDS) else "/commands"
    request = GuestRequest("POST", path, body, _wait_request(spec["id"]) if keep_awake else b"")
    return stream(context, grant, key, request)


@writes(Kind.ACTOR)
async def list_commands(context: Context, grant: Grant, key: Key) -> Commands:
    """The commands that an actor runs, or has lately run."""
    return await call(context, grant, key, GuestRequest("GET", "/commands"), Commands)


@writes(Kind.ACTOR)
def command_output(
    context: Context, grant: Grant, key: Key, command: str, *, offset: Count | None = None, unread: bool = False
) -> Chunks:
    """A command's output from an offset on, or what nobody has read, until it exits."""
    where = _target(command, "output", offset=offset, unread=unread or None)
    return stream(context, grant, key, GuestRequest("GET", EXTENDED + where if unread else where))


@writes(Kind.ACTOR)
def wait_for_command(context: Context, grant: Grant, key: Key, command: str) -> Chunks:
    """Reply when a command has exited."""
    return stream(context, grant, key, GuestRequest("GET", _target(command, "wait")))


@writes(Kind.ACTOR)
async def feed_command(
    context: Context, grant: Grant, key: Key, command: str, data: AsyncIterable[bytes], *, close: bool | None = None
) -> None:
    """Pass data to a command's standard input as it comes, and then close that if asked."""
    await call(context, grant, key, GuestRequest("POST", _target(command, "stdin", close=close), data), object)


@writes(Kind.ACTOR)
async def signal_command(context: Context, grant: Grant, key: Key, command: str, *, name: str | None = None) -> None:
    """Send a command a signal."""
    await call(context, grant, key, GuestRequest("POST", _target(command, "signal", name=name)), object)


@writes(Kind.ACTOR)
async def resize_terminal(context: Context, grant: Grant, key: Key, command: str, *, rows: Count, cols: Count) -> None:
    """Change the size of a command's terminal."""
    await call(context, grant, key, GuestRequest("POST", _target(command, "resize", rows=rows, cols=cols)), object)


async def renew_keep_awake(context: Context, key: Key) -> None:
    """After a brief suspend, have a node wait again for the commands that kept the actor awake."""
    if not (commands := context.keep_awake.of(key)):
        return
    with suppress(BerthError, TimeoutError):  # The fork or the snapshot stands all the same.
        running = await _running(context, key)
        for command in commands:
            if command in running:
                await _running(context, key, _wait_request(command))
            else:
                context.keep_awake.discard(key, command)


async def _running(context: Context, key: Key, keep_awake: bytes = b"") -> set[str]:
    request = GuestRequest("GET", "/commands", keep_awake=keep_awake)
    async with connect(context, None, key, request) as exchange, asyncio.timeout(LISTING_TIMEOUT_S):
        await exchange.request(request.method, request.target, request.body)
        return {each.id for each in (await read_json(exchange, key, Commands)).items if each.running}


def _wait_request(command: str) -> bytes:
    return request_head("GET", _target(command, "wait"))


def _target(command: str, verb: str, **parameters: str | int | None) -> str:
    return target(f"/commands/{quote(command, safe='', errors='replace')}/{verb}", **parameters)
