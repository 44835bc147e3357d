"""A context: a kernel, and the executions that wait for it. One thread does all that concerns the kernel.

A kernel that dies is started again by the next execution. Only a user ever ends one that is alive, as its variables
may have taken hours to compute.
"""

from __future__ import annotations

import _thread
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..commands import TICK_S, Commands
from ..settings import Settings
from ..wire import RequestError
from .executions import GRACE_S, Execution
from .kernel import Kernel, KernelGone
from .languages import Language

MAX_WAITING = 64

_READ_AT_START = ("HOME", "IPYTHON", "JUPYTER", "LANG", "LC_", "LD_", "NODE_", "PATH", "PYTHON", "TZ")
"""The beginnings of variables that it is too late to set in a kernel that runs."""
_NOT_RUN = ("NotRun", "It was interrupted before its turn came: its context was busy with other code.")


class Context:
    def __init__(
        self,
        name: str,
        language: Language,
        folder: str,
        env: dict[str, str],
        settings: Settings,
        commands: Commands,
        changed: threading.Condition,
        identity: Callable[[], bytes],
    ) -> None:
        """`changed` guards the queue and every execution. `identity` differs in each copy of a sandbox's memory."""
        self.id, self.language, self.folder, self._env = name, language, folder, env
        self._settings, self._commands, self._changed, self._identity = settings, commands, changed, identity
        self.kernel: Kernel | None = None
        self.queue: list[Execution] = []
        """The first is under way."""
        self._has_state = self._removed = False
        self._seeded_for, self._setup_code, self._notice = b"", "", ""
        self._counted_at = 0.0
        self._wakeup_read, self._wakeup_write = os.pipe()
        os.set_blocking(self._wakeup_write, False)
        _thread.start_new_thread(self._serve, ())

    def describe(self) -> dict[str, object]:
        return {"id": self.id, "language": self.language.name, "cwd": self.folder, "busy": bool(self.queue)}

    # For requests, which hold the lock.

    def submit(self, execution: Execution) -> None:
        if len(self.queue) > MAX_WAITING:
            raise RequestError("Conflict", f"{MAX_WAITING} pieces of code wait for this context, which is the limit.")
        if execution.env and not self.language.assign:
            cause = f"A {self.language.name} kernel's variables cannot be changed"
            raise RequestError("Invalid", f"{cause}. Create a context that has them.")
        self.queue.append(execution)
        self.wake()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wakeup_write, b"\0")

    def stop(self, *, for_good: bool) -> None:
        name, what = ("ContextRemoved", "removed") if for_good else ("ContextRestarted", "restarted")
        for execution in self.queue:
            execution.fail(name, f"Its context was {what}.")
        self._changed.notify_all()
        self._removed, self._notice = for_good, ""
        if self.kernel:
            self.kernel.stop()
        self.wake()

    # Its own thread.

    def _serve(self) -> None:
        while not self._removed:
            execution = self.queue[0] if self.queue else None
            try:
                if execution:
                    self._execute(execution)
                elif self.kernel:
                    self.kernel.receive(None, self._wakeup_read)  # What its threads print now is nobody's.
                else:
                    os.read(self._wakeup_read, 4096)
            except KernelGone:
                self._bury(execution)
            except Exception as error:
                refusal = error if isinstance(error, RequestError) else RequestError("Failed", f"It failed: {error!r}.")
                with self._changed:
                    if execution:
                        execution.refuse(refusal)
            with self._changed:
                if execution:
                    execution.end()
                    self.queue.remove(execution)
                    self._changed.notify_all()
        self._discard_kernel()
        with self._changed:
            os.close(self._wakeup_read)
            os.close(self._wakeup_write)

    def _bury(self, execution: Execution | None) -> None:
        assert self.kernel
        kernel, self.kernel = self.kernel, None
        words = f"The {self.language.name} kernel {kernel.close()}. Its variables are lost."
        with self._changed:
            if execution and not execution.ended:
                execution.fail("KernelDied", words)
            elif self._has_state and not kernel.stopped:
                self._notice = f"{words} This code runs in a new one.\n"

    def _discard_kernel(self) -> None:
        if self.kernel:
            self.kernel.stop()
            self._bury(None)

    def _execute(self, execution: Execution) -> None:
        code, env = execution.code, execution.env
        if not self._is_wanted(execution):
            return
        self._prepare(*execution.setup)
        if code is None or not self._is_wanted(execution):
            return
        self._assign(env)
        with self._changed:
            execution.write("stderr", self._notice)
            self._has_state, self._notice = True, ""
        reply = self._run(code, execution)
        with self._changed:
            execution.take_reply(reply)
            self._changed.notify_all()
        self._assign({name: self._usual(name) for name in env})

    def _is_wanted(self, execution: Execution) -> bool:
        with self._changed:
            if execution.interrupted:
                execution.fail(*_NOT_RUN)
            return not execution.ended

    def _prepare(self, env: dict[str, str], code: str) -> None:
        """Have a kernel that runs, with these variables and this code behind it, and random state of its own."""
        news = {name: value for name, value in env.items() if self._env.get(name) != value}
        self._env = {**self._env, **news}
        if self.kernel and not self.kernel.is_alive:
            self._bury(None)
        if not self._has_state and any(name.startswith(_READ_AT_START) or not self.language.assign for name in news):
            self._discard_kernel()
        if self.kernel:
            self._assign(news)
        else:
            (kernel := Kernel(self.language, self._commands)).start(self._settings, self.folder, self._env)
            self.kernel, self._has_state, self._setup_code, self._seeded_for = kernel, False, "", self._identity()
        if self._seeded_for != (identity := self._identity()):
            self._seeded_for = identity
            self._run_silently(self.language.reseed)
        if code and code != self._setup_code:
            self._setup_code = code
            self._run_silently(code)

    def _usual(self, name: str) -> str | None:
        inherited = self._settings.environment.get(name.encode(errors="surrogateescape"))
        return self._env.get(name, None if inherited is None else inherited.decode(errors="surrogateescape"))

    def _assign(self, env: dict[str, str] | dict[str, str | None]) -> None:
        if assign := self.language.assign:
            self._run_silently("\n".join(assign(name, value) for name, value in env.items()))

    def _run_silently(self, code: str) -> None:
        if code:
            self._run(code, None)

    def _run(self, code: str, execution: Execution | None) -> dict[str, object]:
        """Returns the kernel's reply. Its output ends when it says that it is idle, which may come before or after."""
        kernel = self.kernel
        assert kernel
        options = {"silent": not execution, "store_history": bool(execution), "allow_stdin": False}
        content = {"code": code, "user_expressions": {}, "stop_on_error": False, **options}
        request, self._counted_at = kernel.send("execute_request", content), time.monotonic()
        reply: dict[str, object] | None = None
        has_begun = is_idle = False
        interrupt_at = 0.0
        while reply is None or not is_idle:
            asked_at = time.monotonic()
            messages = [each for each in kernel.receive(self._pause_s(), self._wakeup_read) if each.parent == request]
            if (reply is not None or is_idle) and not messages and time.monotonic() - asked_at >= TICK_S:
                break  # A kernel drops messages if they are not read in time, and an interrupt can cost it its reply.
            with self._changed:
                news = self._count_time()
                for message in messages:
                    has_begun |= message.kind == "execute_input"
                    if message.kind == "execute_reply":
                        reply = message.content or {}
                    elif message.kind == "status":
                        is_idle = (message.content or {}).get("execution_state") == "idle"
                    elif execution:
                        execution.take(message)
                        news |= message.kind != "execute_input"  # That can wait, and go with what follows.
                if news:
                    self._changed.notify_all()
            if execution and execution.interrupted and has_begun and not is_idle and asked_at >= interrupt_at:
                interrupt_at = time.monotonic() + GRACE_S
                kernel.interrupt()
        return reply or {}

    def _pause_s(self) -> float:
        return min((TICK_S, *filter(None, (each.pause_s for each in self.queue if not each.ended))))

    def _count_time(self) -> bool:
        """Whether that has ended any."""
        now, unended = time.monotonic(), [each for each in self.queue if not each.ended]
        passed_s, self._counted_at = min(now - self._counted_at, 2 * TICK_S), now
        for execution in unended:
            execution.count_time(passed_s)
            if execution.interrupted and execution is not self.queue[0]:
                execution.fail(*_NOT_RUN)
        self.queue[1:] = [each for each in self.queue[1:] if not each.ended]
        return any(each.ended for each in unended)
