"""Mounting and unmounting by system call, which costs a tenth of what running `mount` does. All of it may block."""

import ctypes
import errno
import os
from collections.abc import Container, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

_READ_ONLY, _NO_SUID, _NO_DEVICES, _REMOUNT, _NO_ATIME, _BIND, _PRIVATE = 1, 2, 4, 32, 1 << 10, 1 << 12, 1 << 18
_FOR_TASKS = _NO_SUID | _NO_DEVICES | _NO_ATIME
_MOVE, _DETACH, _NO_FOLLOW = 1 << 13, 2, 8
_OPEN_TREE, _MOVE_MOUNT = 428, 429
_CLONE_TREE, _BY_DESCRIPTOR, _FROM_DESCRIPTOR, _CWD = 1, 0x1000, 4, -100
_OWN_FOLDERS, _MOUNT_NAMESPACE = 0x200, 0x20000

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


def bind_for(pid: int, folders: Mapping[Path, int], read_only: Container[Path], staging: Path) -> None:
    """Mount open folders at these paths in another process's namespace, which need not be able to see them.

    Each gets its flags at `staging` first, since a later change would not reach the copies that propagation makes.
    """

    def attach() -> None:
        _check(_libc.unshare(_OWN_FOLDERS), None)
        _check(_libc.setns(namespace, _MOUNT_NAMESPACE), None)
        for target, tree in trees.items():
            _check(_libc.syscall(_MOVE_MOUNT, tree, b"", _CWD, bytes(staging), _FROM_DESCRIPTOR), staging)
            for flags in (_PRIVATE, *([_REMOUNT | _BIND | _READ_ONLY | _FOR_TASKS] if target in read_only else [])):
                _check(_libc.mount(None, bytes(staging), None, flags, None), staging)
            _check(_libc.mount(bytes(staging), bytes(target), None, _MOVE, None), target)

    with ExitStack() as stack:
        trees = {}
        for target, folder in folders.items():
            trees[target] = tree = _libc.syscall(_OPEN_TREE, folder, b"", _CLONE_TREE | _BY_DESCRIPTOR | os.O_CLOEXEC)
            _check(min(tree, 0), target)
            stack.callback(os.close, tree)
        stack.callback(os.close, namespace := os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY))
        with ThreadPoolExecutor(1, "mount") as thread:  # It stays in that namespace, and so is not used again.
            thread.submit(attach).result()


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
