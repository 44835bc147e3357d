"""Changed-block tracking for one copy: which blocks of a large file a scan must read again.

A block is as the last scan read it if it lies on the disk where it did then, and nothing has been written there since
the freeze before that scan. Whatever is in doubt is read: holes, and all of a file of which the scan has no map.
"""

import fcntl
import mmap
import struct
from array import array
from collections.abc import Iterator

from berth.agent.linux.block_writes import CELL_BYTES, BlockWrites
from berth.snapshots.trees.index import BLOCK_BYTES, Entry

MAX_EXTENTS = 1 << 21
"""Of all files together. Each takes 24 bytes, twice."""
MAX_SPARSENESS = 4
"""A file that is so many times as long as its disk gets no map."""

_FIEMAP = 0xC020660B
_REQUEST, _EXTENT, _AT_ONCE = struct.Struct("QQIII4x"), struct.Struct("QQQ16xI12x"), 4096
_LAST = 1
"""Any other flag says that an extent has no data of its own on the disk."""


class Tracker:
    def __init__(self, writes: BlockWrites) -> None:
        self._writes = writes
        self._written: list[mmap.mmap] = []
        """For each stretch between two freezes, since the one before the last whole scan."""
        self._maps: dict[int, array[int]] = {}
        """By inode, as that scan found them."""
        self._next_maps: dict[int, array[int]] = {}
        self._extents = 0

    def frozen(self) -> None:
        """To be called in the freeze before each scan."""
        self._next_maps, self._extents = {}, 0
        if (written := self._writes.take()) is None:
            self._maps = {}
        else:
            self._written.append(written)

    def scanned(self) -> None:
        self._maps, self._written = self._next_maps, []

    def keeps(self, entry: Entry) -> bool:
        return entry.inode in self._maps and self._note(entry, self._maps[entry.inode])

    def look(self, file: int, entry: Entry) -> bytearray | None:
        if entry.size_bytes > MAX_SPARSENESS * self._writes.size_bytes:
            return None
        now = _map_of(file, entry.size_bytes)
        self._note(entry, now)
        if (before := self._maps.get(entry.inode)) is None:
            return None
        stale = bytearray(b"\1") * -(-entry.size_bytes // BLOCK_BYTES)
        unmoved, run_start, run_end = list(_in_both(before, now)), 0, 0
        for start, end, _ in unmoved:
            run_start, run_end = run_start if start == run_end else start, end
            first, last = max(-(-run_start // BLOCK_BYTES), start // BLOCK_BYTES), end // BLOCK_BYTES
            stale[first:last] = bytes(max(0, last - first))
        for start, end, shift in unmoved:
            for cell in self._written_cells((start + shift) // CELL_BYTES, -(-(end + shift) // CELL_BYTES)):
                at = cell * CELL_BYTES - shift
                stale[max(at, start) // BLOCK_BYTES] = stale[(min(at + CELL_BYTES, end) - 1) // BLOCK_BYTES] = 1
        return stale

    def _note(self, entry: Entry, its_map: "array[int]") -> bool:
        if fits := self._extents + len(its_map) // 3 <= MAX_EXTENTS:
            self._next_maps[entry.inode] = its_map
            self._extents += len(its_map) // 3
        return fits

    def _written_cells(self, first: int, end: int) -> Iterator[int]:
        for cells in self._written:
            cell = first - 1
            while (cell := cells.find(b"\1", cell + 1, end)) >= 0:
                yield cell


def _map_of(file: int, size_bytes: int) -> "array[int]":
    """For each extent its start and its end in the file, and what to add to those for its place on the disk."""
    found, position, buffer = array("q"), 0, bytearray(_REQUEST.size + _AT_ONCE * _EXTENT.size)
    while position < size_bytes and len(found) // 3 <= MAX_EXTENTS:
        _REQUEST.pack_into(buffer, 0, position, size_bytes - position, 0, 0, _AT_ONCE)
        fcntl.ioctl(file, _FIEMAP, buffer)
        if not (count := _REQUEST.unpack_from(buffer)[3]):
            break
        for start, place, length, flags in _EXTENT.iter_unpack(buffer[_REQUEST.size :][: count * _EXTENT.size]):
            if not flags & ~_LAST and max(start, position) < min(start + length, size_bytes):
                found.extend((max(start, position), min(start + length, size_bytes), place - start))
            position = max(position, start + length)
    return found


def _in_both(one: "array[int]", other: "array[int]") -> Iterator[tuple[int, int, int]]:
    """The stretches that lie at the same place in two maps."""
    i = j = 0
    while i < len(one) and j < len(other):
        start, end = max(one[i], other[j]), min(one[i + 1], other[j + 1])
        if start < end and one[i + 2] == other[j + 2]:
            yield start, end, one[i + 2]
        i, j = (i + 3, j) if one[i + 1] == end else (i, j + 3)
