"""When the parts of a log were written: a small file beside it that says how long the log was at which times.

Tasks write no timestamps, so the agent looks once a second, and adds an entry if the log has grown. Each entry is
true by itself, so one that is missing can only add older lines to an answer, and never loses a newer one. Those
extra lines go back a second, or 2% of the time asked for once entries have been thinned, or to when the agent stopped
if it was not running.
"""

import os
import struct
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path

MAX_ENTRIES = 4096
PRECISION = 0.02
"""How far apart old entries may be, as a share of their age. Ten years then need under half of `MAX_ENTRIES`."""

_Entry = tuple[float, int]
_ENTRY = struct.Struct("<dQ")


def note(log: Path, size: int, now: float) -> None:
    """Record that all of the log's first `size` bytes had been written by `now`."""
    if not size:
        return
    descriptor = os.open(_index_path(log), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        end = os.fstat(descriptor).st_size // _ENTRY.size * _ENTRY.size
        indexed = _ENTRY.unpack(os.pread(descriptor, _ENTRY.size, end - _ENTRY.size))[1] if end else 0
        if size == indexed:
            return
        kept: list[_Entry] = []
        if size < indexed:  # Something has truncated the log, so the entries describe other bytes.
            end = 0
        elif end >= MAX_ENTRIES * _ENTRY.size:
            kept, end = _thinned(_read(log), now), 0
        end += os.pwrite(descriptor, b"".join(_ENTRY.pack(*entry) for entry in (*kept, (now, size))), end)
        os.ftruncate(descriptor, end)
    finally:
        os.close(descriptor)


def size_before(log: Path, time: float) -> int:
    """How much of the log is sure to be older than `time`."""
    return max((size for _, size in takewhile(lambda entry: entry[0] < time, _read(log))), default=0)


def remove(log: Path) -> None:
    Path(_index_path(log)).unlink(missing_ok=True)


def _thinned(entries: list[_Entry], now: float) -> list[_Entry]:
    kept = entries[:1]
    for entry, (next_at, _) in pairwise(entries[1:]):
        if next_at - kept[-1][0] > (now - next_at) * PRECISION:
            kept.append(entry)
    return [*kept, entries[-1]][-MAX_ENTRIES // 2 :]


def _read(log: Path) -> list[_Entry]:
    with suppress(FileNotFoundError):
        data = Path(_index_path(log)).read_bytes()
        return list(_ENTRY.iter_unpack(data[: len(data) // _ENTRY.size * _ENTRY.size]))
    return []


def _index_path(log: Path) -> str:
    return f"{log}.marks"
