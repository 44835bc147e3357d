"""The tables of contexts and executions, and the requests about them. One lock covers both, and all that is in them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from ..commands import KEEP_ALIVE_S, TICK_S, Commands
from ..programs import CommandSpec
from ..settings import Settings
from ..wire import Request, RequestError
from . import languages
from .context import Context
from .executions import Execution

MAX_CONTEXTS = 32
MAX_FINISHED = 256
MAX_FINISHED_BYTES = 4 << 20
"""What finished executions keep together, once another has begun or been read. It is in every snapshot."""
BATCH_BYTES = 256 << 10


class Interpreter:
    def __init__(self, settings: Settings, commands: Commands, identity: Callable[[], bytes]) -> None:
        self._settings, self._commands, self._identity = settings, commands, identity
        self._changed = threading.Condition(threading.Lock())
        self._contexts: dict[str, Context] = {}
        self._executions: dict[str, tuple[Execution, Context]] = {}

    def route(self, request: Request, parts: list[str]) -> bool:
        """False if the request is none of these."""
        handlers: dict[tuple[str, ...], Callable[..., None]] = {
            ("GET", "contexts"): self._list,
            ("POST", "contexts"): self._create,
            ("DELETE", "contexts", "*"): self._remove,
            ("POST", "contexts", "*", "restart"): self._restart,
            ("POST", "executions"): self._run,
            ("GET", "executions", "*"): self._attach,
            ("POST", "executions", "*", "interrupt"): self._interrupt,
        }
        if handler := handlers.get((request.method, *parts[:1], *["*"] * len(parts[1:2]), *parts[2:])):
            handler(request, *parts[1:2])
        return handler is not None

    def start_kernels(self) -> list[Execution]:
        """Those that the task names. Each start has ended when its execution has."""
        starts = []
        with self._changed:
            for name in self._settings.kernels:
                try:
                    self._default(languages.canonical(name)).submit(start := Execution(None, {}, None))
                    starts.append(start)
                except RequestError:
                    continue  # The first to run code in it is told.
        return starts

    def warm_up(self) -> None:
        for start in self.start_kernels():
            self._await(start)

    def state(self) -> tuple[list[str], set[int]]:
        """The languages in which code runs now, and the processes that kernels have when they are idle."""
        with self._changed:
            contexts = self._contexts.values()
            running = [each.language.name for each in contexts if each.queue]
            return running, {pid for each in contexts if (kernel := each.kernel) for pid in kernel.pids}

    # Contexts.

    def _list(self, request: Request) -> None:
        with self._changed:
            items = [each.describe() for each in self._contexts.values()]
        request.answer({"items": items, "cwd": os.fsdecode(self._settings.folder)})

    def _create(self, request: Request) -> None:
        body, spec = self._read(request)
        folder = os.fsdecode(os.path.normpath(spec.folder))
        if not os.path.isdir(folder):
            raise RequestError("Invalid", f'`cwd` must be a folder, and "{folder[:1000]}" is none.')
        with self._changed:
            if not (context := self._contexts.get(spec.id)):
                context = self._add(spec.id, _language_of(body), folder, _variables(body, "env"))
            context.submit(start := Execution(None, {}, None))
        if refusal := self._await(start):
            self._drop(context)
            raise refusal
        request.answer({**context.describe(), "busy": False})

    def _remove(self, request: Request, name: str) -> None:
        with self._changed:
            context = self._find(name)
        self._drop(context)
        request.answer({})

    def _restart(self, request: Request, name: str) -> None:
        with self._changed:
            (context := self._find(name)).stop(for_good=False)
            del context.queue[1:]
            context.submit(start := Execution(None, {}, None))
        if refusal := self._await(start):
            raise refusal
        request.answer({})

    def _find(self, name: str) -> Context:
        """A language's default context has the language's name, and is made at its first use."""
        if name not in self._contexts and not languages.is_built_in(name):
            raise RequestError("NotFound", f'There is no context "{name[:128]}".')
        return self._default(name)

    def _default(self, language: str) -> Context:
        return self._contexts.get(language) or self._add(language, language, os.fsdecode(self._settings.folder), {})

    def _add(self, name: str, language: str, folder: str, env: dict[str, str]) -> Context:
        if len(self._contexts) >= MAX_CONTEXTS:
            raise RequestError("Conflict", f"There are {MAX_CONTEXTS} contexts, which is the limit. Remove one.")
        found = languages.find(language, self._settings.environment)
        shared = (self._settings, self._commands, self._changed, self._identity)
        context = self._contexts[name] = Context(name, found, folder, env, *shared)
        return context

    def _drop(self, context: Context) -> None:
        with self._changed:
            if self._contexts.get(context.id) is context:
                self._contexts.pop(context.id).stop(for_good=True)

    def _await(self, execution: Execution) -> RequestError | None:
        with self._changed:
            execution.attached += 1
            self._changed.wait_for(lambda: execution.ended)
        return execution.refusal

    # Executions.

    def _run(self, request: Request) -> None:
        body, spec = self._read(request)
        if not isinstance(code := body.get("code"), str):
            raise RequestError("Invalid", "`code` must be text.")
        if body.get("context") and body.get("language"):
            raise RequestError("Invalid", "A context has its own language. Name one or the other.")
        if not isinstance(setup := body.get("setup") or {}, dict):
            raise RequestError("Invalid", "`setup` must be an object.")
        execution = Execution(code, _variables(body, "env"), spec.timeout_s)
        setup_env, setup_code = _variables(setup, "env"), _variables(setup, "code")
        with self._changed:
            if spec.id not in self._executions:
                name = body.get("context")
                context = self._find(str(name)) if name else self._default(_language_of(body))
                execution.setup = (setup_env, setup_code.get(context.language.name, ""))
                context.submit(execution)
                self._executions[spec.id] = (execution, context)
                self._trim()
        self._follow(request, spec.id, 0)

    def _attach(self, request: Request, name: str) -> None:
        self._follow(request, name, request.number("offset", 0, 1 << 31, default=0))

    def _interrupt(self, request: Request, name: str) -> None:
        with self._changed:
            execution, context = self._execution(name)
            if not execution.ended:
                execution.interrupted = True
                context.wake()
        request.answer({})

    def _follow(self, request: Request, name: str, offset: int) -> None:
        """The reply begins with the first line, so that a kernel that cannot start is an error like any other."""
        with self._changed:
            if (lines := (execution := self._execution(name)[0]).lines) is None:
                raise RequestError("Conflict", "The code has run, but its output is no longer kept.")
            execution.attached += 1
        last, silent_s = False, 0.0
        try:
            while not last:
                batch, last = self._next_lines(execution, lines, offset)
                if execution.refusal and not request.replying:
                    raise execution.refusal
                if not (batch or last):
                    request.check_caller()
                    silent_s += TICK_S
                if batch or last or silent_s >= KEEP_ALIVE_S:
                    if not request.replying:
                        request.begin("application/x-ndjson")
                    request.write(b"".join(batch) or b"\n", last=last)
                    offset, silent_s = offset + len(batch), 0
        finally:
            with self._changed:
                execution.attached -= 1
                if last:
                    self._trim()

    def _next_lines(self, execution: Execution, lines: list[bytes], offset: int) -> tuple[list[bytes], bool]:
        """None after a tick of silence. With them, whether they are the last."""
        with self._changed:
            self._changed.wait_for(lambda: len(lines) > offset or execution.ended, TICK_S)
            end, size_bytes = offset, 0
            while end < len(lines) and size_bytes < BATCH_BYTES:
                end, size_bytes = end + 1, size_bytes + len(lines[end])
            return lines[offset:end], execution.ended and end >= len(lines)

    def _trim(self) -> None:
        room_bytes = MAX_FINISHED_BYTES
        finished = [(name, each) for name, (each, _) in self._executions.items() if each.ended]
        for name, _ in finished[:-MAX_FINISHED]:
            del self._executions[name]
        for _, execution in reversed(finished):
            if execution.size_bytes > room_bytes:
                execution.lines, execution.size_bytes = None, 0
            room_bytes -= execution.size_bytes

    def _execution(self, name: str) -> tuple[Execution, Context]:
        if name not in self._executions:
            raise RequestError("NotFound", f'There is no execution "{name[:128]}". It may have finished long ago.')
        return self._executions[name]

    def _read(self, request: Request) -> tuple[dict[str, object], CommandSpec]:
        """`id`, `cwd` and `timeout` obey the rules for a command's."""
        if not isinstance(body := request.read_json(), dict):
            raise RequestError("Invalid", "The request must be a JSON object.")
        shared = {name: body.get(name) for name in ("id", "cwd", "timeout")}
        return body, CommandSpec({**shared, "command": ["kernel"]}, self._settings.folder, {})


def _language_of(body: dict[str, object]) -> str:
    return languages.canonical(str(body.get("language") or languages.PYTHON))


def _variables(body: dict[str, object], field: str) -> dict[str, str]:
    given = body.get(field) or {}
    if isinstance(given, dict) and all(
        name and "=" not in name and isinstance(text, str) and "\0" not in name + text for name, text in given.items()
    ):
        return given
    raise RequestError("Invalid", f'`{field}` must be an object of texts with no NUL, whose names have no "=".')
