"""One pass over a tree: from an earlier index to a new one, reading only the files whose stamps have changed.

A stamp can be trusted only if any later write is sure to alter it. That fails in three ways. The clock that stamps
files moves in ticks. A write is stamped at its start, and not at its end. And a write through `mmap` is stamped only if
its page is clean. So a pass has a **horizon**: a tick before it began, after which all writes were waited for and
flushed. What is stamped at the horizon or later gets no stamp in the index, and is read again by the next pass.
"""

import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import compress, count
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from berth.snapshots.trees import index, walking
from berth.snapshots.trees.blocks import BlockWriter
from berth.snapshots.trees.index import BLOCK_BYTES, SEGMENT_BYTES, Cursor, Entry, Segment
from berth.snapshots.trees.walking import Found

MAX_FOLLOWED = 50_000
"""So many files of a segment or more are known by their inodes when they have been renamed."""
TRACKED_BYTES = 4 << 20
"""A smaller file is read whole whenever it has changed."""

_SEGMENT_BLOCKS = SEGMENT_BYTES // BLOCK_BYTES
_CLOCK_REALTIME_COARSE = 5
_MAX_TICK_MS = 20
_SECOND_NS = 10**9

Advanced = Callable[[int], None]
"""Is told of bytes that have been dealt with, and of 0 for each name. It may raise to end the work."""


class Tracker(Protocol):
    """Knows which blocks of a file may have changed since the last whole scan looked at it."""

    def look(self, file: int, entry: Entry) -> bytearray | None:
        """Before the file is read: a byte for each block, which is 1 if it may have. None if there is no telling."""

    def keeps(self, entry: Entry) -> bool:
        """The file is as it was. False if it must be looked at all the same, for the sake of the next scan."""

    def scanned(self) -> None:
        """A whole scan has ended."""


def next_tick_ns() -> int:
    """Waits for it, so that all that has been written until now lies before it."""
    now_ns = time.time_ns()
    for _ in range(_MAX_TICK_MS):
        if (tick_ns := time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)) > now_ns:
            break
        time.sleep(0.001)
    return tick_ns


def is_as_indexed(root: int, path: Path, advanced: Advanced) -> bool:
    """If so, the tree was all as the index has it when this began. It reads no file."""
    with Cursor(path) as cursor, closing(walking.walk(root)) as walk:
        for depth, name, status, _ in walk:
            advanced(0)
            entry = cursor.next_entry()
            if not (
                entry and entry.has_stamp_of(status) and entry.depth == depth and (entry.name == name or not depth)
            ):
                return False
        return cursor.next_entry() is None


def are_still(root: int, path: Path, folders: Set[int], advanced: Advanced) -> bool:
    """Whether the folders with these inodes, and all that is in them, are still as the index has them."""
    seen, within_depth = 0, None
    with Cursor(path) as cursor, closing(walking.walk(root)) as walk:
        for depth, name, status, _ in walk:
            advanced(0)
            entry = cursor.find(depth, name if depth else b"")
            if within_depth is None or depth <= within_depth:
                within_depth = depth if status.st_ino in folders else None
                seen += within_depth is not None
            if within_depth is not None and not (entry and entry.has_stamp_of(status)):
                return False
    return seen == len(folders)


class Scan:
    def __init__(
        self,
        earlier: Path,
        target: Path,
        blocks: BlockWriter,
        horizon_ns: int,
        advanced: Advanced,
        tracker: Tracker | None,
    ) -> None:
        self._earlier, self._target, self._blocks = earlier, target, blocks
        self._horizon_ns, self._advanced, self._tracker = horizon_ns, advanced, tracker
        self._linked: dict[tuple[int, int], int] = {}
        """By its stamp, where the new index has the first name of a file that has several."""
        self._folders: list[int] = []
        self.names = self.changes = 0
        self.busy: set[int] = set()
        """The inodes of the folders in which something has changed, at any depth."""
        self.skipped: set[int] = set()

    def run(self, root: int, only: Set[int] | None = None) -> None:
        """With `only`, any other folder that has its old stamp is `skipped`: all in it is taken to be as it was."""
        self._only, walk = only, walking.walk(root, pruned=self.skipped)
        with self._target.open("wb") as self._out, Cursor(self._earlier) as cursor, closing(walk):
            for found in walk:
                self._advanced(0)
                self.names += 1
                self._add(found, cursor)
        if self._tracker and only is None:
            self._tracker.scanned()

    def _add(self, found: Found, cursor: Cursor) -> None:
        status = found.status
        earlier = cursor.find(found.depth, found.name if found.depth else b"")
        if is_folder := stat.S_ISDIR(status.st_mode):
            self._folders[found.depth :] = [status.st_ino]
        if (position := self._linked.get((status.st_ino, status.st_ctime_ns))) is not None:
            self._repeat(position, found)
        elif earlier and earlier.has_stamp_of(status) and not (earlier.size_bytes and self._blocks.retired):
            self._write(earlier, found)
            self._track_unchanged(earlier, found)
            if is_folder and self._only is not None and status.st_ino not in self._only:
                self.skipped.add(status.st_ino)
                self._out.writelines(cursor.lines_below(found.depth))
            else:
                self._out.writelines(cursor.segment_lines())
        else:
            self._read(found, earlier, cursor)

    def _repeat(self, position: int, found: Found) -> None:
        self._out.flush()
        with Cursor(self._target, position) as first:
            entry = first.next_entry()
            assert entry
            # Written before its segments are read, so that those end here at the latest.
            self._out.write(index.encode(replace(entry, depth=found.depth, name=found.name)))
            self._out.flush()
            self._out.writelines(first.segment_lines())

    def _read(self, found: Found, earlier: Entry | None, cursor: Cursor) -> None:
        with walking.examined(found) as examined:
            if examined is None:
                return
            entry, file = examined
            if earlier and earlier.has_stamp_of(found.status):
                assert file is not None
                self._write(earlier, found)
                self._track_unchanged(earlier, found)
                self._write_segments(self._without_retired(file, entry, cursor.segments()))
                return
            self._note_change(found.depth + entry.is_folder)
            if not self._is_settled(found.status.st_ctime_ns):
                entry.ctime_ns = None
            self._write(entry, found)
            if file is not None:
                stale = self._tracker.look(file, entry) if self._tracker and entry.size_bytes >= TRACKED_BYTES else None
                is_same_file = earlier is not None and earlier.inode == entry.inode
                with self._earlier_segments(entry, earlier, cursor) as segments:
                    self._write_segments(self._changed(file, entry, segments, stale if is_same_file else None))

    def _track_unchanged(self, entry: Entry, found: Found) -> None:
        """It may be written before the next scan, which then has no time to read all of it."""
        if self._tracker and entry.size_bytes >= TRACKED_BYTES and not self._tracker.keeps(entry):
            with walking.examined(found) as examined:
                if examined and examined[1] is not None:
                    self._tracker.look(examined[1], entry)

    def _note_change(self, levels: int) -> None:
        self.changes += 1
        for level in reversed(range(levels)):
            if self._folders[level] in self.busy:
                break
            self.busy.add(self._folders[level])

    def _changed(
        self, file: int, entry: Entry, earlier: Iterator[Segment], stale: bytearray | None
    ) -> Iterator[Segment | None]:
        before = next(earlier, None)
        for number in walking.segment_numbers(file, entry.size_bytes):
            while before and before.number < number:
                before = next(earlier, None)
            known = before if before and before.number == number else None
            its = stale[number * _SEGMENT_BLOCKS : (number + 1) * _SEGMENT_BLOCKS] if stale else b""
            if (unchanged := its.count(0)) == _SEGMENT_BLOCKS:
                yield known
            elif known and unchanged > _SEGMENT_BLOCKS // 2 and (blocks := self._blocks_at(file, known, its)):
                yield self._blocks.patch(known, blocks)
                self._advanced(len(blocks) * BLOCK_BYTES)
            else:
                yield self._blocks.store(number, data := walking.read_segment(file, number, entry.size_bytes), known)
                self._advanced(len(data))

    def _blocks_at(self, file: int, segment: Segment, stale: bytes | bytearray) -> dict[int, bytes] | None:
        """None unless the segment was whole, and still is."""
        start, places = segment.number * SEGMENT_BYTES, compress(count(), stale)
        blocks = {place: os.pread(file, BLOCK_BYTES, start + place * BLOCK_BYTES) for place in places}
        is_whole = len(stale) == _SEGMENT_BLOCKS and all(len(block) == BLOCK_BYTES for block in blocks.values())
        return blocks if is_whole and segment.size_bytes == SEGMENT_BYTES else None

    def _without_retired(self, file: int, entry: Entry, earlier: Iterator[Segment]) -> Iterator[Segment | None]:
        for segment in earlier:
            if self._blocks.can_keep(segment):
                yield segment
            else:
                data = walking.read_segment(file, segment.number, entry.size_bytes)
                yield self._blocks.store(segment.number, data, segment)
                self._advanced(len(data))

    @contextmanager
    def _earlier_segments(self, entry: Entry, earlier: Entry | None, cursor: Cursor) -> Iterator[Iterator[Segment]]:
        """Those of the same inode, or else of the same name. Either is only a guess at what to compare it with."""
        is_moved = entry.size_bytes >= SEGMENT_BYTES and not (earlier and earlier.inode == entry.inode)
        position, its_mtime_ns = self._large_files.get(entry.inode, (None, 0)) if is_moved else (None, 0)
        # On another file system, the same number is another file's.
        if position is None or (earlier and its_mtime_ns != entry.mtime_ns):
            yield cursor.segments() if earlier else iter(())
        else:
            with Cursor(self._earlier, position) as elsewhere:
                yield elsewhere.segments()

    @cached_property
    def _large_files(self) -> dict[int, tuple[int, int]]:
        """By its inode, where the earlier index has a file's segments, and its time."""
        files: dict[int, tuple[int, int]] = {}
        with Cursor(self._earlier) as cursor:
            while len(files) < MAX_FOLLOWED and (entry := cursor.next_entry()):
                if entry.size_bytes >= SEGMENT_BYTES:
                    files[entry.inode] = cursor.position, entry.mtime_ns
        return files

    def _is_settled(self, ctime_ns: int) -> bool:
        """Some file systems keep whole seconds. A stamp that lies well ahead is from before the clock was set back."""
        latest_ns = ctime_ns if ctime_ns % _SECOND_NS else ctime_ns + _SECOND_NS
        return latest_ns < self._horizon_ns or ctime_ns > time.time_ns() + _SECOND_NS

    def _write(self, entry: Entry, found: Found) -> None:
        if entry.linked:
            self._linked[found.status.st_ino, found.status.st_ctime_ns] = self._out.tell()
        self._out.write(index.encode(entry))

    def _write_segments(self, segments: Iterable[Segment | None]) -> None:
        self._out.writelines(map(index.encode, filter(None, segments)))
