"""One Jupyter kernel: its process, which is a command that no listing shows, and its messages.

Built-in kernels listen on sockets in a private folder, which is removed once they are connected. Others get ports on
loopback and signed messages, since that is all that every kernel knows.
"""

from __future__ import annotations

import json
import os
import re
import select
import signal
import socket
import time
from contextlib import ExitStack, suppress

from .. import programs, work
from ..commands import Commands
from ..settings import Settings
from ..wire import RequestError
from .languages import Language
from .zmtp import Channel

START_TIMEOUT_S = 60
START_PAUSE_S = 0.02
MAX_SHOWN_CHARS = 1000

_PORTS = ("shell", "iopub", "control", "stdin", "hb")
_SOCKET_TYPES = {"shell": b"DEALER", "iopub": b"SUB", "control": b"DEALER"}
_DELIMITER = b"<IDS|MSG>"
_LOOPBACK = "127.0.0.1"
_MISSING = re.compile(r"No module named '?(ipykernel|IPython|bash_kernel)\b|needs a newer Node")
_NO_SUCH_PROGRAM = 127


class KernelGone(Exception):
    pass


class Message:
    def __init__(self, kind: str, parent: str, content: dict[str, object] | None) -> None:
        """`content` is None if it was too large."""
        self.kind, self.parent, self.content = kind, parent, content


class Kernel:
    def __init__(self, language: Language, commands: Commands) -> None:
        self._language, self._commands = language, commands
        self._channels: dict[str, Channel] = {}
        self._key = b"" if language.is_built_in else os.urandom(16).hex().encode()
        self._session, self._sent = os.urandom(8).hex(), 0
        self.pids: set[int] = set()
        """Those that it has when it is idle."""
        self.stopped = False

    def start(self, settings: Settings, folder: str, env: dict[str, str]) -> None:
        """Raises `RequestError` if it cannot be."""
        os.mkdir(private := f"/tmp/.berth-kernel-{self._session}", 0o700)
        try:
            addresses = self._write_connection_file(private)
            with open(f"{private}/kernel", "wb") as script:
                script.write(self._language.script)
            words = (word.replace("{script}", script.name) for word in self._language.argv)
            command = [word.replace("{connection_file}", f"{private}/connection.json") for word in words]
            body = {"id": "kernel", "command": command, "cwd": folder, "env": {**self._language.env, **env}}
            spec = programs.CommandSpec(
                {**body, "background": True, "login": True}, settings.folder, settings.environment
            )
            self._command = self._commands.start_unlisted(spec)
            self._connect(addresses)
        finally:
            for name in os.listdir(private):
                os.unlink(f"{private}/{name}")
            os.rmdir(private)
        self.pids = work.family(self._command.pid)

    def _write_connection_file(self, private: str) -> dict[str, str | tuple[str, int]]:
        addresses: dict[str, str | tuple[str, int]]
        if self._language.is_built_in:
            place, ports = {"transport": "ipc", "ip": f"{private}/socket"}, list(range(1, 1 + len(_PORTS)))
            addresses = {name: f"{private}/socket-{port}" for name, port in zip(_PORTS, ports)}
        else:
            place, ports = {"transport": "tcp", "ip": _LOOPBACK}, _free_ports(len(_PORTS))
            addresses = {name: (_LOOPBACK, port) for name, port in zip(_PORTS, ports)}
        signing = {"key": self._key.decode(), "signature_scheme": "hmac-sha256"}
        with open(f"{private}/connection.json", "w") as file:
            json.dump({**place, **signing, **{f"{name}_port": port for name, port in zip(_PORTS, ports)}}, file)
        return addresses

    def _connect(self, addresses: dict[str, str | tuple[str, int]]) -> None:
        """It is ready once it has published something, since what is published before the subscription is lost."""
        wanted = ["shell", "iopub", *(["control"] if self._language.interrupts_by_message else [])]
        asked = False
        try:
            for _ in range(int(START_TIMEOUT_S / START_PAUSE_S)):
                for name in wanted:
                    if name not in self._channels and (connection := _dial(addresses[name])):
                        self._channels[name] = Channel(connection, _SOCKET_TYPES[name])
                kinds = {each.kind for each in self.receive(START_PAUSE_S)}
                if asked and "status" in kinds:
                    return
                is_open = all(name in self._channels and self._channels[name].is_open for name in wanted)
                if is_open and (not asked or "kernel_info_reply" in kinds):
                    self.send("kernel_info_request", {})
                    asked = True
            problem = f"did not answer within {START_TIMEOUT_S} s"
        except (KernelGone, OSError):
            problem = ""
        raise self._start_error(problem)

    def _start_error(self, problem: str) -> RequestError:
        language, fate = self._language, self.close()
        words = self._command.output.tail(MAX_SHOWN_CHARS).decode(errors="replace").strip()
        if language.needs and (self._command.exit_code == _NO_SUCH_PROGRAM or _MISSING.search(words)):
            return RequestError("Conflict", f"To run {language.name}, this sandbox needs {language.needs}.")
        return RequestError("Conflict", f"The {language.name} kernel {problem or fate} as it started. {words}".strip())

    @property
    def is_alive(self) -> bool:
        return self._command.exit_code is None and not self.stopped

    def send(self, kind: str, content: dict[str, object], channel: str = "shell") -> str:
        """Returns the id that the answers have as their parent's."""
        self._sent += 1
        name, date = f"{self._session}-{self._sent}", time.strftime("%Y-%m-%dT%H:%M:%S.000000Z", time.gmtime())
        sender = {"session": self._session, "username": "berth", "version": "5.3"}
        header = {"msg_id": name, "msg_type": kind, "date": date, **sender}
        parts = (json.dumps(header).encode(), b"{}", b"{}", json.dumps(content).encode())
        try:
            self._channels[channel].send(_DELIMITER, self._signature(parts), *parts)
        except OSError:
            raise KernelGone from None
        return name

    def _signature(self, parts: tuple[bytes, ...]) -> bytes:
        if not self._key:
            return b""
        import hmac  # It brings OpenSSL along.

        return hmac.new(self._key, b"".join(parts), "sha256").hexdigest().encode()

    def receive(self, timeout_s: float | None, wakeup: int | None = None) -> list[Message]:
        """It returns early if `wakeup` can be read, which it does."""
        channels, watch = {each.connection.fileno(): each for each in self._channels.values()}, select.poll()
        for descriptor in (*channels, *([] if wakeup is None else [wakeup])):
            watch.register(descriptor, select.POLLIN)
        messages: list[Message] = []
        for descriptor, _ in watch.poll(None if timeout_s is None else timeout_s * 1000):
            try:
                if descriptor == wakeup:
                    os.read(descriptor, 4096)
                else:
                    messages += filter(None, map(_parse, channels[descriptor].receive()))
            except OSError:
                raise KernelGone from None
        if not (messages or self.is_alive):  # Its sockets stay open if a child of it has them.
            raise KernelGone
        return messages

    def interrupt(self) -> None:
        if self._language.interrupts_by_message:
            self.send("interrupt_request", {}, "control")
        elif self.is_alive:
            programs.signal_group(self._command.pid, signal.SIGINT)

    def stop(self) -> None:
        """With all that it has started. Any thread may call this."""
        self.stopped = True
        self._commands.kill(self._command)

    def close(self) -> str:
        """Returns what became of it."""
        for channel in self._channels.values():
            channel.connection.close()
        self._channels, command = {}, self._command
        if not self._commands.await_exit(command):
            self._commands.kill(command)
            return "stopped answering"
        if command.out_of_memory:
            return "was killed for passing its sandbox's memory limit, or what its node could spare"
        return f"was killed by signal {command.signal}" if command.signal else f"exited with {command.exit_code}"


def _parse(frames: list[bytes]) -> Message | None:
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        start = frames.index(_DELIMITER) + 2
        header, parent, _, content = frames[start : start + 4]
        fields = dict(json.loads(content.decode(errors="replace"), parse_constant=lambda _: None)) if content else None
        return Message(str(json.loads(header)["msg_type"]), str(json.loads(parent).get("msg_id")), fields)
    return None


def _dial(address: str | tuple[str, int]) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    if connection.connect_ex(address if isinstance(address, str) else (address[0].encode(), address[1])):
        connection.close()
        return None
    if not isinstance(address, str):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.bind((_LOOPBACK.encode(), 0))
        return [holder.getsockname()[1] for holder in holders]
