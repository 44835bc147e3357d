"""The table of commands, and the requests about them.

The main thread reads their output, reaps them and keeps their time. Each request has a thread of its own. One lock
covers the table and every command in it, and is never held while waiting for a caller or a pipe.
"""

from __future__ import annotations

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from . import programs
from .output import KEPT_BYTES, PIECE_BYTES, Output, Reader, frame, json_frame
from .programs import MAX_TERMINAL_SIDE, CommandSpec, Unrunnable
from .settings import Settings
from .wire import Request, RequestError

MAX_RUNNING = 128
MAX_FINISHED = 256
MAX_FINISHED_BYTES = 4 << 20
"""The output that finished commands keep, together. It is in every snapshot."""
MAX_ORPHAN_PIPES = 256
MAX_SHOWN_CHARS = 4096
ABANDONED_S = 30
KEEP_ALIVE_S = 10
EXIT_WAIT_S = 5
LINGER_S = 1.0
"""How long an exit waits for children that hold the command's pipes, as `tee` does after `exec > >(tee log)`."""
TICK_S = 1.0
"""The clock jumps over a freeze or a suspend. So time is counted in ticks, of which none counts more than double."""

_END_OF_INPUT = b"\x04"


class Command:
    def __init__(self, spec: CommandSpec, lock: threading.Lock) -> None:
        self.id, self.marker, self.background = spec.id, spec.marker, spec.background
        self.words = _abridged(spec.words)
        self.has_terminal, self.takes_input = spec.terminal is not None, spec.stdin
        self.labels, self._spare_children = spec.labels, spec.spare_children
        self.pid = self.signal = 0
        self.stdin: int | None = None
        self.mid_line = False
        self.pipes: dict[int, bytes] = {}
        """Those of its outputs that are still open, with their frame types."""
        self.terminal: int | None = None
        """Kept until it exits, since to close a terminal is to hang up."""
        self.output = Output()
        self.exit_code: int | None = None
        self.timed_out = self.out_of_memory = self.killed = False
        self.left_s = spec.timeout_s
        self.attached = 0
        self.detached_s = 0.0
        self.counted_at = time.monotonic()
        self.changed = threading.Condition(lock)

    @property
    def ending(self) -> dict[str, object]:
        return {
            "exitCode": self.exit_code,
            "timedOut": self.timed_out,
            **({"signal": self.signal} if self.signal else {}),
            **({"outOfMemory": True} if self.out_of_memory else {}),
        }

    def describe(self) -> dict[str, object]:
        sort = {"background": self.background, "tty": self.has_terminal, "running": self.exit_code is None}
        return {"id": self.id, "command": self.words, "pid": self.pid, "labels": self.labels, **sort, **self.ending}

    def count_time(self, now: float) -> float | None:
        """Kill it if its time has come. Returns how soon to count again, if at all."""
        passed_s, self.counted_at = min(now - self.counted_at, 2 * TICK_S), now
        if self.killed or (self.background and self.left_s is None):
            return None
        self.detached_s = 0 if self.attached or self.background else self.detached_s + passed_s
        if self.left_s is not None:
            self.left_s -= passed_s
            self.timed_out = self.left_s <= 0
        if self.timed_out or self.detached_s >= ABANDONED_S:
            if self.timed_out and self._spare_children:
                programs.signal_each({self.pid}, signal.SIGKILL)
            else:
                programs.kill_all({self.pid}, {self.marker})
            self.killed = True
            return None
        return min(TICK_S, self.left_s or TICK_S)

    def close_input(self) -> None:
        if self.stdin is not None:
            os.close(self.stdin)
            self.stdin = None


class Commands:
    def __init__(self, settings: Settings, wake: Callable[[], None]) -> None:
        """`wake` has the main thread look again at `pipes` and `count_time`."""
        self._settings, self._wake = settings, wake
        self._lock = threading.Lock()
        self._all: dict[str, Command] = {}
        self._running: dict[int, Command] = {}
        self._lingering: dict[Command, tuple[int, float]] = {}
        """Those whose own process has exited: its code, and when to finish without the children."""
        self._finished: list[Command] = []
        self._orphan_pipes: dict[int, tuple[Command, bytes]] = {}
        """Pipes that a finished command's children still hold. What comes is kept for its later readers."""

    # For the main thread.

    def pipes(self) -> dict[int, Command | None]:
        """Those to read from now, and whose they are."""
        with self._lock:
            unfinished = (*self._running.values(), *self._lingering)
            wanted = {pipe: each for each in unfinished if not each.output.full for pipe in each.pipes}
            orphans = (pipe for pipe, (command, _) in self._orphan_pipes.items() if not command.output.full)
            return {**dict.fromkeys(orphans), **wanted}

    def pump(self, pipe: int, command: Command | None) -> None:
        with self._lock:
            if command:
                if self._take_output(command, pipe):
                    command.changed.notify_all()
                elif not command.pipes and command in self._lingering:
                    self._finish(command, self._lingering.pop(command)[0])
            elif pipe in self._orphan_pipes:
                self._take_late_output(pipe)

    def reap(self) -> None:
        """Orphans too, when the guest is process 1."""
        with self._lock, suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                if command := self._running.pop(pid, None):
                    command.signal = os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
                    self._exited(command, 128 + command.signal if command.signal else os.WEXITSTATUS(status))

    def count_time(self) -> float | None:
        with self._lock:
            now = time.monotonic()
            for command in [each for each, (_, until) in self._lingering.items() if until <= now]:
                self._finish(command, self._lingering.pop(command)[0])
            pauses_s = [command.count_time(now) for command in self._running.values()]
            return min(filter(None, [*pauses_s, *(until - now for _, until in self._lingering.values())]), default=None)

    @property
    def are_alive(self) -> bool:
        """Whether any runs, or has left a daemon for the guest to reap."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
        return True

    def kill_largest(self, excess_bytes: int) -> bool:
        """Unless the actor's own program is larger, or the excess lies elsewhere, such as in /dev/shm."""
        with self._lock:
            sizes = programs.memory_by_command({pid: command.marker for pid, command in self._running.items()})
            marker = max(sizes, key=sizes.__getitem__)
            if not marker or sizes[marker] < excess_bytes:
                return False
            leaders = {pid for pid, command in self._running.items() if command.marker == marker}
            for pid in leaders:
                self._running[pid].out_of_memory = self._running[pid].killed = True
            programs.kill_all(leaders, {marker})
            return True

    def kill_all(self) -> None:
        """The last thing that the guest does: the lock stays taken, so that nothing more starts."""
        self._lock.acquire()
        programs.kill_all(set(self._running), {command.marker for command in self._all.values()})

    # For a kernel, which is no user's command, but is reaped and held to the memory limit as one.

    def start_unlisted(self, spec: CommandSpec) -> Command:
        with self._lock:
            return self._start(spec, listed=False)

    def kill(self, command: Command) -> None:
        with self._lock:
            programs.kill_all({command.pid} if command.exit_code is None else set(), {command.marker})

    def await_exit(self, command: Command) -> bool:
        with self._lock:
            return command.changed.wait_for(lambda: command.exit_code is not None, EXIT_WAIT_S)

    def _take_output(self, command: Command, pipe: int) -> bool:
        if data := _read(pipe):
            command.output.append(command.pipes[pipe], data)
        elif data is not None:
            del command.pipes[pipe]
            os.close(pipe)
        return bool(data)

    def _take_late_output(self, pipe: int) -> None:
        command, kind = self._orphan_pipes[pipe]
        if (data := _read(pipe)) == b"":
            self._close_orphan(pipe)
        elif data and command in self._finished:
            command.output.append(kind, data)
            self._trim_finished()

    def _close_orphan(self, pipe: int) -> None:
        del self._orphan_pipes[pipe]
        os.close(pipe)

    def _drain(self, command: Command) -> None:
        for pipe in list(command.pipes):
            enough = command.output.end + KEPT_BYTES  # No pipe holds more, and a child may be writing on.
            while command.output.end < enough and self._take_output(command, pipe):
                pass

    def _exited(self, command: Command, exit_code: int) -> None:
        self._drain(command)
        if command.pipes and not (command.signal or command.has_terminal):
            self._lingering[command] = (exit_code, time.monotonic() + LINGER_S)
            command.changed.notify_all()
        else:
            self._finish(command, exit_code)

    def _finish(self, command: Command, exit_code: int) -> None:
        self._drain(command)
        self._orphan_pipes.update((pipe, (command, kind)) for pipe, kind in command.pipes.items())
        while len(self._orphan_pipes) > MAX_ORPHAN_PIPES:
            self._close_orphan(next(iter(self._orphan_pipes)))
        for reader in command.output.readers:
            reader.until = command.output.end
        if command.terminal is not None:
            os.close(command.terminal)
        command.close_input()
        command.pipes, command.labels, command.terminal, command.exit_code = {}, {}, None, exit_code
        command.changed.notify_all()
        self._finished.append(command)
        if len(self._finished) > MAX_FINISHED:
            (oldest := self._finished.pop(0)).output.trim(0)
            if self._all.get(oldest.id) is oldest:
                del self._all[oldest.id]
        self._trim_finished()

    def _trim_finished(self) -> None:
        room = MAX_FINISHED_BYTES
        for command in reversed(self._finished):
            if command.output.size > room:
                command.output.trim(room)
            room = max(0, room - command.output.size)

    # Requests.

    def run(self, request: Request, *, forget: bool = False) -> None:
        spec = CommandSpec(request.read_json(), self._settings.folder, self._settings.environment, self._settings.user)
        with self._lock:
            command = self._all.get(spec.id) or self._start(spec)
            if forget:
                self._all.pop(command.id)
            if command.words != _abridged(spec.words):
                raise RequestError("Conflict", f'Another command has the id "{spec.id}". Choose a new one.')
            reader = self._attach(command, Reader(0)) if spec.follow else None
        if reader:
            self._follow(request, command, reader)
        else:
            request.begin()
            request.write(_first_frame(command, 0), last=True)

    def _start(self, spec: CommandSpec, *, listed: bool = True) -> Command:
        if len(self._running) >= MAX_RUNNING:
            raise RequestError("Conflict", f"{MAX_RUNNING} commands are running, which is the limit. End one of them.")
        command = Command(spec, self._lock)
        try:
            command.pid, command.stdin, command.pipes, command.terminal = programs.start(spec)
        except Unrunnable as error:
            command.output.append(b"O" if spec.terminal else b"E", error.words)
            self._finish(command, error.exit_code)
        else:
            self._running[command.pid] = command
            self._wake()
        if listed:
            self._all[command.id] = command
        return command

    def listing(self, request: Request) -> None:
        with self._lock:
            items = [command.describe() for command in self._all.values()]
        request.answer({"items": items})

    def output(self, request: Request, name: str) -> None:
        with self._lock:
            output = (command := self._find(name, ended_too=True)).output
            offset = (
                output.unread_from if request.flag("unread") else request.number("offset", 0, output.end, default=0)
            )
            reader = self._attach(command, Reader(offset))
        self._follow(request, command, reader)

    def wait(self, request: Request, name: str) -> None:
        with self._lock:
            command = self._find(name, ended_too=True)
            command.attached += 1
        self._follow(request, command, None)

    def _attach(self, command: Command, reader: Reader) -> Reader:
        command.attached += 1
        command.output.readers.append(reader)
        if command.exit_code is not None:
            reader.until = command.output.end
        return reader

    def _follow(self, request: Request, command: Command, reader: Reader | None) -> None:
        try:
            request.begin()
            request.write(_first_frame(command, reader.offset) if reader else b"")
            last, silent_s = False, 0.0
            while not last:
                frames, last = self._next_frames(command, reader)
                if not frames:
                    request.check_caller()
                    silent_s += TICK_S
                if frames or silent_s >= KEEP_ALIVE_S:
                    request.write(frames or frame(b"K"), last=last)
                    silent_s = 0
        finally:
            with self._lock, self._waking_if_drained(command):
                command.attached, command.detached_s = command.attached - 1, 0
                if reader:
                    command.output.readers.remove(reader)
                    command.output.trim()
                    self._trim_finished()

    def _next_frames(self, command: Command, reader: Reader | None) -> tuple[bytes, bool]:
        """Empty after a tick of silence. With them, whether they are the last."""

        def unread() -> bool:
            return reader is not None and reader.offset < min(reader.until, command.output.end)

        with self._lock:
            command.changed.wait_for(lambda: unread() or command.exit_code is not None, TICK_S)
            with self._waking_if_drained(command):
                frames = command.output.take(reader) if reader else b""
            if command.exit_code is None or unread():
                return frames, False
            return frames + json_frame(b"X", command.ending), True

    @contextmanager
    def _waking_if_drained(self, command: Command) -> Iterator[None]:
        was_full = command.output.full
        yield
        if was_full and not command.output.full:
            self._wake()

    def feed(self, request: Request, name: str) -> None:
        """What a command no longer reads is dropped, as its exit is told elsewhere."""
        close = request.flag("close")
        with self._lock:
            command = self._find(name)
        if not command.takes_input:
            raise RequestError("Conflict", f'Command "{name}" has no input. Start it with `stdin`.', reason="NoInput")
        while data := request.read():
            if command.stdin is None and command.exit_code is None:
                raise RequestError("Conflict", f'The input of command "{name}" has been closed.')
            self._write(request, command, self._as_typed(command, data))
            command.mid_line = not data.endswith((b"\n", b"\r"))
        if close:
            if command.has_terminal:  # Within a line, the first one only sends the line.
                self._write(request, command, _END_OF_INPUT * (2 if command.mid_line else 1))
            with self._lock:
                command.close_input()
        request.answer({})

    def _as_typed(self, command: Command, data: bytes) -> bytes:
        with self._lock:
            return data if command.terminal is None else programs.erasing_signal_keys(command.terminal, data)

    def _write(self, request: Request, command: Command, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            with self._lock:
                if (stdin := command.stdin) is None:
                    return
                try:
                    rest = rest[os.write(stdin, rest) :]
                except BlockingIOError:
                    pass
                except OSError:
                    return
            if rest:
                # It may be closed meanwhile, and its number used again. That costs a tick at worst.
                room = select.poll()
                room.register(stdin, select.POLLOUT)
                room.poll(TICK_S * 1000)
                request.check_caller()

    def send_signal(self, request: Request, name: str) -> None:
        wanted = request.text("name").decode("latin-1").upper() or "TERM"
        if (number := signal.Signals.__members__.get(wanted if wanted.startswith("SIG") else f"SIG{wanted}")) is None:
            raise RequestError("Invalid", f'"{wanted[:40]}" is not a signal. Name one such as TERM, INT or KILL.')
        with self._lock:
            if (command := self._find(name)).exit_code is None:
                programs.signal_group(command.pid, number)
        request.answer({})

    def resize(self, request: Request, name: str) -> None:
        rows, columns = (request.number(side, 0, MAX_TERMINAL_SIDE) for side in ("rows", "cols"))
        with self._lock:
            if not (command := self._find(name)).has_terminal:
                raise RequestError("Conflict", f'Command "{name}" has no terminal. Start it with `tty`.')
            if command.terminal is not None:
                programs.resize(command.terminal, rows, columns)
                programs.signal_resize(command.pid)
        request.answer({})

    def _find(self, name: str, *, ended_too: bool = False) -> Command:
        """By its id, or by `@` and its pid. A pid is used again, so of those that have ended the latest counts."""
        if name.startswith("@"):
            for command in (*self._running.values(), *self._lingering, *reversed(self._finished if ended_too else [])):
                if command.pid and f"@{command.pid}" == name and command.id in self._all:
                    return command
        if name not in self._all:
            raise RequestError("NotFound", f'There is no command "{name[:128]}". It may have finished long ago.')
        return self._all[name]


def _read(pipe: int) -> bytes | None:
    """Empty at its end, and None if there is nothing yet."""
    try:
        return os.read(pipe, PIECE_BYTES)
    except BlockingIOError:
        return None
    except OSError:  # That is how a terminal ends.
        return b""


def _first_frame(command: Command, offset: int) -> bytes:
    return json_frame(b"S", {"id": command.id, "pid": command.pid, "tty": command.has_terminal, "offset": offset})


def _abridged(words: list[bytes]) -> list[str]:
    return b"\0".join(words).decode(errors="surrogateescape")[:MAX_SHOWN_CHARS].split("\0")
