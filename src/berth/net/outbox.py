"""The sending half of a node link, at either end: synchronous to put into, and bounded."""

import asyncio
from collections.abc import Awaitable, Callable

import msgspec

from berth.model.link.messages import MAX_FRAME_BYTES

_encode = msgspec.msgpack.Encoder().encode


class Outbox:
    def __init__(self) -> None:
        self._frames: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._queued_bytes = 0
        self.closed = asyncio.Event()

    def put(self, message: msgspec.Struct) -> None:
        """A peer that has stopped reading is hung up on. It loses nothing: a new link starts from the whole state."""
        if self._queued_bytes > MAX_FRAME_BYTES:
            self.close()
        if not self.closed.is_set():
            frame = _encode(message)
            self._queued_bytes += len(frame)
            self._frames.put_nowait(frame)

    def close(self) -> None:
        self.closed.set()
        self._frames.put_nowait(None)

    async def serve(self, send: Callable[[bytes], Awaitable[None]], receiving: Awaitable[None]) -> None:
        """Send frames while `receiving` runs, until it ends, sending fails, or this is closed and has drained."""
        tasks = [asyncio.ensure_future(work) for work in (self._drain(send), receiving, self._linger())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        for task in done:
            task.result()

    async def _drain(self, send: Callable[[bytes], Awaitable[None]]) -> None:
        while (frame := await self._frames.get()) is not None:
            await send(frame)
            self._queued_bytes -= len(frame)

    async def _linger(self) -> None:
        await self.closed.wait()
        await asyncio.sleep(1)
