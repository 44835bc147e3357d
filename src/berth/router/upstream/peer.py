"""The entry router's side of `peer_protocol`: pools of connections to other nodes' routers."""

import asyncio
import math
from time import monotonic
from weakref import WeakValueDictionary

from msgspec import msgpack

from berth.model.api.access import node_hostname
from berth.model.attempts import Address
from berth.net.sockets import cause_of
from berth.router.errors import HttpError, reason_alone
from berth.router.limits import Limits
from berth.router.peer_protocol import Acquire, Frame, PeerConnection, Tls, unpack_error
from berth.router.request import Disposition, ProxyRequest

HANDSHAKES = 8
"""With one peer at a time."""
REDIAL_S = 0.2


class PeerPools:
    """One `PeerPool` for each node that a route or a connection still leads to."""

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.tls: Tls | None = None
        self._peers: WeakValueDictionary[tuple[str, Address], PeerPool] = WeakValueDictionary()

    def get(self, node: str, address: Address) -> "PeerPool":
        return self._peers.setdefault((node, address), PeerPool(self, node, address))

    def is_revoked(self, connection: PeerConnection) -> bool:
        return self.tls is not None and self.tls.is_revoked(connection.names)

    def drop_revoked(self) -> None:
        for peer in list(self._peers.values()):
            peer.drop_revoked()

    def close(self) -> None:
        for peer in list(self._peers.values()):
            peer.close()


class PeerPool:
    """The connections to one node, shared by all routes to it. Requests take them in order, as they come free."""

    def __init__(self, peers: PeerPools, node: str, address: Address) -> None:
        self.node = node
        self.acquiring: dict[ProxyRequest, OutgoingPeer] = {}
        self._peers = peers
        self._address = address
        self._queue: dict[ProxyRequest, None] = {}
        self._connections: set[OutgoingPeer] = set()
        self._idle: dict[OutgoingPeer, None] = {}
        self._dialers: set[asyncio.Task[None]] = set()

    def acquire(self, request: ProxyRequest) -> None:
        if self._idle:
            self._idle.popitem()[0].assign(request)
            return
        self._queue[request] = None
        self._dial_enough()

    def cancel(self, request: ProxyRequest) -> None:
        self._queue.pop(request, None)
        if connection := self.acquiring.pop(request, None):
            connection.release(Disposition.CLOSE)

    def is_revoked(self, connection: "OutgoingPeer") -> bool:
        return self._peers.is_revoked(connection)

    def drop_revoked(self) -> None:
        for connection in list(filter(self.is_revoked, self._connections)):
            connection.close()

    def offer(self, connection: "OutgoingPeer") -> None:
        self._connections.add(connection)
        if self._queue:
            request = next(iter(self._queue))
            del self._queue[request]
            connection.assign(request)
        elif len(self._idle) < self._peers.limits.pooled:
            self._idle[connection] = None
        else:
            connection.close()

    def forget(self, connection: "OutgoingPeer") -> None:
        self._connections.discard(connection)
        self._idle.pop(connection, None)

    def close(self) -> None:
        for dialer in self._dialers:
            dialer.cancel()
        for connection in list(self._connections):
            connection.close()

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
        except OSError as cause:
            problem = f'Node "{self.node}" is out of reach at {self._address}: {cause_of(cause)}'
            message = f"{problem}. See `berth get nodes`."
            for request in list(self._queue):
                if request in self._queue:
                    request.connect_failed(reason_alone(request.host, 503, "NodeUnreachable", message))
            await asyncio.sleep(REDIAL_S)

    async def _connect(self) -> None:
        tls, limits = self._peers.tls, self._peers.limits
        if not tls:
            raise ConnectionError("this node has no certificate")
        connection = OutgoingPeer(self, limits)
        try:
            async with asyncio.timeout(limits.handshake_s):
                await asyncio.get_running_loop().create_connection(
                    lambda: connection,
                    self._address.host,
                    self._address.port,
                    ssl=tls.client,
                    server_hostname=node_hostname(self.node),
                )
                # In TLS 1.3 our handshake is over before the peer has checked our certificate.
                await connection.settled.wait()
        finally:
            if not connection.accepted:
                connection.close()
        if self.is_revoked(connection):
            raise ConnectionError("its certificate has been revoked")
        if not connection.accepted:
            raise ConnectionError("it hung up, as it does if it is full or distrusts this node's certificate")


class OutgoingPeer(PeerConnection):
    """The entry router's end of a connection. While it is in use, it is a request's `Channel`."""

    def __init__(self, peer: PeerPool, limits: Limits) -> None:
        super().__init__(limits)
        self.reused = False
        self.accepted = False
        self.settled = asyncio.Event()
        """Set once the peer has accepted it, or hung up."""
        self._peer = peer
        self._request: ProxyRequest | None = None
        self._expires_at = math.inf

    def assign(self, request: ProxyRequest) -> None:
        self._request, self._expires_at = request, math.inf
        self._peer.acquiring[request] = self
        waited_s = monotonic() - request.arrived_at
        message = Acquire(request.host, request.attempt, request.fresh, request.port, waited_s, request.call)
        self.send(Frame.ACQUIRE, msgpack.encode(message))

    def release(self, disposition: Disposition) -> None:
        # The release queues behind what the program has not read yet, and only FLUSH is worth a long wait.
        timeout_s = self._limits.stall_s if disposition is Disposition.FLUSH else self._limits.handshake_s
        self._request, self._expires_at = None, monotonic() + timeout_s
        self.throttle(paused=False)
        self.send(Frame.RELEASE, bytes([disposition]))

    def heartbeat(self) -> None:
        if monotonic() < self._expires_at:
            super().heartbeat()
        else:
            self.close()

    def on_frame(self, frame: Frame, payload: bytes) -> None:
        request = self._request
        if not request:
            if frame is Frame.READY:  # Any other was sent before the peer learnt of the release.
                self._on_free()
        elif frame is Frame.REFUSED:
            request.refuse(unpack_error(payload))
        elif frame is not Frame.HEARTBEAT:
            (self._on_output if request.delivered else self._on_answer)(request, frame, payload)

    def _on_free(self) -> None:
        if not self.accepted and self._peer.is_revoked(self):
            self.close()
            return
        self.accepted = True
        self.settled.set()
        self._expires_at = monotonic() + self._limits.peer_pooled_s
        self._peer.offer(self)

    def _on_answer(self, request: ProxyRequest, frame: Frame, payload: bytes) -> None:
        match frame:
            case Frame.GRANTED:
                del self._peer.acquiring[request]
                self.reused = any(payload)
                request.connected(self)
            case Frame.CONNECT_FAILED:
                request.connect_failed(unpack_error(payload))
            case Frame.MISDIRECTED:
                request.misdirected()
            case _:
                raise ValueError(f"{frame.name} before a grant")

    def _on_output(self, request: ProxyRequest, frame: Frame, payload: bytes) -> None:
        match frame:
            case Frame.DATA:
                request.received(payload)
            case Frame.END:
                request.output_ended()
            case Frame.DISCONNECTED:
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
            message = f'The node of "{request.host}" was lost before it answered. It may have acted.'
            request.refuse(HttpError(502, "NodeLost", message))
        elif request:
            del self._peer.acquiring[request]
            self._peer.acquire(request)
