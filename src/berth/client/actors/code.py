"""Code in an actor's Jupyter kernels: runs it once, and follows it across suspends, forks and restarts.

As with a command, the client names the execution, so a request that is sent again finds it and does not run it again.
"""

import base64
import json
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

from berth.client.actors.calls import ActorCalls
from berth.client.actors.commands import OnText
from berth.client.api import Json
from berth.client.transport.requests import RetryBudget, encode
from berth.client.transport.response import Disconnected
from berth.model.errors import BerthError, Invalid, Unavailable
from berth.model.executions import MAX_LINE_BYTES, MAX_OUTPUT_BYTES, TABLE
from berth.net.lines import Lines

_INTERRUPT_TIMEOUT_S = 5.0
_SHOWN_CHARS = 2000


@dataclass(frozen=True, repr=False)
class Display:
    """Something that code has shown, or its last expression's value, in each format that the kernel has for it."""

    formats: dict[str, Any]
    """By media type. Images are in Base64."""
    is_value: bool

    @property
    def text(self) -> str | None:
        return self.formats.get("text/plain")

    @property
    def html(self) -> str | None:
        return self.formats.get("text/html")

    @property
    def json(self) -> Any:
        return self.formats.get("application/json")

    @property
    def table(self) -> dict[str, list[Any]] | None:
        """A DataFrame's columns, by name."""
        return self.formats.get(TABLE)

    @property
    def png(self) -> bytes | None:
        return base64.b64decode(encoded) if (encoded := self.formats.get("image/png")) else None

    def __repr__(self) -> str:
        return f"Display({str(self.text)[:_SHOWN_CHARS]!r}, formats={list(self.formats)})"


@dataclass(frozen=True)
class CodeError:
    """What the code raised. Berth's own names are `KernelDied`, `StillRunning`, `NotRun` and `Context...`."""

    name: str
    value: str
    traceback: str = field(repr=False)


@dataclass(frozen=True)
class Execution:
    stdout: str
    stderr: str
    results: list[Display]
    error: CodeError | None
    count: int | None
    """How many pieces of code its kernel has run, with this one."""
    timed_out: bool
    truncated: bool
    """There was more output than is kept."""

    @property
    def text(self) -> str | None:
        """The value of its last expression, as a prompt would print it."""
        return next((each.text for each in self.results if each.is_value), None)

    @property
    def ok(self) -> bool:
        return self.error is None and not self.timed_out

    def check(self) -> Self:
        """Raises `CodeFailed` unless it is `ok`."""
        if not self.ok:
            raise CodeFailed(self)
        return self


class CodeFailed(BerthError):
    """Raised only where it was asked for, with `check`."""

    def __init__(self, execution: Execution) -> None:
        super().__init__(execution)
        self.execution = execution

    def __str__(self) -> str:
        if self.execution.timed_out or not (error := self.execution.error):
            return "The code ran out of time."
        return f"The code raised {error.name}: {error.value[:_SHOWN_CHARS]}\n{error.traceback[-_SHOWN_CHARS:]}".strip()


@dataclass(frozen=True)
class CodeContext:
    id: str
    language: str
    cwd: str
    busy: bool

    @classmethod
    def read(cls, item: Json) -> Self:
        return cls(item["id"], item["language"], item["cwd"], item["busy"])


class AsyncCode:
    """The part of an actor that runs code. A context is a kernel, with variables of its own."""

    _calls: ActorCalls

    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: CodeContext | str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        on_result: Callable[[Display], object] | None = None,
        check: bool = False,
    ) -> Execution:
        """Run code as a notebook would, in a `context` or in a `language`'s default one. The default is Python.

        `env` lasts for this call. `timeout_s` interrupts the code, and so does interrupting the call, but its
        variables stay. With `check`, an error or a timeout raises `CodeFailed`.
        """
        where = {"language": language, "context": context and _id_of(context)}
        spec = {"code": code, **where, "env": dict(env or {}), "timeout": timeout_s}
        execution = await _Run(self._calls, spec, {"stdout": on_stdout, "stderr": on_stderr, "result": on_result}).end()
        return execution.check() if check else execution

    async def create_context(
        self, *, language: str | None = None, cwd: str | None = None, env: Mapping[str, str] | None = None
    ) -> CodeContext:
        """Returns once its kernel runs."""
        spec = {"id": os.urandom(8).hex(), "language": language, "cwd": cwd and os.fspath(cwd), "env": dict(env or {})}
        reply = await self._calls.transport.retry(lambda: self._calls.json("POST", "/contexts", {}, encode(spec)))
        return CodeContext.read(reply)

    async def contexts(self) -> list[CodeContext]:
        """A language's default context is among them once it has been used, and has the language's name."""
        return [CodeContext.read(item) for item in (await self._calls.repeatable("GET", "/contexts", {}))["items"]]

    async def restart_context(self, context: CodeContext | str = "python") -> None:
        """End its code and all that that has started, and forget its variables."""
        await self._calls.once("POST", f"/contexts/{_id_of(context)}/restart", {})

    async def remove_context(self, context: CodeContext | str) -> None:
        await self._calls.once("DELETE", f"/contexts/{_id_of(context)}", {})


class _Run:
    def __init__(self, calls: ActorCalls, spec: Json, listeners: Mapping[str, Callable[[Any], object] | None]) -> None:
        self._calls, self._listeners, self._id = calls, listeners, os.urandom(8).hex()
        self._start: bytes | None = encode({"id": self._id, **spec})
        """Until it is known to have started. After a rollback, to send it again would be a second run."""
        self._lines = self._size_bytes = 0
        self._texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
        self._results: list[Display] = []
        self._error: CodeError | None = None
        self._count: int | None = None
        self._outcome: Execution | None = None
        self._budget: RetryBudget | None = None
        """For the outage that began after the last that was heard."""

    async def end(self) -> Execution:
        try:
            while not self._outcome:
                try:
                    await self._follow()
                except Unavailable:
                    self._budget = self._budget or self._calls.transport.retry_budget()
                    if not (self._outcome or await self._budget.back_off()):
                        raise
        except BaseException as error:
            if self._start is None or not isinstance(error, BerthError):
                await self._calls.transport.io.shield(self._interrupt_quietly())
            raise
        return self._outcome

    async def _follow(self) -> None:
        if self._start:
            opening = self._calls.open("POST", "/executions", {}, self._start)
        else:
            opening = self._calls.open("GET", f"/executions/{self._id}", {"offset": self._lines})
        async with await opening as response:
            self._start, lines = None, Lines(MAX_LINE_BYTES)
            async for chunk in response:
                self._budget = None
                for line in filter(None, lines.feed(chunk)):
                    await self._notify(*self._take(line))
        if not self._outcome:
            raise Disconnected(f'The answer of actor "{self._calls.name}" ended before its code had.')

    def _take(self, line: bytes) -> tuple[str, object]:
        self._lines, self._size_bytes = self._lines + 1, self._size_bytes + len(line)
        with self._calls.parsing():
            if self._size_bytes > MAX_OUTPUT_BYTES:
                raise ValueError("too much output")
            match (event := json.loads(line))["type"]:
                case "stdout" | "stderr" as stream:
                    self._texts[stream].append(text := str(event["text"]))
                    return stream, text
                case "result":
                    self._results.append(shown := Display(dict(event["data"]), bool(event["main"])))
                    return "result", shown
                case "start":
                    self._count = int(event["count"])
                case "error":
                    self._error = CodeError(*(str(event[name]) for name in ("name", "value", "traceback")))
                case "end":
                    stdout, stderr = map("".join, self._texts.values())
                    ending = bool(event["timedOut"]), bool(event["truncated"])
                    self._outcome = Execution(stdout, stderr, self._results, self._error, self._count, *ending)
        return "", None

    async def _notify(self, kind: str, value: object) -> None:
        if (listener := self._listeners.get(kind)) and isinstance(outcome := listener(value), Awaitable):
            await outcome

    async def _interrupt_quietly(self) -> None:
        """If this fails, the actor does so by itself."""
        with suppress(BerthError):
            await self._calls.json("POST", f"/executions/{self._id}/interrupt", {}, None, _INTERRUPT_TIMEOUT_S)


def _id_of(context: CodeContext | str) -> str:
    name = context.id if isinstance(context, CodeContext) else context
    if not (name.isascii() and name[:1].isalnum() and all(each.isalnum() or each in "-_.+" for each in name)):
        raise Invalid(f'"{name[:80]}" is not the id of a context. `contexts()` lists them.')
    return name
