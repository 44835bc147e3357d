"""The last hop's side of a hop: lending a connection to one named attempt to another node's router.

Nothing here reads HTTP. The entry router has checked and rewritten the request, and it keeps the deadlines.
"""

import asyncio
from collections.abc import Callable

from msgspec import msgpack

from berth.router.errors import Refusal
from berth.router.peer.protocol import Ask, Frame, Wire, pack_refusal
from berth.router.routing.request import Channel, Parting, Request
from berth.router.routing.table import RouteTable


class Inlet(Wire):
    """The last hop's end of a wire. `admit` says whether there is room for it."""

    def __init__(
        self, table: RouteTable, admit: Callable[["Inlet"], bool], on_close: Callable[["Inlet"], None]
    ) -> None:
        super().__init__(table.limits)
        self._table = table
        self._admit = admit
        self._on_close = on_close
        self._visit: Visit | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if self._admit(self):
            self.send(Frame.FREE)
        else:
            self.close()

    def on_frame(self, frame: Frame, payload: bytes) -> None:
        visit = self._visit
        match frame:
            case Frame.DATA if visit:
                visit.upload(payload)
            case Frame.ASK if not visit:
                self._visit = Visit(self, self._table, msgpack.decode(payload, type=Ask))
                self._table.admit(self._visit)
            case Frame.RELEASE if visit:
                visit.end(Parting(int.from_bytes(payload)))
                self._visit = None
                self.send(Frame.FREE)
            case Frame.END if visit:
                visit.input_ended()
            case Frame.BEAT:
                pass
            case _:
                raise ValueError(f"{frame.name} out of turn")

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._visit:
            self._visit.keep_pace()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._visit:
            self._visit.keep_pace()

    def on_end(self) -> None:
        self._on_close(self)
        if self._visit:
            self._visit.end(Parting.RESET)


class Visit(Request):
    """One loan. What happens to it here is told to the entry router, which decides what to do about it."""

    def __init__(self, wire: Inlet, table: RouteTable, ask: Ask) -> None:
        super().__init__(table, ask.host)
        self.attempt, self.fresh, self.port = ask.attempt, ask.fresh, ask.port
        self.arrived_at -= ask.waited_s
        self._wire = wire
        self._channel: Channel | None = None

    def bears(self, digest: str) -> bool:
        """The entry router has judged it."""
        return True

    # From the peer to the program.

    def upload(self, data: bytes) -> None:
        if channel := self._channel:
            channel.write(data)
            self._wire.throttle(paused=channel.choked)

    def input_ended(self) -> None:
        if self._channel:
            self._channel.write_eof()

    def drained(self) -> None:
        self._wire.throttle(paused=False)

    def end(self, parting: Parting) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.release(parting)
        self._wire.throttle(paused=False)
        self._table.withdraw(self)

    # From the program to the peer.

    def thwarted(self, obstacle: Refusal) -> None:
        self._wire.send(Frame.THWARTED, pack_refusal(obstacle))

    def bounced(self) -> None:
        self._wire.send(Frame.BOUNCED)

    def deliver(self, channel: Channel) -> None:
        self._channel = channel
        self._wire.send(Frame.GRANTED, bytes([channel.reused]))

    def received(self, data: bytes) -> None:
        self._wire.write(data)

    def keep_pace(self) -> None:
        """Read from the program only as fast as the peer reads."""
        if self._channel:
            self._channel.throttle(paused=self._wire.choked)

    def output_ended(self) -> None:
        self._wire.write_eof()

    def disconnected(self, *, clean: bool) -> None:
        self._wire.send(Frame.LOST, bytes([clean]))
        self.end(Parting.CLOSE)

    def refuse(self, refusal: Refusal) -> None:
        self._wire.send(Frame.REFUSED, pack_refusal(refusal))
        self.end(Parting.CLOSE)
