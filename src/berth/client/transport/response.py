"""A response's body, read as a file or as JSON, and the errors that come of a response or of its absence."""

import json
from collections.abc import Callable
from typing import Any, Self

from berth.client.transport.connection import Connection
from berth.client.transport.io import CHUNK_BYTES
from berth.model.errors import ERRORS_BY_CODE, BerthError, Invalid, Unavailable

_ENDED_EARLY = "The actor's reply ended early. It may have been suspended: try again."


class Disconnected(Unavailable):
    """The connection failed, so the server has not said what became of the request."""


class Unsent(Disconnected):
    """No server has seen the request."""


class Response:
    """A successful one: `await read(n)`, or `async for` its pieces. It holds its connection until it is closed."""

    def __init__(self, connection: Connection, method: str, release: Callable[[Connection], None]) -> None:
        self._connection, self._method, self._release = connection, method, release
        self._piece, self._at = b"", 0
        self._closed = False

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
        if not self._closed:
            self._closed = True
            self._release(self._connection)

    def set_timeout(self, timeout_s: float) -> None:
        """Take a silence of this length for a broken connection."""
        if not self._closed:
            self._connection.timeout_s = timeout_s

    async def read_some(self, at_most: int) -> bytes:
        """What has come, which is nothing only at the end."""
        if self._at == len(self._piece):
            self._piece, self._at = await self._receive(), 0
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
            if not (more := await self._receive()):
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

    async def json(self, at_most: int | None = None) -> Any:
        data = await self.read(-1 if at_most is None else at_most + 1)
        if at_most is not None and len(data) > at_most:
            raise BerthError(f"The reply is longer than {at_most:,} bytes, which none of its kind should be.")
        return decode(data or b"{}")

    async def _receive(self) -> bytes:
        if self._closed:
            raise ValueError("This reply has been closed.")
        try:
            return await self._connection.read()
        except OSError as error:
            raise disconnected(self._connection, self._method, error) from error


def disconnected(connection: Connection, method: str, error: OSError) -> Disconnected:
    cause = "did not answer in time" if isinstance(error, TimeoutError) else "broke the connection"
    doubt = "" if method == "GET" else " The change may have been made."
    return Disconnected(f"The server at {connection.address} {cause}.{doubt} See `berth status`, and try again.")


def decode(data: bytes, status: int = 200) -> Any:
    """The JSON in a response. An error is raised, also one that comes in the middle of a stream."""
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        value = None
    match value:
        case {"error": {"code": str(code), "message": str(message)} as error}:
            if code == Invalid.code:
                raise Invalid(message, document=error.get("document"), path=tuple(error.get("path") or ()))
            raise ERRORS_BY_CODE.get(code, BerthError)(message)
        case dict() if status < 300:
            return value
    mend = "Check that the address is the API's, and not the router's."
    raise Unavailable(f"The reply (HTTP {status}) is not one of Berth's API. {mend}")
