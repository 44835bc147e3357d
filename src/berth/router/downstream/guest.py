"""A connection to an actor's guest for the node's own use, with coroutines in place of callbacks.

One that has been kept from an earlier call is first asked for an echo. A save may have cut it without a word, or the
guest may have been killed or stopped, and a request that was sent on it could be neither taken back nor sent again.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Self, cast

from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError
from berth.router.request import GUEST_PORT, Channel, Disposition
from berth.router.routing.table import RouteTable

READ_AHEAD_BYTES = 256 * 1024
ECHO = b"\n"


class GuestConnection(RoutedRequest):
    """It waits, and then is in flight, from `with` to the block's end. Its methods raise `HttpError`."""

    def __init__(self, table: RouteTable, host: str) -> None:
        super().__init__(table, host)
        self.port = GUEST_PORT
        self._granted = False
        self._error: HttpError | None = None
        self._changed = asyncio.Event()
        self._output = asyncio.StreamReader(READ_AHEAD_BYTES // 2)  # It pauses reading at twice its limit.
        self._output.set_transport(cast(asyncio.BaseTransport, self))

    def __enter__(self) -> Self:
        self._await_route()
        self._table.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    async def granted(self) -> str:
        """The attempt that it has reached."""
        await self._until(lambda: self._granted)
        if self._error and not self._granted:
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

    def keep(self) -> None:
        """End with the connection between two requests, and leave it for another call."""
        self._end(Disposition.REUSE)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self.finished or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _await_route(self) -> None:
        left_s = self.arrived_at + self._table.limits.wait_s - monotonic()
        self._expiry = asyncio.get_running_loop().call_later(left_s, self._table.expire, self)

    def _grant(self) -> None:
        self._expiry.cancel()
        self._granted = True
        self._changed.set()

    def _lose_channel(self, error: HttpError | None = None) -> None:
        if self.channel and not self._granted:
            self._replace_channel()
        else:
            self._error = error
            self._end()

    def _replace_channel(self) -> None:
        assert self.channel
        self._expiry.cancel()
        self._await_route()
        self.channel.release(Disposition.RESET)
        self.channel, self.delivered, self.fresh = None, False, True
        self._table.reconnect(self)

    def _end(self, disposition: Disposition = Disposition.RESET) -> None:
        self._expiry.cancel()
        self._changed.set()
        self._output.feed_eof()
        self.finish(disposition)

    # What the reader, the table and the channel call.

    def pause_reading(self) -> None:
        self.throttle(paused=True)

    def resume_reading(self) -> None:
        self.throttle(paused=False)

    def has_token(self, digest: str) -> bool:
        """The API has authorized the caller."""
        return True

    def deliver(self, channel: Channel) -> None:
        if channel.reused:
            self._expiry.cancel()
            self._expiry = asyncio.get_running_loop().call_later(self._table.limits.connect_s, self._replace_channel)
            channel.write(ECHO)
        else:
            self._grant()

    def received(self, data: bytes) -> None:
        if self._granted:
            self._output.feed_data(data)
        elif data == ECHO:
            self._grant()
        else:
            self._replace_channel()

    def drained(self) -> None:
        self._changed.set()

    def output_ended(self) -> None:
        self._lose_channel()

    def disconnected(self, *, clean: bool) -> None:
        self._lose_channel()

    def refuse(self, error: HttpError) -> None:
        self._lose_channel(error)
