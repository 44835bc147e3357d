"""Calls into one actor, and the streams of bytes that go in and come out."""

from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Self, cast

from berth.client.api import object_path
from berth.client.connection import Body
from berth.client.io import CHUNK_BYTES
from berth.client.transport import REPLY_TIMEOUT_S, Disconnected, Query, Reply, Transport, Unsent
from berth.model.errors import BerthError, Invalid
from berth.model.names import Kind

WAKE_TIMEOUT_S = 3 * REPLY_TIMEOUT_S
"""A call may have to wait for a template, a worker and a restore. The server gives up first, with the reason."""

_MAX_JSON_BYTES = 16 * 2**20

Data = bytes | str | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
"""Text is sent as UTF-8. An asynchronous iterable is for the asynchronous client alone."""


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

    async def read_exactly(self, count: int) -> bytes:
        if len(data := await self.read(count)) < count:
            raise Disconnected("The actor's reply ended early. It may have been suspended: try again.")
        return data


async def pieces(data: Data) -> AsyncGenerator[bytes, None]:
    """`data` in pieces, none of them empty or large. A pipe's come as they are written."""
    if isinstance(data, AsyncIterable):
        async for piece in data:
            for part in _split(piece):
                yield part
        return
    for local in _local_pieces(data):
        for part in _split(local):
            yield part


def _local_pieces(data: bytes | str | IO[bytes] | Iterable[bytes]) -> Iterator[bytes | str]:
    try:
        if isinstance(data, bytes | bytearray | memoryview | str):
            yield cast(bytes, data)
        elif read := getattr(data, "read1", None) or getattr(data, "read", None):
            while piece := read(CHUNK_BYTES):
                yield piece
        else:
            yield from data
    except OSError as error:
        # As an `OSError` it would be taken for a broken connection.
        raise BerthError(f"Cannot read what was to be sent: {error}.") from error


def _split(piece: bytes | str) -> Iterator[bytes]:
    try:
        whole = memoryview(piece.encode(errors="surrogateescape") if isinstance(piece, str) else piece).cast("B")
    except (TypeError, UnicodeError) as error:
        raise Invalid(f"That cannot be sent to an actor: {error}. Give bytes, text, a file or pieces.") from None
    return (bytes(whole[at : at + CHUNK_BYTES]) for at in range(0, len(whole), CHUNK_BYTES))
