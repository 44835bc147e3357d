"""A client's connection: its requests taken one at a time, its deadlines, and its end.

Input that cannot be used yet stays in one buffer, and reading pauses when that is full. This one rule bounds
a waiting request's body, an upload to a slow program and pipelined requests alike.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

from berth.net.sockets import TCP_CLOSE, TCP_CLOSE_WAIT, reset, tcp_state
from berth.router.downstream.http_exchange import HttpExchange
from berth.router.errors import HttpError, ParseError
from berth.router.http.heads import CLOSE, RequestHead
from berth.router.http.sender import Sender
from berth.router.http.syntax import check_start, head_length
from berth.router.request import Disposition
from berth.router.routing.table import RouteTable


class HttpConnection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(
        self, table: RouteTable, scratch: memoryview, sender: Sender, on_close: Callable[[Exception | None], None]
    ) -> None:
        self._table = table
        self._limits = table.limits
        self._scratch = scratch
        self._sender = sender
        self._on_close = on_close

        self._unread = b""
        self._exchange: HttpExchange | None = None
        self._deadline = monotonic() + self._limits.head_s  # Applies between exchanges.
        self._idle = False  # No byte of a next request has come.
        self._write_paused_since: float | None = None
        self._paused = False
        self._input_ended = False
        self._half_closed = False
        self._closing = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if not self._closing:
            self._unread += self._scratch[:nbytes]
            self.advance()

    def data_received(self, data: bytes) -> None:
        if not self._closing:
            self._unread += data
            self.advance()

    def eof_received(self) -> bool:
        self._input_ended = True
        self.advance()
        return not self._closing

    def pause_writing(self) -> None:
        self._write_paused_since = monotonic()
        if self._exchange:
            self._exchange.throttle(paused=True)

    def resume_writing(self) -> None:
        self._write_paused_since = None
        if self._exchange:
            self._exchange.throttle(paused=False)
        else:
            asyncio.get_running_loop().call_soon(self.advance)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(exc)
        self._abandon()

    # Requests.

    def advance(self) -> None:
        """Do what the input at hand allows."""
        if self._closing:
            return
        try:
            if self._exchange:
                self._feed(self._exchange)
            elif self._write_paused_since is None:
                self._begin()
        except ParseError as error:
            self.refuse(HttpError(400, "BadRequest", f"The request is not sound HTTP/1.1: {error}."))
        except HttpError as error:
            self.refuse(error)
        if self._unread or self._paused:
            self._pause(len(self._unread) > self._limits.head_bytes)

    def _begin(self) -> None:
        data = self._unread.lstrip(b"\r\n")
        if not (length := head_length(data, self._limits.head_bytes)):
            self._unread = data
            self._await_head()
            return
        head = RequestHead(data[:length], self._sender)
        self._unread = data[length:]
        self._exchange = exchange = HttpExchange(self, self._table, head)
        exchange.submit()

    def _await_head(self) -> None:
        if len(self._unread) >= (limit := self._limits.head_bytes):
            raise HttpError(431, "HeadTooLarge", f"The request's target and headers exceed {limit} bytes.")
        check_start(self._unread)
        if self._input_ended:
            self._close()
        elif self._idle and self._unread:
            self._idle, self._deadline = False, monotonic() + self._limits.head_s

    def _feed(self, exchange: HttpExchange) -> None:
        if self._unread and exchange.wants_input:
            self._unread = exchange.upload(self._unread)
        if self._input_ended and exchange.wants_input:
            exchange.input_ended()

    def _pause(self, paused: bool) -> None:
        if paused == self._paused or self._input_ended:
            return
        self._paused = paused
        if paused:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def answered(self, *, keep_alive: bool) -> None:
        """The exchange is over, and its response is written."""
        self._exchange = None
        if not keep_alive:
            self._close()
            return
        self._idle, self._deadline = True, monotonic() + self._limits.keep_alive_s
        if self._unread or self._input_ended:
            # Not at once: a long pipeline would recurse.
            asyncio.get_running_loop().call_soon(self.advance)

    def refuse(self, error: HttpError) -> None:
        if self._exchange:
            self._exchange.refuse(error)
        elif not self._closing:
            self._table.count_error(error)
            self.transport.write(error.response(connection=CLOSE))
            self._close()

    # Deadlines and endings.

    def check(self, now: float) -> None:
        """Enforce the deadlines, and notice a client that left while it was not being read."""
        if self._write_paused_since is not None and now >= self._write_paused_since + self._limits.stall_s:
            self.reset()
        elif self._exchange:
            self._exchange.check_deadline(now)
            if self._exchange and (self._paused or self._input_ended):
                self._check_presence(self._exchange)
        elif now < self._deadline:
            return
        elif self.transport.is_closing():
            self.reset()
        elif self._unread and not self._idle:
            message = f"The request's headers did not arrive within {self._limits.head_s:g}s."
            self.refuse(HttpError(408, "RequestTimeout", message))
        else:
            self._closing, self._deadline = True, now + self._limits.stall_s
            self.transport.close()

    def _check_presence(self, exchange: HttpExchange) -> None:
        if self.transport.is_closing():
            return
        state = tcp_state(self.transport)
        if state == TCP_CLOSE:
            self.reset()
        elif state == TCP_CLOSE_WAIT:
            if self._half_closed:  # Only from the second check on, so that a prompt answer goes out in one piece.
                exchange.probe()
            self._half_closed = True

    def _close(self) -> None:
        """Send what is written, then the end. Input is discarded meanwhile."""
        self._closing, self._unread = True, b""
        if self._input_ended or self.transport.is_closing():
            self._deadline = monotonic() + self._limits.stall_s
            self.transport.close()
        else:
            self._deadline = monotonic() + self._limits.linger_s
            self._pause(False)
            self.transport.write_eof()

    @property
    def has_requests(self) -> bool:
        return self._exchange is not None

    def shut_down(self) -> None:
        """Take no more requests, and refuse the one in hand."""
        if self._exchange:
            self._exchange.shut_down()
        self._abandon()

    def reset(self) -> None:
        """End at once, in a way that cannot be taken for the end of a response."""
        self._abandon()
        reset(self.transport)

    def _abandon(self) -> None:
        self._closing, self._unread = True, b""
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.finish(Disposition.CLOSE)
