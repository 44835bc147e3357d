"""The last hop's side of `peer_protocol`: serving another node's router from the one attempt that it names.

Nothing here reads HTTP. The entry router has checked and rewritten the request, and it keeps the deadlines.
"""

import asyncio
from collections.abc import Callable

from msgspec import msgpack

from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError
from berth.router.peer_protocol import Acquire, Frame, PeerConnection, pack_error
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable


class IncomingPeer(PeerConnection):
    """The last hop's end of a connection. `admit` says whether there is room for it."""

    def __init__(
        self, table: RouteTable, admit: Callable[["IncomingPeer"], bool], on_close: Callable[["IncomingPeer"], None]
    ) -> None:
        super().__init__(table.limits)
        self._table = table
        self._admit = admit
        self._on_close = on_close
        self._request: PeerRequest | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._admit(self):
            self.send(Frame.READY)
        else:
            self.close()

    def on_frame(self, frame: Frame, payload: bytes) -> None:
        request = self._request
        match frame:
            case Frame.DATA if request:
                if channel := request.channel:
                    channel.write(payload)
                    self.throttle(paused=channel.write_paused)
            case Frame.ACQUIRE if not request:
                self._request = PeerRequest(self, self._table, msgpack.decode(payload, type=Acquire))
                self._table.admit(self._request)
            case Frame.RELEASE if request:
                request.finish(Disposition(int.from_bytes(payload)))
                self._request = None
                self.send(Frame.READY)
            case Frame.END if request:
                if request.channel:
                    request.channel.write_eof()
            case Frame.HEARTBEAT:
                pass
            case _:
                raise ValueError(f"{frame.name} out of turn")

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._request:
            self._request.throttle(paused=True)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._request:
            self._request.throttle(paused=False)

    def on_end(self) -> None:
        self._on_close(self)
        if self._request:
            self._request.finish(Disposition.RESET)


class PeerRequest(RoutedRequest):
    """What happens to it here is reported to the entry router, which decides what to do about it."""

    def __init__(self, peer: PeerConnection, table: RouteTable, message: Acquire) -> None:
        super().__init__(table, message.host)
        self.attempt, self.pinned, self.fresh, self.port = message.attempt, True, message.fresh, message.port
        self.arrived_at -= message.waited_s
        self.call, self._peer = message.call, peer

    def has_token(self, digest: str) -> bool:
        """The entry router has checked that."""
        return True

    def connect_failed(self, error: HttpError) -> None:
        self._peer.send(Frame.CONNECT_FAILED, pack_error(error))

    def misdirected(self) -> None:
        self._peer.send(Frame.MISDIRECTED)

    def deliver(self, channel: Channel) -> None:
        self._peer.send(Frame.GRANTED, bytes([channel.reused]))

    def received(self, data: bytes) -> None:
        self._peer.write(data)

    def drained(self) -> None:
        self._peer.throttle(paused=False)

    def output_ended(self) -> None:
        if error := self.suspension():
            self.refuse(error)
        else:
            self._peer.write_eof()

    def disconnected(self, *, clean: bool) -> None:
        if error := self.suspension():
            self.refuse(error)
        else:
            self._peer.send(Frame.DISCONNECTED, bytes([clean]))
            self.finish(Disposition.CLOSE)

    def refuse(self, error: HttpError) -> None:
        self._peer.send(Frame.REFUSED, pack_error(error))
        self.finish(Disposition.CLOSE)

    def finish(self, disposition: Disposition) -> None:
        super().finish(disposition)
        self._peer.throttle(paused=False)
