"""The client's transport: picks the server, keeps connections open, and turns every failure into a `BerthError`.

A request is sent again only if it cannot have arrived, or if it changes nothing. Proxy variables are ignored, so a
token goes only to the address given: in the clear only to a program of this user's or root's on loopback, and
otherwise once the server has matched the token's pin.
"""

import json
import ssl
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, closing, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from berth.client.location import Locate
from berth.client.transport.connection import Body, Connection, Probe
from berth.client.transport.io import Io
from berth.client.transport.response import Disconnected, Response, Unsent, decode, disconnected
from berth.model.backoff import delays
from berth.model.errors import Invalid, Unavailable
from berth.model.names import DEFAULT_NAMESPACE
from berth.model.timeouts import stretched
from berth.net import trust
from berth.net.addresses import ServerAddress

CONNECT_TIMEOUT_S = stretched(3.0)
RESPONSE_TIMEOUT_S = stretched(60.0)
"""How long a response may take, beyond any wait that the request asks for."""

_NO_LEADER = "it knows of no leader; the database may be down"
_FIRST_DELAY_S, _MAX_DELAY_S = 0.02, 1.0
_MAX_ERROR_BYTES = 2**20
_MAX_IDLE_CONNECTIONS = 32

T = TypeVar("T")
Query = Mapping[str, object]


class RetryBudget:
    """The back-off between tries, for up to `limit_s` from the first failure."""

    def __init__(self, io: Io, limit_s: float) -> None:
        self._io, self._until = io, time.monotonic() + limit_s
        self._delays = delays(_FIRST_DELAY_S, _MAX_DELAY_S)

    async def back_off(self) -> bool:
        """False once the budget is spent."""
        if time.monotonic() >= self._until:
            return False
        await self._io.sleep(next(self._delays))
        return True


class Transport:
    """Safe to share between threads or tasks: a connection serves one request at a time."""

    def __init__(self, locate: Locate, io: Io, patience_s: float) -> None:
        self.io = io
        self._locate, self._retry_budget_s = locate, patience_s
        self._location = locate()
        self._contexts: dict[str, ssl.SSLContext] = {}
        self._idle: list[Connection] = []
        self._answered = False
        self._failed_at: dict[ServerAddress, float] = {}

    def namespace(self, named: str | None) -> str:
        """The one that is meant, for a caller that must know before the server has answered."""
        return (trust.namespace_in(self._location.token) or DEFAULT_NAMESPACE) if named is None else named

    async def close(self) -> None:
        try:
            await self.io.close()
        finally:
            for connection in self._take_idle():
                connection.close()

    def retry_budget(self) -> RetryBudget:
        """There is none for a server that has never answered: more likely the address is wrong."""
        return RetryBudget(self.io, self._retry_budget_s if self._answered else 0)

    async def retry(self, attempt: Callable[[], Awaitable[T]], on: type[Unavailable] = Unavailable) -> T:
        budget = None
        while True:
            try:
                return await attempt()
            except on:
                budget = budget or self.retry_budget()
                if not await budget.back_off():
                    raise

    async def call(self, method: str, path: str, query: Query, body: bytes | None = None, wait_s: float = 0) -> Any:
        async def attempt() -> Any:
            async with await self.open(method, path, query, body, RESPONSE_TIMEOUT_S + wait_s) as response:
                return await response.json()

        # To repeat a wait would start its time limit anew.
        return await self.retry(attempt, Disconnected if method == "GET" and not wait_s else Unsent)

    async def chunks(self, path: str, query: Query, *, endless: bool) -> AsyncGenerator[bytes, None]:
        """A response's bytes as they come. An endless response may be silent for any length of time."""
        async with await self.open("GET", path, query, None, None if endless else RESPONSE_TIMEOUT_S) as response:
            async for chunk in response:
                yield chunk

    async def lines(self, path: str, query: Query, *, endless: bool) -> AsyncGenerator[Any, None]:
        """A response of one JSON value a line. Blank lines only keep the connection alive."""
        rest = b""
        async with aclosing(self.chunks(path, query, endless=endless)) as chunks:
            async for chunk in chunks:
                *whole, rest = (rest + chunk).split(b"\n")
                for line in filter(bytes.strip, whole):
                    yield decode(line)
        if rest.strip():
            yield decode(rest)

    async def open(self, method: str, path: str, query: Query, body: Body, timeout_s: float | None) -> Response:
        """Send a request once. An error status is raised. A body that is not `bytes` is streamed."""
        target = _target(path, query)
        try:
            # A local server may have come back at another port, and an actor has a new token at each wake.
            location = self._location = self._locate()
        except Unavailable as error:
            raise Unsent(error.message) from None
        connection = self._reuse() or await self._connect()
        connection.timeout_s = timeout_s
        kind = "application/json" if body is None or isinstance(body, bytes) else "application/octet-stream"
        response = Response(connection, method, self._release)
        try:
            headers = {"Authorization": f"Bearer {location.token}", "Content-Type": kind}
            status = await connection.request(method, target, headers, body)
            self._answered = True
            if status >= 300:
                decode(await connection.read_all(_MAX_ERROR_BYTES), status)
        except OSError as error:
            connection.close()
            raise disconnected(connection, method, error) from error
        except BaseException:
            response.close()
            raise
        return response

    def _release(self, connection: Connection) -> None:
        if len(self._idle) < _MAX_IDLE_CONNECTIONS and connection.is_reusable():
            self._idle.append(connection)
        else:
            connection.close()

    def _reuse(self) -> Connection | None:
        for connection in self._take_idle():
            wanted = connection.address in self._location.addresses and connection.address not in self._failed_at
            if wanted and connection.is_reusable():
                return connection
            connection.close()
        return None

    def _take_idle(self) -> Iterator[Connection]:
        with suppress(IndexError):  # Another thread may take the last between a test and the pop.
            while True:
                yield self._idle.pop()

    async def _connect(self) -> Connection:
        failures, addresses = [], self._location.addresses
        for address in sorted(addresses, key=lambda each: self._failed_at.get(each, 0)):
            try:
                if len(addresses) > 1:
                    return await self._dial_leader(address, partial(self._probe, address))
                return await self._dial(address, await self._tls_context(address))
            except ssl.SSLCertVerificationError as error:
                failures.append(f"{address} (its certificate is refused: {error.verify_message})")
            except OSError as error:
                failures.append(f"{address} ({error.strerror or str(error) or 'timed out'})")
        mend = "Start one with `berth up`, or check BERTH_SERVER."
        raise Unsent(f"No server answers at {' or '.join(failures)}. {mend}")

    async def _dial_leader(self, address: ServerAddress, probe: Probe | None) -> Connection:
        """A connection on which a leader has just answered. An address that fails at this is tried last next time."""
        try:
            connection = await self._dial(address, await self._tls_context(address), probe)
            with ExitStack() as on_failure:
                on_failure.callback(connection.close)
                # This route needs no token, and only a leader serves it.
                if await connection.request("GET", trust.AUTHORITY_PATH, {}) != 200:
                    raise ConnectionError(_NO_LEADER)
                await connection.read_all(trust.MAX_AUTHORITY_BYTES)
                on_failure.pop_all()
        except OSError:
            self._failed_at[address] = time.monotonic()
            raise
        self._failed_at.pop(address, None)
        return connection

    async def _probe(self, address: ServerAddress) -> None:
        (await self._dial_leader(address, None)).close()

    async def _tls_context(self, address: ServerAddress) -> ssl.SSLContext | None:
        if not trust.needs_tls(address):
            return None
        token = self._location.token
        if (pin := trust.pin_in(token)) not in self._contexts:
            with closing(await self._dial(address, trust.unverified_context())) as connection:
                if await connection.request("GET", trust.AUTHORITY_PATH, {}) == Unavailable.http_status:
                    raise ConnectionError(_NO_LEADER)
                offered = await connection.read_all(trust.MAX_AUTHORITY_BYTES)
            self._contexts[pin] = trust.pinned_context(offered, trust.require_pin(token), str(address))
        return self._contexts[pin]

    async def _dial(self, address: ServerAddress, tls: ssl.SSLContext | None, probe: Probe | None = None) -> Connection:
        return Connection(address, await self.io.connect(address, tls, CONNECT_TIMEOUT_S), CONNECT_TIMEOUT_S, probe)


def encode(body: Mapping[str, Any] | None) -> bytes | None:
    try:
        return None if body is None else json.dumps(body, separators=(",", ":"), allow_nan=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise Invalid(f"The request is not plain data: {error}. Use dicts, lists, text and numbers.") from None


def _target(path: str, query: Query) -> str:
    given = {k: "true" if v is True else v for k, v in query.items() if v is not None and v is not False}
    return f"{path}?{urlencode(given, errors='replace', quote_via=quote)}" if given else path
