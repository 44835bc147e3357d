"""The files that a sandbox has written, as a stream from which the server makes an image's layer.

The root is an overlay, and its upper half cannot be opened. But `stat` tells the halves apart. A file in the upper has
that half's device. A folder is copied there when anything below it changes, and then has the size that gVisor gives a
folder in memory. So the walk enters few of the image's folders, and a folder that is taken for one costs only time.

Each name in a folder that is entered is a line of JSON, depth first and in the order of the names' bytes:

    [depth, name]                                                      it is as it was
    [depth, name, mode, uid, gid, mtime_ns, size, inode, target, sent]  `size` bytes follow if `sent`

`inode` is 0 unless the file has several names, and only the first is `sent`. Names are bytes as Latin-1. The stream
ends with `[]`. What has been deleted is known by its absence.
"""

from __future__ import annotations

import json
import os
import signal
import stat
from collections.abc import Iterator
from contextlib import suppress

from .files import opened
from .wire import BLOCK_BYTES, Request, RequestError, shown

_DIRENT_BYTES = 20
_BERTHS_OWN = (b"/run/berth-guest", b"/run/sudo")

_stamps: dict[bytes, tuple[int, ...]] = {}
"""Of the files that the last step's stream had."""


def send(request: Request) -> None:
    """`volumes` are the mounts to send too. For a `step`, other processes are killed, and no file is sent twice."""
    is_step, volumes = request.flag("step"), request.text("volumes").split(b"\0")
    if is_step:
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
    walk = _Walk({os.path.realpath(each) for each in volumes if each}, _stamps if is_step else None)
    request.begin()
    pending = bytearray()
    try:
        for item in walk.items():
            pending += item if isinstance(item, bytes) else json.dumps(item).encode() + b"\n"
            if len(pending) >= BLOCK_BYTES:
                request.write(bytes(pending))
                pending.clear()
        pending += b"[]\n"
    except OSError as error:  # A response that was only cut short would not say why.
        pending += json.dumps([f"{shown(error.filename or b'/')}: {error.strerror}"]).encode() + b"\n"
    request.write(bytes(pending), last=True)
    if is_step:
        _stamps.clear()
        _stamps.update(walk.stamps)


class _Walk:
    def __init__(self, volumes: set[bytes], earlier: dict[bytes, tuple[int, ...]] | None) -> None:
        self._volumes, self._earlier = volumes, earlier
        self._root_device = os.lstat("/").st_dev
        self._upper_device = self._find_upper()
        self._inodes: dict[tuple[int, int], int] = {}
        self.stamps: dict[bytes, tuple[int, ...]] = {}

    def items(self) -> Iterator[bytes | list[object]]:
        yield _record(0, b"", os.lstat("/"))
        levels = [(b"", iter(sorted(os.listdir(b"/"))), False)]
        while levels:
            folder, names, in_volume = levels[-1]
            if (name := next(names, None)) is None:
                levels.pop()
                continue
            path, depth = folder + b"/" + name, len(levels)
            with suppress(FileNotFoundError):
                status = os.lstat(path)
                if stat.S_ISDIR(status.st_mode) and self._enters(path, status, in_volume):
                    listing = sorted(os.listdir(path))
                    yield _record(depth, name, status)
                    levels.append((path, iter(listing), status.st_dev != self._root_device))
                elif self._is_new(path, status, in_volume):
                    yield from self._file(path, depth, name, status)
                else:
                    yield [depth, name.decode("latin-1")]

    def _enters(self, path: bytes, status: os.stat_result, in_volume: bool) -> bool:
        if path in self._volumes or any(each.startswith(path + b"/") for each in self._volumes):
            return True
        if status.st_dev != self._root_device:
            return in_volume and status.st_dev == os.lstat(os.path.dirname(path)).st_dev
        return _is_in_memory(status) and path not in _BERTHS_OWN

    def _is_new(self, path: bytes, status: os.stat_result, in_volume: bool) -> bool:
        """Sockets and devices never are."""
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFLNK, stat.S_IFIFO):
            return False
        if in_volume or status.st_dev != self._upper_device:
            return in_volume
        if self._earlier is None:
            return True
        stamp = self.stamps[path] = (status.st_ino, status.st_ctime_ns, status.st_size, _checksum(path, status))
        return self._earlier.get(path) != stamp

    def _file(self, path: bytes, depth: int, name: bytes, status: os.stat_result) -> Iterator[bytes | list[object]]:
        if not stat.S_ISREG(status.st_mode):
            yield _record(depth, name, status, target=os.readlink(path) if stat.S_ISLNK(status.st_mode) else b"")
            return
        identity, left = (status.st_dev, status.st_ino), status.st_size
        if identity in self._inodes:
            yield _record(depth, name, status, left, self._inodes[identity])
            return
        with opened(path, os.O_NOFOLLOW) as descriptor:
            if status.st_nlink > 1:
                self._inodes[identity] = status.st_dev << 40 | status.st_ino
            yield _record(depth, name, status, left, self._inodes.get(identity, 0), sent=True)
            shrank = False
            while left:
                shrank = shrank or not (data := os.read(descriptor, min(left, BLOCK_BYTES)))
                data = bytes(min(left, BLOCK_BYTES)) if shrank else data
                left -= len(data)
                yield data
        if shrank:
            raise OSError(0, "it shrank while it was being read", path)

    def _find_upper(self) -> int:
        """By writing a file. That also shows whether this gVisor's folders can be told apart."""
        for folder in (b"/tmp", b"/var/tmp", b"/"):
            probe = os.path.join(folder, b".berth-probe-" + os.urandom(8).hex().encode())
            with suppress(OSError):
                if os.stat(folder).st_dev == self._root_device:
                    os.mkfifo(probe)
                    device = os.lstat(probe).st_dev
                    os.unlink(probe)
                    if device != self._root_device and _is_in_memory(os.stat(folder)):
                        return device
        raise RequestError("Failed", "Its own files cannot be told from its image's. It must be able to write in /tmp.")


def _is_in_memory(folder: os.stat_result) -> bool:
    return folder.st_blocks == 0 and folder.st_size % _DIRENT_BYTES == 0


def _checksum(path: bytes, status: os.stat_result) -> int:
    """A write through `mmap` changes none of a file's times."""
    checksum = 0
    if status.st_size and stat.S_ISREG(status.st_mode):
        with opened(path, os.O_NOFOLLOW) as descriptor:
            while data := os.read(descriptor, BLOCK_BYTES):
                checksum = hash((checksum, data))
    return checksum


def _record(
    depth: int,
    name: bytes,
    status: os.stat_result,
    size: int = 0,
    inode: int = 0,
    target: bytes = b"",
    sent: bool = False,
) -> list[object]:
    owner, times = (status.st_uid, status.st_gid), status.st_mtime_ns
    return [depth, name.decode("latin-1"), status.st_mode, *owner, times, size, inode, target.decode("latin-1"), sent]
