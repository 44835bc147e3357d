"""The service `process.Process`. A process is a background command, so a client that leaves does not end it."""

import secrets
import signal
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from berth.guest.programs import MAX_LABEL_CHARS, MAX_TERMINAL_SIDE
from berth.model.errors import Conflict, Invalid, NotFound
from berth.server.api.responses import json_response
from berth.server.e2b.envd.caller import Caller, as_text
from berth.server.e2b.envd.connect import ConnectError, Message, Messages
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Request
from berth.server.operations.actors import commands
from berth.server.operations.actors.commands import CommandSpec, CommandStatus
from berth.server.operations.actors.following import Event, Exited, Lost, Output, Started, follow_command
from berth.server.operations.base import Chunks, Context

KEEP_ALIVE: Message = {"event": {"keepalive": {}}}
MAX_TAG_CHARS = 256
MAX_REASON_BYTES = 2000

_TAG, _CONFIG = "e2b/tag", "e2b/config"
"""Labels. Only a command that has the second is listed."""
_SIGNALS = {"SIGNAL_SIGKILL": "KILL", 9: "KILL", "SIGNAL_SIGTERM": "TERM", 15: "TERM"}

Side = Annotated[int, Meta(ge=0, le=MAX_TERMINAL_SIDE)]


class Empty(Request):
    pass


class Size(Request):
    cols: Side = 0
    rows: Side = 0


class Terminal(Request):
    size: Size = msgspec.field(default_factory=Size)


class Config(Request):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class Start(Request):
    process: Config
    pty: Terminal | None = None
    tag: Annotated[str, Meta(max_length=MAX_TAG_CHARS)] | None = None
    stdin: bool = True


class Selector(Request):
    pid: Annotated[int, Meta(ge=0, lt=2**32)] | None = None
    tag: str | None = None


class Selected(Request):
    process: Selector


class Input(Request):
    stdin: bytes | None = None
    pty: bytes | None = None


class SendInput(Selected):
    input: Input


class InputData(Request):
    input: Input


class InputEvent(Request):
    start: Selected | None = None
    data: InputData | None = None
    keepalive: Empty | None = None


class Update(Selected):
    pty: Terminal | None = None


class SendSignal(Selected):
    signal: Literal["SIGNAL_SIGKILL", "SIGNAL_SIGTERM", 9, 15]


def start(caller: Caller, asked: Start) -> Messages:
    config, size = asked.process, asked.pty and asked.pty.size
    spec: CommandSpec = {
        "id": secrets.token_hex(8),
        "command": [config.cmd, *config.args],
        "env": environment(caller.sandbox) | config.envs,
        "cwd": caller.path(config.cwd),
        "user": caller.user,
        "login": True,
        "tty": {"rows": size.rows, "cols": size.cols} if size else None,
        "stdin": asked.stdin or bool(size),
        "background": True,
        "follow": True,
        "timeout": caller.timeout_s,
        # A server that a shell line started outlives that shell's limit in E2B, and programs count on it.
        "spareChildren": True,
        "labels": _labels(asked),
    }
    return _messages(follow_command(*caller.at, spec))


def environment(sandbox: Sandbox) -> dict[str, str]:
    template = sandbox.record.manifest.spec.template
    return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": sandbox.id, "E2B_TEMPLATE_ID": template} | sandbox.env


async def show_environment(context: Context, sandbox: Sandbox, http: web.Request) -> web.Response:
    return json_response(environment(sandbox))


def _labels(asked: Start) -> dict[str, str]:
    """Variables that would not fit are left out of the listing."""
    listed = {"cwd": asked.process.cwd} if asked.process.cwd else {}
    config = msgspec.json.encode({**listed, "envs": asked.process.envs}).decode()
    if len(config) > MAX_LABEL_CHARS - 2 * MAX_TAG_CHARS:
        config = msgspec.json.encode(listed).decode()
    return {_CONFIG: config} | ({} if asked.tag is None else {_TAG: asked.tag})


async def connect(caller: Caller, asked: Selected) -> Messages:
    async with aclosing(_messages(follow_command(*caller.at, await _name(caller, asked.process)))) as messages:
        async for message in messages:
            yield message


async def _messages(events: AsyncGenerator[Event, None]) -> Messages:
    async with aclosing(events):
        started = await anext(events)
        assert isinstance(started, Started)
        if not started.pid:
            raise Invalid(await _why_not_started(events))
        yield {"event": {"start": {"pid": started.pid}}}
        async for event in events:
            match event:
                case Output(is_stderr, data):
                    yield {"event": {"data": {"pty" if started.tty else "stderr" if is_stderr else "stdout": data}}}
                case Lost() if not started.tty:
                    raise ConnectError("data_loss", f"{event.size:,} bytes of output were lost. The process runs on.")
                case Exited():
                    yield {"event": {"end": _ending(event)}}


async def _why_not_started(events: AsyncIterator[Event]) -> str:
    event = await anext(events)
    words = event.data[:MAX_REASON_BYTES].decode(errors="replace").strip() if isinstance(event, Output) else ""
    return f"The process could not be started. {words}."


def _ending(exited: Exited) -> Message:
    if not exited.signal:
        status = f"exit status {exited.exit_code}"
        ending: Message = {"exitCode": exited.exit_code, "exited": True, "status": status}
        return ending | {"error": status} if exited.exit_code else ending
    status = f"signal: {(signal.strsignal(exited.signal) or '').lower() if 0 < exited.signal < signal.NSIG else ''}"
    error = f"{status}, for lack of memory" if exited.out_of_memory else status
    return {"exitCode": -1, "status": status, "error": error}


async def list_processes(caller: Caller, asked: Empty) -> Message:
    return {"processes": [_listed(each) for each in await _running(caller)]}


async def _running(caller: Caller) -> list[CommandStatus]:
    return [each for each in (await commands.list_commands(*caller.at)).items if _CONFIG in each.labels]


def _listed(command: CommandStatus) -> Message:
    cmd, *args = map(as_text, command.command or [""])
    config: Message = {"cmd": cmd, "args": args}
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        config = msgspec.json.decode(command.labels[_CONFIG], type=Message) | config
    tag = {"tag": as_text(command.labels[_TAG])} if _TAG in command.labels else {}
    return {"pid": command.pid, "config": config, **tag}


async def send_input(caller: Caller, asked: SendInput) -> Message:
    await _feed(caller, await _name(caller, asked.process), asked.input)
    return {}


async def stream_input(caller: Caller, events: AsyncIterator[InputEvent]) -> Message:
    """Each piece is a call of its own, so a client that is silent holds no connection for a suspend to cut."""
    name = None
    async for event in events:
        if event.start:
            name = await _name(caller, event.start.process)
        if event.data:
            if name is None:
                raise Invalid("The stream has `data` before its `start`.")
            await _feed(caller, name, event.data.input)
    return {}


async def _feed(caller: Caller, name: str, given: Input) -> None:
    if (given.stdin is None) == (given.pty is None):
        raise Invalid("`input` must have either `stdin` or `pty`.")
    await commands.feed_command(*caller.at, name, _once(given.stdin or given.pty or b""))


async def close_stdin(caller: Caller, asked: Selected) -> Message:
    name = await _name(caller, asked.process)
    try:
        await commands.feed_command(*caller.at, name, _once(b""), close=True)
    except Conflict as error:
        if error.reason != "NoInput":
            raise
    return {}


async def update(caller: Caller, asked: Update) -> Message:
    name = await _name(caller, asked.process)
    if asked.pty:
        await commands.resize_terminal(*caller.at, name, rows=asked.pty.size.rows, cols=asked.pty.size.cols)
    return {}


async def send_signal(caller: Caller, asked: SendSignal) -> Message:
    await commands.signal_command(*caller.at, await _name(caller, asked.process), name=_SIGNALS[asked.signal])
    return {}


async def _name(caller: Caller, selector: Selector) -> str:
    """What the guest knows the command by."""
    if (selector.pid is None) == (selector.tag is None):
        raise Invalid("`process` must have either `pid` or `tag`.")
    if selector.tag is None:
        return f"@{selector.pid}"
    for command in await _running(caller):
        if command.labels.get(_TAG) == selector.tag:
            return command.id
    raise NotFound(f'No process has the tag "{selector.tag[:80]}".')


async def _once(data: bytes) -> Chunks:
    yield data
