"""Moves what has been deleted from a volume, but is still in use, to the writable layer, where gVisor can save it.

Each process that has such a file open or mapped, runs it, or is in such a folder, is stopped and given a copy in its
place. Descriptors keep their numbers, flags and offsets, and those that shared an offset still do. Locks are lost.
A file that still has another name is not copied, but opened again by that name.
"""

import fcntl
import os
import shutil
import stat
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from mmap import MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE
from typing import NamedTuple

from .tracing import Call, Process

_DELETED = b" (deleted)"
_MAP_FIXED, _PIECE_BYTES = 0x10, 1 << 20
_LASTING_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_PATH

Inode = tuple[int, int]


class Region(NamedTuple):
    start: int
    size_bytes: int
    access: bytes
    offset: int
    inode: Inode


class Descriptor(NamedTuple):
    process: Process
    number: int

    @property
    def path(self) -> str:
        return f"/proc/{self.process.pid}/fd/{self.number}"

    def get(self, request: int) -> int:
        return self.process.call(Call.FCNTL, self.number, request)

    def seek(self, offset: int, whence: int = os.SEEK_CUR) -> int:
        return self.process.call(Call.LSEEK, self.number, offset, whence)


class Mover:
    def __init__(self, volumes: list[bytes], stack: ExitStack) -> None:
        self._volumes, self._stack = tuple(os.path.realpath(each) + b"/" for each in volumes), stack
        self._folder = b"/.deleted-" + os.urandom(4).hex().encode()
        self._copies: dict[Inode, bytes] = {}
        self._sizes: dict[Inode, int] = {}
        """Of the copies whose whole contents are known."""

    def move_all(self) -> None:
        processes = []
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with suppress(FileNotFoundError, ProcessLookupError):
                if self._numbers(pid) or self._regions(pid) or self._has(pid, "cwd") or self._has(pid, "exe"):
                    processes.append(Process(pid, self._stack))
        os.mkdir(self._folder, 0o700)
        self._stack.callback(shutil.rmtree, self._folder)
        holders = defaultdict(list)
        for descriptor in (Descriptor(each, number) for each in processes for number in self._numbers(each.pid)):
            holders[_inode_of(os.stat(descriptor.path))].append(descriptor)
        regions = [(each, region) for each in processes for region in self._regions(each.pid)]
        # All is copied before anything is changed, so a full layer leaves no two processes with different files.
        for inode, descriptors in holders.items():
            self._copies[inode] = self._copy_of_open(descriptors)
        mapped = [self._copy_of_mapped(process, region) for process, region in regions]
        for inode, descriptors in holders.items():
            self._reopen(descriptors, self._copies[inode])
        for (process, region), copy in zip(regions, mapped, strict=True):
            self._remap(process, region, copy)
        for process in processes:
            self._move_links(process)

    # Finding.

    def _is_deleted(self, path: bytes) -> bool:
        return path.endswith(_DELETED) and path.startswith(self._volumes) and not os.path.lexists(path)

    def _has(self, pid: int, link: str) -> bool:
        with suppress(OSError):
            return self._is_deleted(os.readlink(f"/proc/{pid}/{link}".encode()))
        return False

    def _numbers(self, pid: int) -> list[int]:
        return [int(name) for name in os.listdir(f"/proc/{pid}/fd") if self._has(pid, f"fd/{name}")]

    def _regions(self, pid: int) -> list[Region]:
        regions = []
        with open(f"/proc/{pid}/maps", "rb") as maps:
            for addresses, access, offset, device, inode, *name in (line.rstrip(b"\n").split(None, 5) for line in maps):
                if name and self._is_deleted(name[0]):
                    start, end, major, minor = (int(each, 16) for each in (*addresses.split(b"-"), *device.split(b":")))
                    identity = (os.makedev(major, minor), int(inode))
                    regions.append(Region(start, end - start, access, int(offset, 16), identity))
        return regions

    def _other_name(self, inode: Inode) -> bytes | None:
        for folder, _, names in (found for volume in self._volumes for found in os.walk(volume)):
            for path in (os.path.join(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    if _inode_of(os.lstat(path)) == inode:
                        return path
        return None

    # Copying.

    def _new_path(self) -> bytes:
        return os.path.join(self._folder, os.urandom(8).hex().encode())

    def _copy_of_open(self, descriptors: list[Descriptor]) -> bytes:
        status, copy = os.stat(descriptors[0].path), self._new_path()
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(copy)
        elif not stat.S_ISREG(status.st_mode):
            raise OSError(f"{os.readlink(descriptors[0].path)} is neither a file nor a folder")
        else:
            if status.st_nlink and (name := self._other_name(_inode_of(status))):
                return name
            readable = [each for each in descriptors if not each.get(fcntl.F_GETFL) & (os.O_WRONLY | os.O_PATH)]
            _copy_file(readable[0].path if readable else os.devnull, copy)  # What nobody can read needs only its size.
            os.truncate(copy, status.st_size)
            self._sizes[_inode_of(status)] = status.st_size
        os.chown(copy, status.st_uid, status.st_gid)
        os.chmod(copy, stat.S_IMODE(status.st_mode))
        return copy

    def _copy_of_mapped(self, process: Process, region: Region) -> bytes:
        """A private mapping gets a file of its own, since the process may have changed its pages."""
        copy, size_bytes = self._new_path(), None
        if region.access.endswith(b"s"):
            if region.inode not in self._copies:
                self._copies[region.inode] = self._other_name(region.inode) or copy
            copy, size_bytes = self._copies[region.inode], self._sizes.get(region.inode)
            if not copy.startswith(self._folder):
                return copy
        file = self._open(copy, os.O_WRONLY | os.O_CREAT)
        for done, piece in _pieces(process, region):
            if os.pwrite(file, piece, region.offset + done) < len(piece):
                raise OSError("the sandbox's disk is full")
        if size_bytes is not None:
            os.ftruncate(file, size_bytes)
        return copy

    # Replacing.

    def _open(self, path: bytes, flags: int) -> int:
        self._stack.callback(os.close, descriptor := os.open(path, flags))
        return descriptor

    def _reopen(self, descriptors: list[Descriptor], copy: bytes) -> None:
        while descriptors:
            first, *others = descriptors
            file, twins = self._open(copy, (flags := first.get(fcntl.F_GETFL)) & _LASTING_FLAGS), []
            if os.path.isfile(copy) and not flags & os.O_PATH:
                seekable = [each for each in others if not each.get(fcntl.F_GETFL) & os.O_PATH]
                offsets = [each.seek(0) for each in seekable]
                os.lseek(file, offset := first.seek(0), os.SEEK_SET)
                first.seek(1)
                twins = [each for each, before in zip(seekable, offsets, strict=True) if each.seek(0) != before]
                first.seek(offset, os.SEEK_SET)
            for each in (first, *twins):
                with each.process.lent(file) as number:
                    each.process.call(Call.DUP3, number, each.number, os.O_CLOEXEC if each.get(fcntl.F_GETFD) else 0)
            descriptors = [each for each in others if each not in twins]

    def _remap(self, process: Process, region: Region, copy: bytes) -> None:
        bits = {b"r": PROT_READ, b"w": PROT_WRITE, b"x": PROT_EXEC}
        access = sum(bit for letter, bit in bits.items() if letter in region.access)
        flags = _MAP_FIXED | (MAP_SHARED if region.access.endswith(b"s") else MAP_PRIVATE)
        with process.lent(self._open(copy, os.O_RDWR)) as number:
            process.call(Call.MMAP, region.start, region.size_bytes, access, flags, number, region.offset)

    def _move_links(self, process: Process) -> None:
        if self._has(process.pid, "cwd"):
            os.mkdir(folder := self._new_path())
            with process.lent(self._open(folder, os.O_RDONLY)) as number:
                process.call(Call.FCHDIR, number)
        if self._has(process.pid, "exe"):
            _copy_file(f"/proc/{process.pid}/exe", program := self._new_path())
            os.chmod(program, 0o755)
            process.set_executable(self._open(program, os.O_RDONLY))


def _inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def _copy_file(source: str, target: bytes) -> None:
    with open(source, "rb") as original, open(target, "wb") as copy:
        shutil.copyfileobj(original, copy, _PIECE_BYTES)


def _pieces(process: Process, region: Region) -> Iterator[tuple[int, bytes]]:
    """As far as the end of its file."""
    done = 0
    with suppress(OSError):
        while piece := os.pread(process.memory, min(_PIECE_BYTES, region.size_bytes - done), region.start + done):
            yield done, piece
            done += len(piece)


def main() -> None:
    try:
        with ExitStack() as stack:
            Mover([os.fsencode(each) for each in sys.argv[2:]], stack).move_all()
    except OSError as error:
        sys.exit(str(error))
