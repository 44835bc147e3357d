"""The client's side of one stream: what it has sent and nobody has taken, and what it is sent and has yet to take.

Input is acknowledged only as it is taken, so the stream's window bounds it. Output beyond `QUEUED_BYTES` throttles the
program. Either way one slow stream holds up no other.
"""

from collections.abc import Callable
from typing import Protocol

from h2.errors import ErrorCodes

from berth.router.downstream.http2.session import FIRST_WINDOW_BYTES, Session
from berth.router.errors import HttpError
from berth.router.http.versions import Fields, response_as_fields
from berth.router.limits import Limits
from berth.router.request import Disposition

QUEUED_BYTES = 64 * 1024
MAX_INFORMATIONAL = 16
"""Of a program's 1xx responses to one request. They have no flow control, so any more are dropped."""


class StreamRequest(Protocol):
    """What a stream needs of the request that it carries."""

    def advance(self) -> None: ...
    def throttle(self, *, paused: bool) -> None: ...
    def check_deadline(self, now: float) -> None: ...
    def shut_down(self) -> None: ...
    def finish(self, disposition: Disposition) -> None: ...


class Stream:
    request: StreamRequest | None = None
    trailers: Fields = ()
    throttled = False
    _unread: bytearray | None = None
    _window_bytes = FIRST_WINDOW_BYTES
    _answered = False
    _informed = 0
    _written = 0
    _taken = -1
    _moved_at = 0.0

    def __init__(self, session: Session, number: int, flush_soon: Callable[[], None], input_ended: bool) -> None:
        self.input_ended = input_ended
        self._session = session
        self._number = number
        self._flush_soon = flush_soon

    # From the client.

    @property
    def has_body(self) -> bool:
        return bool(self._unread or self.trailers) or not self.input_ended

    def feed(self, data: bytes) -> None:
        if self._unread is None:
            self._unread = bytearray()
        self._unread += data
        if self._answered:
            self.take()

    def take(self) -> bytes:
        """What has come, which leaves the client room for as much again."""
        data, self._unread = bytes(self._unread or b""), None
        if not self.input_ended and self._session.grant(self._number, self._window_bytes):
            self._flush_soon()
        return data

    def widen(self, window_bytes: int) -> None:
        """For a body that has somewhere to go, from the next `take`."""
        self._window_bytes = window_bytes

    # To the client.

    def inform(self, fields: Fields) -> None:
        self._informed += 1
        if self._informed <= MAX_INFORMATIONAL:
            self.begin(fields)

    def answer(self, fields: Fields, body: bytes = b"") -> None:
        """A whole response."""
        self._written = len(body)
        self._after_answer()
        self._session.send_head(self._number, fields, end=not body)
        if body:
            self._session.write(self._number, body)
            self._session.end(self._number)

    def refuse(self, error: HttpError, *, head_only: bool) -> None:
        head, _, body = error.response(connection=b"", head_only=head_only).partition(b"\r\n\r\n")
        self.answer(response_as_fields(head), body)

    def begin(self, fields: Fields) -> None:
        self._session.send_head(self._number, fields)
        self._flush_soon()

    def write(self, data: bytes) -> None:
        self._session.write(self._number, data)
        self._written += len(data)
        self._flush_soon()
        if self.request and not self.throttled and self._session.queued(self._number) > QUEUED_BYTES:
            self.throttled = True
            self.request.throttle(paused=True)

    def flushed(self) -> None:
        """Only if `throttled`."""
        if self.request and self._session.queued(self._number) <= QUEUED_BYTES:
            self.throttled = False
            self.request.throttle(paused=False)

    def end(self, trailers: Fields = ()) -> None:
        self._after_answer()
        self._session.end(self._number, trailers)

    def reset(self, code: int = ErrorCodes.INTERNAL_ERROR) -> None:
        self._session.reset(self._number, code)
        self.abandon()
        self._flush_soon()

    def _after_answer(self) -> None:
        self._answered, self.request = True, None
        if self._unread:
            self.take()
        self._flush_soon()

    # Deadlines and endings.

    def check(self, now: float, limits: Limits) -> None:
        queued = self._session.queued(self._number)
        if self._written - queued != self._taken or not (queued or self._answered):
            self._taken, self._moved_at = self._written - queued, now
        elif now >= self._moved_at + limits.stall_s:
            self.reset(ErrorCodes.CANCEL)
        elif now >= self._moved_at + limits.linger_s and not (queued or self.input_ended):
            self.reset(ErrorCodes.NO_ERROR)  # It has its answer, and may stop sending.
        if self.request:
            self.request.check_deadline(now)

    def abandon(self) -> None:
        request, self.request, self._answered, self._unread = self.request, None, True, None
        if request:
            request.finish(Disposition.CLOSE)
