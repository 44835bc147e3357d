"""A digest of all that is in a tree, which is equal later only if nothing in it has changed. It all blocks.

It is that of an index with a line for each name, where a file has the digest of its contents in the place of a link's
target. So with the last index at hand, only the files whose stamps have changed are read.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import xxhash

from berth.snapshots.local import Damaged
from berth.snapshots.trees import index, scanning, walking
from berth.snapshots.trees.index import SEGMENT_BYTES, Cursor, Entry
from berth.snapshots.trees.scanning import Advanced

SMALL_STEPS, SMALL_BYTES = 400, 4 << 20
"""So much is done in a few milliseconds. A name is a step, and so is each segment of a file."""

_NO_INDEX = Path(os.devnull)
_ZEROS = bytes(SEGMENT_BYTES)


def of_still(folder: Path, *, if_small: bool = False) -> str | None:
    """Of a tree that nothing writes meanwhile. None if it cannot be read."""
    digest, steps, size_bytes = xxhash.xxh3_128(), 0, 0

    def advanced(count: int) -> None:
        nonlocal steps, size_bytes
        steps, size_bytes = steps + 1, size_bytes + count
        if if_small and (steps > SMALL_STEPS or size_bytes > SMALL_BYTES):
            raise InterruptedError

    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, root := os.open(folder, walking.FOLDER_FLAGS))
        for line in _lines(root, _NO_INDEX, None, advanced):
            digest.update(line)
        return digest.hexdigest()
    return None


def as_it_was(folder: Path, at_ns: int, kept: Path, advanced: Advanced) -> str | None:
    """Of a tree that was synced at that time, and may be written meanwhile. None if it has changed since.

    `kept` is where its index stays for the next time.
    """
    digest, draft = xxhash.xxh3_128(), kept.with_suffix(".draft")
    with suppress(OSError), ExitStack() as stack:
        stack.callback(os.close, root := os.open(folder, walking.FOLDER_FLAGS))
        stack.callback(draft.unlink, missing_ok=True)
        try:
            with draft.open("wb") as out:
                for line in _lines(root, kept if kept.exists() else _NO_INDEX, at_ns, advanced):
                    digest.update(line)
                    out.write(line)
        except Damaged:
            kept.unlink()
            return as_it_was(folder, at_ns, kept, advanced)
        draft.replace(kept)
        return digest.hexdigest() if scanning.is_as_indexed(root, kept, advanced) else None
    return None


def _lines(root: int, earlier: Path, until_ns: int | None, advanced: Advanced) -> Iterator[bytes]:
    with Cursor(earlier) as cursor, closing(walking.walk(root)) as walk:
        for found in walk:
            advanced(0)
            entry = cursor.find(found.depth, found.name if found.depth else b"")
            if until_ns is not None and found.status.st_ctime_ns > until_ns:
                entry = walking.entry_of(found)
                entry.ctime_ns = None
            elif not (entry and entry.has_stamp_of(found.status)):
                entry = _read(found, advanced)
            yield index.encode(entry)


def _read(found: walking.Found, advanced: Advanced) -> Entry:
    with walking.examined(found) as examined:
        if examined is None:
            raise walking.Restless("a file was replaced while it was being read")
        entry, file = examined
        if file is not None:
            digest = xxhash.xxh3_128()
            for number, data in walking.segments_of(file, entry.size_bytes):
                if not _ZEROS.startswith(data):  # Whether zeros count as a hole can depend on what is cached.
                    digest.update(number.to_bytes(8))
                    digest.update(data)
                advanced(len(data))
            entry.target = digest.digest()
        return entry
