"""A client's connection in HTTP/2: its streams, its bounds, and its end.

Streams only queue their output in the session. It is written once in a pass of the event loop, for all of them.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import cast

import ngh2

from berth.net.sockets import reset
from berth.router.downstream.http2.exchange import Http2Exchange
from berth.router.downstream.http2.grpc import GrpcCall, is_call, refuse_call
from berth.router.downstream.http2.stream import Stream
from berth.router.errors import HttpError, ParseError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from berth.router.http.versions import Fields, request_as_text
from berth.router.routing.table import RouteTable

PREFACE = b"PRI * HTTP/2.0\r\n"
"""Enough of it to tell it from any HTTP/1.1 request."""
WRITE_BYTES = 128 * 1024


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

        configuration = ngh2.Configuration(
            auto_window_update=False,
            stream_reset_rate_limit=(limits.resets, limits.resets_per_s),
            glitch_rate_limit=(limits.resets, limits.resets_per_s),
            max_inbound_header_list_size=2 * limits.head_bytes,  # Up to here a request can still be told why not.
        )
        self._session = ngh2.Connection(ngh2.Role.SERVER, configuration)
        self._streams: dict[int, Stream] = {}
        self._unstarted: dict[Stream, Fields] = {}
        self._deadline = monotonic() + limits.head_s  # Applies while there is no stream.
        self._greeted = False
        self._write_paused_since: float | None = None
        self._flushing = False
        self._refusal: HttpError | None = None
        self._closing = False

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, limits = cast(asyncio.Transport, transport), self._limits
        self._session.initiate_connection(
            {ngh2.Setting.MAX_CONCURRENT_STREAMS: limits.streams, ngh2.Setting.NO_RFC7540_PRIORITIES: 1}
        )
        # Room for every stream's window, so that one which waits for its actor takes none from the others.
        self._session.set_local_window_size(2 * limits.streams * limits.window_bytes)
        self._flush_soon()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._scratch[:nbytes])

    def data_received(self, data: bytes | memoryview) -> None:
        if self._closing:
            return
        try:
            self._session.receive_data(data)
        except (ngh2.NGH2Error, ValueError):
            self.reset()
            return
        self._handle_events()
        self._flush()
        # Only now, so that a request which was cancelled or found malformed in the same read costs nothing.
        if self._unstarted:
            requests, self._unstarted = self._unstarted, {}
            for stream, fields in requests.items():
                self._start(stream, fields)

    def eof_received(self) -> bool:
        self._close()
        self.transport.close()
        return False

    def pause_writing(self) -> None:
        self._write_paused_since = monotonic()
        self.transport.pause_reading()  # Nearly every frame calls for one in return.

    def resume_writing(self) -> None:
        self._write_paused_since = None
        self.transport.resume_reading()
        self._flush_soon()

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close(exc)
        self._abandon()

    # Streams.

    def _handle_events(self) -> None:
        streams, fed = self._streams, dict[Stream, None]()
        for event in self._session.events():
            if type(event) is ngh2.RequestReceived:
                stream = Stream(self._session, event.stream_id, self._flush_soon, event.end_stream)
                streams[event.stream_id], self._unstarted[stream] = stream, event.headers
            elif type(event) is ngh2.StreamClosed:
                if closed := streams.pop(event.stream_id, None):
                    self._unstarted.pop(closed, None)
                    closed.abandon()
                    if not (streams or self._refusal):
                        self._deadline = monotonic() + self._limits.keep_alive_s
            elif type(event) is ngh2.DataReceived:
                fed[stream := streams[event.stream_id]] = None
                stream.feed(event.data, event.end_stream)
            elif type(event) is ngh2.TrailersReceived:
                fed[stream := streams[event.stream_id]] = None
                stream.trailers, stream.input_ended = event.headers, True
            elif type(event) is ngh2.SettingsReceived and not (self._greeted or self._refusal):
                self._greeted, self._deadline = True, monotonic() + self._limits.keep_alive_s
            elif type(event) is ngh2.ConnectionClosed:
                self._close()
                return
        for stream in fed:
            if stream.request:
                stream.request.advance()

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

    def _flush_soon(self) -> None:
        if not self._flushing:
            self._flushing = True
            self._loop.call_soon(self._flush_now)

    def _flush_now(self) -> None:
        self._flushing = False
        self._flush()

    def _flush(self) -> None:
        if self._closing or self.transport.is_closing():
            return
        try:
            while self._write_paused_since is None and (data := self._session.data_to_send(WRITE_BYTES)):
                self.transport.write(data)
                if len(data) < WRITE_BYTES:
                    break
        except ngh2.NGH2Error:
            self.reset()
            return
        self._handle_events()
        for stream in [stream for stream in self._streams.values() if stream.throttled]:
            stream.flushed()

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
        for stream in list(self._streams.values()):
            if stream.request:
                stream.request.shut_down()
        self._flush()
        self._go_away()

    def reset(self) -> None:
        self._abandon()
        reset(self.transport)

    def _go_away(self) -> None:
        with suppress(ngh2.NGH2Error):
            self._session.terminate_connection()
        self._flush()
        self._close()

    def _close(self) -> None:
        """Send what is written, then the end. Input is discarded meanwhile."""
        if not self._closing:
            self._abandon()
            unsent = self.transport.get_write_buffer_size()
            self._deadline = monotonic() + (self._limits.stall_s if unsent else self._limits.linger_s)
            if not self.transport.is_closing():
                self.transport.write_eof()

    def _abandon(self) -> None:
        streams, self._streams, self._unstarted, self._closing = self._streams, {}, {}, True
        for stream in streams.values():
            stream.abandon()
