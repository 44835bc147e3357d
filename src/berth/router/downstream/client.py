"""A connection to the router's own port, until its first bytes and any handshake show which protocol is to have it."""

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from berth.net.sockets import reset
from berth.router.downstream.http import HttpConnection
from berth.router.downstream.http2.connection import PREFACE, Http2Connection
from berth.router.errors import HttpError
from berth.router.http.sender import Sender
from berth.router.routing.table import RouteTable
from berth.router.tls.certificates import HTTP2, Certificates
from berth.router.tls.transport import Handshake, TlsTransport

READ_BYTES = 64 * 1024
HANDSHAKE_STEPS = 4
"""In one pass of the event loop, so that a crowd of new clients holds up no others, nor the agent."""
REFUSED_S = 0.5
"""How long a client that is one too many has to begin, so that it can be told so in its own protocol."""

_TLS_HANDSHAKE = b"\x16"


@dataclass
class Listener:
    """What the clients of one router share."""

    table: RouteTable
    certificates: Certificates
    on_open: Callable[["Client"], None]
    on_close: Callable[["Client"], None]
    scratch: memoryview = field(default_factory=lambda: memoryview(bytearray(READ_BYTES)))
    """Each read is copied out at once."""
    handshakes: dict["Client", asyncio.Task[None]] = field(default_factory=dict)
    """The oldest first."""
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(HANDSHAKE_STEPS))


class Client(asyncio.BufferedProtocol):
    """It stands for the connection to the end, though the event loop then calls another."""

    transport: asyncio.Transport

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._deadline = monotonic() + listener.table.limits.head_s
        self._first = b""
        self._handshake: Handshake | None = None
        self._refusal: HttpError | None = None
        self._protocol: HttpConnection | Http2Connection | None = None

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._listener.on_open(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._listener.scratch

    def buffer_updated(self, nbytes: int) -> None:
        data, self._first = self._first + self._listener.scratch[:nbytes], b""
        if self._handshake:
            self._handshake.feed(data)
        elif data.startswith(_TLS_HANDSHAKE):
            self._begin_tls(data)
        elif len(data) < len(PREFACE) and PREFACE.startswith(data):
            self._first = data
        else:
            self._begin_plain(data)

    def eof_received(self) -> bool:
        """A client may send its request and its FIN right behind the end of its handshake."""
        if self._handshake:
            self._handshake.feed_eof()
        return self._handshake is not None

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_handshake()
        self._protocol = None
        self._listener.on_close(self)

    # Handing over.

    def _begin_plain(self, data: bytes) -> None:
        protocol = self._new_protocol(
            Sender.of(self.transport, self._listener.table.proxies, self._listener.table.behind_nat),
            http2=data.startswith(PREFACE),
        )
        self.transport.set_protocol(protocol)
        self._open(protocol, self.transport)
        protocol.data_received(data)

    def _begin_tls(self, data: bytes) -> None:
        handshakes = self._listener.handshakes
        if len(handshakes) >= self._listener.table.limits.handshakes:
            next(iter(handshakes)).reset()  # The oldest, so that those who stall cannot keep the others out.
        self._handshake = Handshake(self.transport, self._listener.certificates)
        self._handshake.feed(data)
        handshakes[self] = asyncio.create_task(self._serve_tls(self._handshake))

    async def _serve_tls(self, handshake: Handshake) -> None:
        try:
            await handshake.run(self._listener.turns)
        except ssl.SSLError:
            self.transport.close()
            return
        finally:
            self._listener.handshakes.pop(self, None)
            self._handshake = None
        if self.transport.is_closing():
            return
        session = handshake.session
        table = self._listener.table
        sender = Sender.of(
            self.transport, table.proxies, table.behind_nat, secure=True, server_name=session.server_name
        )
        protocol = self._new_protocol(sender, http2=session.selected_alpn_protocol() == HTTP2)
        self.transport.set_protocol(tls := TlsTransport(handshake, self._listener.scratch, protocol))
        if not handshake.input_ended:
            self.transport.resume_reading()
        self._open(protocol, tls)
        tls.buffer_updated(0)  # What came behind the handshake.
        if handshake.input_ended:
            tls.eof_received()

    def _new_protocol(self, sender: Sender, *, http2: bool) -> HttpConnection | Http2Connection:
        listener, protocol = self._listener, Http2Connection if http2 else HttpConnection
        return protocol(listener.table, listener.scratch, sender, self.connection_lost)

    def _open(self, protocol: HttpConnection | Http2Connection, transport: asyncio.Transport) -> None:
        self._protocol = protocol
        protocol.connection_made(transport)
        if self._refusal:
            protocol.refuse(self._refusal)

    def _stop_handshake(self) -> None:
        if task := self._listener.handshakes.pop(self, None):
            task.cancel()

    # What the router calls.

    @property
    def is_idle(self) -> bool:
        """It has no request, and all its answers have left."""
        return not (self._protocol and self._protocol.has_requests) and not self.transport.get_write_buffer_size()

    def refuse(self, error: HttpError) -> None:
        """Only at the start."""
        self._refusal, self._deadline = error, monotonic() + REFUSED_S

    def check(self, now: float) -> None:
        if self._protocol:
            self._protocol.check(now)
        elif now < self._deadline:
            return
        elif self._handshake or self.transport.is_closing():
            self.reset()
        elif self._refusal:
            self._begin_plain(b"")
        else:
            self.transport.close()

    def shut_down(self) -> None:
        self._stop_handshake()
        if self._protocol:
            self._protocol.shut_down()

    def reset(self) -> None:
        self._stop_handshake()
        if self._protocol:
            self._protocol.reset()
        else:
            reset(self.transport)
