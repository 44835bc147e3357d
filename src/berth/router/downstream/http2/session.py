"""One end of an HTTP/2 connection, with the flow control that `h2` leaves to its user. It does no I/O.

Bodies wait here for their windows, and take turns. What is sent on a closed stream is dropped.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from h2.config import H2Configuration
from h2.events import Event, StreamEnded, StreamReset
from h2.settings import SettingCodes, Settings
from hpack import Encoder

from berth.router.downstream.http2.guard import GuardedConnection
from berth.router.http.versions import Fields
from berth.router.limits import Limits

FIRST_WINDOW_BYTES = 2**16 - 1
FRAME_BYTES = 16 * 1024
WRITE_BYTES = 256 * 1024
"""Of bodies, in one `output`."""


class _PlainEncoder(Encoder):
    """The library's Huffman coding takes time by the square of a field's length."""

    def encode(self, headers: Any, huffman: bool = False) -> bytes:
        return super().encode(headers, huffman)


@dataclass(slots=True)
class _Body:
    data: bytearray = field(default_factory=bytearray)
    trailers: Fields | None = None
    """None until it has ended."""
    had_turn: bool = False


class Session(GuardedConnection):
    def __init__(self, limits: Limits, *, client: bool, on_close: Callable[[int], None] = lambda _: None) -> None:
        """`on_close` is told the number of each stream that has closed, and may be told twice."""
        configuration = H2Configuration(client, validate_outbound_headers=False, normalize_inbound_headers=False)
        super().__init__(configuration, limits)
        self.encoder = _PlainEncoder()
        self._on_close = on_close
        self._bodies: dict[int, _Body] = {}
        # Streams' windows bound the input. This one only keeps out of their way.
        self._window_bytes = 2 * limits.streams * max(limits.window_bytes, FIRST_WINDOW_BYTES)

        settings = {SettingCodes.ENABLE_PUSH: 0, SettingCodes.MAX_CONCURRENT_STREAMS: limits.streams}
        if client:
            settings[SettingCodes.INITIAL_WINDOW_SIZE] = limits.window_bytes
        self.local_settings = Settings(client, settings)
        self.initiate_connection()
        # The library would end the connection for a stream too many, which a client can send before it knows better.
        del self.local_settings[SettingCodes.MAX_CONCURRENT_STREAMS]
        self._refill_window()

    def is_open(self, number: int) -> bool:
        return number in self.streams and self.streams[number].open

    # Input.

    def events(self, until: float) -> Iterator[Event]:
        for event in super().events(until):
            yield event
            if isinstance(event, StreamEnded | StreamReset):
                self._note_if_closed(event.stream_id)
        self._refill_window()

    def _refill_window(self) -> None:
        if self.inbound_flow_control_window <= self._window_bytes // 2:
            self.increment_flow_control_window(self._window_bytes - self.inbound_flow_control_window)

    def grant(self, number: int, window_bytes: int) -> bool:
        """Open a stream's window to this size, if half of that is gone. Returns whether it did."""
        if not self.is_open(number):
            return False
        left = self.streams[number].inbound_flow_control_window
        if low := left <= window_bytes // 2:
            self.increment_flow_control_window(window_bytes - left, number)
        return low

    # Output.

    def send_head(self, number: int, fields: Fields, *, end: bool = False) -> None:
        if self.is_open(number):
            self.send_headers(number, fields, end_stream=end)
            self._idle_frames.earn()
            self._note_if_closed(number)

    def write(self, number: int, data: bytes) -> None:
        if data and self.is_open(number):
            self._bodies.setdefault(number, _Body()).data += data

    def end(self, number: int, trailers: Fields = ()) -> None:
        if body := self._bodies.get(number):
            body.trailers = trailers
        elif trailers:
            self.send_head(number, trailers, end=True)
        elif self.is_open(number):
            self.end_stream(number)
            self._note_if_closed(number)

    def reset(self, number: int, code: int) -> None:
        if self.is_open(number):
            self.reset_stream(number, code)
            self._note_if_closed(number)

    def queued(self, number: int) -> int:
        return len(body.data) if (body := self._bodies.get(number)) else 0

    def output(self) -> bytes:
        """There may be more if this is `WRITE_BYTES` or longer.

        Each body sends a frame in its turn, new ones first. In order, a large one would starve the rest on a slow link.
        """
        room, turns = WRITE_BYTES, sorted(self._bodies, key=lambda number: self._bodies[number].had_turn)
        for number in turns:
            if room <= 0:
                break
            room -= (sent := self._send_frame(number))
            if sent and number in self._bodies:
                turns.append(number)
        return self.data_to_send()

    def _send_frame(self, number: int) -> int:
        body = self._bodies[number]
        size = min(len(body.data), self.local_flow_control_window(number), FRAME_BYTES)
        if size <= 0:
            return 0
        data, body.had_turn = bytes(body.data[:size]), True
        del body.data[:size], self._bodies[number]
        self.send_data(number, data, end_stream=not (body.data or body.trailers or body.trailers is None))
        self._idle_frames.earn()  # Some gRPC libraries ping whenever data comes, to measure the link.
        if body.data:
            self._bodies[number] = body
        elif body.trailers:
            self.send_head(number, body.trailers, end=True)
        else:
            self._note_if_closed(number)
        return size

    def _note_if_closed(self, number: int) -> None:
        if not self.is_open(number):
            self._bodies.pop(number, None)
            self._on_close(number)
