"""Tasks' logs: reading them, and keeping them within their cap.

A task appends straight to its file, so a log costs no process and does not depend on the agent being alive.
The cap frees the oldest part by punching a hole. Unlike renaming or truncating, that needs nothing of the writer,
loses no line that is being written, and leaves readers' offsets valid.
Nothing holds a writer back, so a log takes up to its cap, plus what was written since the last call of `cap`.
"""

import ctypes
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from berth.agent.storage import log_index
from berth.model.link.calls import MAX_LOG_CHUNK_BYTES, LogChunk, Tail
from berth.system.clock import epoch_now

MAX_LOG_BYTES = 10 * 2**20
LAST_OUTPUT_BYTES = 1000

_BLOCK_BYTES = 64 * 1024
_PUNCH_HOLE_KEEP_SIZE = 0x02 | 0x01

_fallocate = ctypes.CDLL(None).fallocate
_fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def read(path: Path, offset: int) -> LogChunk:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        first, size = _extent(file)
        start = offset if first <= offset <= size else _first_line(file, first)
        data = os.pread(file.fileno(), MAX_LOG_CHUNK_BYTES, start)
        return LogChunk(data, start + len(data), after_gap=start != offset)
    return LogChunk(b"", offset)


def find_tail(path: Path, lines: int | None, within_s: float | None = None) -> Tail:
    with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
        older = 0 if within_s is None else log_index.size_before(path, epoch_now() - within_s)
        first, size = _extent(file)
        all_wanted = 0  # Before any gap, so that the reader learns of it.
        if first < older < size or older == size:
            all_wanted = first = size if older == size else _line_start(file, older, first)
        if lines == 0:
            return Tail(size, 0)
        if lines is None or first == size:
            return Tail(all_wanted, 0)
        # The last byte ends a line whatever it is, so the search for line ends leaves it out.
        end, found = size - 1, 0
        while end > first:
            start = max(first, end - _BLOCK_BYTES)
            block = os.pread(file.fileno(), end - start, start)
            at = len(block)
            while (at := block.rfind(b"\n", 0, at)) >= 0:
                if (found := found + 1) == lines:
                    return Tail(start + at + 1, found)
            end = start
        return Tail(all_wanted, found + 1)
    return Tail(0, 0)


def last_output(path: Path) -> str:
    """The end of a log, for a message."""
    with suppress(OSError), path.open("rb", buffering=0) as file:
        first, size = _extent(file)
        file.seek(max(_first_line(file, first), size - LAST_OUTPUT_BYTES))
        return "\n".join(file.read(LAST_OUTPUT_BYTES).decode(errors="replace").strip().splitlines()[-10:])
    return ""


def cap(path: Path, limit_bytes: int = MAX_LOG_BYTES) -> None:
    """Free what is over the limit, and note how far the log has come. What fails is left to the next call."""
    with suppress(OSError):
        status = path.stat()
        with suppress(OSError):  # A full disk is when the rest matters most.
            log_index.note(path, status.st_size, epoch_now())
        excess = (status.st_size - limit_bytes) // _BLOCK_BYTES * _BLOCK_BYTES
        if excess <= 0 or status.st_blocks * 512 <= limit_bytes + _BLOCK_BYTES:
            return
        _free(path, excess)


def trim(path: Path, keep_bytes: int) -> None:
    """Free all but the latest so many bytes, and the block that those begin in. Its time stays as it was."""
    with suppress(OSError):
        status = path.stat()
        if excess := max(status.st_size - keep_bytes, 0) // status.st_blksize * status.st_blksize:
            _free(path, excess)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def empty(path: Path) -> None:
    """Of a log that nothing writes to. It keeps its length, by which a reader knows that there was more."""
    with suppress(OSError):
        status = path.stat()
        _free(path, status.st_size + -status.st_size % status.st_blksize)


def _free(path: Path, oldest_bytes: int) -> None:
    with path.open("r+b") as file:
        if _fallocate(file.fileno(), _PUNCH_HOLE_KEEP_SIZE, 0, oldest_bytes) != 0:
            file.truncate(0)  # This filesystem has no holes, and the cap matters more than the history.
            log_index.remove(path)


def remove(path: Path) -> None:
    log_index.remove(path)  # First, since only logs are ever looked for.
    path.unlink(missing_ok=True)


def _first_line(file: BinaryIO, first: int) -> int:
    """Where the first whole line begins. A hole ends at a block, and so in a line, or in an emptied log's zeros."""
    block = os.pread(file.fileno(), _BLOCK_BYTES, first) if first else b""
    return first + (len(block) - len(block.lstrip(b"\0")) or block.find(b"\n") + 1)


def _line_start(file: BinaryIO, offset: int, first: int) -> int:
    start = max(first, offset - _BLOCK_BYTES)
    return start + os.pread(file.fileno(), offset - start, start).rfind(b"\n") + 1


def _extent(file: BinaryIO) -> tuple[int, int]:
    """Where what is kept begins and ends."""
    size = os.fstat(file.fileno()).st_size
    try:
        return os.lseek(file.fileno(), 0, os.SEEK_DATA), size
    except OSError:
        return size, size
