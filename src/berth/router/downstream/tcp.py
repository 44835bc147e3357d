"""A plain TCP connection, passed to a program byte for byte. Each direction has its own pace and its own end."""

import asyncio
import math
from collections.abc import Callable
from time import monotonic
from typing import cast

from berth.net.sockets import reset
from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable

Callback = Callable[["TcpConnection"], None]


class TcpConnection(RoutedRequest, asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, table: RouteTable, host: str, on_open: Callback, on_close: Callback) -> None:
        super().__init__(table, host)
        self.fresh = True
        self._on_open = on_open
        self._on_close = on_close
        self._early = b""  # What the client sent before there was a channel.
        self._input_ended = False
        self._output_ended = False
        self._close_by = math.inf

    # From the client to the program.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._on_open(self)
        if not self.finished:
            self._table.submit(self)

    def deliver(self, channel: Channel) -> None:
        early, self._early = self._early, b""
        channel.write(early)
        if self._input_ended:
            channel.write_eof()
        elif not channel.write_paused:
            self.drained()

    def data_received(self, data: bytes) -> None:
        if channel := self.channel:
            channel.write(data)
            if channel.write_paused:
                self.transport.pause_reading()
        elif not self.finished:
            self._early += data
            if len(self._early) > self._table.limits.head_bytes:
                self.transport.pause_reading()

    def drained(self) -> None:
        if not self._input_ended:
            self.transport.resume_reading()

    def eof_received(self) -> bool:
        self._input_ended = True
        if self.channel:
            self.channel.write_eof()
        if self._output_ended:
            self._close(Disposition.FLUSH)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(self)
        self.finish(Disposition.RESET)

    # From the program to the client.

    def received(self, data: bytes) -> None:
        self.transport.write(data)

    def pause_writing(self) -> None:
        self.throttle(paused=True)

    def resume_writing(self) -> None:
        self.throttle(paused=False)

    def output_ended(self) -> None:
        self._output_ended = True
        self.transport.write_eof()
        if self._input_ended:
            self._close(Disposition.FLUSH)

    # Endings.

    def disconnected(self, *, clean: bool) -> None:
        if clean and not self._output_ended:
            self._output_ended = True
            self.transport.write_eof()
        self._cut()

    def refuse(self, error: HttpError) -> None:
        """There is no way to say why."""
        self._table.count_error(error)
        self._cut()

    def shut_down(self) -> None:
        self.reset()

    def check(self, now: float) -> None:
        if now >= self._close_by:
            self.reset()
        elif not (self.delivered or self.finished):
            self.check_wait(now)

    def reset(self) -> None:
        self.finish(Disposition.RESET)
        reset(self.transport)

    def _cut(self) -> None:
        """The program's side is gone. Output that was complete still goes out, and any other is visibly cut short."""
        if self._output_ended:
            self._close(Disposition.CLOSE)
        else:
            self.reset()

    def _close(self, disposition: Disposition) -> None:
        self.finish(disposition)
        limits, unsent = self._table.limits, self.transport.get_write_buffer_size()
        self._close_by = monotonic() + (limits.stall_s if unsent else limits.linger_s)
        if self._input_ended:
            self.transport.close()
        else:
            self.transport.resume_reading()  # To discard: closing with input unread would destroy the output.
