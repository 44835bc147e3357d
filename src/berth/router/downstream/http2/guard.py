"""`h2`, made fit to read a stranger's frames.

By itself it reads all that it is given at one go, keeps a frame of 16 MiB before it looks at the length, and counts
nothing. It also ends the connection at any GOAWAY, and at one stream's fault. So it is given one frame at a time, and
`_receive_frame`, the one private method that is overridden, stands between its parser and its state.
"""

import re
from collections.abc import Iterator
from time import monotonic

from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import ConnectionTerminated, Event, StreamReset
from h2.exceptions import DenialOfServiceError, FrameTooLargeError, InvalidBodyLengthError, ProtocolError
from h2.settings import SettingCodes
from hyperframe.frame import (
    ContinuationFrame,
    DataFrame,
    Frame,
    GoAwayFrame,
    HeadersFrame,
    PingFrame,
    RstStreamFrame,
    SettingsFrame,
    WindowUpdateFrame,
)

from berth.router.limits import Limits

PASS_S = 0.002
"""How long one connection may go on to further frames in a pass of the event loop."""
BACKLOG_BYTES = 128 * 1024
"""With this much input unhandled, no more should be read."""

_PREFACE_BYTES, _FRAME_HEAD_BYTES = 24, 9
_FIRST_EXTENSION = 0x0A
_KNOWN_SETTINGS = frozenset(SettingCodes)
_THREE_TABLE_SIZES = re.compile(rb"(?:[\x20-\x3e]|\x3f[\x80-\xff]*+[\x00-\x7f]){3}")
"""A header block needs two at most. They decode slowly, and to nothing that the bound on its size would count."""


class Allowance:
    """A token bucket."""

    def __init__(self, what: str, limits: Limits) -> None:
        self._what, self._burst, self._per_s = what, limits.resets, limits.resets_per_s
        self._left, self._spent_at = float(self._burst), monotonic()

    def earn(self) -> None:
        self._left += 1

    def spend(self) -> None:
        now = monotonic()
        self._left = min(self._burst, self._left + (now - self._spent_at) * self._per_s) - 1
        self._spent_at = now
        if self._left < 0:
            raise DenialOfServiceError(f"too many {self._what}")


class GuardedConnection(H2Connection):
    MAX_CLOSED_STREAMS = 1024

    def __init__(self, configuration: H2Configuration, limits: Limits) -> None:
        super().__init__(configuration)
        self.decoder.max_header_list_size = 2 * limits.head_bytes  # Up to here a request can still be told why not.
        self.resets = Allowance("streams were reset", limits)
        self._idle_frames = Allowance("frames did nothing for any stream", limits)
        self._input = bytearray()
        self._awaits_preface = not configuration.client_side
        self._block_bytes = 0
        self._unanswered = 0
        self._most_unanswered = limits.resets

    def feed(self, data: bytes | memoryview) -> None:
        self._input += data

    @property
    def is_full(self) -> bool:
        return len(self._input) >= BACKLOG_BYTES

    @property
    def has_frame(self) -> bool:
        return len(self._input) >= self._next_length()

    def events(self, until: float) -> Iterator[Event]:
        """Of one frame, and of as many more as there is time for. A `ProtocolError` ends the connection."""
        while len(self._input) >= (length := self._next_length()):
            data = self._input[:length]
            del self._input[:length]
            if self._awaits_preface:
                self._awaits_preface = False
                self.receive_data(data)
            elif self._admit(size=int.from_bytes(data[:3]), kind=data[3]):
                yield from self.receive_data(data)
            if monotonic() >= until:
                return

    def data_to_send(self, amount: int | None = None) -> bytes:
        self._unanswered = 0
        return super().data_to_send(amount)

    def _next_length(self) -> int:
        """Of a frame that is too long, only the head is waited for."""
        if self._awaits_preface:
            return _PREFACE_BYTES
        length = int.from_bytes(self._input[:3])
        return _FRAME_HEAD_BYTES + (length if length <= self.max_inbound_frame_size else 0)

    def _admit(self, *, size: int, kind: int) -> bool:
        """Extensions are skipped. The library fails on an ORIGIN, and takes itself for a client after an ALTSVC."""
        if size > self.max_inbound_frame_size:
            raise FrameTooLargeError("a frame is too long")
        if kind in (HeadersFrame.type, ContinuationFrame.type):
            self._block_bytes = size + (self._block_bytes if kind == ContinuationFrame.type else 0)
            if self._block_bytes > self.decoder.max_header_list_size:
                raise DenialOfServiceError("a header block is too long")
        elif kind >= _FIRST_EXTENSION:
            self._idle_frames.spend()
        return kind < _FIRST_EXTENSION

    def _receive_frame(self, frame: Frame) -> list[Event]:
        events = self._events_of(frame)
        if events and isinstance(events[-1], StreamReset):  # Whichever end sent it: a client can provoke ours.
            self.resets.spend()
        elif not _is_useful(frame, events):
            self._idle_frames.spend()
            self._unanswered += isinstance(frame, PingFrame | SettingsFrame)
            if self._unanswered > self._most_unanswered:
                raise DenialOfServiceError("it does not read the answers to its pings")
        return events

    def _events_of(self, frame: Frame) -> list[Event]:
        match frame:
            case HeadersFrame() if _THREE_TABLE_SIZES.match(frame.data):
                raise DenialOfServiceError("a header block keeps resizing the table")
            case SettingsFrame():
                frame.settings = self._worth_keeping(frame.settings)
            case GoAwayFrame():  # Streams that have begun may finish.
                event = ConnectionTerminated()
                event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
                return [event]
        try:
            return super()._receive_frame(frame)
        except ProtocolError as error:
            if not (_is_malformed_message(frame, error) and frame.stream_id in self.streams):
                raise
            if not self.streams[frame.stream_id].closed:
                self.reset_stream(frame.stream_id, error.error_code)
            return [StreamReset(stream_id=frame.stream_id, error_code=error.error_code, remote_reset=False)]

    def _worth_keeping(self, settings: dict[int, int]) -> dict[int, int]:
        """The library would store every unknown setting, and as many sent fields as it is invited to."""
        kept = {code: value for code, value in settings.items() if code in _KNOWN_SETTINGS}
        if kept.get(SettingCodes.HEADER_TABLE_SIZE, -1) >= self.encoder.header_table_size:
            del kept[SettingCodes.HEADER_TABLE_SIZE]
        return kept


def _is_useful(frame: Frame, events: list[Event]) -> bool:
    if isinstance(frame, DataFrame):  # It may have been on its way when its stream was reset.
        return bool(frame.data) or ("END_STREAM" in frame.flags and bool(events))
    return isinstance(frame, HeadersFrame | WindowUpdateFrame | RstStreamFrame) and bool(events)


def _is_malformed_message(frame: Frame, error: ProtocolError) -> bool:
    """An error with a cause is the decoder's or a state machine's, and leaves the whole connection in doubt."""
    plain = type(error) in (ProtocolError, InvalidBodyLengthError) and error.__cause__ is None
    return plain and isinstance(frame, HeadersFrame | DataFrame)
