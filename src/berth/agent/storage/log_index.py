"""When the parts of a log were written: a small file beside it that says how long the log was at which times.

Tasks write no timestamps, so the agent looks once a second, and leaves a mark if the log has grown. Each mark is
true by itself, so one that is missing can only add older lines to an answer, and never loses a newer one. Those
extra lines go back a second, or 2% of the time asked for once marks have been thinned, or to when the agent stopped
if it was not running.
"""

import os
import struct
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path

MAX_MARKS = 4096
PRECISION = 0.02
"""How far apart old marks may be, as a share of their age. Ten years then need fewer than half of `MAX_MARKS`."""

Mark = tuple[float, int]
_MARK = struct.Struct("<dQ")


def note(log: Path, size: int, now: float) -> None:
    """Record that all of the log's first `size` bytes had been written by `now`."""
    if not size:
        return
    descriptor = os.open(_beside(log), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        end = os.fstat(descriptor).st_size // _MARK.size * _MARK.size
        marked = _MARK.unpack(os.pread(descriptor, _MARK.size, end - _MARK.size))[1] if end else 0
        if size == marked:
            return
        kept: list[Mark] = []
        if size < marked:  # Something has truncated the log, so the marks tell of other bytes.
            end = 0
        elif end >= MAX_MARKS * _MARK.size:
            kept, end = _thinned(_read(log), now), 0
        end += os.pwrite(descriptor, b"".join(_MARK.pack(*mark) for mark in (*kept, (now, size))), end)
        os.ftruncate(descriptor, end)
    finally:
        os.close(descriptor)


def size_before(log: Path, time: float) -> int:
    """How much of the log is sure to be older than `time`."""
    return max((size for _, size in takewhile(lambda mark: mark[0] < time, _read(log))), default=0)


def remove(log: Path) -> None:
    Path(_beside(log)).unlink(missing_ok=True)


def _thinned(marks: list[Mark], now: float) -> list[Mark]:
    kept = marks[:1]
    for mark, (next_at, _) in pairwise(marks[1:]):
        if next_at - kept[-1][0] > (now - next_at) * PRECISION:
            kept.append(mark)
    return [*kept, marks[-1]][-MAX_MARKS // 2 :]


def _read(log: Path) -> list[Mark]:
    with suppress(FileNotFoundError):
        data = Path(_beside(log)).read_bytes()
        return list(_MARK.iter_unpack(data[: len(data) // _MARK.size * _MARK.size]))
    return []


def _beside(log: Path) -> str:
    return f"{log}.marks"
