"""Requests for the client: picks the server, keeps connections open, and turns every failure into a `BerthError`.

A request is sent again only if it cannot have arrived, or if it changes nothing. Proxy variables are ignored, so a
token goes only to the address given, and over TLS only once the server has matched the token's pin.
"""

import json
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Self, TypeVar
from urllib.parse import quote, urlencode

from berth.client.location import Locate
from berth.client.transport.connection import Body, Connection
from berth.client.transport.failover import NO_LEADER, WatchedWire, require_leader
from berth.client.transport.io import Io
from berth.model.backoff import delays
from berth.model.errors import ERRORS_BY_CODE, BerthError, Invalid, Unavailable
from berth.model.timeouts import stretched
from berth.net import trust
from berth.net.addresses import ServerAddress

CONNECT_TIMEOUT_S = stretched(3.0)
REPLY_TIMEOUT_S = stretched(60.0)
"""How long a reply may take, beyond any wait that the request asks for."""
PATIENCE_S = 30.0
"""How long what is safe to repeat is repeated."""

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 1.0
_MAX_ERROR_BYTES = 2**20
_MAX_IDLE_CONNECTIONS = 32

T = TypeVar("T")
Query = Mapping[str, object]


class Disconnected(Unavailable):
    """The connection failed, so the server has not said what became of the request."""


class Unsent(Disconnected):
    """No server has seen the request."""


class Patience:
    """The pauses between tries, which end `limit_s` after the first failure."""

    def __init__(self, io: Io, limit_s: float) -> None:
        self._io, self._limit_s = io, limit_s
        self.renew()

    def renew(self) -> None:
        self._since: float | None = None
        self._pauses = delays(_FIRST_PAUSE_S, _LONGEST_PAUSE_S)

    async def pause(self) -> bool:
        """False once it has run out."""
        if self._since is None:
            self._since = time.monotonic()
        if time.monotonic() - self._since >= self._limit_s:
            return False
        await self._io.sleep(next(self._pauses))
        return True


class Reply:
    """A reply that has begun well. It has its connection to itself until it is closed."""

    def __init__(self, connection: Connection, method: str, release: Callable[[Connection], None]) -> None:
        self._connection: Connection | None = connection
        self._method, self._release = method, release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            self._release(connection)

    def limit(self, timeout_s: float) -> None:
        if self._connection:
            self._connection.timeout_s = timeout_s

    async def read(self) -> bytes:
        """The next piece, or nothing at the end."""
        if (connection := self._connection) is None:
            raise ValueError("This reply has been closed.")
        try:
            return await connection.read()
        except OSError as error:
            raise _broken(connection, self._method, error) from error

    async def json(self, at_most: int | None = None) -> Any:
        whole = bytearray()
        while piece := await self.read():
            whole += piece
            if at_most is not None and len(whole) > at_most:
                raise BerthError(f"The reply is longer than {at_most:,} bytes, which none of its kind should be.")
        return _decode(bytes(whole or b"{}"))


class Transport:
    """Safe to share between threads or tasks: a connection serves one request at a time."""

    def __init__(self, locate: Locate, io: Io, patience_s: float) -> None:
        self.io = io
        self._locate, self._patience_s = locate, patience_s
        self._location = locate()
        self._trusted: dict[str, ssl.SSLContext] = {}
        self._idle: list[Connection] = []
        self._answered = False
        self._failed_at: dict[ServerAddress, float] = {}

    async def close(self) -> None:
        try:
            await self.io.close()
        finally:
            while connection := self._take_idle():
                connection.close()

    def patience(self) -> Patience:
        """There is none for a server that has never answered: more likely the address is wrong."""
        return Patience(self.io, self._patience_s if self._answered else 0)

    async def persist(self, attempt: Callable[[], Awaitable[T]], despite: type[Unavailable] = Unavailable) -> T:
        patience = None
        while True:
            try:
                return await attempt()
            except despite:
                patience = patience or self.patience()
                if not await patience.pause():
                    raise

    async def call(self, method: str, path: str, query: Query, body: bytes | None = None, wait_s: float = 0) -> Any:
        async def attempt() -> Any:
            with await self.open(method, path, query, body, REPLY_TIMEOUT_S + wait_s) as reply:
                return await reply.json()

        # To repeat a wait would start its time limit anew.
        return await self.persist(attempt, Disconnected if method == "GET" and not wait_s else Unsent)

    async def chunks(self, path: str, query: Query, *, endless: bool) -> AsyncGenerator[bytes, None]:
        """A reply's bytes as they come. An endless reply may be silent for any length of time."""
        with await self.open("GET", path, query, None, None if endless else REPLY_TIMEOUT_S) as reply:
            while chunk := await reply.read():
                yield chunk

    async def lines(self, path: str, query: Query, *, endless: bool) -> AsyncGenerator[Any, None]:
        """A reply of one JSON value a line. Blank lines only keep the connection alive."""
        rest = b""
        async with aclosing(self.chunks(path, query, endless=endless)) as chunks:
            async for chunk in chunks:
                *whole, rest = (rest + chunk).split(b"\n")
                for line in filter(bytes.strip, whole):
                    yield _decode(line)
        if rest.strip():
            yield _decode(rest)

    async def open(self, method: str, path: str, query: Query, body: Body, timeout_s: float | None) -> Reply:
        """Send a request once. A refusal is raised. A body that is not `bytes` is streamed."""
        target = _target(path, query)
        try:
            # A local server may have come back at another port, and an actor has a new token at each wake.
            location = self._location = self._locate()
        except Unavailable as error:
            raise Unsent(error.message) from None
        connection = self._reuse() or await self._connect()
        connection.timeout_s = timeout_s
        kind = "application/json" if body is None or isinstance(body, bytes) else "application/octet-stream"
        reply = Reply(connection, method, self._release)
        try:
            headers = {"Authorization": f"Bearer {location.token}", "Content-Type": kind}
            status = await connection.request(method, target, headers, body)
            self._answered = True
            if status >= 300:
                _decode(await connection.read_all(_MAX_ERROR_BYTES), status)
        except OSError as error:
            connection.close()
            raise _broken(connection, method, error) from error
        except BaseException:
            reply.close()
            raise
        return reply

    def _release(self, connection: Connection) -> None:
        if len(self._idle) < _MAX_IDLE_CONNECTIONS and connection.is_reusable():
            self._idle.append(connection)
        else:
            connection.close()

    def _take_idle(self) -> Connection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _reuse(self) -> Connection | None:
        while connection := self._take_idle():
            wanted = connection.address in self._location.addresses and connection.address not in self._failed_at
            if wanted and connection.is_reusable():
                return connection
            connection.close()
        return None

    async def _connect(self) -> Connection:
        failures, addresses = [], self._location.addresses
        for address in sorted(addresses, key=lambda each: self._failed_at.get(each, 0)):
            try:
                if len(addresses) > 1:
                    return await self._dial_leader(address)
                return await self._dial(address, await self._trust(address) if address.tls else None)
            except ssl.SSLCertVerificationError as error:
                failures.append(f"{address} (its certificate is refused: {error.verify_message})")
            except OSError as error:
                failures.append(f"{address} ({error.strerror or str(error) or 'timed out'})")
        mend = "Start one with `berth up`, or check BERTH_SERVER."
        raise Unsent(f"No server answers at {' or '.join(failures)}. {mend}")

    async def _dial_leader(self, address: ServerAddress, *, watched: bool = True) -> Connection:
        """A connection on which a leader has just answered. An address that fails at this is tried last next time."""
        try:
            context = await self._trust(address) if address.tls else None
            wire = await self.io.connect(address, context, CONNECT_TIMEOUT_S)
            if watched:
                wire = WatchedWire(wire, partial(self._dial_leader, address, watched=False))
            await require_leader(connection := Connection(address, wire), CONNECT_TIMEOUT_S)
        except OSError:
            self._failed_at[address] = time.monotonic()
            raise
        self._failed_at.pop(address, None)
        return connection

    async def _trust(self, address: ServerAddress) -> ssl.SSLContext:
        token = self._location.token
        if trust.pin_in(token) not in self._trusted:
            with closing(await self._dial(address, trust.trusting_nothing())) as connection:
                connection.timeout_s = CONNECT_TIMEOUT_S
                if await connection.request("GET", trust.AUTHORITY_PATH, {}) == Unavailable.http_status:
                    raise ConnectionError(NO_LEADER)
                offered = await connection.read_all(trust.MAX_AUTHORITY_BYTES)
            self._trusted[trust.pin_in(token)] = trust.trusting(offered, trust.require_pin(token), str(address))
        return self._trusted[trust.pin_in(token)]

    async def _dial(self, address: ServerAddress, context: ssl.SSLContext | None) -> Connection:
        return Connection(address, await self.io.connect(address, context, CONNECT_TIMEOUT_S))


def encode(body: Mapping[str, Any] | None) -> bytes | None:
    try:
        return None if body is None else json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"The request is not plain data: {error}. Use dicts, lists, text and numbers.") from None


def _broken(connection: Connection, method: str, error: OSError) -> Disconnected:
    cause = "did not answer in time" if isinstance(error, TimeoutError) else "broke the connection"
    doubt = "" if method == "GET" else " The change may have been made."
    return Disconnected(f"The server at {connection.address} {cause}.{doubt} See `berth status`, and try again.")


def _target(path: str, query: Query) -> str:
    given = {k: "true" if v is True else v for k, v in query.items() if v is not None and v is not False}
    return f"{path}?{urlencode(given, errors='replace', quote_via=quote)}" if given else path


def _decode(data: bytes, status: int = 200) -> Any:
    """The JSON in a reply. A refusal is raised, also one that comes in the middle of a stream."""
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
