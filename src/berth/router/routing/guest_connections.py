"""A connection to an actor's guest for the node's own use, with coroutines in place of callbacks."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Self

from berth.router.errors import Refusal
from berth.router.routing.request import GUEST, Channel, Parting, Request
from berth.router.routing.table import RouteTable

READ_AHEAD_BYTES = 256 * 1024


class Loan(Request):
    """It waits, and then is in flight, from `with` to the block's end. Refusals are raised."""

    def __init__(self, table: RouteTable, host: str) -> None:
        super().__init__(table, host)
        self.port, self.fresh = GUEST, True
        self._channel: Channel | None = None
        self._lender = ""
        self._unread: deque[bytes] = deque()
        self._unread_bytes = 0
        self._paused = False
        self._over = False
        self._refusal: Refusal | None = None
        self._stirred = asyncio.Event()

    def __enter__(self) -> Self:
        self._expiry = asyncio.get_running_loop().call_later(self._table.limits.wait_s, self._table.expire, self)
        self._table.submit(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    async def granted(self) -> str:
        """The attempt that it has reached."""
        await self._until(lambda: self.delivered)
        if self._refusal and not self.delivered:
            raise self._refusal
        return self._lender

    async def read(self) -> bytes:
        """Empty at the end."""
        await self._until(lambda: bool(self._unread))
        if self._refusal and not self._unread:
            raise self._refusal
        pieces, enough = [], self._unread_bytes - READ_AHEAD_BYTES
        while self._unread and self._unread_bytes > enough:
            pieces.append(self._unread.popleft())
            self._unread_bytes -= len(pieces[-1])
        self._keep_pace()
        return b"".join(pieces)

    async def write(self, data: bytes) -> None:
        """Returns when there is room for more. A guest that has hung up is sent nothing, and `read` tells of that."""
        if channel := self._channel:
            channel.write(data)
            await self._until(lambda: not channel.choked)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._over or condition()):
            self._stirred.clear()
            await self._stirred.wait()

    def _keep_pace(self) -> None:
        if self._channel and self._paused != (self._unread_bytes >= READ_AHEAD_BYTES):
            self._paused = not self._paused
            self._channel.throttle(paused=self._paused)

    def _end(self) -> None:
        self._over = True
        self._expiry.cancel()
        self._stirred.set()
        channel, self._channel = self._channel, None
        if channel:
            channel.release(Parting.RESET)
        self._table.withdraw(self)

    # What the table and the channel call.

    def bears(self, digest: str) -> bool:
        """The API has judged whoever it is for."""
        return True

    def deliver(self, channel: Channel) -> None:
        assert self.route
        self._channel, self._lender = channel, self.route.attempt
        self._expiry.cancel()
        self._stirred.set()

    def received(self, data: bytes) -> None:
        if data:
            self._unread.append(data)
            self._unread_bytes += len(data)
            self._keep_pace()
            self._stirred.set()

    def drained(self) -> None:
        self._stirred.set()

    def output_ended(self) -> None:
        self._end()

    def disconnected(self, *, clean: bool) -> None:
        self._end()

    def refuse(self, refusal: Refusal) -> None:
        self._refusal = refusal
        self._end()
