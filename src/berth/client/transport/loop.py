"""The client's waiting, on asyncio. Only `connect_async` loads it."""

import asyncio
import contextvars
import os
import ssl
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from berth.client.transport.io import CHUNK_BYTES, T, Wire, Work
from berth.net import trust
from berth.net.addresses import ServerAddress


class LoopWire(asyncio.Protocol):
    """It reads ahead by little, so a slow caller slows the sender and fills no memory."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._received: deque[bytes] = deque()
        self._received_bytes = 0
        self._ended = self._full = False
        self._changed = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._received.append(data)
        self._received_bytes += len(data)
        if self._received_bytes > CHUNK_BYTES:
            self._transport.pause_reading()
        self._changed.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended = True
        self._changed.set()

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self._changed.set()

    async def send(self, data: bytes, timeout_s: float | None) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError
        self._transport.write(data)
        await asyncio.sleep(0)  # A peer that keeps up would otherwise let one upload hold the loop.
        await self._until(lambda: not self._full, timeout_s)

    async def receive(self, timeout_s: float | None) -> bytes:
        await self._until(lambda: bool(self._received), timeout_s)
        return self.receive_now() or b""

    def receive_now(self) -> bytes | None:
        if not self._received:
            return b"" if self._ended or self._loop.is_closed() else None
        data = self._received.popleft()
        self._received_bytes -= len(data)
        if not (self._received or self._transport.is_closing()):
            self._transport.resume_reading()
        return data

    def close(self) -> None:
        with suppress(RuntimeError):  # Its loop has ended.
            self._transport.abort()

    async def _until(self, ready: Callable[[], bool], timeout_s: float | None) -> None:
        while not (ready() or self._ended):
            self._changed.clear()
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()


class LoopIo:
    def __init__(self) -> None:
        self._finishing: set[asyncio.Task[None]] = set()
        self._beside: set[asyncio.Task[None]] = set()

    async def connect(self, address: ServerAddress, context: ssl.SSLContext | None, timeout_s: float) -> Wire:
        name = trust.SERVER_NAME if context else None
        async with asyncio.timeout(timeout_s):
            loop = asyncio.get_running_loop()
            _, wire = await loop.create_connection(
                LoopWire, address.host, address.port, ssl=context, server_hostname=name
            )
        return wire

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def readable(self, descriptor: int, timeout_s: float) -> bool:
        # A copy, since the owner may close the pipe before a cancelled wait has let go of it.
        loop, ready, watched = asyncio.get_running_loop(), asyncio.Event(), os.dup(descriptor)
        was_blocking = os.get_blocking(watched)
        try:
            loop.add_reader(watched, ready.set)
            os.set_blocking(watched, was_blocking)  # uvloop changes it, for all who share the pipe.
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_s):
                    await ready.wait()
            return ready.is_set()
        finally:
            loop.remove_reader(watched)
            os.close(watched)

    async def offload(self, call: Callable[[], T]) -> T:
        """Not in the loop's executor, which a few silent sources would fill, and for which `asyncio.run` waits."""
        outcome: Future[T] = Future()
        outcome.set_running_or_notify_cancel()

        def work() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
        return await asyncio.wrap_future(outcome)

    def beside(self, work: Work) -> Callable[[], object]:
        task = asyncio.create_task(work)
        self._beside.add(task)
        task.add_done_callback(self._beside.discard)
        return task.cancel

    async def regardless(self, work: Work) -> None:
        task = asyncio.create_task(work)
        self._finishing.add(task)
        task.add_done_callback(self._finishing.discard)
        await asyncio.shield(task)

    async def close(self) -> None:
        for task in self._beside:
            task.cancel()
        if unfinished := self._finishing | self._beside:
            await asyncio.wait(unfinished)
