"""Noticing that a file has been read, which its access time does not show through a read-only mount."""

import ctypes
import os
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_IN_ACCESS, _IN_Q_OVERFLOW, _IN_ONESHOT = 0x1, 0x4000, 0x8000_0000
_EVENT = struct.Struct("iI8x")
"""Its watch and its mask. An event about a watched file carries no name."""

_libc = ctypes.CDLL(None, use_errno=True)

Watch = frozenset[int]


class ReadWatcher:
    """One inotify instance serves all watches: a user has few, and closing one blocks for milliseconds."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._unread: set[int] = set()

    def watch(self, files: Iterable[Path]) -> Watch:
        if self._descriptor is None:
            self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        mask = ctypes.c_uint32(_IN_ACCESS | _IN_ONESHOT)
        watch = frozenset(_checked(_libc.inotify_add_watch(self._descriptor, bytes(file), mask)) for file in files)
        self._unread |= watch
        return watch

    def was_read(self, watch: Watch) -> bool:
        """Whether any of its files has been read or deleted since, or may have been."""
        with suppress(BlockingIOError):
            while self._descriptor is not None:
                for number, mask in _EVENT.iter_unpack(os.read(self._descriptor, _EVENT.size * 256)):
                    self._unread -= set(self._unread) if mask & _IN_Q_OVERFLOW else {number}
        return not watch <= self._unread

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor, self._unread = None, set()


def _checked(result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return result
