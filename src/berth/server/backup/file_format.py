"""A backup's format: a line that names it, a version, and then frames. It is written and read as a stream.

A frame is its type, its length, its payload, and a SHA-256 of all the file up to there. So nothing is used before
it has been checked, and frames can be neither dropped nor swapped. The head comes first, then rows, then each
snapshot in chunks, and the contents last. Rows are JSON, by column name, and belong to no one database.
"""

import hashlib
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, BinaryIO, TypeVar

import msgspec

from berth.model.api.backups import Contents
from berth.model.data_folder import SEALING_KEY_FILE
from berth.model.errors import Invalid
from berth.server.auth.authority import AUTHORITY_KEY_FILE

T = TypeVar("T")

MAGIC = b"Berth backup\n"
FORMAT = 2
"""In the first, no snapshot was packed."""
MAX_FRAME_BYTES = 256 * 2**20

KEY_FILES = (SEALING_KEY_FILE, AUTHORITY_KEY_FILE)
"""Where a data folder has its `Keys`, in the order of their fields."""
FINGERPRINT_ROW = "fingerprint"
"""The row in which PostgreSQL says which keys are its cluster's."""

_DIGEST_BYTES = 32


class FrameType(IntEnum):
    HEAD = 1
    ROWS = 2
    SNAPSHOT = 3
    CHUNK = 4
    SNAPSHOT_END = 5
    """The snapshot's chunks are all there."""
    SNAPSHOT_ABORTED = 6
    """They are not, as it was deleted or found damaged on the way."""
    CONTENTS = 7


class Keys(msgspec.Struct, frozen=True):
    sealing: bytes
    authority: bytes

    def fingerprint(self) -> str:
        """Only the authority's certificate counts, as it is what tokens pin, and it names its one key."""
        certificate = self.authority.partition(b"-----BEGIN CERTIFICATE-----")[2]
        return hashlib.sha256(self.sealing + b"".join(certificate.split())).hexdigest()


class Head(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    schema: str
    taken_at: float
    fingerprint: str
    """Of the keys, so that those kept elsewhere can be told to belong."""
    keys: Keys | None


class Rows(msgspec.Struct, frozen=True):
    table: str
    rows: list[dict[str, Any]]


class Writer:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._opening = MAGIC + FORMAT.to_bytes(2)

    def frame(self, frame_type: FrameType, value: object = b"") -> bytes:
        payload = value if isinstance(value, bytes) else msgspec.json.encode(value)
        data, self._opening = self._opening + bytes([frame_type]) + len(payload).to_bytes(4) + payload, b""
        self._digest.update(data)
        return data + self._digest.digest()


class Reader:
    """Raises Invalid, with the file's name, at the first thing that is wrong."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self.name = file, name
        if not (magic := file.read(len(MAGIC))) or not MAGIC.startswith(magic):
            raise Invalid(f"{name} is not a Berth backup. Make one with `berth backup`.")
        self._digest = hashlib.sha256(magic)
        if (found := int.from_bytes(self._take(2))) > FORMAT:
            raise Invalid(f"{name} has format {found}, from a newer Berth; this one reads {FORMAT}. Upgrade Berth.")
        frame_type, payload = self._next()
        if frame_type != FrameType.HEAD:
            raise self.damaged("it has no head")
        self.head = self.decode(payload, Head)
        self.contents = Contents()
        """Known once `frames` has ended."""

    def frames(self) -> Iterator[tuple[int, bytes]]:
        """Those between the head and the contents."""
        while (frame := self._next())[0] != FrameType.CONTENTS:
            yield frame
        self.contents = self.decode(frame[1], Contents)
        if self._file.read(1):
            raise self.damaged("there is more after its end")

    def check(self) -> Contents:
        for _ in self.frames():
            pass
        return self.contents

    def decode(self, payload: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(payload, type=shape)
        except msgspec.DecodeError as error:
            raise self.damaged(str(error)) from None

    def damaged(self, how: str) -> Invalid:
        return Invalid(f"{self.name} is damaged: {how}. Use another copy, or another backup.")

    def _next(self) -> tuple[int, bytes]:
        at, prefix = self._file.tell(), self._take(5)
        if (length := int.from_bytes(prefix[1:])) > MAX_FRAME_BYTES:
            raise self.damaged(f"the frame at byte {at} has an impossible length")
        payload = self._take(length)
        if self._read(_DIGEST_BYTES) != self._digest.digest():
            raise self.damaged(f"the frame at byte {at} does not match its checksum")
        return prefix[0], payload

    def _take(self, count: int) -> bytes:
        self._digest.update(data := self._read(count))
        return data

    def _read(self, count: int) -> bytes:
        if len(data := self._file.read(count)) < count:
            raise Invalid(f"{self.name} is cut short, at byte {self._file.tell()}. Use another copy or backup.")
        return data
