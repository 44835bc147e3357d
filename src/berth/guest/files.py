"""Reading, writing, moving and removing files. Paths are bytes, and absolute by the time that they get here."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .accounts import Names
from .entries import ATTRIBUTE_PREFIX, describe, tidied
from .wire import BLOCK_BYTES, Request, RequestError, shown, write_all

MAX_BYTES = 2**62
MAX_ATTRIBUTE_BYTES = 4096
DRAFT = re.compile(rb"\.berth-[0-9a-f]{16}(\.over)?")
"""The name of a file that is being written. Its end says whether it is to replace another."""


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
    mode, attributes = _mode(request.text("mode")), _attributes(request.text("attributes"))
    written, path, old = tidied(path), os.path.realpath(path), None
    with suppress(FileNotFoundError):
        _require_file(path, old := os.stat(path))
    with _parents_of(path), replacing(path) as descriptor:
        _set_attributes(descriptor, attributes)
        while data := request.read():
            write_all(descriptor, data)
        if old and not request.text("user"):
            with suppress(OSError):
                os.fchown(descriptor, old.st_uid, old.st_gid)
        os.fchmod(descriptor, mode if mode is not None else old.st_mode & 0o777 if old else 0o644)
    request.answer({"path": os.fsdecode(written)})


@contextmanager
def replacing(path: bytes) -> Iterator[int]:
    """A new file, which takes the place of whatever is at `path` only if all goes well."""
    draft = _draft_of(path)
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


def _draft_of(path: bytes) -> bytes:
    name = b".berth-" + os.urandom(8).hex().encode() + (b".over" if os.path.lexists(path) else b"")
    return os.path.join(os.path.dirname(path), name)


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


def _attributes(text: bytes) -> dict[str, bytes]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        given = {ATTRIBUTE_PREFIX + name: os.fsencode(value) for name, value in json.loads(text or b"{}").items()}
        if sum(len(name) + len(value) for name, value in given.items()) <= MAX_ATTRIBUTE_BYTES:
            return given
    raise RequestError("Invalid", f"`attributes` must be a JSON object of texts, {MAX_ATTRIBUTE_BYTES} bytes in all.")


def _set_attributes(descriptor: int, attributes: dict[str, bytes]) -> None:
    try:
        for name, value in attributes.items():
            os.setxattr(descriptor, name, value)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        mend = "A volume has them on a current gVisor, which `berth setup` installs"
        raise RequestError("Invalid", f"This folder keeps no extended attributes. {mend}.", reason="ENOTSUP") from None


def _require_file(path: bytes, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        is_folder = stat.S_ISDIR(status.st_mode)
        what, reason = ("a folder", "EISDIR") if is_folder else ("a device, a pipe or a socket", "EINVAL")
        raise RequestError("Conflict", f"{shown(path)} is {what}, not a file.", reason=reason)


def remove(request: Request, path: bytes) -> None:
    recursive, path = request.flag("recursive"), path.rstrip(b"/")
    if os.path.basename(path) in (b"", b".", b".."):
        raise RequestError(
            "Invalid", f"{shown(request.text('path'))} cannot be removed. Give a path that ends in a name."
        )
    if recursive or not stat.S_ISDIR(os.lstat(path).st_mode):
        _remove_tree(path)
    else:
        os.rmdir(path)
    request.answer({})


def _remove_tree(path: bytes) -> None:
    if stat.S_ISDIR(os.lstat(path).st_mode):
        import shutil

        shutil.rmtree(path)
    else:
        os.unlink(path)


def make_folder(request: Request, path: bytes) -> None:
    existed = os.path.isdir(path)
    os.makedirs(path, exist_ok=True)
    request.answer({"created": not existed, "entry": describe(path, Names(), attributes=True)})


def move(request: Request, path: bytes, destination: bytes) -> None:
    path, destination = path.rstrip(b"/") or b"/", destination.rstrip(b"/") or b"/"
    os.lstat(path)
    with _parents_of(destination):
        try:
            os.rename(path, destination)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _move_by_copy(path, destination)
    request.answer(describe(destination, Names(), attributes=True))


def _move_by_copy(path: bytes, destination: bytes) -> None:
    """The source goes only once its whole copy is in place."""
    if (os.path.realpath(os.path.dirname(destination)) + b"/").startswith(os.path.realpath(path) + b"/"):
        raise RequestError("Invalid", f"{shown(path)} cannot be moved into itself.")
    draft = _draft_of(destination)
    try:
        _copy(path, draft)
        os.rename(draft, destination)
    except BaseException:
        with suppress(OSError):
            _remove_tree(draft)
        raise
    _remove_tree(path)


def _copy(path: bytes, copy: bytes) -> None:
    import shutil

    if stat.S_ISDIR((status := os.lstat(path)).st_mode):
        os.mkdir(copy, 0o700)
        for name in os.listdir(path):
            _copy(os.path.join(path, name), os.path.join(copy, name))
    elif stat.S_ISLNK(status.st_mode):
        os.symlink(os.readlink(path), copy)
    else:
        _require_file(path, status)
        shutil.copyfile(path, copy)
    with suppress(PermissionError):
        os.lchown(copy, status.st_uid, status.st_gid)
    shutil.copystat(path, copy, follow_symlinks=False)
