"""One command in an actor: starts it once, and follows its output across suspends, forks and restarts.

The client names the command, so a start that is sent again finds it and does not run it again. Once the actor has
said that it began, the start is never sent again: after a rollback that would be a second run.
"""

import codecs
import json
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from signal import Signals
from typing import Literal, Self

from berth.client.actors.calls import WAKE_TIMEOUT_S, ActorCalls
from berth.client.actors.results import CommandInfo, Output, Result
from berth.client.actors.sources import Data, pieces
from berth.client.api import Json
from berth.client.transport.requests import encode
from berth.client.transport.response import Response
from berth.model.errors import BerthError, Conflict, Invalid, NotFound, TimedOut, Unavailable

KEEP_BYTES = 16 * 2**20
"""Of each of stdout and stderr, a `Result` has the last so many."""

_MAX_FRAME_BYTES = 256 * 1024
_KILL_TIMEOUT_S = 5.0
_STEADY_S = 2.0
"""A connection that has lasted this long has ended the outage before it."""
_STREAMS: dict[bytes, Literal["stdout", "stderr"]] = {b"O": "stdout", b"E": "stderr"}

Argv = str | Sequence[str]
"""Text is a line for `sh -c`. A list is a program and its arguments, with no shell."""
OnText = Callable[[str], object]
Size = tuple[int, int]
"""Rows, then columns."""


def command_spec(
    command: Argv,
    env: Mapping[str, str] | None,
    cwd: str | None,
    user: str | None,
    timeout_s: float | None,
    tty: Size | None,
) -> Json:
    words = ["sh", "-c", command] if isinstance(command, str) else [os.fspath(word) for word in command]
    if not words:
        raise Invalid("The command is empty. Give a program and its arguments, or a line for the shell.")
    size = tty and {"rows": tty[0], "cols": tty[1]}
    where = cwd and os.fspath(cwd)
    spec = {"command": words, "env": dict(env or {}), "cwd": where, "timeout": timeout_s, "tty": size}
    return spec if user is None else spec | {"user": user}


class AsyncCommand:
    """Iterate over it for its output. In a `with` block, it is killed if it is still running at the end."""

    def __init__(self, calls: ActorCalls, command_id: str | None = None, start: Json | None = None) -> None:
        if command_id is not None and not (command_id.isascii() and command_id.replace("-", "").isalnum()):
            raise Invalid(f'"{command_id[:80]}" is not the id of a command. See `berth actor ps {calls.name}`.')
        self.id = command_id or os.urandom(8).hex()
        self.pid: int | None = None
        self.exit_code: int | None = None
        """None until `wait`, `result` or the output has seen the end."""
        self.timed_out = self.out_of_memory = False
        self.offset = 0
        """How much output has been read or lost. Reading goes on from here."""
        self.lost_bytes = 0
        self._calls, self._route = calls, f"/commands/{self.id}"
        self._start = start
        """Until it is known to have started."""
        self._foreground = start is not None and not start["background"]
        self._response: Response | None = None
        """A connection that is attached, and that no call is reading."""
        self._attached_to_output = True
        self._kept = {kind: bytearray() for kind in _STREAMS}
        self._dropped_bytes = 0
        """With `_kept`, all that the calls of `result` have read."""
        self._stop_feeding: Callable[[], object] | None = None
        self._decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in _STREAMS}
        self._input_failure: Exception | None = None
        self._abandoned = False

    def __repr__(self) -> str:
        return f"<AsyncCommand {self.id} in {self._calls.namespace}/{self._calls.name}>"

    async def __aenter__(self) -> Self:
        try:
            await self.begin()
        except BaseException as error:
            if isinstance(error, Unavailable) or not isinstance(error, BerthError):
                await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.detach()
        if self.exit_code is None:
            self._abandoned = True
            self._end_feeding()
            await self._calls.transport.io.shield(self._kill_quietly())

    def __aiter__(self) -> AsyncGenerator[Output, None]:
        return self.output()

    async def begin(self, *, keep_awake: bool = False) -> None:
        """Start it, unless that has been done."""
        if (start := self._start) is None:
            return
        body = encode({"id": self.id, **start})

        async def attempt() -> None:
            self._response = response = await self._calls.open("POST", "/commands", {"keepAwake": keep_awake}, body)
            try:
                self._apply_frame(*await self._frame(response))
                self._start = None
                if start["background"]:
                    await self._finish(response)
            except BaseException:
                self.detach()
                raise

        await self._calls.transport.retry(attempt)

    def detach(self) -> None:
        """Let go of its output. A background command runs on; any other is killed after 30 s of this."""
        if response := self._response:
            self._response = None
            response.close()

    async def output(self) -> AsyncGenerator[Output, None]:
        """Its output from `offset` until it exits, as it comes. A slow reader slows the command down."""
        async with aclosing(self._frames(with_output=True)) as frames:
            async for kind, payload in frames:
                if kind in _STREAMS:
                    yield Output(_STREAMS[kind], payload, self._decoders[kind].decode(payload))
        for kind, decoder in self._decoders.items():
            if rest := decoder.decode(b"", final=True):
                yield Output(_STREAMS[kind], b"", rest)

    async def result(
        self,
        *,
        stdin: Data | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        keep_bytes: int = KEEP_BYTES,
        timeout_s: float | None = None,
    ) -> Result:
        """Read its output from `offset` until it exits, and `feed` it `stdin` meanwhile. `TimedOut` leaves it running.

        The callbacks get all of the output as text, as it comes. A later call goes on with the same result, and with
        the `stdin` that was first given.
        """
        await self.begin()
        kept, listeners = self._kept, {b"O": on_stdout, b"E": on_stderr}
        unkept_before = self._unkept_bytes()
        if stdin is not None and self._stop_feeding is None:
            self._stop_feeding = self._calls.transport.io.spawn(self.feed(stdin))
        try:
            async with aclosing(self._frames(with_output=True, timeout_s=timeout_s)) as frames:
                async for kind, payload in frames:
                    if payload and (tail := kept.get(kind)) is not None:
                        tail += payload
                        del tail[: max(len(tail) - keep_bytes, 0)]
                        await self._notify(listeners[kind], kind, payload)
        finally:
            self._dropped_bytes += self._unkept_bytes() - unkept_before
        for kind, listener in listeners.items():
            await self._notify(listener, kind, b"")
        assert self.exit_code is not None
        stdout, stderr = bytes(kept[b"O"]), bytes(kept[b"E"])
        return Result(self.exit_code, self.timed_out, stdout, stderr, self._dropped_bytes, self.out_of_memory)

    async def wait(self, *, timeout_s: float | None = None) -> int:
        """Its exit code, leaving its output unread. `TimedOut` leaves it running."""
        if self.exit_code is None:
            await self.begin()
            async for _ in self._frames(with_output=False, timeout_s=timeout_s):
                pass
        assert self.exit_code is not None
        return self.exit_code

    async def write(self, data: Data, *, close: bool = False) -> None:
        """Send to its stdin, and with `close` end that. It returns once the command has room for the data.

        Each piece is a call of its own, so a source that is silent holds no connection for a suspend to cut.
        """
        await self.begin()
        route, source = f"{self._route}/stdin", pieces(data, self._calls.transport.io)
        if isinstance(data, bytes | str):
            await self._calls.once("POST", route, {"close": close}, source, None)
            return
        async for piece in source:
            if self.exit_code is not None or self._abandoned:
                return  # The source may have no end.
            if piece:
                await self._calls.once("POST", route, {}, piece, None)
        if close:
            await self._calls.once("POST", route, {"close": True})

    async def kill(self, signal: str | Signals = "KILL") -> None:
        """Send it a signal, such as `TERM` or `INT`. To a command that has ended, that does nothing."""
        name = (signal.name if isinstance(signal, Signals) else signal).upper().removeprefix("SIG")
        await self._calls.once("POST", f"{self._route}/signal", {"name": name})

    async def resize(self, rows: int, columns: int) -> None:
        await self._calls.repeatable("POST", f"{self._route}/resize", {"rows": rows, "cols": columns})

    async def feed(self, data: Data) -> None:
        """`write` all of `data` and close, while another reads. A command whose input is cut short is killed."""
        try:
            await self.write(data, close=True)
        except (Conflict, NotFound):
            pass  # It has closed its stdin or exited, as is its right.
        except Exception as error:
            with suppress(BerthError):
                if isinstance(error, Unavailable) and not await self._is_running():
                    return
            if self.exit_code is None:
                self._input_failure = error
                await self._kill_quietly()

    def _unkept_bytes(self) -> int:
        return self.offset - sum(map(len, self._kept.values()))

    def _end_feeding(self) -> None:
        if self._stop_feeding:
            self._stop_feeding()

    async def _is_running(self) -> bool:
        return any(each.id == self.id and each.running for each in await list_commands(self._calls))

    async def _kill_quietly(self) -> None:
        """If this fails, the actor kills a foreground command by itself."""
        with suppress(BerthError):
            await self._calls.json("POST", f"{self._route}/signal", {"name": "KILL"}, None, _KILL_TIMEOUT_S)

    async def _notify(self, listener: OnText | None, kind: bytes, data: bytes) -> None:
        if listener and (text := self._decoders[kind].decode(data, final=not data)):
            outcome = listener(text)
            if isinstance(outcome, Awaitable):
                await outcome

    async def _frames(
        self, *, with_output: bool, timeout_s: float | None = None
    ) -> AsyncGenerator[tuple[bytes, bytes], None]:
        """Up to the exit, attaching again whenever the connection is cut."""
        await self.begin()
        if self._attached_to_output != with_output:
            self.detach()  # Output that is attached and unread would hold the command up.
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        budget, response = None, None
        try:
            while True:
                attached_at = None
                try:
                    response = self._response or await self._attach(with_output, deadline)
                    self._response, attached_at = None, time.monotonic()
                    while (frame := await self._next_frame(response, deadline))[0] != b"X":
                        budget = budget if frame[0] == b"S" else None
                        yield frame
                    await self._finish(response)
                    break
                except Unavailable:
                    self._left_s(deadline)
                    if response:
                        response.close()
                        response = None
                    if budget is None or (attached_at and time.monotonic() - attached_at > _STEADY_S):
                        budget = self._calls.transport.retry_budget()
                    if not await budget.back_off():
                        raise
        except TimedOut:
            if self._foreground:  # Were it let go, it would lose output, and be killed before long.
                self._response, self._attached_to_output, response = response, with_output, None
            raise
        finally:
            if response:
                response.close()
        if self._input_failure:
            raise self._input_failure

    async def _next_frame(self, response: Response, deadline: float | None) -> tuple[bytes, bytes]:
        response.set_timeout(self._left_s(deadline))
        self._apply_frame(*(frame := await self._frame(response)))
        return frame

    async def _attach(self, with_output: bool, deadline: float | None) -> Response:
        route, query = ("output", {"offset": self.offset}) if with_output else ("wait", {})
        return await self._calls.open("GET", f"{self._route}/{route}", query, None, self._left_s(deadline))

    def _left_s(self, deadline: float | None) -> float:
        if deadline is None:
            return WAKE_TIMEOUT_S
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimedOut(f'Command {self.id} in actor "{self._calls.name}" is still running. Wait again, or kill it.')
        return min(left_s, WAKE_TIMEOUT_S)

    async def _frame(self, response: Response) -> tuple[bytes, bytes]:
        """A whole frame is read, or nothing is."""
        head = await response.peek(5)
        with self._calls.parsing():
            if (length := int.from_bytes(head[1:])) > _MAX_FRAME_BYTES:
                raise ValueError(f"a frame of {length} bytes")
        payload = (await response.peek(5 + length))[5:]
        await response.skip(5 + length)
        return head[:1], payload

    async def _finish(self, response: Response) -> None:
        """Read the response's end, so that its connection can be used again."""
        with suppress(Unavailable):
            await response.read_some(1)
        response.close()
        self._response = None

    def _apply_frame(self, kind: bytes, payload: bytes) -> None:
        if kind in _STREAMS:
            self.offset += len(payload)
            return
        with self._calls.parsing():
            if kind == b"S":
                self.pid = int(json.loads(payload)["pid"])
            elif kind == b"L":
                lost = int(json.loads(payload)["bytes"])
                self.offset, self.lost_bytes = self.offset + lost, self.lost_bytes + lost
            elif kind == b"X":
                ending = json.loads(payload)
                self.exit_code, self.timed_out = int(ending["exitCode"]), bool(ending["timedOut"])
                self.out_of_memory = bool(ending.get("outOfMemory"))
                self._end_feeding()


async def list_commands(calls: ActorCalls) -> list[CommandInfo]:
    reply = await calls.repeatable("GET", "/commands", {})
    with calls.parsing():
        return [CommandInfo.read(item) for item in reply["items"]]
