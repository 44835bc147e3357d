"""What two routers say to each other, inside TLS.

The entry router borrows a connection from the last hop, one loan at a time on each wire:

    entry                          last hop
                             ◀──   FREE
    ASK host, attempt, port  ──▶
                             ◀──   THWARTED ..., then GRANTED, BOUNCED or REFUSED
    DATA ..., END            ◀─▶   DATA ..., END; or LOST or REFUSED
    RELEASE, at any point    ──▶
                             ◀──   FREE

Asking first costs a round trip. In return nothing of a request leaves before it is GRANTED, so neither a bounce
nor a dead peer can lose or repeat it. Clients' and programs' bytes travel only inside DATA, where they cannot pass
for a router's word, and END is the half-close that the event loop's TLS lacks.
"""

import asyncio
import logging
import ssl
import struct
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Protocol, cast

from msgspec import Struct, msgpack

from berth.router.errors import Refusal
from berth.router.limits import Limits

log = logging.getLogger(__name__)

BEATS = 10
"""Each end sends this many within `peer_silence_s`. Silence is counted in beats and not read from the clock, so
that a router which was itself paused does not blame its peers."""

_HEADER = struct.Struct("!BH")
_MAX_PAYLOAD = 2**16 - 1


class Tls(Protocol):
    """A node's contexts. Each presents its certificate, and demands a node's of the other end."""

    @property
    def server(self) -> ssl.SSLContext: ...
    @property
    def client(self) -> ssl.SSLContext: ...


class Frame(IntEnum):
    BEAT = 0
    FREE = 1
    ASK = 2
    THWARTED = 3
    GRANTED = 4
    BOUNCED = 5
    REFUSED = 6
    DATA = 7
    END = 8
    LOST = 9
    RELEASE = 10


class Ask(Struct, frozen=True, array_like=True):
    host: str
    attempt: str
    fresh: bool
    port: int | None = None
    waited_s: float = 0


def pack_refusal(refusal: Refusal) -> bytes:
    return msgpack.encode((refusal.status, refusal.reason, refusal.message))


def unpack_refusal(payload: bytes) -> Refusal:
    return Refusal(*msgpack.decode(payload, type=tuple[int, str, str]))


class Wire(asyncio.Protocol, ABC):
    """One end of a connection between routers: its framing, its flow control and its pulse."""

    transport: asyncio.Transport

    def __init__(self, limits: Limits) -> None:
        self.choked = False
        self._limits = limits
        self._partial = b""
        self._paused = False
        self._silent_beats = 0
        self._pulse: asyncio.TimerHandle | None = None  # None unless the connection is in use.

    @abstractmethod
    def on_frame(self, frame: Frame, payload: bytes) -> None:
        """Raises ValueError if the frame makes no sense."""

    @abstractmethod
    def on_end(self) -> None:
        """Called once, however the connection ends."""

    def send(self, frame: Frame, payload: bytes = b"") -> None:
        if self._pulse:
            self.transport.write(_HEADER.pack(frame, len(payload)) + payload)

    def write(self, data: bytes) -> None:
        for at in range(0, len(data), _MAX_PAYLOAD):
            self.send(Frame.DATA, data[at : at + _MAX_PAYLOAD])

    def write_eof(self) -> None:
        self.send(Frame.END)

    def throttle(self, *, paused: bool) -> None:
        if self._pulse and paused != self._paused:
            self._paused = paused
            if paused:
                self.transport.pause_reading()
            else:
                self.transport.resume_reading()

    def close(self) -> None:
        if self._pulse:
            self._pulse.cancel()
            self._pulse = None
            self.transport.abort()
            self.on_end()

    def beat(self) -> None:
        self._await_beat()
        self._silent_beats = 0 if self._paused else self._silent_beats + 1
        if self._silent_beats > BEATS:
            self.close()
        elif not self.choked:
            self.send(Frame.BEAT)

    def _await_beat(self) -> None:
        self._pulse = asyncio.get_running_loop().call_later(self._limits.peer_silence_s / BEATS, self.beat)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._await_beat()

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        data, at = self._partial + data, 0
        while self._pulse and len(data) >= (start := at + _HEADER.size):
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
        self.choked = True

    def resume_writing(self) -> None:
        self.choked = False

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
