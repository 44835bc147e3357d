"""Calls into one actor, and their replies as files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from berth.client.api import object_path
from berth.client.transport.connection import Body
from berth.client.transport.io import CHUNK_BYTES
from berth.client.transport.requests import REPLY_TIMEOUT_S, Disconnected, Query, Reply, Transport, Unsent
from berth.model.errors import BerthError
from berth.model.names import Kind

WAKE_TIMEOUT_S = 3 * REPLY_TIMEOUT_S
"""A call may have to wait for a template, a worker and a restore. The server gives up first, with the reason."""

_MAX_JSON_BYTES = 16 * 2**20
_ENDED_EARLY = "The actor's reply ended early. It may have been suspended: try again."


class Calls:
    def __init__(self, transport: Transport, name: str, namespace: str) -> None:
        self.transport, self.name, self.namespace = transport, name, namespace
        self._path = object_path(Kind.ACTOR, name)

    async def open(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Reply:
        """One try."""
        query = {"namespace": self.namespace, **query}
        return await self.transport.open(method, self._path + route, query, body, timeout_s)

    async def json(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Any:
        """One try."""
        with await self.open(method, route, query, body, timeout_s) as reply:
            return await reply.json(_MAX_JSON_BYTES)

    async def once(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Any:
        """For what must not be done twice."""
        return await self.transport.persist(lambda: self.json(method, route, query, body, timeout_s), Unsent)

    async def repeatable(self, method: str, route: str, query: Query) -> Any:
        return await self.transport.persist(lambda: self.json(method, route, query))

    @contextmanager
    def distrusting(self) -> Iterator[None]:
        """For reading what a sandbox has said, which may have any shape."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            mend = "Something in it may have broken Berth's guest: roll it back."
            raise BerthError(f'Actor "{self.name}" gave an answer that makes no sense. {mend}') from error


class Reader:
    """A reply as a file: `await read(n)`, or `async for` its pieces."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._piece, self._at = b"", 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if piece := await self.read_some(CHUNK_BYTES):
            return piece
        raise StopAsyncIteration

    def close(self) -> None:
        self._reply.close()

    def limit(self, timeout_s: float) -> None:
        """Take a silence of this length for a broken connection."""
        self._reply.limit(timeout_s)

    async def read_some(self, at_most: int) -> bytes:
        """What has come, which is nothing only at the end."""
        if self._at == len(self._piece):
            self._piece, self._at = await self._reply.read(), 0
        some = self._piece[self._at : self._at + at_most]
        self._at += len(some)
        return some

    async def read(self, count: int = -1) -> bytes:
        """So many bytes, or all. It gives fewer only at the end."""
        whole = bytearray()
        while len(whole) != count and (some := await self.read_some(CHUNK_BYTES if count < 0 else count - len(whole))):
            whole += some
        return bytes(whole)

    async def peek(self, count: int) -> bytes:
        """So many bytes, which stay to be read. If the wait for them fails, none is lost."""
        while len(self._piece) - self._at < count:
            if not (more := await self._reply.read()):
                raise Disconnected(_ENDED_EARLY)
            self._piece, self._at = self._piece[self._at :] + more, 0
        return self._piece[self._at : self._at + count]

    async def skip(self, count: int) -> None:
        while count and (skipped := await self.read_some(count)):
            count -= len(skipped)

    async def read_exactly(self, count: int) -> bytes:
        if len(data := await self.read(count)) < count:
            raise Disconnected(_ENDED_EARLY)
        return data
