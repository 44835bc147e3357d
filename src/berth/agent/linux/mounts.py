"""Mounting and unmounting by system call, which costs a tenth of what running `mount` does. All of it may block."""

import ctypes
import errno
import os
from pathlib import Path

_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _NO_ATIME, _BIND, _PRIVATE = 1, 2, 4, 32, 1 << 10, 1 << 12, 1 << 18
_FOR_TASKS = _NO_SUID | _NO_DEVICES | _NO_ATIME
_DETACH, _NO_FOLLOW = 2, 8

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mount.argtypes = (ctypes.c_char_p, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_char_p)
_libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


def mount(device: Path, target: Path, kind: str, options: str) -> None:
    """For files that tasks write: no device and no set-user-id bit among them has any effect."""
    _check(_libc.mount(bytes(device), bytes(target), kind.encode(), _FOR_TASKS, options.encode()), target)


def bind(source: Path, target: Path, *, read_only: bool) -> None:
    """What is later mounted below `target` does not appear below `source`, even under systemd."""
    for flags in (_BIND, _PRIVATE, *([_REMOUNT | _BIND | _READ_ONLY | _FOR_TASKS] if read_only else [])):
        _check(_libc.mount(bytes(source), bytes(target), None, flags, None), target)


def detach(target: Path) -> None:
    """Unmount whatever is there, if anything. A file system ends when the last of its open files is closed."""
    while _libc.umount2(bytes(target), _DETACH | _NO_FOLLOW) == 0:
        pass
    if ctypes.get_errno() not in (errno.EINVAL, errno.ENOENT):
        _check(-1, target)


def mount_points(below: Path) -> list[Path]:
    """In the order in which they were mounted. `below` must have no link in it."""
    fields = (line.split(b" ")[4] for line in Path("/proc/self/mountinfo").read_bytes().split(b"\n") if line)
    prefix = bytes(below) + b"/"
    paths = (field.decode("unicode_escape").encode("latin-1") for field in fields)
    return [Path(os.fsdecode(path)) for path in paths if path.startswith(prefix)]


def sync_file_system(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check(_libc.syncfs(descriptor), folder)
    finally:
        os.close(descriptor)


def allocate(file: int, size_bytes: int) -> None:
    """Unlike `os.posix_fallocate`, it never falls back to writing, which would race with a loop device's writes."""
    _check(_libc.fallocate(file, 0, 0, size_bytes), None)


def _check(result: int, path: Path | None) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number), path and str(path))
