"""What is at a path, and what is in a folder."""

from __future__ import annotations

import errno
import heapq
import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from .accounts import Names
from .wire import Request

DEFAULT_PAGE = 1000
MAX_PAGE = 10_000
MAX_DEPTH = 256
ATTRIBUTE_PREFIX = "user."

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def describe(path: bytes, names: Names, *, attributes: bool) -> dict[str, object]:
    status = os.lstat(path)
    path, is_link = tidied(path), stat.S_ISLNK(status.st_mode)
    entry: dict[str, object] = {
        "name": os.fsdecode(os.path.basename(path) or b"/"),
        "path": os.fsdecode(path),
        "type": _type(status),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified": status.st_mtime,
        "target": os.fsdecode(os.readlink(path)) if is_link else None,
        **names.of(status),
    }
    if is_link:
        with suppress(OSError):
            entry["resolved"] = {"type": _type(os.stat(path)), "path": os.fsdecode(os.path.realpath(path))}
    if attributes:
        entry["attributes"] = _attributes(path)
    return entry


def tidied(path: bytes) -> bytes:
    """The same place without `.` and `..`. What is above a link is what is above its target."""
    above, dots, rest = path.rpartition(b"/../") if not path.endswith(b"/..") else (path[:-3], b"/..", b"")
    return b"/" + os.path.normpath(os.path.realpath(above + dots) + b"/" + rest if dots else path).lstrip(b"/")


def _type(status: os.stat_result) -> str:
    return _TYPES.get(stat.S_IFMT(status.st_mode), "other")


def _attributes(path: bytes) -> dict[str, str]:
    """None are found where the file system keeps none, or the user may not read them."""
    try:
        names = [name for name in os.listxattr(path) if name.startswith(ATTRIBUTE_PREFIX)]
        return {name[len(ATTRIBUTE_PREFIX) :]: os.fsdecode(os.getxattr(path, name)) for name in names}
    except OSError as error:
        if error.errno not in (errno.ENOTSUP, errno.ENODATA, errno.EACCES, errno.ENOENT, errno.ELOOP, errno.ENOTDIR):
            raise
        return {}


def send_one(request: Request, path: bytes) -> None:
    request.answer(describe(path, Names(), attributes=True))


def list_folder(request: Request, path: bytes) -> None:
    limit = request.number("limit", 1, MAX_PAGE, default=DEFAULT_PAGE)
    depth, attributes = request.number("depth", 1, MAX_DEPTH, default=1), request.flag("attributes")
    after = request.text("after").split(b"/") if depth > 1 else [request.text("after")]
    found, names, items = list(islice(_walk(path, depth, after, limit + 1), limit + 1)), Names(), []
    for name in found[:limit]:
        with suppress(FileNotFoundError):
            entry = describe(os.path.join(path, name), names, attributes=attributes)
            items.append({**entry, "name": os.fsdecode(name)})
    request.answer({"items": items, "continue": os.fsdecode(found[limit - 1]) if found[limit:] else None})


def _walk(folder: bytes, depth: int, after: list[bytes], most: int) -> Iterator[bytes]:
    """Relative paths in order, each folder before what it holds, and no link followed. `after` is one, in parts."""
    first = after[0] if after else b""
    with os.scandir(folder) as entries:
        later = heapq.nsmallest(most + 1, (each for each in entries if each.name >= first), key=lambda each: each.name)
    for entry in later:
        if entry.name != first:
            yield entry.name
        if depth > 1 and entry.is_dir(follow_symlinks=False):
            with suppress(FileNotFoundError, NotADirectoryError):
                for below in _walk(entry.path, depth - 1, after[1:] if entry.name == first else [], most):
                    yield entry.name + b"/" + below
