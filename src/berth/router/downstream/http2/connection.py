"""A client's connection in HTTP/2: its streams, its bounds, and its end.

Input and output only queue in the session. A step, of which a pass of the event loop has one, handles a bounded part of
each, so that no client's burst holds up the others.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import cast

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from berth.net.sockets import reset
from berth.router.downstream.http2.exchange import Http2Exchange
from berth.router.downstream.http2.grpc import GrpcCall, is_call, refuse_call
from berth.router.downstream.http2.guard import PASS_S
from berth.router.downstream.http2.session import WRITE_BYTES, Session
from berth.router.downstream.http2.stream import Stream
from berth.router.errors import HttpError, ParseError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from berth.router.http.versions import Fields, request_as_text
from berth.router.routing.table import RouteTable

PREFACE = b"PRI * HTTP/2.0\r\n"
"""Enough of it to tell it from any HTTP/1.1 request."""


class Http2Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(
        self, table: RouteTable, scratch: memoryview, sender: Sender, on_close: Callable[[Exception | None], None]
    ) -> None:
        self._table = table
        self._limits = limits = table.limits
        self._scratch = scratch
        self._sender = sender
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()

        self._session = Session(limits, client=False, on_close=self._forget)
        self._streams: dict[int, Stream] = {}
        self._unstarted: dict[Stream, Fields] = {}
        self._deadline = monotonic() + limits.head_s  # Applies while there is no stream.
        self._greeted = False
        self._write_paused_since: float | None = None
        self._stepping = False
        self._leaving = False
        self._refusal: HttpError | None = None
        self._closing = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._step_soon()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._scratch[:nbytes])

    def data_received(self, data: bytes | memoryview) -> None:
        if self._closing:
            return
        self._session.feed(data)
        if self._session.is_full:
            self.transport.pause_reading()
        self._step_soon()

    def eof_received(self) -> bool:
        self._close()
        self.transport.close()
        return False

    def pause_writing(self) -> None:
        self._write_paused_since = monotonic()
        self.transport.pause_reading()  # Nearly every frame calls for one in return.

    def resume_writing(self) -> None:
        self._write_paused_since = None
        self._step_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(exc)
        self._abandon()

    # Steps.

    def _step_soon(self) -> None:
        if not self._stepping:
            self._stepping = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        self._stepping = False
        if not self._may_write:
            return
        until = monotonic() + PASS_S
        try:
            self._handle_events(until)
        except ProtocolError as error:
            self._go_away(error.error_code)
            return
        # Only after the last frame, so that a request which was cancelled in the same read costs nothing.
        while self._unstarted and not self._session.has_frame:
            stream = next(iter(self._unstarted))
            self._start(stream, self._unstarted.pop(stream))
            if monotonic() >= until:
                break
        self._flush()
        if not self._may_write:
            return
        if self._unstarted or self._session.has_frame:
            self.transport.pause_reading()
            self._step_soon()
        else:
            self.transport.resume_reading()

    @property
    def _may_write(self) -> bool:
        return self._write_paused_since is None and not (self._closing or self.transport.is_closing())

    def _flush(self) -> None:
        if not self._may_write:
            return
        if data := self._session.output():
            self.transport.write(data)
        if len(data) >= WRITE_BYTES:
            self._step_soon()
        for stream in [stream for stream in self._streams.values() if stream.throttled]:
            stream.flushed()

    # Streams.

    def _handle_events(self, until: float) -> None:
        streams, fed = self._streams, dict[Stream, None]()
        for event in self._session.events(until):
            match event:
                case events.RequestReceived():
                    self._accept(event)
                case events.DataReceived() if stream := streams.get(event.stream_id):
                    fed[stream] = None
                    stream.feed(event.data)
                case events.TrailersReceived() if stream := streams.get(event.stream_id):
                    stream.trailers = event.headers
                case events.StreamEnded() if stream := streams.get(event.stream_id):
                    fed[stream], stream.input_ended = None, True
                case events.RemoteSettingsChanged() if not self._greeted:
                    self._greeted = True
                    self._note_if_idle()
                case events.ConnectionTerminated():
                    self._leaving = True
                    self._note_if_idle()
        for stream in fed:
            if stream.request:
                stream.request.advance()

    def _accept(self, event: events.RequestReceived) -> None:
        if len(self._streams) >= self._limits.streams:
            self._session.resets.spend()
            self._session.reset(event.stream_id, ErrorCodes.REFUSED_STREAM)
        else:
            stream = Stream(self._session, event.stream_id, self._step_soon, event.stream_ended is not None)
            self._streams[event.stream_id], self._unstarted[stream] = stream, event.headers

    def _forget(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            self._unstarted.pop(stream, None)
            stream.abandon()
            self._note_if_idle()

    def _note_if_idle(self) -> None:
        if not (self._streams or self._refusal):
            self._deadline = monotonic() + (0 if self._leaving else self._limits.keep_alive_s)

    def _start(self, stream: Stream, fields: Fields) -> None:
        table, limits, text = self._table, self._limits, b""
        try:
            text = request_as_text(fields, has_body=stream.has_body)
            if len(text) > limits.head_bytes:
                message = f"The request's target and headers exceed {limits.head_bytes} bytes."
                raise HttpError(431, "HeadTooLarge", message)
            head = RequestHead(text, self._sender)
        except ParseError as cause:
            error = HttpError(400, "BadRequest", f"The request is not sound HTTP/2: {cause}.")
        except HttpError as refusal:
            error = refusal.with_traceback(None)
        else:
            stream.request = request = (GrpcCall if is_call(text) else Http2Exchange)(stream, table, head)
            if self._refusal:
                request.refuse(self._refusal)
            elif len(table.route_of) + table.waiting >= limits.connections:  # Each takes a connection to its program.
                message = f"The router already has {limits.connections} requests. Try again shortly."
                request.refuse(HttpError(503, "TooManyConnections", message))
            else:
                request.submit()
            return
        table.count_error(error)
        if is_call(text):
            refuse_call(stream, error)
        else:
            stream.refuse(error, head_only=(b":method", b"HEAD") in fields)

    # Deadlines and endings.

    def refuse(self, error: HttpError) -> None:
        """Give every request this answer, for the short time that the connection is kept."""
        self._refusal, self._deadline = error, monotonic() + self._limits.linger_s

    def check(self, now: float) -> None:
        if self._write_paused_since is not None and now >= self._write_paused_since + self._limits.stall_s:
            self.reset()
        elif self._streams and not self._refusal:
            for stream in list(self._streams.values()):
                stream.check(now, self._limits)
        elif now < self._deadline:
            return
        elif self._closing:
            self.reset()
        else:
            self._go_away()

    @property
    def has_requests(self) -> bool:
        return bool(self._streams)

    def shut_down(self) -> None:
        """Take no more requests, and refuse those in hand."""
        for number, stream in list(self._streams.items()):
            if stream.request:
                stream.request.shut_down()
            elif stream in self._unstarted:
                self._session.reset(number, ErrorCodes.REFUSED_STREAM)
        self._flush()
        self._go_away()

    def reset(self) -> None:
        self._abandon()
        reset(self.transport)

    def _go_away(self, code: int = ErrorCodes.NO_ERROR) -> None:
        if not (self._closing or self.transport.is_closing()):
            self._session.close_connection(code)
            self.transport.write(self._session.data_to_send())
        self._close()

    def _close(self) -> None:
        """Send what is written, then the end. Input is discarded meanwhile."""
        if not self._closing:
            self._abandon()
            unsent = self.transport.get_write_buffer_size()
            self._deadline = monotonic() + (self._limits.stall_s if unsent else self._limits.linger_s)
            if not self.transport.is_closing():
                self.transport.write_eof()
                self.transport.resume_reading()

    def _abandon(self) -> None:
        streams, self._streams, self._unstarted, self._closing = self._streams, {}, {}, True
        for stream in streams.values():
            stream.abandon()
