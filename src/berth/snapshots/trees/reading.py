"""Reads a stored tree, as a stream in which each file's entry is followed by its pieces."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import xxhash

from berth.snapshots.chunks import packs, reader
from berth.snapshots.chunks.packs import LAYOUT, Layout, is_pack
from berth.snapshots.local import Damaged
from berth.snapshots.trees import index
from berth.snapshots.trees.index import HEAD, HOLE, INDEX, SEGMENT_BYTES, Cursor, Entry, Head, Piece, Segment

WINDOW_BYTES, WINDOW_RECORDS = 32 << 20, 1 << 14
"""So much is gathered at a time, for which each pack is read once, however the blocks are scattered."""

Chunks = Callable[[str], bytes]
"""Gives those of a pack, joined."""


def extract_index(folder: Path, into: Path) -> tuple[Layout, Head]:
    """From a folder with a copy's layout and the packs that it names, to the file `INDEX` in another."""
    try:
        layout = packs.read_layout(folder / LAYOUT)
        if layout.files.keys() != {INDEX, HEAD} or not all(map(is_pack, layout.packs)):
            raise Damaged("it is no copy of a folder")
        reader.assemble(folder, layout, {name: into / name for name in layout.files}, lambda _: None)
    except FileNotFoundError as error:
        raise Damaged(f"its file {Path(error.filename).name} cannot be read ({error.strerror})") from error
    head = index.read_head(into / HEAD)
    if not all(is_pack(pack.name) for pack in head.packs.values()):
        raise Damaged("its index names a file outside its folder")
    return layout, head


def entries(path: Path) -> Iterator[Entry]:
    with Cursor(path) as cursor:
        yield from iter(cursor.next_entry, None)


def checked(records: Iterable[Entry | Segment]) -> Iterator[Entry | Segment]:
    """Whatever an index holds, what this lets through is a tree, and names nothing outside it."""
    last, max_depth, next_segment = None, 0, 0
    for record in records:
        if isinstance(record, Entry):
            is_sound = (0 < record.depth <= max_depth and index.is_name(record.name)) if last else _is_top(record)
            last, max_depth, next_segment = record, record.depth + record.is_folder, 0
        else:
            room_bytes = last.size_bytes - record.number * SEGMENT_BYTES if last and last.is_file else 0
            is_sound = record.number >= next_segment and 0 < record.size_bytes <= min(room_bytes, SEGMENT_BYTES)
            next_segment = record.number + 1
        if not is_sound:
            raise Damaged("its index does not describe a tree")
        yield record


def below(records: Iterable[Entry | Segment], path: Sequence[bytes]) -> Iterator[Entry | Segment]:
    """What has this path and all that is in it, with depths that count from there. Raises as opening it would."""
    remaining, depth = iter(records), 0
    for record in remaining:
        if isinstance(record, Segment) or record.depth > depth:
            continue
        if record.depth < depth:
            break
        if depth and record.name != path[depth - 1]:
            continue
        if depth == len(path):
            record.depth = 0
            yield record
            yield from _inside(remaining, depth)
            return
        if not record.is_folder:
            raise NotADirectoryError(os.fsdecode(record.name))
        depth += 1
    raise FileNotFoundError(os.fsdecode(b"/".join(path)))


def with_data(records: Iterable[Entry | Segment], head: Head, chunks: Chunks) -> Iterator[Entry | Piece]:
    @lru_cache(maxsize=1)
    def numbered(pack: int) -> memoryview:
        if pack not in head.packs:
            raise Damaged("its index refers to a pack that it does not have")
        return memoryview(chunks(head.packs[pack].name))

    for window in _windows(records):
        filled = _fill([record for record in window if isinstance(record, Segment)], numbered)
        for record in window:
            if isinstance(record, Entry):
                yield record
            else:
                yield from _pieces(record, filled.pop())


def _inside(records: Iterator[Entry | Segment], depth: int) -> Iterator[Entry | Segment]:
    for record in records:
        if isinstance(record, Entry):
            if record.depth <= depth:
                return
            record.depth -= depth
        yield record


def _windows(records: Iterable[Entry | Segment]) -> Iterator[list[Entry | Segment]]:
    window, size_bytes = [], 0
    for record in records:
        window.append(record)
        size_bytes += record.size_bytes if isinstance(record, Segment) else sum(len(it) for _, it in record.xattrs)
        if size_bytes >= WINDOW_BYTES or len(window) >= WINDOW_RECORDS:
            yield window
            window, size_bytes = [], 0
    yield window


def _fill(segments: list[Segment], chunks: Callable[[int], memoryview]) -> list[bytearray]:
    """Their bytes, the last one's first."""
    buffers = [bytearray(segment.size_bytes) for segment in segments]
    by_pack: defaultdict[int, list[tuple[bytearray, int, int, int]]] = defaultdict(list)
    for segment, buffer in zip(segments, buffers, strict=True):
        at = 0
        for pack, offset, size in segment.extents:
            by_pack[pack].append((buffer, at, offset, size))
            at += size
    by_pack.pop(HOLE, None)
    for pack, places in by_pack.items():
        data = chunks(pack)
        for buffer, at, offset, size in places:
            buffer[at : at + size] = data[offset : offset + size]
    return buffers[::-1]


def _pieces(segment: Segment, data: bytearray) -> Iterator[Piece]:
    if not _matches(segment, data):
        raise Damaged("one of its files does not match its checksum")
    view, start, at = memoryview(data), 0, 0
    for pack, _, size in (*segment.extents, (HOLE, 0, 0)):
        if pack == HOLE:
            if at > start:
                yield Piece(segment.number * SEGMENT_BYTES + start, view[start:at])
            start = at + size
        at += size


def _matches(segment: Segment, data: bytearray) -> bool:
    if segment.xxh3:
        return xxhash.xxh3_128_digest(data) == segment.xxh3
    blocks = (data[at : at + index.BLOCK_BYTES] for at in range(0, len(data), index.BLOCK_BYTES))
    return b"".join(map(xxhash.xxh3_64_digest, blocks)) == segment.block_xxh3s


def _is_top(entry: Entry) -> bool:
    return entry.depth == 0 and entry.is_folder
