"""The entry router's side of a hop: wires to other nodes, and the connections borrowed over them."""

import asyncio
import math
from time import monotonic
from weakref import WeakValueDictionary

from msgspec import msgpack

from berth.model.api.access import node_hostname
from berth.model.attempts import Address
from berth.router.errors import Refusal, cause_of
from berth.router.limits import Limits
from berth.router.peer.protocol import Ask, Frame, Tls, Wire, unpack_refusal
from berth.router.routing.request import Parting, Request

HANDSHAKES = 8
"""With one peer at a time."""
REDIAL_S = 0.2


class Peers:
    """One `Peer` for each node that a route or a wire still leads to."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tls: Tls | None = None
        self._peers: WeakValueDictionary[tuple[str, Address], Peer] = WeakValueDictionary()

    def get(self, node: str, address: Address) -> "Peer":
        return self._peers.setdefault((node, address), Peer(self, node, address))

    def close(self) -> None:
        for peer in list(self._peers.values()):
            peer.close()


class Peer:
    """The wires to one node, shared by all routes to it. Requests take them in order, as they come free."""

    def __init__(self, peers: Peers, node: str, address: Address) -> None:
        self.node = node
        self.asking: dict[Request, Outlet] = {}
        self._peers = peers
        self._address = address
        self._queue: dict[Request, None] = {}
        self._wires: set[Outlet] = set()
        self._idle: dict[Outlet, None] = {}
        self._dialers: set[asyncio.Task[None]] = set()

    def lend(self, request: Request) -> None:
        if self._idle:
            self._idle.popitem()[0].ask(request)
            return
        self._queue[request] = None
        self._dial_enough()

    def cancel(self, request: Request) -> None:
        self._queue.pop(request, None)
        if wire := self.asking.pop(request, None):
            wire.release(Parting.CLOSE)

    def offer(self, wire: "Outlet") -> None:
        self._wires.add(wire)
        if self._queue:
            request = next(iter(self._queue))
            del self._queue[request]
            wire.ask(request)
        elif len(self._idle) < self._peers.limits.pooled:
            self._idle[wire] = None
        else:
            wire.close()

    def forget(self, wire: "Outlet") -> None:
        self._wires.discard(wire)
        self._idle.pop(wire, None)

    def close(self) -> None:
        for dialer in self._dialers:
            dialer.cancel()
        for wire in list(self._wires):
            wire.close()

    def _dial_enough(self) -> None:
        while len(self._dialers) < min(len(self._queue), HANDSHAKES):
            self._dialers.add(dialer := asyncio.create_task(self._dial()))
            dialer.add_done_callback(self._dialed)

    def _dialed(self, dialer: asyncio.Task[None]) -> None:
        self._dialers.remove(dialer)
        if not dialer.cancelled():
            self._dial_enough()

    async def _dial(self) -> None:
        try:
            await self._connect()
        except OSError as error:
            problem = f'Node "{self.node}" is out of reach at {self._address}: {cause_of(error)}'
            obstacle = Refusal(503, "NodeUnreachable", f"{problem}. See `berth get nodes`.")
            for request in list(self._queue):
                if request in self._queue:
                    request.thwarted(obstacle)
            await asyncio.sleep(REDIAL_S)

    async def _connect(self) -> None:
        tls, limits = self._peers.tls, self._peers.limits
        if not tls:
            raise ConnectionError("this node has no certificate")
        wire = Outlet(self, limits)
        try:
            async with asyncio.timeout(limits.handshake_s):
                await asyncio.get_running_loop().create_connection(
                    lambda: wire,
                    self._address.host,
                    self._address.port,
                    ssl=tls.client,
                    server_hostname=node_hostname(self.node),
                )
                # In TLS 1.3 our handshake is over before the peer has judged our certificate.
                await wire.settled.wait()
        finally:
            if not wire.welcomed:
                wire.close()
        if not wire.welcomed:
            raise ConnectionError("it hung up, as it does if it is full or distrusts this node's certificate")


class Outlet(Wire):
    """The entry router's end of a wire. While a loan lasts, it is the borrower's `Channel`."""

    def __init__(self, peer: Peer, limits: Limits) -> None:
        super().__init__(limits)
        self.reused = False
        self.welcomed = False
        self.settled = asyncio.Event()
        """Set once the peer has welcomed it, or hung up."""
        self._peer = peer
        self._request: Request | None = None
        self._expires_at = math.inf

    def ask(self, request: Request) -> None:
        assert request.route
        self._request, self._expires_at = request, math.inf
        self._peer.asking[request] = self
        ask = Ask(request.host, request.route.attempt, request.fresh, request.port, monotonic() - request.arrived_at)
        self.send(Frame.ASK, msgpack.encode(ask))

    def release(self, parting: Parting) -> None:
        # The release queues behind what the program has not read yet, and only FLUSH is worth a long wait.
        patience_s = self._limits.stall_s if parting is Parting.FLUSH else self._limits.handshake_s
        self._request, self._expires_at = None, monotonic() + patience_s
        self.throttle(paused=False)
        self.send(Frame.RELEASE, bytes([parting]))

    def beat(self) -> None:
        if monotonic() < self._expires_at:
            super().beat()
        else:
            self.close()

    def on_frame(self, frame: Frame, payload: bytes) -> None:
        request = self._request
        if not request:
            if frame is Frame.FREE:  # Any other was sent before the peer learnt of the release.
                self._on_free()
        elif frame is Frame.REFUSED:
            request.refuse(unpack_refusal(payload))
        elif frame is not Frame.BEAT:
            (self._on_output if request.delivered else self._on_verdict)(request, frame, payload)

    def _on_free(self) -> None:
        self.welcomed = True
        self.settled.set()
        self._expires_at = monotonic() + self._limits.peer_pooled_s
        self._peer.offer(self)

    def _on_verdict(self, request: Request, frame: Frame, payload: bytes) -> None:
        match frame:
            case Frame.GRANTED:
                del self._peer.asking[request]
                self.reused = any(payload)
                request.connected(self)
            case Frame.THWARTED:
                request.thwarted(unpack_refusal(payload))
            case Frame.BOUNCED:
                request.bounced()
            case _:
                raise ValueError(f"{frame.name} before a grant")

    def _on_output(self, request: Request, frame: Frame, payload: bytes) -> None:
        match frame:
            case Frame.DATA:
                request.received(payload)
            case Frame.END:
                request.output_ended()
            case Frame.LOST:
                request.disconnected(clean=any(payload))
            case _:
                raise ValueError(f"{frame.name} after a grant")

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._request and self._request.delivered:
            self._request.drained()

    def on_end(self) -> None:
        self.settled.set()
        self._peer.forget(self)
        request, self._request = self._request, None
        if request and request.delivered:
            message = f'Node "{self._peer.node}" was lost before "{request.host}" answered. It may have acted.'
            request.refuse(Refusal(502, "NodeLost", message))
        elif request:
            del self._peer.asking[request]
            self._peer.lend(request)
