"""The format of a tree's index and head.

An index has a line of JSON for each record. Entries come depth first, and by name within a folder. A file's entry is
followed by its segments, of which those that hold only zeros are left out. A line does not change unless its file does,
so the indexes of two copies have most of their chunks in common.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from berth.snapshots.local import Damaged

FORMAT = 1
INDEX, HEAD = "tree-index", "tree-head"
BLOCK_BYTES = 16 << 10
SEGMENT_BYTES = 1 << 20
MAX_LINE_BYTES = 16 << 20
HOLE = -1
"""In place of a pack's number."""
WHITEOUT = stat.S_IFCHR
"""The mode of an entry in an image's layer that hides what the base has under its name."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_ENTRY_START, _SEGMENT_START = b'["e",', b'["s",'


class Entry(msgspec.Struct, array_like=True, gc=False, tag="e"):
    depth: _Count
    """0 for the tree's own folder, whose name is empty."""
    name: bytes
    mode: _Count
    uid: _Count
    gid: _Count
    mtime_ns: int
    size_bytes: _Count
    inode: int
    ctime_ns: int | None
    """With `inode`, a stamp by which to tell that it has not changed since. None if it was too recent for that."""
    linked: bool
    """It has other names, whose entries have the same `inode`, and the same segments."""
    target: bytes = b""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    def has_stamp_of(self, status: os.stat_result) -> bool:
        return self.ctime_ns == status.st_ctime_ns and self.inode == status.st_ino


Extent = tuple[int, _Count, _Count]
"""A pack's number, an offset in its chunks, and a size."""


class Segment(msgspec.Struct, array_like=True, gc=False, tag="s"):
    """One mebibyte of a file, or what is left of it."""

    number: _Count
    xxh3: bytes
    """Empty if only some of its blocks were read. The sums of those then stand for it."""
    block_xxh3s: bytes
    """Joined, and empty if it has but one block. They are compared only with the same place in the same file."""
    extents: list[Extent]

    @property
    def size_bytes(self) -> int:
        return sum(size for _, _, size in self.extents)


class Piece(NamedTuple):
    """Some of the file whose entry came last. What lies between pieces is zeros."""

    offset: int
    data: bytes | memoryview


class Pack(msgspec.Struct, frozen=True, array_like=True):
    name: str
    size_bytes: int
    """Before compression."""


class Head(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    namespace: str
    packs: dict[int, Pack]
    """Those with blocks. A pack keeps its number from one copy to the next."""
    notes: dict[str, str]
    era: str = ""
    """Its stamps say nothing about a tree of another."""


_decode = msgspec.json.Decoder(Entry | Segment).decode
_encode = msgspec.json.Encoder().encode


def encode(record: Entry | Segment) -> bytes:
    return _encode(record) + b"\n"


def is_entry(line: bytes) -> bool:
    return line.startswith(_ENTRY_START)


def is_name(name: bytes) -> bool:
    return name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name


def decode(line: bytes) -> Entry | Segment:
    try:
        record: Entry | Segment = _decode(line)
    except msgspec.DecodeError as error:
        raise Damaged(f"its index cannot be read ({error})") from None
    return record


def read_head(path: Path) -> Head:
    try:
        head = msgspec.json.decode(path.read_bytes(), type=Head)
    except msgspec.DecodeError as error:
        raise Damaged(f"its index cannot be read ({error})") from None
    if head.format != FORMAT:
        raise Damaged(f"its index has format {head.format}, and this version of Berth reads format {FORMAT}")
    return head


def records(path: Path) -> Iterator[Entry | Segment]:
    with path.open("rb") as file:
        while line := file.readline(MAX_LINE_BYTES):
            yield decode(line)


class Cursor(AbstractContextManager["Cursor"]):
    """Moves through an index beside a walk of the tree. What is passed on unchanged need not be decoded."""

    def __init__(self, path: Path, position: int = 0) -> None:
        self._file = path.open("rb")
        self._file.seek(position)
        self._line = self._file.readline(MAX_LINE_BYTES)

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def position(self) -> int:
        return self._file.tell() - len(self._line)

    def find(self, depth: int, name: bytes) -> Entry | None:
        """Pass all that comes before this name in the folder that the walk is in, and its entry if it has one."""
        while entry := self._peek():
            if entry.depth < depth or (entry.depth == depth and entry.name > name):
                break
            self._advance()
            if entry.depth == depth and entry.name == name:
                return entry
        return None

    def next_entry(self) -> Entry | None:
        if entry := self._peek():
            self._advance()
        return entry

    def segment_lines(self) -> Iterator[bytes]:
        """Those of the entry that was passed last."""
        while self._line.startswith(_SEGMENT_START):
            yield self._advance()

    def lines_below(self, depth: int) -> Iterator[bytes]:
        """Those of all that is in the folder that was passed last, which has this depth."""
        line, read, at = self._line, self._file.readline, len(_ENTRY_START)
        while line.startswith(_SEGMENT_START) or (line and int(line[at : line.index(b",", at)]) > depth):
            yield line
            line = self._line = read(MAX_LINE_BYTES)

    def segments(self) -> Iterator[Segment]:
        return (record for record in map(decode, self.segment_lines()) if isinstance(record, Segment))

    def _peek(self) -> Entry | None:
        while self._line.startswith(_SEGMENT_START):
            self._advance()
        return record if self._line and isinstance(record := decode(self._line), Entry) else None

    def _advance(self) -> bytes:
        line, self._line = self._line, self._file.readline(MAX_LINE_BYTES)
        return line
