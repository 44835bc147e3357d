"""Walks a real tree in the order of an index, at any depth, while others may be changing it."""

import errno
import os
import stat
from collections.abc import Container, Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from berth.snapshots.trees.index import SEGMENT_BYTES, Entry

MAX_OPEN_FOLDERS = 64
FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_REPLACED = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENXIO, errno.EINVAL, errno.ENODATA})
"""What a call on a name gives once the name has gone, or has come to stand for another sort of thing."""


class Restless(OSError):
    """The tree would not hold still."""


class Descent(AbstractContextManager["Descent"]):
    """The folders from the top of a tree down to the present one. Deep ones are closed, and found again as `..`."""

    def __init__(self) -> None:
        self._open: list[int] = []
        self._closed: list[os.stat_result] = []

    def __exit__(self, *_: object) -> None:
        while self._open:
            os.close(self._open.pop())

    @property
    def folder(self) -> int:
        return self._open[-1]

    def enter(self, folder: int) -> None:
        self._open.append(folder)
        if len(self._open) > MAX_OPEN_FOLDERS:
            self._closed.append(os.fstat(self._open[-2]))
            os.close(self._open.pop(-2))

    def leave(self) -> int:
        """Returns the folder that was left, for the caller to close."""
        if self._closed:
            self._open.insert(-1, parent := os.open("..", FOLDER_FLAGS, dir_fd=self.folder))
            if not os.path.samestat(os.fstat(parent), self._closed.pop()):
                raise Restless("a folder was moved while it was being read")
        return self._open.pop()


class Found(NamedTuple):
    """It can be used until the walk goes on."""

    depth: int
    name: bytes
    status: os.stat_result
    folder: int
    """The descriptor of the folder that it is in, or its own if it is a folder."""


def walk(parent: int, name: bytes = b".", pruned: Container[int] = ()) -> Generator[Found, None, None]:
    """One name and all below it. Left out are devices, what is mounted there, and what vanishes meanwhile.

    It does not go into a folder whose inode is among `pruned` once that folder has been yielded.
    """
    levels, device = [iter([name])], os.fstat(parent).st_dev
    with Descent() as descent:
        descent.enter(os.dup(parent))
        while levels:
            folder, depth = descent.folder, len(levels) - 1
            for each in levels[-1]:
                try:
                    status = os.stat(each, dir_fd=folder, follow_symlinks=False)
                    inner = os.open(each, FOLDER_FLAGS, dir_fd=folder) if stat.S_ISDIR(status.st_mode) else None
                except OSError as error:
                    if error.errno in _REPLACED:
                        continue
                    raise
                if inner is not None:
                    descent.enter(inner)
                    # Its status comes before its names, so that a change to those shows in a later status.
                    yield Found(depth, each, status := os.fstat(inner), inner)
                    is_entered = status.st_dev == device and status.st_ino not in pruned
                    levels.append(iter(names_in(inner) if is_entered else ()))
                    break
                if not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
                    yield Found(depth, each, status, folder)
            else:
                levels.pop()
                os.close(descent.leave())


def names_in(folder: int) -> list[bytes]:
    return sorted(map(os.fsencode, os.listdir(folder)))


@contextmanager
def examined(found: Found) -> Iterator[tuple[Entry, int | None] | None]:
    """Its entry, and its descriptor if it is a file. None if its name has gone, or is another's by now."""
    file, entry = None, entry_of(found)
    try:
        try:
            if entry.is_file:
                file = os.open(found.name, _FILE_FLAGS, dir_fd=found.folder)
                same = os.path.samestat(status := os.fstat(file), found.status) and stat.S_ISREG(status.st_mode)
                entry.xattrs = _xattrs(file) if same else ()
            else:
                same = True
                entry.xattrs = _xattrs(found.folder) if entry.is_folder else ()
                entry.target = os.readlink(found.name, dir_fd=found.folder) if stat.S_ISLNK(entry.mode) else b""
        except OSError as error:
            if error.errno not in _REPLACED:
                raise
            same = False
        # A folder stays, or what is in it would seem to be in another.
        yield (entry, file) if same or entry.is_folder else None
    finally:
        if file is not None:
            os.close(file)


def entry_of(found: Found) -> Entry:
    """As far as its status tells."""
    depth, name, status, _ = found
    mode = status.st_mode
    size_bytes, linked = status.st_size if stat.S_ISREG(mode) else 0, status.st_nlink > 1 and not stat.S_ISDIR(mode)
    owner, stamp = (status.st_uid, status.st_gid), (status.st_ino, status.st_ctime_ns)
    return Entry(depth, name if depth else b"", mode, *owner, status.st_mtime_ns, size_bytes, *stamp, linked)


def segments_of(file: int, size_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Each with its number. Those that are all hole are not read."""
    return ((number, read_segment(file, number, size_bytes)) for number in segment_numbers(file, size_bytes))


def segment_numbers(file: int, size_bytes: int) -> Iterator[int]:
    position = 0
    while position < size_bytes:
        try:
            number = os.lseek(file, position, os.SEEK_DATA) // SEGMENT_BYTES
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        yield number
        position = (number + 1) * SEGMENT_BYTES


def read_segment(file: int, number: int, size_bytes: int) -> bytes:
    start = number * SEGMENT_BYTES
    return os.pread(file, max(0, min(SEGMENT_BYTES, size_bytes - start)), start)


def _xattrs(descriptor: int) -> tuple[tuple[bytes, bytes], ...]:
    return tuple((os.fsencode(name), os.getxattr(descriptor, name)) for name in sorted(os.listxattr(descriptor)))
