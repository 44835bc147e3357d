"""Folders as streams of tar. Neither direction holds more than a block of data, or a list of all the entries.

`tarfile` encodes and parses the headers, and is imported at first need, or it would be restored at each wake. Its
`add` and `extractall` are not used. They remember every entry, and `add` fails on a file that vanishes meanwhile.
`extractall` overwrites files in place, and the filters that keep it within a folder are missing before Python 3.8.17.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from .files import opened, replacing, unlink_if_present
from .wire import BLOCK_BYTES, Request, RequestError, shown, write_all

TYPE_CHECKING = False
if TYPE_CHECKING:
    from tarfile import TarFile, TarInfo

MAX_HEADER_BYTES = 1 << 20

_RECORD_BYTES = 512


def pack(request: Request, path: bytes) -> None:
    os.lstat(path)
    request.begin("application/x-tar")
    pending = bytearray()
    for data in _entries(path, os.path.basename(os.path.normpath(path)) or b"."):
        pending += data
        if len(pending) >= BLOCK_BYTES:
            request.write(bytes(pending))
            pending.clear()
    request.write(bytes(pending) + bytes(2 * _RECORD_BYTES), last=True)


def _entries(top: bytes, top_name: bytes) -> Iterator[bytes]:
    """Devices, pipes and sockets are left out, as is whatever vanishes meanwhile."""
    levels = [iter([(top, top_name)])]
    while levels:
        if (entry := next(levels[-1], None)) is None:
            levels.pop()
            continue
        path, name = entry
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                yield _header(name, status, b"5")
                levels.append(_children(path, name))
            elif stat.S_ISLNK(status.st_mode):
                yield _header(name, status, b"2", target=os.readlink(path))
            elif stat.S_ISREG(status.st_mode):
                yield from _file(path, name)


def _children(path: bytes, name: bytes) -> Iterator[tuple[bytes, bytes]]:
    with suppress(FileNotFoundError), os.scandir(path) as entries:
        for entry in entries:
            yield entry.path, name + b"/" + entry.name


def _file(path: bytes, name: bytes) -> Iterator[bytes]:
    with opened(path, os.O_NOFOLLOW) as descriptor:
        status = os.fstat(descriptor)
        yield _header(name, status, b"0", size=status.st_size)
        left = status.st_size
        while left:
            if not (data := os.read(descriptor, min(left, BLOCK_BYTES))):
                raise RequestError("Conflict", f"{shown(path)} shrank while it was being read.")
            left -= len(data)
            yield data
        yield bytes(-status.st_size % _RECORD_BYTES)


def _header(name: bytes, status: os.stat_result, kind: bytes, *, size: int = 0, target: bytes = b"") -> bytes:
    import tarfile

    entry = tarfile.TarInfo(os.fsdecode(name))
    entry.type, entry.size, entry.linkname = kind, size, os.fsdecode(target)
    entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    entry.uid, entry.gid = status.st_uid, status.st_gid
    return entry.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


class _Body:
    """tarfile would read a header of any size into memory."""

    def __init__(self, request: Request) -> None:
        self._exchange = request
        self.allowed_bytes = MAX_HEADER_BYTES

    def read(self, count: int) -> bytes:
        if self.allowed_bytes < 0:
            raise RequestError("Invalid", f"The archive has a header of more than {MAX_HEADER_BYTES} bytes.")
        data = self._exchange.read(count)
        self.allowed_bytes -= len(data)
        return data


def unpack(request: Request, path: bytes) -> None:
    import tarfile

    os.makedirs(path, exist_ok=True)
    body, destination = _Body(request), _Destination(os.path.realpath(path))
    try:
        with tarfile.open(fileobj=body, mode="r|", bufsize=32 << 10, encoding="utf-8") as archive:  # type: ignore[call-overload]
            while entry := archive.next():
                archive.members.clear()
                body.allowed_bytes = entry.size + MAX_HEADER_BYTES
                destination.add(archive, entry)
                body.allowed_bytes = MAX_HEADER_BYTES
            # tarfile takes a damaged or missing header for the end. A true end has a second empty record.
            if archive.fileobj.read(_RECORD_BYTES) != bytes(_RECORD_BYTES):
                raise tarfile.ReadError("it is damaged, or stops short")
    except (tarfile.TarError, ValueError, OverflowError) as error:
        raise RequestError("Invalid", f"The archive cannot be read: {error}.") from error
    destination.leave_for(b"")
    while request.read():
        pass
    request.answer({})


class _Destination:
    def __init__(self, root: bytes) -> None:
        self._root = root.rstrip(b"/") + b"/"
        self._entered: list[tuple[bytes, TarInfo]] = []
        """The folders above the present entry. They get their modes and times once they are filled."""

    def add(self, archive: TarFile, entry: TarInfo) -> None:
        if (path := self._place(entry.name)) is None:
            return
        self.leave_for(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if entry.isdir():
            if os.path.islink(path):
                return  # What goes below it is checked, like all else.
            os.makedirs(path, exist_ok=True)
            with suppress(PermissionError):
                os.chmod(path, entry.mode & 0o1777 | 0o700)
            self._entered.append((path + b"/", entry))
        elif entry.issym():
            unlink_if_present(path)
            os.symlink(os.fsencode(entry.linkname), path)
        elif entry.islnk():
            if (original := self._place(entry.linkname)) and original != path:
                unlink_if_present(path)
                os.link(original, path, follow_symlinks=False)
        elif entry.isreg() and (source := archive.extractfile(entry)):
            with replacing(path) as descriptor:
                while data := source.read(BLOCK_BYTES):
                    write_all(descriptor, data)
                os.fchmod(descriptor, entry.mode & 0o777)
                os.utime(descriptor, (entry.mtime, entry.mtime))

    def leave_for(self, path: bytes) -> None:
        while self._entered and not path.startswith(self._entered[-1][0]):
            folder, entry = self._entered.pop()
            with suppress(PermissionError):  # It was there already, and is another user's.
                os.chmod(folder, entry.mode & 0o1777)
                os.utime(folder, (entry.mtime, entry.mtime))

    def _place(self, name: str) -> bytes | None:
        """None for the destination itself."""
        parts = [part for part in os.fsencode(name).split(b"/") if part not in (b"", b".")]
        if not parts:
            return None
        parent = os.path.join(os.path.realpath(self._root + b"/".join(parts[:-1])), b"")
        if name.startswith("/") or b".." in parts or not parent.startswith(self._root):
            raise RequestError("Invalid", f"The archive's entry {shown(os.fsencode(name))} leads out of the folder.")
        return parent + parts[-1]
