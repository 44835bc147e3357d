"""What a command has written: the end of it, and how far each attached reader has got. It does no I/O."""

from __future__ import annotations

import json
import math
from collections import deque

KEPT_BYTES = 1 << 20
MAX_PIECES = 4096
"""A piece is a run of bytes from one stream. Each costs memory of its own, however short it is."""
PIECE_BYTES = 64 << 10
BATCH_BYTES = 256 << 10


def frame(kind: bytes, payload: bytes = b"") -> bytes:
    return kind + len(payload).to_bytes(4, "big") + payload


def json_frame(kind: bytes, value: object) -> bytes:
    return frame(kind, json.dumps(value).encode())


class Reader:
    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.until = math.inf
        """Once the command has exited, what this reader waits for. Its children may write on for ever."""


class Output:
    def __init__(self) -> None:
        self.start = self.end = 0
        """The offsets between which it is kept."""
        self.readers: list[Reader] = []
        self._taken = 0
        self._pieces: deque[tuple[bytes, bytearray]] = deque()

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def unread_from(self) -> int:
        """The offset of the first byte that is kept, and that no reader has taken."""
        return max(self.start, self._taken)

    @property
    def full(self) -> bool:
        """Whether more is held than should be, for the sake of a reader."""
        return self.size > KEPT_BYTES or len(self._pieces) > MAX_PIECES

    def append(self, kind: bytes, data: bytes) -> None:
        """`data` is at most `PIECE_BYTES`."""
        if self._pieces and self._pieces[-1][0] == kind and len(self._pieces[-1][1]) + len(data) <= PIECE_BYTES:
            self._pieces[-1][1].extend(data)
        else:
            self._pieces.append((kind, bytearray(data)))
        self.end += len(data)
        self.trim()

    def trim(self, kept_bytes: int = KEPT_BYTES) -> None:
        """Drop the oldest of what is beyond the bounds, but nothing that a reader has yet to get."""
        needed_from = min((reader.offset for reader in self.readers), default=self.end)
        while self._pieces:
            oldest = self._pieces[0][1]
            excess = len(oldest) if len(self._pieces) > MAX_PIECES else self.size - kept_bytes
            if (count := min(excess, len(oldest), needed_from - self.start)) <= 0:
                return
            del oldest[:count]
            self.start += count
            if not oldest:
                self._pieces.popleft()

    def tail(self, count: int) -> bytes:
        return b"".join(data for _, data in list(self._pieces))[-count:]

    def take(self, reader: Reader) -> bytes:
        """The frames of about `BATCH_BYTES` of what a reader has not had yet."""
        frames = []
        if reader.offset < self.start:
            frames.append(json_frame(b"L", {"bytes": self.start - reader.offset}))
            reader.offset = self.start
        unread, position = [], self.end
        for kind, data in reversed(self._pieces):
            if position <= reader.offset:
                break
            position -= len(data)
            unread.append((kind, data, max(0, reader.offset - position)))
        enough = reader.offset + BATCH_BYTES
        while unread and reader.offset < enough:
            kind, data, skipped = unread.pop()
            frames.append(frame(kind, bytes(data[skipped:])))
            reader.offset += len(data) - skipped
        self._taken = max(self._taken, reader.offset)
        self.trim()
        return b"".join(frames)
