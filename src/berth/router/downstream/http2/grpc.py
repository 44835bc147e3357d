"""A gRPC call, passed to its program in HTTP/2 without TLS.

Each call has a connection to the program to itself, for as long as it lasts. So calls are balanced, counted, carried
between nodes and cut off one by one, like any request, and a channel without calls holds nothing of an actor.
"""

import math
import re
from time import monotonic
from urllib.parse import quote

import ngh2

from berth.router.downstream.client_request import ClientRequest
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
_CONFIGURATION = ngh2.Configuration(auto_window_update=False)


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
    _session: ngh2.Connection
    _number: int

    def __init__(self, stream: Stream, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request)
        self.fresh = True
        self._stream = stream
        self._uploading = True
        self._responding = False
        self._unacknowledged = 0
        timeout = _TIMEOUT.search(request.forwarded)
        self._deadline = self.arrived_at + int(timeout[1]) * _UNITS_S[timeout[2]] if timeout else math.inf

    # From the client to the program.

    def deliver(self, channel: Channel) -> None:
        window_bytes = self._table.limits.window_bytes
        self._session = session = ngh2.Connection(ngh2.Role.CLIENT, _CONFIGURATION)
        session.initiate_connection({ngh2.Setting.ENABLE_PUSH: 0, ngh2.Setting.INITIAL_WINDOW_SIZE: window_bytes})
        session.set_local_window_size(window_bytes)
        self._number = session.send_request(self._fields())
        self._stream.widen(window_bytes)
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
        try:
            while (channel := self.channel) and not channel.write_paused:
                if self._uploading and self._session.queued_body_size() <= QUEUED_BYTES:
                    self._uploading = not self._stream.input_ended
                    self._session.send_data(self._number, self._stream.take(), end_stream=not self._uploading)
                data = self._session.data_to_send()
                channel.write(data)
                self._handle_events()
                if not data:
                    return
        except ngh2.NGH2Error as error:
            self._not_http2(str(error))

    def drained(self) -> None:
        self.advance()

    # From the program to the client.

    def received(self, data: bytes) -> None:
        try:
            self._session.receive_data(data)
            self._handle_events()
            self._acknowledge()
        except (ngh2.NGH2Error, ValueError) as error:
            self._not_http2(str(error))
        self.advance()

    def throttle(self, *, paused: bool) -> None:
        """By the window alone. The connection is still read, since the upload's window comes that way."""
        if self.channel and not paused:
            try:
                self._acknowledge()
            except ngh2.NGH2Error as error:
                self._not_http2(str(error))
            self.advance()

    def _acknowledge(self) -> None:
        if self._unacknowledged and not (self._stream.throttled or self.finished):
            self._session.acknowledge_received_data(self._unacknowledged, self._number)
            self._unacknowledged = 0

    def _handle_events(self) -> None:
        stream = self._stream
        for event in self._session.events():
            if self.finished:
                return
            match event:
                case ngh2.ResponseReceived(_, fields, True):
                    self._hang_up()
                    stream.answer(fields)
                case ngh2.ResponseReceived(_, fields):
                    self._responding = True
                    stream.begin(fields)
                case ngh2.DataReceived(_, data, ended):
                    self._unacknowledged += len(data)
                    stream.write(data)
                    if ended:
                        self._hang_up()
                        stream.end()
                case ngh2.TrailersReceived(_, fields):
                    self._hang_up()
                    stream.end(fields)
                case ngh2.StreamReset(_, code):
                    self._hang_up()
                    stream.reset(code)
                case ngh2.StreamClosed(_, ngh2.ErrorCode.REFUSED_STREAM):
                    self.refuse(HttpError(503, "ShuttingDown", f'"{self.host}" is stopping. Try again shortly.'))
                case ngh2.StreamClosed() | ngh2.ConnectionClosed():
                    self._not_http2("it broke the protocol, or speaks another")

    # Endings.

    def _hang_up(self) -> None:
        """With a reset. An orderly close would keep its port for a minute, and calls would soon have used them all."""
        self.finish(Disposition.RESET)

    def _not_http2(self, cause: str) -> None:
        message = f'"{self.host}" did not answer in HTTP/2 without TLS, which gRPC needs: {cause}.'
        self.refuse(HttpError(502, "BadResponse", message))

    def output_ended(self) -> None:
        self.disconnected(clean=True)

    def disconnected(self, *, clean: bool) -> None:
        message = f'"{self.host}" closed the connection before the end of the call. See `berth logs`.'
        self.refuse(HttpError(502, "NoResponse", message))

    def check_deadline(self, now: float) -> None:
        """A call that has been delivered may be quiet for as long as its two ends like."""
        if self.delivered:
            return
        if now >= self._deadline:
            self.refuse(HttpError(504, "DeadlineExceeded", f'"{self.host}" was not ready by the call\'s deadline.'))
        else:
            self.check_wait(now)

    def _end_with(self, error: HttpError) -> None:
        self._hang_up()
        if self._responding:
            self._stream.end(_status_of(error))
        else:
            refuse_call(self._stream, error)
