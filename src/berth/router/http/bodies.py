"""Where a message's body ends. Chunks are decoded and framed afresh, so the next hop cannot read them differently.

httptools reads heads only. It cannot stop at the end of a message or say where that was, and it skips the body of a
request that offers an upgrade. To find the end for it means scanning the payload: 59 µs for 64 KiB, against 5 µs here.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from berth.router.errors import ParseError

MAX_FRAMING_BYTES = 8 * 1024
"""Of one chunk's size line, and of all trailers together."""

_TEXT = rb"[\t\x20-\x7e\x80-\xff]*"
_SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;%b)?\r\n" % _TEXT)
_TRAILER_LINE = re.compile(rb"([-!#$%%&'*+.^_`|~0-9A-Za-z]+):%b\r\n" % _TEXT)
_NOT_TRAILERS = re.compile(rb"(?i)host|connection|upgrade|content-length|transfer-encoding|x-forwarded-.*")


def as_chunk(payload: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(payload), payload) if payload else b""


class Body(ABC):
    """One body, read piece by piece."""

    done: bool
    trailers = b""

    @abstractmethod
    def read(self, data: bytes) -> tuple[bytes, bytes]:
        """The payload within `data`, and whatever follows the body's end."""

    def as_chunks(self, payload: bytes) -> bytes:
        """The payload just read in chunked framing, with the last chunk if the body is done."""
        chunk = as_chunk(payload)
        return b"%b0\r\n%b\r\n" % (chunk, self.trailers) if self.done else chunk


class Sized(Body):
    def __init__(self, length: int) -> None:
        self._left = length
        self.done = length == 0

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        payload = data[: self._left]
        self._left -= len(payload)
        self.done = self._left == 0
        return payload, data[len(payload) :]


class UntilClose(Body):
    """A response with no stated length, or one direction of a tunnel."""

    def __init__(self) -> None:
        self.done = False

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        return data, b""


class Chunked(Body):
    def __init__(self) -> None:
        self.done = False
        self._left = 0
        self._line = b""
        self._on_line: Callable[[Chunked, bytes], None] = Chunked._on_size

    def read(self, data: bytes) -> tuple[bytes, bytes]:
        pieces, at = [], 0
        while at < len(data) and not self.done:
            if self._left:
                pieces.append(piece := data[at : at + self._left])
                self._left -= len(piece)
                at += len(piece)
                continue
            end = data.find(b"\n", at) + 1 or len(data)
            self._line += data[at:end]
            at = end
            if len(self._line) + len(self.trailers) > MAX_FRAMING_BYTES:
                raise ParseError(f"a chunk's size line or the trailers exceed {MAX_FRAMING_BYTES} bytes")
            if self._line.endswith(b"\n"):
                line, self._line = self._line, b""
                self._on_line(self, line)
        return b"".join(pieces), data[at:]

    def _on_size(self, line: bytes) -> None:
        if not (size := _SIZE_LINE.fullmatch(line)):
            raise ParseError("a chunk does not begin with its size")
        self._left = int(size[1], 16)
        self._on_line = Chunked._on_chunk_end if self._left else Chunked._on_trailer

    def _on_chunk_end(self, line: bytes) -> None:
        if line != b"\r\n":
            raise ParseError("a chunk is longer than its size")
        self._on_line = Chunked._on_size

    def _on_trailer(self, line: bytes) -> None:
        if line == b"\r\n":
            self.done = True
        elif not (trailer := _TRAILER_LINE.fullmatch(line)):
            raise ParseError("a trailer is not a header field")
        elif not _NOT_TRAILERS.fullmatch(trailer[1]):
            self.trailers += line


NO_BODY = Sized(0)
