"""The server's tunnels to nodes, through which it reaches actors' guests. `OpenTunnel` has the protocol.

Nodes only dial out, so a node is asked over its link to call back with a ticket. The tunnel is then kept for later
calls to any of that node's actors. It carries one call at a time, so each call has a TCP connection's back-pressure to
itself, and a slow one holds up no other.

Nothing is sent to a guest until its node has answered on the tunnel. So a tunnel that has died while idle costs a call
another tunnel, and can neither lose nor repeat it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
from aiohttp import WSMsgType, web

from berth.model.errors import NotFound, Unavailable
from berth.model.link import calls
from berth.model.link.calls import Enter, OpenTunnel, Release, Released, TunnelMessage, TunnelOpened
from berth.model.names import Key
from berth.net.shares import Shares

MAX_IDLE_PER_NODE = 16
MAX_IDLE = 1024
PROMPT_BEATS = 2
"""A tunnel is given up if its node takes this many beats to answer `Enter` or `Release`."""

_decode = msgspec.json.Decoder(TunnelMessage).decode


class Tunnel:
    """One WebSocket from a node. Errors of the connection show as None from `receive`."""

    def __init__(self, node: str, socket: web.WebSocketResponse) -> None:
        self.node, self._socket = node, socket
        self.release: Release | None = None
        """Set by a call that has ended so that the tunnel can carry another."""
        self.taken: asyncio.Future[None] = asyncio.Future()
        self.returned: asyncio.Future[None] = asyncio.Future()
        self._ahead: bytes | TunnelMessage | None = None

    async def send(self, message: bytes | Enter | Release) -> None:
        """Returns when there is room for more."""
        with suppress(ConnectionError):
            if isinstance(message, bytes):
                await self._socket.send_bytes(message)
            else:
                await self._socket.send_frame(msgspec.json.encode(message), WSMsgType.TEXT)

    async def receive(self, timeout_s: float | None) -> bytes | TunnelMessage | None:
        if (ahead := self._ahead) is not None:
            self._ahead = None
            return ahead
        try:
            message = await self._socket.receive(timeout_s)
            if message.type is WSMsgType.BINARY:
                return bytes(message.data)
            notice: TunnelMessage | None = _decode(message.data) if message.type is WSMsgType.TEXT else None
        except (TimeoutError, RuntimeError, msgspec.DecodeError):  # The second is aiohttp's for a closed socket.
            return None
        return notice

    async def enter(self, order: Enter) -> bool:
        """Begin another call. False if the node does not answer."""
        await self.send(order)
        self._ahead = await self.receive(PROMPT_BEATS * calls.TUNNEL_BEAT_S)
        return self._ahead is not None

    async def clear(self) -> bool:
        """End a call at the node. True once nothing of it is left in either direction, for the next to meet."""
        release, self.release = self.release, None
        if release is None:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout(PROMPT_BEATS * calls.TUNNEL_BEAT_S):
                await self.send(release)
                while (message := await self.receive(None)) is not None:
                    if isinstance(message, Released):
                        return True
        return False


@dataclass
class Ticket:
    """A tunnel that a node has been asked to dial."""

    node: str
    tunnel: asyncio.Future[Tunnel] = field(default_factory=asyncio.Future)
    claimed: bool = False


class Tunnels:
    def __init__(self, ask: Callable[[str, OpenTunnel, type[TunnelOpened]], Awaitable[TunnelOpened]]) -> None:
        self._ask = ask
        self._tickets: dict[str, Ticket] = {}
        self._idle: dict[str, list[Tunnel]] = {}
        """By node. The latest is used first, so that those left by a burst expire."""
        self.idle, self._shares = 0, Shares()

    @property
    def in_use(self) -> int:
        return self._shares.total

    def require_room(self, namespace: str) -> None:
        if not self._shares.has_room(namespace, calls.MAX_TUNNELS):
            held = f"already has {self._shares.held_by(namespace):,} connections into actors"
            raise Unavailable(f'The namespace "{namespace}" {held}, which is its share. Try again shortly.')

    @asynccontextmanager
    async def open(self, node: str, actor: Key, keep_awake: bytes) -> AsyncIterator[Tunnel]:
        """`keep_awake` is a request that the node is to keep open afterwards, which keeps the actor awake."""
        self.require_room(actor.namespace)
        self._shares.add(actor.namespace, 1)
        tunnel = None
        try:
            if (tunnel := self._take_idle(node)) and not await tunnel.enter(Enter(actor.host, keep_awake)):
                tunnel.returned.set_result(None)
                while tunnel := self._take_idle(node):  # These have idled longer still.
                    tunnel.returned.set_result(None)
            tunnel = tunnel or await self._dial(node, actor, keep_awake)
            yield tunnel
        finally:
            self._shares.add(actor.namespace, -1)
            if tunnel:
                tunnel.returned.set_result(None)

    async def _dial(self, node: str, actor: Key, keep_awake: bytes) -> Tunnel:
        order = OpenTunnel(secrets.token_hex(16), actor.host, keep_awake)
        ticket = self._tickets[order.ticket] = Ticket(node)
        asking = asyncio.ensure_future(self._ask(node, order, TunnelOpened))
        try:
            # The node's call comes before its answer.
            either: list[asyncio.Future[Any]] = [asking, ticket.tunnel]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not ticket.tunnel.done() and not (refusal := asking.result().refusal):
                await asyncio.wait([ticket.tunnel], timeout=calls.TUNNEL_BEAT_S)
            if not ticket.tunnel.done():
                cause = refusal or "it did not call back"
                raise Unavailable(f'Node "{node}" makes no connection to {actor}: {cause}. Try again shortly.')
            return ticket.tunnel.result()
        except BaseException:
            if not ticket.tunnel.cancel():
                ticket.tunnel.result().returned.set_result(None)
            raise
        finally:
            del self._tickets[order.ticket]
            if not asking.cancel() and not asking.cancelled():
                asking.exception()

    def claim(self, ticket_id: str, node: str) -> Ticket:
        """For the node that calls back."""
        ticket = self._tickets.get(ticket_id)
        if ticket is None or ticket.node != node or ticket.claimed:
            raise NotFound("The server is not waiting for that tunnel from this node.")
        ticket.claimed = True
        return ticket

    async def serve(self, ticket: Ticket, socket: web.WebSocketResponse) -> None:
        """Until the socket is to be closed. Cancel this if it is lost, as when the node's credential is revoked."""
        if ticket.tunnel.cancelled():
            return
        ticket.tunnel.set_result(tunnel := Tunnel(ticket.node, socket))
        while True:
            await asyncio.wait([tunnel.returned])
            if not (await tunnel.clear() and await self._keep(tunnel)):
                return

    async def _keep(self, tunnel: Tunnel) -> bool:
        """Whether another call has taken it."""
        if self.idle >= MAX_IDLE or len(self._idle.get(tunnel.node, ())) >= MAX_IDLE_PER_NODE:
            return False
        tunnel.taken, tunnel.returned = asyncio.Future(), asyncio.Future()
        self._idle.setdefault(tunnel.node, []).append(tunnel)
        self.idle += 1
        try:
            await asyncio.wait([tunnel.taken], timeout=calls.TUNNEL_IDLE_S)
        finally:
            if not tunnel.taken.done():
                self._remove_idle(tunnel)
        return tunnel.taken.done()

    def _take_idle(self, node: str) -> Tunnel | None:
        if node not in self._idle:
            return None
        self._remove_idle(tunnel := self._idle[node][-1])
        tunnel.taken.set_result(None)
        return tunnel

    def _remove_idle(self, tunnel: Tunnel) -> None:
        self.idle -= 1
        self._idle[tunnel.node].remove(tunnel)
        if not self._idle[tunnel.node]:
            del self._idle[tunnel.node]
