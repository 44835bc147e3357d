"""What a server does while it does not lead.

It answers for its own health and metrics, which a connection's first line tells. Any other connection's bytes go to
the leader unread, so calls, streams and WebSockets are all alike, and the leader checks their tokens.
"""

import asyncio
import json
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from berth.model.api.access import Role
from berth.model.errors import Unavailable
from berth.model.link.metrics import Histogram
from berth.model.timeouts import stretched
from berth.net import health
from berth.net.addresses import ServerAddress
from berth.net.trust import AUTHORITY_PATH, SERVER_NAME
from berth.server.api.connections import Connection
from berth.server.api.responses import errors_as_json, response
from berth.server.api.route import authenticate, bearer_token
from berth.server.api.routes import METRICS_PATH
from berth.server.auth.tokens import Tokens
from berth.server.metrics.scrape import CONTENT_TYPE, Scrape
from berth.store.leadership import Leader

CONNECT_TIMEOUT_S = stretched(2.0)
FIRST_LINE_TIMEOUT_S = stretched(10.0)
TOKEN_TIMEOUT_S = stretched(3.0)
LINGER_S = 2.0
FIRST_LINE_BYTES = 256
CHUNK_BYTES = 256 * 1024

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_NO_LEADER = (
    "No server leads at the moment: the database is out of reach, or another server is taking over. "
    "Running tasks are not affected, and nothing was changed. Try again."
)
_BODY = json.dumps({"error": {"code": Unavailable.code, "message": _NO_LEADER}})
_UNAVAILABLE = (
    "HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    f"Connection: close\r\nContent-Length: {len(_BODY)}\r\n\r\n{_BODY}"
).encode()


class Forwarder:
    """Passes connections to the leader or, if there is none, answers 503."""

    def __init__(self, trusted: ssl.SSLContext) -> None:
        self._trusted = trusted
        self._leader: Leader | None = None
        self._open: set[asyncio.Task[None]] = set()

    def follow(self, leader: Leader | None) -> None:
        """A change cuts every connection, since a leader that was stopped would never close them."""
        if leader != self._leader:
            for task in self._open if self._leader else ():
                task.cancel()
            self._leader = leader

    async def leader_answers(self) -> bool:
        """Whether a connection that was forwarded now would be served."""
        return self._leader is not None and await answers(self._leader.address, AUTHORITY_PATH, self._trusted)

    def protocol(self) -> asyncio.BaseProtocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(CHUNK_BYTES), self._accept)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        try:
            if self._leader and (upstream := await _dial(self._leader.address, self._trusted)):
                await _pump((from_client, to_client), upstream)
            else:
                await _refuse(from_client, to_client)
        except OSError:
            _abort(to_client)
        except asyncio.CancelledError:
            _abort(to_client)
            raise
        finally:
            to_client.close()


async def answers(address: str, target: str, trusted: ssl.SSLContext) -> bool:
    """Whether another server answers a GET with 200."""
    with suppress(OSError):
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            if connection := await _dial(address, trusted):
                reader, writer = connection
                try:
                    writer.write(f"GET {target} HTTP/1.1\r\nHost: {SERVER_NAME}\r\n\r\n".encode())
                    return (await reader.readline()).startswith(b"HTTP/1.1 200")
                finally:
                    _abort(writer)
    return False


async def _dial(address: str, trusted: ssl.SSLContext) -> _Connection | None:
    host, port, _ = ServerAddress.parse(address)
    with suppress(OSError):
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            return await asyncio.open_connection(
                host, port, ssl=trusted, server_hostname=SERVER_NAME, limit=CHUNK_BYTES
            )
    return None


async def _refuse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # Closing with bytes unread would reset the connection, and lose the reply.
    with suppress(TimeoutError):
        async with asyncio.timeout(LINGER_S):
            if await reader.read(CHUNK_BYTES) and not writer.is_closing():
                writer.write(_UNAVAILABLE)
            while await reader.read(CHUNK_BYTES):
                pass


async def _pump(client: _Connection, leader: _Connection) -> None:
    (from_client, to_client), (from_leader, to_leader) = client, leader

    async def upward() -> None:
        with suppress(OSError):
            await _copy(from_client, to_leader)
        to_leader.close()

    sending = asyncio.create_task(upward())
    try:
        if first := await from_leader.read(CHUNK_BYTES):
            if connection := Connection.of(to_client.transport):
                connection.note_answered()
            if not to_client.is_closing():
                to_client.write(first)
            await _copy(from_leader, to_client)
    finally:
        sending.cancel()
        _abort(to_leader)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while (data := await reader.read(CHUNK_BYTES)) and not writer.is_closing():
        writer.write(data)
        await writer.drain()


def _abort(writer: asyncio.StreamWriter) -> None:
    if not writer.is_closing():
        writer.transport.abort()


def application(folder: Path, lag: Histogram, forwarder: Forwarder, tokens: Callable[[], Tokens]) -> web.Application:
    """`tokens` gives a set that knows none yet. Only the leader hears of a revocation, so none may be remembered."""

    async def checks() -> dict[str, bool]:
        return {"leader": await forwarder.leader_answers(), "disk": health.has_free_space(folder)}

    async def metrics(request: web.Request) -> web.Response:
        known = tokens()
        try:
            await asyncio.wait_for(known.look_up(bearer_token(request) or ""), TOKEN_TIMEOUT_S)
        except TimeoutError:
            raise Unavailable("The database does not answer, so the token cannot be checked.") from None
        grant = authenticate(known, request)
        grant.require(Role.METRICS)
        grant.require_cluster()
        (scrape := Scrape()).add_server(folder, lag, await checks(), leads=False)
        return response(await scrape.render(), CONTENT_TYPE)

    own = web.Application(middlewares=[_one_request, errors_as_json])
    health.mount(own, checks)
    own.router.add_get(METRICS_PATH, metrics)
    return own


@web.middleware
async def _one_request(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    """The next might be for the leader, or come when this server leads."""
    reply = await handler(request)
    reply.force_close()
    return reply


def is_own(target: str) -> bool:
    """Whether every server answers this request by itself."""
    path = target.partition("?")[0]
    return path == METRICS_PATH or health.is_probe(path)


class RequestSniffer(asyncio.Protocol):
    """Reads as far as a connection's first target, and hands it, with those bytes, to the protocol chosen for that."""

    def __init__(self, choose: Callable[[str], asyncio.BaseProtocol]) -> None:
        self._choose = choose
        self._read = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._timeout = asyncio.get_running_loop().call_later(FIRST_LINE_TIMEOUT_S, self._hand_over)

    def data_received(self, data: bytes) -> None:
        self._read += data
        if b"\n" in self._read or len(self._read) >= FIRST_LINE_BYTES:
            self._hand_over()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timeout.cancel()

    def _hand_over(self) -> None:
        self._timeout.cancel()
        target = self._read[:FIRST_LINE_BYTES].decode("latin-1").partition(" ")[2].partition(" ")[0]
        protocol = self._choose(target)
        assert isinstance(protocol, asyncio.Protocol)
        if connection := Connection.of(self._transport):
            connection.hand_over(protocol, is_relayed=isinstance(protocol, asyncio.StreamReaderProtocol))
        else:
            self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        if self._read:
            protocol.data_received(self._read)
