"""The protocol between two routers, inside TLS.

The entry router acquires a connection to a program from the last hop, for one request at a time:

    entry                              last hop
                                 ◀──   READY
    ACQUIRE host, attempt, port  ──▶
                                 ◀──   CONNECT_FAILED ..., then GRANTED, MISDIRECTED or REFUSED
    DATA ..., END                ◀─▶   DATA ..., END; or DISCONNECTED or REFUSED
    RELEASE, at any point        ──▶
                                 ◀──   READY

Acquiring first costs a round trip. In return nothing of a request leaves before it is GRANTED, so neither a stale
route nor a dead peer can lose or repeat it. Clients' and programs' bytes travel only inside DATA, where they cannot
pass for a frame, and END is the half-close that the event loop's TLS lacks.
"""

import asyncio
import logging
import ssl
import struct
from abc import ABC, abstractmethod
from collections.abc import Set
from enum import IntEnum
from typing import Protocol, cast

from msgspec import Struct, msgpack

from berth.model.directory import Call
from berth.router.errors import HttpError
from berth.router.limits import Limits

log = logging.getLogger(__name__)

HEARTBEATS = 10
"""Each end sends this many within `peer_silence_s`. Silence is counted in heartbeats and not read from the clock,
so that a router which was itself paused does not blame its peers."""

_HEADER = struct.Struct("!BH")
_MAX_PAYLOAD = 2**16 - 1


class Tls(Protocol):
    """A node's contexts. Each presents its certificate, and demands a node's of the other end."""

    server: ssl.SSLContext
    client: ssl.SSLContext

    def is_revoked(self, names: Set[str]) -> bool:
        """Whether the certificate with these names no longer counts."""


class Frame(IntEnum):
    HEARTBEAT = 0
    READY = 1
    ACQUIRE = 2
    CONNECT_FAILED = 3
    GRANTED = 4
    MISDIRECTED = 5
    REFUSED = 6
    DATA = 7
    END = 8
    DISCONNECTED = 9
    RELEASE = 10


class Acquire(Struct, frozen=True, array_like=True):
    host: str
    attempt: str
    fresh: bool
    port: int | None = None
    waited_s: float = 0
    call: Call | None = None


def pack_error(error: HttpError) -> bytes:
    return msgpack.encode((error.status, error.reason, error.message))


def unpack_error(payload: bytes) -> HttpError:
    return HttpError(*msgpack.decode(payload, type=tuple[int, str, str]))


class PeerConnection(asyncio.Protocol, ABC):
    """One end of a connection between routers: its framing, its flow control and its heartbeats."""

    transport: asyncio.Transport

    def __init__(self, limits: Limits) -> None:
        self.write_paused = False
        self.names: Set[str] = frozenset()
        """Those in the other end's certificate."""
        self._limits = limits
        self._partial = b""
        self._paused = False
        self._missed_heartbeats = 0
        self._timer: asyncio.TimerHandle | None = None  # None unless the connection is in use.

    @abstractmethod
    def on_frame(self, frame: Frame, payload: bytes) -> None:
        """Raises ValueError if the frame makes no sense."""

    @abstractmethod
    def on_end(self) -> None:
        """Called once, however the connection ends."""

    def send(self, frame: Frame, payload: bytes = b"") -> None:
        if self._timer:
            self.transport.write(_HEADER.pack(frame, len(payload)) + payload)

    def write(self, data: bytes) -> None:
        for at in range(0, len(data), _MAX_PAYLOAD):
            self.send(Frame.DATA, data[at : at + _MAX_PAYLOAD])

    def write_eof(self) -> None:
        self.send(Frame.END)

    def throttle(self, *, paused: bool) -> None:
        if self._timer and paused != self._paused:
            self._paused = paused
            if paused:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            self.transport.abort()
            self.on_end()

    def heartbeat(self) -> None:
        self._schedule_heartbeat()
        self._missed_heartbeats = 0 if self._paused else self._missed_heartbeats + 1
        if self._missed_heartbeats > HEARTBEATS:
            self.close()
        elif not self.write_paused:
            self.send(Frame.HEARTBEAT)

    def _schedule_heartbeat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._limits.peer_silence_s / HEARTBEATS, self.heartbeat)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.names = {name for _, name in transport.get_extra_info("peercert").get("subjectAltName", ())}
        self._schedule_heartbeat()

    def data_received(self, data: bytes) -> None:
        self._missed_heartbeats = 0
        data, at = self._partial + data, 0
        while self._timer and len(data) >= (start := at + _HEADER.size):
            frame, length = _HEADER.unpack_from(data, at)
            if len(data) < start + length:
                break
            at = start + length
            try:
                self.on_frame(Frame(frame), data[start:at])
            except ValueError as error:
                log.warning("Hung up on a router that made no sense (%s). Run one version on all nodes.", error)
                self.close()
        self._partial = data[at:]

    def pause_writing(self) -> None:
        self.write_paused = True

    def resume_writing(self) -> None:
        self.write_paused = False

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
