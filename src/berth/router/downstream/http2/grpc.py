"""A gRPC call, passed to its program in HTTP/2 without TLS.

Each call has a connection to the program to itself, for as long as it lasts. So calls are balanced, counted, carried
between nodes and cut off one by one, like any request, and a channel without calls holds nothing of an actor.
"""

import asyncio
import math
import re
from time import monotonic
from urllib.parse import quote

from h2 import events
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from berth.router.downstream.client_request import ClientRequest
from berth.router.downstream.http2.guard import PASS_S
from berth.router.downstream.http2.session import WRITE_BYTES, Session
from berth.router.downstream.http2.stream import QUEUED_BYTES, Stream
from berth.router.errors import HttpError
from berth.router.http.heads import RequestHead
from berth.router.http.versions import Fields, fields_of
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable

_CONTENT_TYPE = re.compile(rb"\r\ncontent-type: (?i:application/grpc)[+;\r]")
_TIMEOUT = re.compile(rb"\r\ngrpc-timeout: (\d{1,8})([HMSmun])\r")
_UNITS_S = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_MAX_TIMEOUT_MS = 10**8 - 1

_DEADLINE_EXCEEDED, _PERMISSION_DENIED, _RESOURCE_EXHAUSTED, _FAILED_PRECONDITION = 4, 7, 8, 9
_UNIMPLEMENTED, _INTERNAL, _UNAVAILABLE, _UNAUTHENTICATED = 12, 13, 14, 16
_CODES = {
    400: _INTERNAL,
    401: _UNAUTHENTICATED,
    403: _PERMISSION_DENIED,
    404: _UNIMPLEMENTED,
    429: _UNAVAILABLE,
    431: _RESOURCE_EXHAUSTED,
    502: _UNAVAILABLE,
    503: _UNAVAILABLE,
    504: _DEADLINE_EXCEEDED,
}
_RESPONSE = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_STREAM = 1
"""The only one on a connection to a program."""


def is_call(head: bytes) -> bool:
    """gRPC-Web is not: it is made for HTTP/1.1."""
    return _CONTENT_TYPE.search(head) is not None


def refuse_call(stream: Stream, error: HttpError) -> None:
    stream.answer([*_RESPONSE, *_status_of(error)])


def _status_of(error: HttpError) -> Fields:
    return [
        (b"grpc-status", b"%d" % _CODES.get(error.status, _FAILED_PRECONDITION)),
        (b"grpc-message", quote(error.public, safe=" \"'(),/:;`").encode()),
        (b"berth-reason", quote(error.reason).encode()),
    ]


class GrpcCall(ClientRequest):
    _session: Session

    def __init__(self, stream: Stream, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request)
        self.fresh = True
        self._stream = stream
        self._uploading = True
        self._responding = False
        self._stepping = False
        self._behind = False
        self._disconnected = False
        timeout = _TIMEOUT.search(request.forwarded)
        self._deadline = self.arrived_at + int(timeout[1]) * _UNITS_S[timeout[2]] if timeout else math.inf

    # From the client to the program.

    def deliver(self, channel: Channel) -> None:
        self._session = Session(self._table.limits, client=True)
        self._session.send_headers(_STREAM, self._fields())
        self._stream.widen(self._table.limits.window_bytes)
        self.advance()

    def _fields(self) -> Fields:
        request = self._request
        (_, authority), *fields = fields_of(request.forwarded)
        left_ms = (self._deadline - monotonic()) * 1000
        if left_ms <= _MAX_TIMEOUT_MS:  # The wait for a wake has used some of it.
            left = b"%dm" % max(1, math.ceil(left_ms))
            fields = [(name, left if name == b"grpc-timeout" else value) for name, value in fields]
        return [
            (b":method", request.method),
            (b":scheme", b"http"),
            (b":path", request.target),
            (b":authority", authority),
            (b"te", b"trailers"),
            *(field for field in fields if field[0] != b"Transfer-Encoding"),
        ]

    def advance(self) -> None:
        """Send the program what it has room for. Its windows and its socket both count."""
        if not self.channel or self.channel.write_paused or self._disconnected:
            return
        session = self._session
        if self._uploading and session.queued(_STREAM) <= QUEUED_BYTES:
            session.write(_STREAM, self._stream.take())
            if self._stream.input_ended:
                self._uploading = False
                session.end(_STREAM)
        if not self._stream.throttled:
            session.grant(_STREAM, self._table.limits.window_bytes)
        queued = session.queued(_STREAM)
        if data := session.output():
            self.channel.write(data)
        if len(data) >= WRITE_BYTES or session.queued(_STREAM) <= QUEUED_BYTES < queued:
            self._step_soon()

    def drained(self) -> None:
        self.advance()

    # From the program to the client.

    def received(self, data: bytes) -> None:
        self._session.feed(data)
        if self._session.is_full:
            self._note_behind(behind=True)
        self._step_soon()

    def throttle(self, *, paused: bool) -> None:
        """By the window alone. The connection is still read, since the upload's window comes that way."""
        if not paused:
            self.advance()

    def _step_soon(self) -> None:
        if not self._stepping:
            self._stepping = True
            asyncio.get_running_loop().call_soon(self._step)

    def _step(self) -> None:
        """A bounded part of the work, once in a pass of the event loop."""
        self._stepping = False
        if self.finished:
            return
        try:
            for event in self._session.events(monotonic() + PASS_S):
                self._handle(event)
                if self.finished:
                    return
        except ProtocolError as error:
            self._not_http2(str(error))
            return
        self._note_behind(behind=self._session.has_frame)
        if self._behind:
            self._step_soon()
        elif self._disconnected:
            message = f'"{self.host}" closed the connection before the end of the call. See `berth logs`.'
            self.refuse(self.suspension() or HttpError(502, "NoResponse", message))
        self.advance()

    def _note_behind(self, *, behind: bool) -> None:
        if self.channel and behind != self._behind and not self._disconnected:
            self.channel.throttle(paused=behind)
        self._behind = behind

    def _handle(self, event: events.Event) -> None:
        stream = self._stream
        match event:
            case events.ResponseReceived(stream_ended=None):
                self._responding = True
                stream.begin(event.headers)
            case events.ResponseReceived():
                self.finish(Disposition.CLOSE)
                stream.answer(event.headers)
            case events.DataReceived():
                stream.write(event.data)
            case events.TrailersReceived():
                self.finish(Disposition.CLOSE)
                stream.end(event.headers)
            case events.StreamEnded():
                self.finish(Disposition.CLOSE)
                stream.end()
            case events.StreamReset(remote_reset=True):
                self.finish(Disposition.CLOSE)
                stream.reset(event.error_code or ErrorCodes.NO_ERROR)
            case events.ConnectionTerminated(last_stream_id=0):
                self.refuse(HttpError(503, "ShuttingDown", f'"{self.host}" is stopping. Try again shortly.'))
            case events.StreamReset() | events.RequestReceived():
                self._not_http2("it broke the protocol")

    # Endings.

    def finish(self, disposition: Disposition) -> None:
        """Servers log a connection that ends without a GOAWAY and a FIN."""
        if self.channel and disposition is Disposition.CLOSE and not self._disconnected:
            self._session.reset(_STREAM, ErrorCodes.CANCEL)
            self._session.close_connection()
            self.channel.write(self._session.data_to_send())
            disposition = Disposition.HANG_UP
        super().finish(disposition)

    def _not_http2(self, cause: str) -> None:
        message = f'"{self.host}" did not answer in HTTP/2 without TLS, which gRPC needs: {cause}.'
        self.refuse(HttpError(502, "BadResponse", message))

    def output_ended(self) -> None:
        self.disconnected(clean=True)

    def disconnected(self, *, clean: bool) -> None:
        """The end of the call may be among the frames that are still to be handled."""
        self._disconnected = True
        self._step_soon()

    def check_deadline(self, now: float) -> None:
        """A call that has been delivered may be quiet for as long as its two ends like."""
        if self.delivered:
            return
        if now >= self._deadline:
            self.refuse(HttpError(504, "DeadlineExceeded", f'"{self.host}" was not ready by the call\'s deadline.'))
        else:
            self.check_wait(now)

    def _end_with(self, error: HttpError) -> None:
        self.finish(Disposition.RESET)
        if self._responding:
            self._stream.end(_status_of(error))
        else:
            refuse_call(self._stream, error)
