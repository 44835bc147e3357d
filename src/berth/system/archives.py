"""Unpacks tar as a stream, in bounded memory, where neither the archive nor the destination can be trusted.

`tarfile` reads every header. It does not extract: its `data` filter is missing before Python 3.11.4, overwrites a file
outside the destination through a hard link inside it, and leaves half a file if the stream is cut. Here every name is
resolved one folder at a time by descriptor, following no link, and a file is written beside its place and renamed.
"""

import os
import stat
import tarfile
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from tarfile import BLOCKSIZE, TarInfo

EMPTY = bytes(2 * BLOCKSIZE)
"""An archive of nothing, which is also how every archive ends."""
CHUNK_BYTES = 256 * 1024

_MAX_HEADER_BYTES = 16 * 1024
"""With its extensions. There is room for a name and a link's target of the greatest length."""
_EXTENSIONS = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE)
_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

ReadExactly = Callable[[int], Awaitable[bytes]]


class BadArchive(Exception):
    """Its text says why."""


async def headers(read: ReadExactly) -> AsyncGenerator[TarInfo, None]:
    """The caller reads each regular file's content. No other entry has any."""
    extensions = b""
    while (block := await read(BLOCKSIZE)) != EMPTY[:BLOCKSIZE]:
        try:
            header = TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if header.type in _EXTENSIONS:
                if not 0 <= header.size <= _MAX_HEADER_BYTES - len(extensions):
                    raise ValueError
                extensions += block + await read(header.size + -header.size % BLOCKSIZE)
                continue
            if extensions:
                header = next(iter(tarfile.TarFile(fileobj=BytesIO(extensions + block), encoding="utf-8")))
            if header.size < 0 or "\0" in header.name + header.linkname:
                raise ValueError
        except (tarfile.TarError, ValueError, LookupError, StopIteration):
            raise BadArchive("a header is damaged") from None
        extensions = b""
        yield header


def parts(name: str) -> list[str]:
    return [part for part in name.split("/") if part not in ("", ".")]


def below(top: list[str], name: str) -> list[str]:
    names = parts(name)
    if names[: len(top)] != top or ".." in names[len(top) :]:
        raise BadArchive(f"{name[:200]!r} is outside what was asked for")
    return names[len(top) :]


@contextmanager
def opened_folder(
    base: Path, names: Sequence[str | bytes], make: Callable[[int, str | bytes], None] | None = None
) -> Iterator[int]:
    """`make` is given each folder that is missing."""
    descriptor = os.open(base, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in names:
            try:
                inner = os.open(name, _FOLDER_FLAGS, dir_fd=descriptor)
            except FileNotFoundError:
                if make is None:
                    raise
                make(descriptor, name)
                inner = os.open(name, _FOLDER_FLAGS, dir_fd=descriptor)
            descriptor, outer = inner, descriptor
            os.close(outer)
        yield descriptor
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Destination:
    """All that is made has a path below `base`, given as names."""

    base: Path
    offload: Callable[[Callable[[], object]], Awaitable[object]]
    """Runs a write that may have to wait."""
    drafts: int | None = None
    """A folder on the same file system, where files are written instead of beside their places."""
    as_owner: bool = False
    """What is made belongs to whoever owns its folder."""

    async def add(self, path: Sequence[str], header: TarInfo, read: ReadExactly) -> bool:
        """False for what is no folder, whole file or symbolic link."""
        if header.isreg() and not header.issparse():
            await self.write_file(path, _content(read, header.size), header.mode, header.mtime)
            await read(-header.size % BLOCKSIZE)
        elif header.isdir():
            with self._parent_of(path) as parent:
                with suppress(FileExistsError):
                    self._make_folder(parent, path[-1], header.mode | 0o700)
                os.close(os.open(path[-1], _FOLDER_FLAGS, dir_fd=parent))
        elif header.issym():
            with self._replacing(path) as (folder, draft):
                os.symlink(header.linkname, draft, dir_fd=folder)
        else:
            return False
        return True

    async def write_file(
        self, path: Sequence[str], pieces: AsyncIterable[bytes], mode: int, mtime: float | None = None
    ) -> None:
        with self._replacing(path) as (folder, draft):
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=folder)
            with os.fdopen(descriptor, "wb") as file:
                async for piece in pieces:
                    if len(piece) < CHUNK_BYTES:
                        file.write(piece)
                    else:  # The kernel makes a writer wait once it is far ahead of the disk.
                        await self.offload(partial(file.write, piece))
                file.flush()
                if self.as_owner:
                    os.fchmod(descriptor, mode & 0o777)  # This process's umask is not the owner's.
                with suppress(OverflowError, ValueError):
                    os.utime(descriptor, None if mtime is None else (mtime, mtime))

    def link(self, path: Sequence[str], source: Sequence[str]) -> bool:
        """Only to a regular file: a symbolic link would point somewhere else from its new place."""
        with self._parent_of(source) as origin:
            if not stat.S_ISREG(os.stat(source[-1], dir_fd=origin, follow_symlinks=False).st_mode):
                return False
            with self._replacing(path) as (folder, draft):
                os.link(source[-1], draft, src_dir_fd=origin, dst_dir_fd=folder, follow_symlinks=False)
        return True

    def make_folders(self, path: Sequence[str]) -> None:
        with opened_folder(self.base, path, self._make_folder):
            pass

    @contextmanager
    def _parent_of(self, path: Sequence[str]) -> Iterator[int]:
        with opened_folder(self.base, path[:-1], self._make_folder) as parent:
            yield parent

    def _make_folder(self, parent: int, name: str | bytes, mode: int = 0o777) -> None:
        os.mkdir(name, mode & 0o777, dir_fd=parent)
        self._give_away(parent, parent, name)

    @contextmanager
    def _replacing(self, path: Sequence[str]) -> Iterator[tuple[int, str]]:
        draft = f".berth-{os.urandom(8).hex()}"
        with self._parent_of(path) as parent:
            folder = parent if self.drafts is None else self.drafts
            try:
                yield folder, draft
                self._give_away(parent, folder, draft)
                os.rename(draft, path[-1], src_dir_fd=folder, dst_dir_fd=parent)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft, dir_fd=folder)

    def _give_away(self, like: int, folder: int, name: str | bytes) -> None:
        if self.as_owner:
            owner = os.fstat(like)
            with suppress(PermissionError):
                os.chown(name, owner.st_uid, owner.st_gid, dir_fd=folder, follow_symlinks=False)


async def _content(read: ReadExactly, size_bytes: int) -> AsyncGenerator[bytes, None]:
    for at in range(0, size_bytes, CHUNK_BYTES):
        yield await read(min(CHUNK_BYTES, size_bytes - at))
