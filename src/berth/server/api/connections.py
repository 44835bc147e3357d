"""The API's connections: how many there may be, how long a head may take, and whose goes when there are too many.

A connection is **busy** while it carries a call whose token is good, and only then is it safe. Any other **waits**,
under the namespace of its last call or else under its address. A new one takes the place of the oldest among those of
whoever has most waiting.
"""

import asyncio
import json
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic
from typing import cast

from berth.model.errors import Invalid, TooManyRequests
from berth.model.timeouts import stretched

HEAD_TIMEOUT_S = stretched(10.0)
MAX_PER_CALLER = 2048
"""Busy connections of one namespace, and waiting ones of one namespace or address."""
SWEEP_S = 0.5

_TOO_SLOW = json.dumps({"error": {"code": Invalid.code, "message": "The request's headers did not arrive in time."}})
_TIMED_OUT = (
    "HTTP/1.1 408 Request Timeout\r\nContent-Type: application/json\r\n"
    f"Connection: close\r\nContent-Length: {len(_TOO_SLOW)}\r\n\r\n{_TOO_SLOW}"
).encode()


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._waiting: dict[str, dict[Connection, None]] = {}
        self._waiting_count = 0
        self._busy: Counter[str | None] = Counter()
        """By namespace."""
        self._heads: dict[Connection, float] = {}
        """When each that is in the middle of a head must be done, the earliest first."""
        self._sweeper: asyncio.TimerHandle | None = None

    def make_room(self) -> bool:
        """For one more. False if all are busy."""
        if self._waiting_count + self._busy.total() < self._limit:
            return True
        if not self._waiting:
            return False
        most = max(self._waiting.values(), key=len)
        next(iter(most)).drop()
        return True

    def park(self, connection: "Connection") -> None:
        if len(waiting := self._waiting.get(connection.owner, ())) >= MAX_PER_CALLER:
            next(iter(waiting)).drop()
        self._waiting.setdefault(connection.owner, {})[connection] = None
        self._waiting_count += 1

    def unpark(self, connection: "Connection") -> None:
        if connection in (waiting := self._waiting.get(connection.owner, {})):
            del waiting[connection]
            self._waiting_count -= 1
            if not waiting:
                del self._waiting[connection.owner]

    @contextmanager
    def busy(self, namespace: str | None) -> Iterator[None]:
        """A namespace always leaves as many free as it has, so that some are left however many do their worst."""
        if namespace and (held := self._busy[namespace]) >= min(MAX_PER_CALLER, self._limit - self._busy.total()):
            raise TooManyRequests(
                f'The namespace "{namespace}" has {held:,} calls under way, which is its share of this server. '
                "End some of its watches, commands or transfers, and try again."
            )
        self._busy[namespace] += 1
        try:
            yield
        finally:
            self._busy[namespace] -= 1
            if not self._busy[namespace]:
                del self._busy[namespace]

    def head_began(self, connection: "Connection") -> None:
        if connection not in self._heads:
            self._heads[connection] = monotonic() + HEAD_TIMEOUT_S
            self._sweep_soon()

    def head_ended(self, connection: "Connection") -> None:
        self._heads.pop(connection, None)

    def _sweep_soon(self) -> None:
        if self._heads and not self._sweeper:
            self._sweeper = asyncio.get_running_loop().call_later(SWEEP_S, self._sweep)

    def _sweep(self) -> None:
        self._sweeper = None
        while self._heads and (first := next(iter(self._heads.items())))[1] <= monotonic():
            first[0].drop(_TIMED_OUT)
        self._sweep_soon()


class Connection(asyncio.Protocol):
    """Stands between a transport and the protocol that serves it, from the moment of its accept."""

    def __init__(self, connections: Connections, address: str) -> None:
        self._connections, self.owner = connections, f"from {address}"
        self.handshake: asyncio.Task[None] | None = None
        self._transport: asyncio.Transport | None = None
        self._inner = asyncio.Protocol()
        self._in_request = self._gone = False
        connections.park(self)

    @staticmethod
    def of(transport: asyncio.BaseTransport | None) -> "Connection | None":
        protocol = transport.get_protocol() if transport and not transport.is_closing() else None
        return protocol if isinstance(protocol, Connection) else None

    def served_by(self, protocol: Callable[[], asyncio.BaseProtocol]) -> "Connection":
        self._inner = cast(asyncio.Protocol, protocol())
        return self

    def hand_over(self, protocol: asyncio.Protocol, *, is_relayed: bool) -> None:
        """The heads of one that is relayed are timed by whoever reads them."""
        self._inner, self._in_request = protocol, is_relayed
        if is_relayed:
            self._connections.head_ended(self)

    def handshake_ended(self, accepted: socket.socket) -> None:
        accepted.close()
        self.handshake = None
        if not self._transport:
            self._forget()

    # Its requests.

    @contextmanager
    def request(self) -> Iterator[None]:
        self._connections.head_ended(self)
        self._in_request = True
        try:
            yield
        finally:
            self._in_request = False

    def identify(self, namespace: str | None) -> None:
        self._wait_as(namespace or "")

    def note_answered(self) -> None:
        """Of one that is relayed, nothing more is known. It no longer goes with those that have sent half a head."""
        self._wait_as(f"answered {self.owner}")

    def _wait_as(self, owner: str) -> None:
        self._connections.unpark(self)
        self.owner = owner
        if not self._gone:
            self._connections.park(self)

    @contextmanager
    def busy(self, namespace: str | None) -> Iterator[None]:
        with self._connections.busy(namespace):
            self._connections.unpark(self)
            try:
                yield
            finally:
                self.identify(namespace)

    def drop(self, last_words: bytes = b"") -> None:
        self._forget()
        if self._transport:
            if last_words and not self._transport.is_closing():
                self._transport.write(last_words)
            self._transport.abort()
        elif self.handshake:
            self.handshake.cancel()

    def _forget(self) -> None:
        self._gone = True
        self._connections.unpark(self)
        self._connections.head_ended(self)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._inner.connection_made(transport)
        if self._gone:
            self._transport.abort()
        else:
            self._connections.head_began(self)

    def data_received(self, data: bytes) -> None:
        if not (self._in_request or self._gone):
            self._connections.head_began(self)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._inner.connection_lost(exc)
