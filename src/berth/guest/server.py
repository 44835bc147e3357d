"""The guest's main loop: it takes connections, checks their key, and gives each a thread."""

from __future__ import annotations

import _thread
import os
import select
import signal
import socket
import time
from _operator import _compare_digest  # hmac would bring OpenSSL along.
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from . import EXTENDED, GREETING, accounts, archives, changes, entries, files, libc, provisioning, tunnels, work
from .commands import TICK_S, Commands
from .interpreter.requests import Interpreter
from .memory import MemoryWatch
from .settings import Settings
from .watches import Watches
from .wire import Disconnected, Request, RequestError, shown, unquote

MAX_CONNECTIONS = 512
"""More wait in the backlog."""
BACKLOG = 128
KEY_TIMEOUT_S = 5
RETRY_PAUSE_S = 0.05
STACK_BYTES = 1 << 20

_TERMINATING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_ON_FILES: dict[tuple[str, bytes], Callable[[Request, bytes], None]] = {
    ("GET", b"/files"): files.read,
    ("GET", b"/files/range"): files.read_range,
    ("PUT", b"/files"): files.write,
    ("DELETE", b"/files"): files.remove,
    ("GET", b"/entry"): entries.send_one,
    ("GET", b"/folders"): entries.list_folder,
    ("PUT", b"/folders"): files.make_folder,
    ("GET", b"/archive"): archives.pack,
    ("PUT", b"/archive"): archives.unpack,
}
_ON_PATHS = {*_ON_FILES, ("POST", b"/move"), ("POST", b"/watches")}
_IMPORTS = {("GET", b"/archive"): "tarfile", ("PUT", b"/archive"): "tarfile", ("POST", b"/move"): "shutil"}
"""What a request imports when it needs to, by when it may be a user who cannot read Python's library."""
_ON_A_COMMAND: dict[tuple[str, bytes], Callable[[Commands, Request, str], None]] = {
    ("GET", b"output"): Commands.output,
    ("GET", b"wait"): Commands.wait,
    ("POST", b"stdin"): Commands.feed,
    ("POST", b"signal"): Commands.send_signal,
    ("POST", b"resize"): Commands.resize,
}


class Server:
    def __init__(self, settings: Settings, sudo: socket.socket | None = None) -> None:
        self._settings = settings
        self._sudo = sudo
        self._listener = _listen(settings)
        self._wakeup_read, self._wakeup_write = os.pipe()
        os.set_blocking(self._wakeup_write, False)
        self._commands = Commands(settings, self._wake)
        self._watches = Watches()
        self._key = b""
        self._interpreter = Interpreter(settings, self._commands, lambda: self._key)
        self._memory = MemoryWatch(settings.usage_file)
        self._connections: set[socket.socket] = set()
        self._ending = False
        if settings.user:
            with suppress(RequestError):  # Each request then says so.
                libc.load()  # Once, for the template's snapshot, and not at each new actor's first command.

    def run(self) -> None:
        self._detach()
        self._interpreter.start_kernels()
        while not self._ending:
            try:
                self._poll_once()
            except (OSError, MemoryError, RuntimeError):
                # It is out of descriptors, memory or threads for now. As process 1 it would take the sandbox with it.
                time.sleep(RETRY_PAUSE_S)
                self._wake()
        self._commands.kill_all()

    def _detach(self) -> None:
        _thread.stack_size(STACK_BYTES)
        signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in _TERMINATING_SIGNALS:
            signal.signal(number, signal.SIG_IGN if self._settings.sandboxed else self._end)
        if self._settings.sandboxed:
            with suppress(PermissionError):
                os.setsid()
        os.chdir("/")
        # These are the host's, and a snapshot in which a command held them could not be restored.
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)
        os.close(null)

    def _end(self, *_: object) -> None:
        self._ending = True

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._wakeup_write, b"\0")

    def _watch_memory(self) -> float | None:
        """Returns how soon to do so again, if at all."""
        if not (self._settings.usage_file and self._commands.are_alive):
            self._memory.rest()
            return None
        excess_bytes, pause_s = self._memory.look()
        if excess_bytes and self._commands.kill_largest(excess_bytes):
            self._memory.note_kill()
        return pause_s

    def _poll_once(self) -> None:
        timeout_s = min(filter(None, (self._commands.count_time(), self._watch_memory())), default=None)
        pipes, watch = self._commands.pipes(), select.poll()
        for descriptor in (self._wakeup_read, *pipes, *([self._sudo.fileno()] if self._sudo else ())):
            watch.register(descriptor, select.POLLIN)
        if len(self._connections) < MAX_CONNECTIONS:
            watch.register(self._listener, select.POLLIN)
        else:
            timeout_s = min(timeout_s or TICK_S, RETRY_PAUSE_S)
        ready = {descriptor for descriptor, _ in watch.poll(None if timeout_s is None else timeout_s * 1000)}
        for pipe in ready & pipes.keys():
            self._commands.pump(pipe, pipes[pipe])
        if self._wakeup_read in ready:
            os.read(self._wakeup_read, 4096)
            self._commands.reap()
        if self._listener.fileno() in ready:
            self._accept()
        if self._sudo and self._sudo.fileno() in ready:
            provisioning.answer_sudo(self._sudo)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        self._connections.add(connection)
        try:
            _thread.start_new_thread(self._serve, (connection,))  # `Thread.start` would wait for it to begin.
        except BaseException:
            self._connections.discard(connection)
            connection.close()
            raise

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, suppress(Disconnected, OSError, RequestError):
                request = Request(connection)
                if self._admit(request):
                    self._answer(request)
                    while following := request.following():
                        self._answer(request := following)
                    request.linger()
        finally:
            self._connections.discard(connection)

    def _admit(self, request: Request) -> bool:
        offered = request.read_key(KEY_TIMEOUT_S)
        with files.opened(self._settings.key_file) as descriptor:  # Each restored copy has its own.
            key = os.read(descriptor, 256)
        if not (key and _compare_digest(offered, key)):
            return False
        self._key = key
        if self._settings.sandboxed:
            request.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        request.send(GREETING)
        return True

    def _answer(self, request: Request) -> None:
        try:
            request.read_head()
            self._route(request)
        except Disconnected:
            raise
        except RequestError as error:
            request.refuse(error)
        except OSError as error:
            path = request.text("path")
            among_many = request.target in (b"/archive", b"/move") or request.text("depth")
            culprit = error.filename if among_many and isinstance(error.filename, bytes) else path
            request.refuse(RequestError.of(error, shown(culprit) if path else "The guest was refused"))
        except Exception as error:
            request.refuse(RequestError("Failed", f"The guest failed: {error!r}."))

    def _route(self, request: Request) -> None:
        if request.target.startswith(prefix := f"{EXTENDED}/".encode()):
            request.target = request.target[len(prefix) - 1 :]
        method, target = request.method, request.target
        parts = target.split(b"/")
        if method == "CONNECT":
            if not self._settings.sandboxed:
                raise RequestError("Invalid", "Only a sandbox has ports of its own. Use the gvisor runtime, or $PORT.")
            tunnels.connect(request)
        elif (method, target) in _ON_PATHS:
            self._route_by_path(request)
        elif len(parts) == 3 and parts[1] == b"watches" and method in ("GET", "DELETE"):
            name = parts[2].decode(errors="replace")
            (self._watches.read if method == "GET" else self._watches.remove)(request, name)
        elif target == b"/commands" and method in ("GET", "POST"):
            (self._commands.run if method == "POST" else self._commands.listing)(request)
        elif (method, target) == ("GET", b"/changes") and self._settings.sandboxed:
            changes.send(request)
        elif (method, target) == ("POST", b"/warm-up"):
            self._interpreter.warm_up()
            self._commands.run(request, forget=True)
        elif (method, target) == ("POST", b"/kill-largest") and self._settings.sandboxed:
            request.answer({"killed": self._commands.kill_largest(request.number("bytes", 0, 1 << 62))})
        elif (method, target) == ("GET", b"/work"):
            request.answer({"work": work.describe(*self._interpreter.state())})
        elif len(parts) == 4 and parts[1] == b"commands" and (on_command := _ON_A_COMMAND.get((method, parts[3]))):
            on_command(self._commands, request, unquote(parts[2]).decode(errors="replace"))
        elif not self._interpreter.route(request, [unquote(each).decode(errors="replace") for each in parts[1:]]):
            raise RequestError("NotFound", f"This actor's guest does not know {method[:20]} {shown(target)}.")

    def _route_by_path(self, request: Request) -> None:
        route, account = (request.method, request.target), accounts.chosen(request.text("user"), self._settings.user)
        identity = partial(account.assumed, privileged=request.flag("privileged"))

        def place(name: str) -> bytes:
            if b"\0" in (path := request.text(name)) or not (path or route == ("GET", b"/folders")):
                raise RequestError("Invalid", f"`{name}` must be given, and have no NUL.")
            return account.resolve(self._settings.folder, path)

        if request.target == b"/watches":
            self._watches.create(request, place("path"), identity)
            return
        if module := "shutil" if request.flag("recursive") else _IMPORTS.get(route):
            __import__(module)
        with identity():
            if request.target == b"/move":
                files.move(request, place("path"), place("to"))
            else:
                _ON_FILES[route](request, place("path"))


def _listen(settings: Settings) -> socket.socket:
    if settings.sandboxed:
        listener = socket.socket()
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
    else:
        folder, name = os.path.split(settings.socket)
        os.chdir(folder)  # A socket's whole path may be too long to bind.
        files.unlink_if_present(name)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(name)
    listener.listen(BACKLOG)
    listener.setblocking(False)
    return listener
