"""Tar as a stream, in bounded memory: packs a local folder, and unpacks what a sandbox sends.

`tarfile` reads and writes every header. It does not extract, because what a sandbox sends is untrusted: its `data`
filter is missing before Python 3.11.4, overwrites a file outside the destination through a hard link inside it, and
leaves half a file if the stream is cut. Here every name is resolved one folder at a time by descriptor, following no
link; a file is written beside its place and renamed; and a link is made only if it cannot lead out.
"""

import os
import stat
import tarfile
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from tarfile import BLOCKSIZE, TarInfo

from berth.client.transport.io import CHUNK_BYTES, Io
from berth.client.transport.response import Response
from berth.model.errors import BerthError

EMPTY = bytes(2 * BLOCKSIZE)
"""An archive of nothing, which is also how every archive ends."""

_MAX_HEADER_BYTES = 16 * 1024
"""With its extensions. There is room for a name and a link's target of the greatest length."""
_EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def pack(folder: Path) -> Iterator[bytes]:
    """What is in `folder`. Links are packed as links; sockets, pipes and devices are left out."""
    pending = bytearray()
    for piece in _pack_contents(folder, ""):
        pending += piece
        if len(pending) >= CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + EMPTY


def _pack_contents(folder: Path, prefix: str) -> Iterator[bytes]:
    for path in sorted(folder.iterdir()):
        found, header = path.lstat(), TarInfo(prefix + path.name)
        header.mode, header.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
        if stat.S_ISDIR(found.st_mode):
            header.type = tarfile.DIRTYPE
            yield header.tobuf()
            yield from _pack_contents(path, f"{header.name}/")
        elif stat.S_ISLNK(found.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(path)  # noqa: PTH115 (its exact spelling)
            yield header.tobuf()
        elif stat.S_ISREG(found.st_mode):
            header.size = left = found.st_size
            yield header.tobuf()
            with path.open("rb") as file:
                while left:
                    if not (piece := file.read(min(left, CHUNK_BYTES))):
                        raise BerthError(f"{path} grew shorter while it was being copied. Copy it again.")
                    left -= len(piece)
                    yield piece
            yield bytes(-header.size % BLOCKSIZE)


class TopIsLink(Exception):
    """Nothing was written: the caller may ask for the link's `target` instead."""

    def __init__(self, target: str) -> None:
        self.target = target


async def unpack(archive: Response, destination: Path, io: Io) -> list[str]:
    """Make `destination` the archive's top entry. Returns what was left out: devices, and links that lead out."""
    top: list[str] | None = None
    left_out = []
    async for header in _headers(archive):
        if top is None:
            top = _parts(header.name)
            if header.issym():
                raise TopIsLink(header.linkname)
            if not (header.isdir() or header.isreg()):
                raise BerthError(f"{header.name[:200]!r} is neither a file nor a folder, so it was not copied.")
            destination.parent.mkdir(parents=True, exist_ok=True)
        below = _below(top, header.name)
        with _folder(destination.parent, [destination.name, *below][:-1]) as parent:
            name = below[-1] if below else destination.name
            if header.isdir():
                _make_folder(parent, name, header.mode)
            elif header.isreg() and not header.issparse():
                await _write_file(parent, name, header, archive, io)
            elif header.issym() and _stays_inside(header.linkname, depth=len(below) - 1):
                with _replacing(parent, name) as draft:
                    os.symlink(header.linkname, draft, dir_fd=parent)
            elif not (header.islnk() and _link(parent, name, destination, _below(top, header.linkname))):
                left_out.append("/".join(below))
    if top is None:
        raise BerthError("That is neither a file nor a folder, so it was not copied.")
    return left_out


async def _headers(archive: Response) -> AsyncGenerator[TarInfo, None]:
    """The caller reads each regular file's content. No other entry has any."""
    extensions = b""
    while (block := await archive.read_exactly(BLOCKSIZE)) != EMPTY[:BLOCKSIZE]:
        try:
            header = TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if header.type in _EXTENSIONS:
                if not 0 <= header.size <= _MAX_HEADER_BYTES - len(extensions):
                    raise ValueError
                extensions += block + await archive.read_exactly(header.size + -header.size % BLOCKSIZE)
                continue
            if extensions:
                header = next(iter(tarfile.TarFile(fileobj=BytesIO(extensions + block), encoding="utf-8")))
            if header.size < 0 or "\0" in header.name + header.linkname:
                raise ValueError
        except (tarfile.TarError, ValueError, LookupError, StopIteration):
            raise _untrusted("a header is damaged") from None
        extensions = b""
        yield header
    await archive.read(tarfile.RECORDSIZE + 1)  # Its padding, so that the connection can be used again.


def _parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


def _below(top: list[str], name: str) -> list[str]:
    parts = _parts(name)
    if parts[: len(top)] != top or ".." in parts[len(top) :]:
        raise _untrusted(f"{name[:200]!r} is outside what was asked for")
    return parts[len(top) :]


def _stays_inside(target: str, depth: int) -> bool:
    """`..` may only lead the way: after another name, which may be a link, it could go anywhere."""
    parts = _parts(target)
    ups = parts.count("..")
    return bool(target) and not target.startswith("/") and ups <= depth and ".." not in parts[ups:]


@contextmanager
def _folder(base: Path, names: Sequence[str]) -> Iterator[int]:
    descriptor = os.open(base, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            try:
                inner = os.open(name, _FOLDER_FLAGS, dir_fd=descriptor)
            except FileNotFoundError:
                os.mkdir(name, dir_fd=descriptor)
                inner = os.open(name, _FOLDER_FLAGS, dir_fd=descriptor)
            descriptor, outer = inner, descriptor
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


def _make_folder(parent: int, name: str, mode: int) -> None:
    with suppress(FileExistsError):
        os.mkdir(name, mode & 0o777 | 0o700, dir_fd=parent)
    os.close(os.open(name, _FOLDER_FLAGS, dir_fd=parent))


@contextmanager
def _replacing(parent: int, name: str) -> Iterator[str]:
    draft = f".berth-{os.urandom(8).hex()}"
    try:
        yield draft
        os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(draft, dir_fd=parent)


async def _write_file(parent: int, name: str, header: TarInfo, archive: Response, io: Io) -> None:
    with _replacing(parent, name) as draft:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, header.mode & 0o777, dir_fd=parent)
        with os.fdopen(descriptor, "wb") as file:
            for at in range(0, header.size, CHUNK_BYTES):
                if len(piece := await archive.read_exactly(min(CHUNK_BYTES, header.size - at))) < CHUNK_BYTES:
                    file.write(piece)
                else:  # The kernel makes a writer wait once it is far ahead of the disk.
                    await io.offload(partial(file.write, piece))
            file.flush()
            with suppress(OverflowError, ValueError):
                os.utime(descriptor, (header.mtime, header.mtime))
    await archive.read_exactly(-header.size % BLOCKSIZE)


def _link(parent: int, name: str, destination: Path, source: list[str]) -> bool:
    """Only to a regular file: a symbolic link would point somewhere else from its new place."""
    *folders, original = destination.name, *source
    with _folder(destination.parent, folders) as origin:
        if not stat.S_ISREG(os.stat(original, dir_fd=origin, follow_symlinks=False).st_mode):
            return False
        with _replacing(parent, name) as draft:
            os.link(original, draft, src_dir_fd=origin, dst_dir_fd=parent, follow_symlinks=False)
    return True


def _untrusted(why: str) -> BerthError:
    return BerthError(f"The actor sent an archive that cannot be trusted: {why}. The copy stopped there.")
