"""The server's end of the tunnels to actors' guests, and the one HTTP exchange that goes through each.

Nodes only dial out, so a node is asked over its link to call back with a ticket. A guest is the actor's to tamper
with: nothing of its answer is believed but the status, and where the body ends.
"""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import WSMsgType, web

from berth.model.attempts import MAX_MESSAGE_CHARS
from berth.model.errors import BerthError, Conflict, Invalid, NotFound, Unavailable
from berth.model.link import calls
from berth.model.link.calls import Ended, Granted, KeepAlive, OpenTunnel, Refused, TunnelMessage, TunnelOpened
from berth.model.names import Key
from berth.router.errors import ParseError
from berth.router.http.bodies import Body, UntilClose
from berth.router.http.heads import ResponseHead
from berth.router.http.syntax import head_length
from berth.router.upstream.guest import GUEST_FAILED

MAX_MISSED_BEATS = 15
MAX_HEAD_BYTES = 16 * 1024
MAX_ERROR_BYTES = 64 * 1024

_GUEST_ERRORS = {error.http_status: error for error in (Invalid, NotFound, Conflict)}
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_decode = msgspec.json.Decoder(TunnelMessage).decode


@dataclass
class Ticket:
    """A tunnel that a node has been asked to dial."""

    node: str
    socket: asyncio.Future[web.WebSocketResponse] = field(default_factory=asyncio.Future)
    claimed: bool = False
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class KeepAwakeCommands:
    """The commands that keep their actors awake. Nodes do not report when one ends, so the oldest make room."""

    def __init__(self) -> None:
        self._commands: dict[tuple[Key, str], None] = {}
        self.renewals: set[asyncio.Task[None]] = set()
        """Held here since they run to their end, whatever becomes of the request that began them."""

    def add(self, actor: Key, command: str) -> None:
        self._commands[actor, command] = None
        if len(self._commands) > calls.MAX_TUNNELS:
            del self._commands[next(iter(self._commands))]

    def of(self, actor: Key) -> list[str]:
        return [command for key, command in self._commands if key == actor]

    def discard(self, actor: Key, command: str) -> None:
        self._commands.pop((actor, command), None)


class Tunnels:
    def __init__(self, ask: Callable[[str, OpenTunnel, type[TunnelOpened]], Awaitable[TunnelOpened]]) -> None:
        self._ask = ask
        self._tickets: dict[str, Ticket] = {}

    @asynccontextmanager
    async def open(
        self, node: str, actor: Key, keep_awake: bytes, on_beat: Callable[[], None]
    ) -> AsyncIterator["Tunnel"]:
        """`keep_awake` is a request that the node is to keep open afterwards, which keeps the actor awake."""
        if len(self._tickets) >= calls.MAX_TUNNELS:
            raise Unavailable(f"The server already has {calls.MAX_TUNNELS} connections into actors. Try again shortly.")
        order = OpenTunnel(secrets.token_hex(16), actor.host, keep_awake)
        ticket = self._tickets[order.ticket] = Ticket(node)
        asking = asyncio.ensure_future(self._ask(node, order, TunnelOpened))
        try:
            # The node's call comes before its answer.
            either: list[asyncio.Future[Any]] = [asking, ticket.socket]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not ticket.socket.done() and not (refusal := asking.result().refusal):
                await asyncio.wait([ticket.socket], timeout=calls.TUNNEL_BEAT_S)
            if not ticket.socket.done():
                cause = refusal or "it did not call back"
                raise Unavailable(f'Node "{node}" makes no connection to {actor}: {cause}. Try again shortly.')
            yield Tunnel(ticket.socket.result(), node, actor, on_beat)
        finally:
            del self._tickets[order.ticket]
            ticket.closed.set()
            if not asking.cancel() and not asking.cancelled():
                asking.exception()

    def claim(self, ticket_id: str, node: str) -> Ticket:
        """For the node that calls back. The caller sets its `socket`, and keeps that open until it is `closed`."""
        ticket = self._tickets.get(ticket_id)
        if ticket is None or ticket.node != node or ticket.claimed:
            raise NotFound("The server is not waiting for that tunnel from this node.")
        ticket.claimed = True
        return ticket


def request_head(method: str, target: str, framing: str = "") -> bytes:
    return f"{method} {target} HTTP/1.1\r\nHost: guest\r\nConnection: close\r\n{framing}\r\n".encode()


class Tunnel:
    def __init__(self, socket: web.WebSocketResponse, node: str, actor: Key, on_beat: Callable[[], None]) -> None:
        self._socket, self._node, self._actor, self._on_beat = socket, node, actor, on_beat
        self._granted = False

    async def granted(self) -> str:
        """The attempt that the node has reached. Up to here nothing has been asked of it."""
        if not isinstance(notice := await self._receive(), Granted):
            raise self._lost()
        self._granted = True
        return notice.attempt

    async def request(self, method: str, target: str, body: bytes | AsyncIterable[bytes]) -> None:
        """If `body` raises, the guest never sees the end of it. Run this beside `response`, which may come early."""
        if isinstance(body, bytes):
            await self._send(request_head(method, target, f"Content-Length: {len(body)}\r\n") + body)
            return
        await self._send(request_head(method, target, "Transfer-Encoding: chunked\r\n"))
        async for chunk in body:
            if chunk:  # An empty one would end the body.
                await self._send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        await self._send(b"0\r\n\r\n")

    async def _send(self, data: bytes) -> None:
        """Returns when there is room for more. If the node has gone, `response` raises."""
        with suppress(ConnectionError):
            await self._socket.send_bytes(data)

    async def response(self) -> AsyncGenerator[bytes, None]:
        """The body of a successful response, from a first piece that may be empty. It ends only if it is whole."""
        try:
            status, body, data = await self._head()
            error_body = b""
            while True:
                payload, _ = body.read(data)
                if status < 300:
                    yield payload
                else:
                    error_body += payload
                if body.done or len(error_body) > MAX_ERROR_BYTES:
                    break
                data = await self._read()
        except ParseError as error:
            raise BerthError(f"The guest of {self._actor} did not answer in HTTP/1.1: {error}.") from None
        if status >= 300:
            raise self._guest_error(status, error_body)

    async def _head(self) -> tuple[int, Body, bytes]:
        data = b""
        while not (length := head_length(data, MAX_HEAD_BYTES)):
            if len(data) >= MAX_HEAD_BYTES:
                raise ParseError(f"the head exceeds {MAX_HEAD_BYTES} bytes")
            data += await self._read()
        head = ResponseHead(data[:length])
        if head.status < 200 or isinstance(body := head.body(), UntilClose):
            raise ParseError("nothing says where its body ends")
        return head.status, body, data[length:]

    async def _read(self) -> bytes:
        if not isinstance(data := await self._receive(), bytes):
            raise BerthError(f"The guest of {self._actor} hung up before the end of its answer. It may have acted.")
        return data

    async def _receive(self) -> bytes | Granted | Ended:
        while True:
            try:
                message = await self._socket.receive(MAX_MISSED_BEATS * calls.TUNNEL_BEAT_S)
                if message.type is WSMsgType.BINARY:
                    return bytes(message.data)
                notice = _decode(message.data) if message.type is WSMsgType.TEXT else None
            except (TimeoutError, RuntimeError, msgspec.DecodeError):  # The second is aiohttp's for a closed socket.
                notice = None
            match notice:
                case KeepAlive():
                    self._on_beat()
                case Refused():
                    raise self._refusal(notice)
                case Granted() | Ended():
                    return notice
                case None:
                    raise self._lost()

    # Errors. `Unavailable` invites another try, so it is only for a request of which nothing was sent.

    def _lost(self) -> BerthError:
        if self._granted:
            return BerthError(f'Node "{self._node}" was lost before {self._actor} had answered. It may have acted.')
        return Unavailable(f'Node "{self._node}" was lost on the way to {self._actor}. Try again.')

    def _refusal(self, refused: Refused) -> BerthError:
        if self._granted:
            return BerthError(refused.message)
        if refused.reason == GUEST_FAILED:
            return BerthError(f"{self._actor} cannot be entered. {refused.message}")
        if refused.status == NotFound.http_status:
            return NotFound(f"{self._actor} does not exist.")
        if refused.status == Unavailable.http_status:
            return Unavailable(refused.message)
        return Conflict(refused.message)

    def _guest_error(self, status: int, body: bytes) -> BerthError:
        """By its status and not its code, so that a guest cannot pose as the API refusing a token."""
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            message = _UNPRINTABLE.sub("?", json.loads(body)["message"])
            return _GUEST_ERRORS.get(status, BerthError)(message[:MAX_MESSAGE_CHARS])
        return BerthError(f"The guest of {self._actor} answered with the status {status}, and no reason.")
