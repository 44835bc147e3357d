"""The agent's side of an actor's guest, on any runtime: its key, its code, and starting it once."""

import asyncio
import errno
import json
import os
import re
import secrets
import shutil
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path

import berth.guest
from berth.agent.host import HostError, TaskFault, host_action
from berth.agent.runtimes.base import Written
from berth.model.timeouts import stretched
from berth.system.cancellation import uninterrupted

ANSWER_TIMEOUT_S = stretched(20)
START_TIMEOUT_S = stretched(60)
WARM_UP_TIMEOUT_S = stretched(5)
CODE = Path(berth.guest.__file__).parent

_GREETINGS = (b"berth-guest 1\n",)
"""Those of every version of the protocol that this agent speaks. They are all of one length."""
_BOOT = "import sys; sys.path.append(sys.argv[1]); from guest.starting import main; main()"
_MAX_PAUSE_S = 0.05
_MAX_RESPONSE_BYTES = 64 << 10
_WORK = re.compile(rb'\{"work": "([\w ()+,.:@-]{0,200})"\}')
"""The guest is the actor's to tamper with, and its words are shown to users."""
_NOTHING = b'{"id":"warm-up","command":["true"],"timeout":1}'
_WARM_UP = b"POST /warm-up HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(_NOTHING), _NOTHING)


def arguments(staged: object, role: str) -> list[str]:
    """For a Python that is to run the code in `staged`."""
    return ["-I", "-S", "-B", "-X", "utf8", "-c", _BOOT, str(staged), role]


def stage(folder: Path, settings: Mapping[str, object]) -> Path:
    """Lay out a copy of the guest's code that any user can read. Returns the file of its settings."""
    # With their times, the compiled files are good for a Python of the same version, which then starts sooner.
    for source in (each for pattern in ("*.py", "*.js", "*.pyc") for each in CODE.rglob(pattern)):
        shutil.copy2(source, copy := make_room(folder, Path("guest") / source.relative_to(CODE)))
        copy.chmod(0o644)
    file = folder / "guest/settings.json"
    file.write_text(json.dumps(settings))
    file.chmod(0o644)
    return file


def make_room(folder: Path, relative: Path) -> Path:
    """Make `folder` and the parents of a file in it, passable whatever the agent's umask."""
    for parent in reversed(relative.parents):
        if not (folder / parent).exists():
            (folder / parent).mkdir()
            (folder / parent).chmod(0o755)
    return folder / relative


class Guest(ABC):
    def __init__(self, key_file: Path) -> None:
        self._key_file = key_file
        self._key = b""
        self._starting: asyncio.Task[None] | None = None
        self._blocked = False

    @abstractmethod
    async def _connect(self) -> socket.socket:
        """Raises `ConnectionError` if nothing listens."""

    @abstractmethod
    async def _start(self) -> None:
        """Return once it listens."""

    def _publish(self, key_file: Path) -> None:
        """Let the task's user read the key. The folder is out of other users' reach."""
        key_file.chmod(0o644)

    async def call(self) -> socket.socket:
        with host_action("reach the actor's guest"):
            with suppress(ConnectionError):
                return await self._greet()
            if self._blocked:
                raise HostError("The actor is being suspended or stopped.")
            if not self._starting or self._starting.done():
                self._starting = asyncio.create_task(self._start_unless_running())
                self._starting.add_done_callback(lambda task: task.cancelled() or task.exception())
            # It is not this caller's to cancel: others may be waiting for it too.
            await asyncio.wait([starting := self._starting])
            if starting.cancelled():
                raise HostError("The actor has stopped.")
            starting.result()
            return await self._greet()

    async def warm_up(self, timeout_s: float = WARM_UP_TIMEOUT_S) -> None:
        """Have a guest that runs go through a command, of which it keeps no record. A failure costs only the gain.

        A restored sandbox maps each page at its first use, which makes its first command several times as slow.
        """
        with suppress(HostError, OSError):
            async with asyncio.timeout(timeout_s):
                await self._ask(_WARM_UP)

    async def work(self) -> str:
        """In words. A guest that has not been started has run no command."""
        try:
            answer = await self._ask(b"GET /work HTTP/1.1\r\n\r\n")
        except ConnectionRefusedError:
            return ""
        if not (found := _WORK.search(answer)):
            raise HostError("The actor's guest did not say what is at work.")
        return found[1].decode()

    async def kill_largest_command(self, at_least_bytes: int) -> bool:
        return b'{"killed": true}' in await self._ask(b"POST /kill-largest?bytes=%d HTTP/1.1\r\n\r\n" % at_least_bytes)

    async def _ask(self, request: bytes) -> bytes:
        """The start of the response, as it was sent."""
        loop, response = asyncio.get_running_loop(), b""
        with await self._greet() as connection:
            await loop.sock_sendall(connection, request)
            while len(response) < _MAX_RESPONSE_BYTES and (data := await loop.sock_recv(connection, 4096)):
                response += data
        return response

    @asynccontextmanager
    async def starts_blocked(self) -> AsyncIterator[None]:
        """For a checkpoint, which must not catch a guest half started. After a good one, none starts again."""
        self._blocked = True
        try:
            if self._starting:
                await asyncio.wait([self._starting])
            yield
        except BaseException:
            self._blocked = False
            raise

    def allow_starts(self) -> None:
        """For a save, after which the task runs on."""
        self._blocked = False

    async def close(self) -> None:
        """Start nothing more. A guest that runs is left running."""
        self._blocked = True
        if self._starting and self._starting.cancel():
            await uninterrupted(asyncio.wait([self._starting]))

    async def _start_unless_running(self) -> None:
        with suppress(ConnectionError):  # Another start may have ended since the caller was refused.
            (await self._greet()).close()
            return
        try:
            await asyncio.wait_for(self._start(), START_TIMEOUT_S)
        except TimeoutError:
            raise HostError(f"The actor's guest did not start within {START_TIMEOUT_S:g} s.") from None

    async def _listens(self, is_alive: Callable[[], bool]) -> bool:
        """Wait for a guest that is starting. False if it dies first."""
        clock = asyncio.get_running_loop().time
        began = clock()
        while is_alive():
            with suppress(ConnectionError):
                (await self._greet()).close()
                return True
            await asyncio.sleep(min(_MAX_PAUSE_S, max(0.002, (clock() - began) / 20)))
        return False

    async def _greet(self) -> socket.socket:
        key, loop = self._own_key(), asyncio.get_running_loop()
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT_S):
                connection = await self._connect()
                try:
                    await loop.sock_sendall(connection, key + b"\n")
                    await _expect_greeting(connection)
                except BaseException:
                    connection.close()
                    raise
        except TimeoutError:
            causes = "It may have been stopped by a signal, or have too many connections"
            raise HostError(f"The actor's guest did not answer within {ANSWER_TIMEOUT_S:g} s. {causes}.") from None
        return connection

    def _own_key(self) -> bytes:
        """Made at first need. The guest reads it anew for each connection, so a later agent simply makes another."""
        if not self._key:
            key = secrets.token_hex(32).encode()
            self._key_file.touch(0o600)
            self._key_file.write_bytes(key)
            self._publish(self._key_file)
            self._key = key
        return self._key


@asynccontextmanager
async def starts_held(guest: Guest | None, written: Written) -> AsyncIterator[Written]:
    """Around a save. It gives what to call in place of `written`, from when on the guest may be started again."""

    async def release() -> bool:
        if guest:
            guest.allow_starts()
        return await written()

    async with guest.starts_blocked() if guest else nullcontext():
        yield release


async def _expect_greeting(connection: socket.socket) -> None:
    heard = b""
    while missing := len(_GREETINGS[0]) - len(heard):
        if not (data := await asyncio.get_running_loop().sock_recv(connection, missing)):
            raise ConnectionResetError("it hung up")
        heard += data
    if heard not in _GREETINGS:
        causes = "It may be of a newer release of Berth, or a program may have taken its port"
        raise HostError(f"The actor's guest answered {heard!r}, which this agent does not understand. {causes}.")


async def connected(family: socket.AddressFamily, address: str | tuple[str, int]) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        if family is socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_connect(connection, address)
        else:
            # When the backlog is full, no event tells of room.
            while (problem := connection.connect_ex(address)) == errno.EAGAIN:  # noqa: ASYNC110
                await asyncio.sleep(_MAX_PAUSE_S)
            if problem:
                raise OSError(problem, os.strerror(problem))
    except BaseException:
        connection.close()
        raise
    return connection


def failure(words: str) -> HostError:
    return TaskFault(f"The actor's guest could not be started: {words}")
