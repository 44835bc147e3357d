"""The client's I/O on asyncio. Only `connect_async` loads it."""

import asyncio
import contextvars
import os
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from berth.client.transport.io import CHUNK_BYTES, Socket, T, Work, WouldSuspend, run
from berth.net import trust
from berth.net.addresses import ServerAddress


class _Protocol(asyncio.StreamReaderProtocol):
    def connection_lost(self, exc: Exception | None) -> None:
        # Given the error, the reader would drop what it holds, which may say why the server hung up.
        super().connection_lost(None)


class AsyncioSocket:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._loop = reader, writer, asyncio.get_running_loop()

    async def send(self, data: bytes, timeout_s: float | None) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await asyncio.sleep(0)  # A peer that keeps up would otherwise let one upload hold the loop.
        if self._writer.transport.get_write_buffer_size():
            async with asyncio.timeout(timeout_s):
                await self._writer.drain()

    async def receive(self, timeout_s: float | None) -> bytes:
        async with asyncio.timeout(timeout_s):
            return await self._reader.read(CHUNK_BYTES)

    def receive_now(self) -> bytes | None:
        try:
            return b"" if self._loop.is_closed() else run(self._reader.read(CHUNK_BYTES))
        except WouldSuspend:
            return None

    def close(self) -> None:
        with suppress(RuntimeError):  # Its loop has ended.
            self._writer.transport.abort()


class AsyncioIo:
    def __init__(self) -> None:
        self._shielded: set[asyncio.Task[None]] = set()
        self._spawned: set[asyncio.Task[None]] = set()

    async def connect(self, address: ServerAddress, context: ssl.SSLContext | None, timeout_s: float) -> Socket:
        loop, name = asyncio.get_running_loop(), trust.SERVER_NAME if context else None
        reader = asyncio.StreamReader(CHUNK_BYTES)
        async with asyncio.timeout(timeout_s):
            transport, protocol = await loop.create_connection(
                lambda: _Protocol(reader), address.host, address.port, ssl=context, server_hostname=name
            )
        return AsyncioSocket(reader, asyncio.StreamWriter(transport, protocol, reader, loop))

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

    def spawn(self, work: Work) -> Callable[[], object]:
        task = asyncio.create_task(work)
        self._spawned.add(task)
        task.add_done_callback(self._spawned.discard)
        return task.cancel

    async def shield(self, work: Work) -> None:
        task = asyncio.create_task(work)
        self._shielded.add(task)
        task.add_done_callback(self._shielded.discard)
        await asyncio.shield(task)

    async def close(self) -> None:
        for task in self._spawned:
            task.cancel()
        if unfinished := self._shielded | self._spawned:
            await asyncio.wait(unfinished)
