"""Reading, writing, listing and removing files. Paths are bytes, and absolute by the time that they get here."""

from __future__ import annotations

import heapq
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .wire import BLOCK_BYTES, Request, RequestError, shown, write_all

DEFAULT_PAGE = 1000
MAX_PAGE = 10_000
MAX_BYTES = 2**62

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def read(request: Request, path: bytes) -> None:
    _send(request, path, 0, MAX_BYTES)


def read_range(request: Request, path: bytes) -> None:
    _send(request, path, request.number("offset", 0, MAX_BYTES), request.number("length", 0, MAX_BYTES))


def _send(request: Request, path: bytes, offset: int, length: int) -> None:
    _require_file(path, os.stat(path))
    with opened(path) as descriptor:
        if offset:
            os.lseek(descriptor, offset, os.SEEK_SET)
        request.begin()
        while data := os.read(descriptor, min(length, BLOCK_BYTES)):
            request.write(data)
            length -= len(data)
    request.write(b"", last=True)


@contextmanager
def opened(path: bytes, flags: int = 0) -> Iterator[int]:
    """It never waits, even if a named pipe has just taken the file's place."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write(request: Request, path: bytes) -> None:
    if path.endswith(b"/"):
        raise RequestError("Invalid", f"{shown(path)} names a folder. Add the file's name.")
    mode, path, old = _mode(request.text("mode")), os.path.realpath(path), None
    with suppress(FileNotFoundError):
        _require_file(path, old := os.stat(path))
    with _parents_of(path), replacing(path) as descriptor:
        while data := request.read():
            write_all(descriptor, data)
        if old:
            with suppress(OSError):
                os.fchown(descriptor, old.st_uid, old.st_gid)
        os.fchmod(descriptor, mode if mode is not None else old.st_mode & 0o777 if old else 0o644)
    request.answer({})


@contextmanager
def replacing(path: bytes) -> Iterator[int]:
    """A new file, which takes the place of whatever is at `path` only if all goes well."""
    draft = os.path.join(os.path.dirname(path), b".berth-" + os.urandom(8).hex().encode())
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        try:
            yield descriptor
        finally:
            os.close(descriptor)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def unlink_if_present(path: bytes | str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


@contextmanager
def _parents_of(path: bytes) -> Iterator[None]:
    missing = []
    while not os.path.lexists(path := os.path.dirname(path)):
        missing.append(path)
    try:
        for folder in reversed(missing):
            with suppress(FileExistsError):
                os.mkdir(folder)
        yield
    except BaseException:
        for folder in missing:
            with suppress(OSError):
                os.rmdir(folder)
        raise


def _mode(text: bytes) -> int | None:
    if not text:
        return None
    with suppress(ValueError):
        if 0 <= (mode := int(text, 8)) <= 0o7777:
            return mode
    raise RequestError("Invalid", "`mode` must be octal, such as 644.")


def _require_file(path: bytes, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a device, a pipe or a socket"
        raise RequestError("Conflict", f"{shown(path)} is {what}, not a file.")


def remove(request: Request, path: bytes) -> None:
    recursive, path = request.flag("recursive"), path.rstrip(b"/")
    if os.path.basename(path) in (b"", b".", b".."):
        raise RequestError(
            "Invalid", f"{shown(request.text('path'))} cannot be removed. Give a path that ends in a name."
        )
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        import shutil

        shutil.rmtree(path)
    else:
        os.rmdir(path)
    request.answer({})


def list_folder(request: Request, path: bytes) -> None:
    after, limit = request.text("after"), request.number("limit", 1, MAX_PAGE, default=DEFAULT_PAGE)
    with os.scandir(path) as entries:
        names = heapq.nsmallest(limit + 1, (entry.name for entry in entries if entry.name > after))
    items = []
    for name in names[:limit]:
        with suppress(FileNotFoundError):
            items.append(_describe(os.path.join(path, name), name))
    request.answer({"items": items, "continue": os.fsdecode(names[limit - 1]) if names[limit:] else None})


def _describe(path: bytes, name: bytes) -> dict[str, object]:
    status = os.lstat(path)
    return {
        "name": os.fsdecode(name),
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
        "target": os.fsdecode(os.readlink(path)) if stat.S_ISLNK(status.st_mode) else None,
    }
