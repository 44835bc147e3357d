"""Loop devices, which show a file as a block device. Each is freed by the kernel as soon as nothing uses it."""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONTROL = Path("/dev/loop-control")
MAJOR = 7
BLOCK_BYTES = 4096

_GET_STATUS, _SET_CAPACITY, _CONFIGURE, _GET_FREE = 0x4C05, 0x4C07, 0x4C0A, 0x4C82
_AUTOCLEAR, _DIRECT_IO = 4, 16
_CONFIG = struct.Struct("II52xI240x")
"""Of `loop_config`: the file, the block size and the flags."""
_STATUS = struct.Struct("QQ216x")
"""Of `loop_info64`: the file's device and inode."""
_MAX_RACES = 100


@contextmanager
def attached(file: int) -> Iterator[Path]:
    """A new device, which keeps this open file and so its lock. Direct I/O keeps a page from being cached twice."""
    for _ in range(_MAX_RACES):
        with _opened(CONTROL) as control:
            device = _node(f"loop{fcntl.ioctl(control, _GET_FREE)}")
        with _opened(device, os.O_RDWR) as descriptor:
            try:
                fcntl.ioctl(descriptor, _CONFIGURE, _CONFIG.pack(file, BLOCK_BYTES, _AUTOCLEAR | _DIRECT_IO))
            except OSError as error:
                if error.errno == errno.EBUSY:  # Somebody else was told of the same free device.
                    continue
                raise
            yield device
            return
    raise OSError(errno.EBUSY, "No loop device stays free")


@contextmanager
def existing(file: Path) -> Iterator[Path | None]:
    """The device that shows a file, if one does. It is not freed meanwhile."""
    status, ending = file.stat(), f"/{file.parent.name}/{file.name}"  # The rest depends on the mount namespace.
    for name in (name for name, path in backing_files().items() if path.endswith(ending)):
        with _opened(device := _node(name)) as descriptor:
            try:
                shown = _STATUS.unpack(fcntl.ioctl(descriptor, _GET_STATUS, bytes(_STATUS.size)))
            except OSError:  # It has just been freed.
                continue
            if shown[1] == status.st_ino:
                yield device
                return
    yield None


def backing_files() -> dict[str, str]:
    """The path of each device's file, by the device's name. One that was deleted ends in " (deleted)"."""
    found = {}
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            found[path.parts[3]] = os.fsdecode(path.read_bytes()).removesuffix("\n")
    return found


def follow_size(device: Path) -> None:
    with _opened(device) as descriptor:
        fcntl.ioctl(descriptor, _SET_CAPACITY)


def _node(name: str) -> Path:
    """A container's /dev has only the devices that there were when it started."""
    if not (node := Path("/dev", name)).exists():
        major, minor = map(int, Path("/sys/block", name, "dev").read_text().split(":"))
        with suppress(FileExistsError):
            os.mknod(node, stat.S_IFBLK | 0o600, os.makedev(major, minor))
    return node


@contextmanager
def _opened(path: Path, mode: int = os.O_RDONLY) -> Iterator[int]:
    """Some kernels refuse to open a mounted device for writing."""
    descriptor = os.open(path, mode)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
