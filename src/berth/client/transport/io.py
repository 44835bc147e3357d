"""All that differs between the blocking client and the asyncio one, and the blocking half of it.

The client's logic is written once, as coroutines that wait only through an `Io`. Those of `BlockingIo` block and
never suspend, so `run` takes any of them to its end in one step, with no event loop.
"""

import select
import socket
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar

from berth.net import trust
from berth.net.addresses import ServerAddress

T = TypeVar("T")
Work = Coroutine[Any, Any, None]

CHUNK_BYTES = 256 * 1024


class Socket(Protocol):
    """A connection. Every failure is an `OSError`, and no bytes mean that the other end has closed."""

    async def send(self, data: bytes, timeout_s: float | None) -> None: ...

    async def receive(self, timeout_s: float | None) -> bytes: ...

    def receive_now(self) -> bytes | None:
        """None if nothing has come."""

    def close(self) -> None: ...


class Io(Protocol):
    async def connect(self, address: ServerAddress, context: ssl.SSLContext | None, timeout_s: float) -> Socket: ...

    async def sleep(self, seconds: float) -> None: ...

    async def readable(self, descriptor: int, timeout_s: float) -> bool:
        """Wait until a pipe has data or has ended. False if the time ran out first."""

    async def offload(self, call: Callable[[], T]) -> T:
        """Make a call that may block for any length of time."""

    def spawn(self, work: Work) -> Callable[[], object]:
        """Run `work` concurrently. What is returned cancels it, where that can be done."""

    async def shield(self, work: Work) -> None:
        """Do `work` to its end, even if the caller is being cancelled."""

    async def close(self) -> None: ...


class WouldSuspend(TypeError):
    pass


def run(work: Awaitable[T]) -> T:
    """The result of a coroutine that ends without suspending. Any other is closed."""
    steps = work.__await__()
    try:
        next(steps)
    except StopIteration as end:
        result: T = end.value
        return result
    steps.close()
    raise WouldSuspend("The blocking client was given something asynchronous. Use `berth.connect_async()`.")


def is_readable(descriptor: int, within_s: float) -> bool:
    watch = select.poll()
    watch.register(descriptor, select.POLLIN)
    return bool(watch.poll(within_s * 1000))


class BlockingSocket:
    def __init__(self, connected: socket.socket) -> None:
        self._socket = connected

    async def send(self, data: bytes, timeout_s: float | None) -> None:
        self._within(timeout_s).sendall(data)

    async def receive(self, timeout_s: float | None) -> bytes:
        return self._within(timeout_s).recv(CHUNK_BYTES)

    def receive_now(self) -> bytes | None:
        try:
            return self._within(0).recv(CHUNK_BYTES)
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None
        except OSError:
            return b""

    def close(self) -> None:
        self._socket.close()

    def _within(self, timeout_s: float | None) -> socket.socket:
        if self._socket.gettimeout() != timeout_s:
            self._socket.settimeout(timeout_s)
        return self._socket


class BlockingIo:
    async def connect(self, address: ServerAddress, context: ssl.SSLContext | None, timeout_s: float) -> Socket:
        sock = socket.create_connection((address.host, address.port), timeout_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return BlockingSocket(context.wrap_socket(sock, server_hostname=trust.SERVER_NAME) if context else sock)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 (there is no event loop to hold up)

    async def readable(self, descriptor: int, timeout_s: float) -> bool:
        return is_readable(descriptor, timeout_s)

    async def offload(self, call: Callable[[], T]) -> T:
        return call()

    def spawn(self, work: Work) -> Callable[[], object]:
        threading.Thread(target=run, args=(work,), daemon=True).start()
        return lambda: None

    async def shield(self, work: Work) -> None:
        await work

    async def close(self) -> None:
        pass
