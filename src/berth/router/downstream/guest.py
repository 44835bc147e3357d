"""A connection to an actor's guest for the node's own use, with coroutines in place of callbacks."""

import asyncio
from collections.abc import Callable
from typing import Self, cast

from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError
from berth.router.request import GUEST_PORT, Channel, Disposition
from berth.router.routing.table import RouteTable

READ_AHEAD_BYTES = 256 * 1024


class GuestConnection(RoutedRequest):
    """It waits, and then is in flight, from `with` to the block's end. Its methods raise `HttpError`."""

    def __init__(self, table: RouteTable, host: str) -> None:
        super().__init__(table, host)
        self.port, self.fresh = GUEST_PORT, True
        self._error: HttpError | None = None
        self._changed = asyncio.Event()
        self._output = asyncio.StreamReader(READ_AHEAD_BYTES // 2)  # It pauses reading at twice its limit.
        self._output.set_transport(cast(asyncio.BaseTransport, self))

    def __enter__(self) -> Self:
        self._expiry = asyncio.get_running_loop().call_later(self._table.limits.wait_s, self._table.expire, self)
        self._table.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    async def granted(self) -> str:
        """The attempt that it has reached."""
        await self._until(lambda: self.delivered)
        if self._error and not self.delivered:
            raise self._error
        return self.attempt

    async def read(self) -> bytes:
        """Empty at the end."""
        if not (data := await self._output.read(READ_AHEAD_BYTES)) and self._error:
            raise self._error
        return data

    async def write(self, data: bytes) -> None:
        """Returns when there is room for more. A guest that has hung up is sent nothing, and `read` reports that."""
        if channel := self.channel:
            channel.write(data)
            await self._until(lambda: not channel.write_paused)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.finished or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _end(self) -> None:
        self._expiry.cancel()
        self._changed.set()
        self._output.feed_eof()
        self.finish(Disposition.RESET)

    # What the reader, the table and the channel call.

    def pause_reading(self) -> None:
        self.throttle(paused=True)

    def resume_reading(self) -> None:
        self.throttle(paused=False)

    def has_token(self, digest: str) -> bool:
        """The API has authorized the caller."""
        return True

    def deliver(self, channel: Channel) -> None:
        self._expiry.cancel()
        self._changed.set()

    def received(self, data: bytes) -> None:
        self._output.feed_data(data)

    def drained(self) -> None:
        self._changed.set()

    def output_ended(self) -> None:
        self._end()

    def disconnected(self, *, clean: bool) -> None:
        self._end()

    def refuse(self, error: HttpError) -> None:
        self._error = error
        self._end()
