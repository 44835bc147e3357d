"""Tar archives that a build copies from. None is unpacked: the contents lie end to end in a file with no name."""

import bz2
import gzip
import hashlib
import lzma
import os
import tarfile
import tempfile
import zlib
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from berth.model.errors import Conflict, Invalid, Unavailable
from berth.snapshots.transfer_format import CHUNK_BYTES, reader
from berth.system.archives import BadArchive, headers, parts
from berth.system.cancellation import in_thread
from berth.system.disks import space_at

MAX_BYTES, MAX_FILES, MAX_NAME_CHARS = 10 << 30, 200_000, 32 << 20
"""In all of one build's archives."""
RESERVED_BYTES = 256 << 20
"""Left free, since the database is usually on the same disk."""

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7z": lzma.open,
}
_UNREADABLE = (BadArchive, EOFError, OSError, lzma.LZMAError, zlib.error)


class Member(NamedTuple):
    path: tuple[str, ...]
    type: bytes
    """A file, a folder or a symbolic link, as `tarfile` names them."""
    mode: int
    owner: tuple[int, int] = (0, 0)
    mtime: float = 0
    target: str = ""
    offset: int = 0
    size_bytes: int = 0
    digest: bytes = b""


class NoArchive(Invalid):
    pass


def require_room(folder: Path, size_bytes: int = 0) -> None:
    if space_at(folder).free_bytes < size_bytes + RESERVED_BYTES:
        raise Unavailable(f"The server's disk has no room for the build. Free some in {folder.parent}.")


class Uploads:
    def __init__(self, folder: Path, admit: Callable[[int], None] = lambda _: None) -> None:
        """`admit` raises if there may not be so many bytes beyond `size_bytes`."""
        self._folder, self._admit = folder, admit
        self._contents = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._size_bytes = self._files = self._name_chars = 0
        self.named: dict[str, list[Member]] = {}

    @property
    def size_bytes(self) -> int:
        return self._size_bytes

    def close(self) -> None:
        self._contents.close()
        self.named = {}

    async def add(self, data: AsyncIterable[bytes]) -> list[Member]:
        """It may be compressed."""
        with tempfile.TemporaryFile(dir=self._folder) as raw:
            async for chunk in data:
                self._require_room(raw.tell() + len(chunk), len(chunk))
                self._admit(raw.tell() + len(chunk))
                await in_thread(partial(raw.write, chunk))
            raw.seek(0)
            opener = next((it for magic, it in _DECOMPRESSORS.items() if raw.peek(8).startswith(magic)), None)
            source = opener(raw) if opener else raw

            async def chunks() -> AsyncIterator[bytes]:
                while chunk := await in_thread(partial(source.read, CHUNK_BYTES)):
                    yield chunk

            try:
                return await self._index(chunks())
            except _UNREADABLE as error:
                if getattr(error, "errno", None):  # With none, an OSError is a decompressor's.
                    raise Unavailable(f"The server cannot keep the build's files: {error}.") from None
                raise NoArchive(f"The files are no tar archive: {str(error) or 'it stops short'}.") from None

    async def read(self, member: Member) -> AsyncIterator[bytes]:
        for at in range(0, member.size_bytes, CHUNK_BYTES):
            read = partial(os.pread, self._descriptor(), min(CHUNK_BYTES, member.size_bytes - at), member.offset + at)
            yield await in_thread(read) if member.size_bytes > CHUNK_BYTES else read()

    async def _index(self, chunks: AsyncIterator[bytes]) -> list[Member]:
        read, members = reader(chunks), dict[tuple[str, ...], Member]()
        async for header in headers(read):
            self._files, self._name_chars = self._files + 1, self._name_chars + len(header.name + header.linkname)
            if self._files > MAX_FILES or self._name_chars > MAX_NAME_CHARS:
                raise Invalid(f"A build can copy {MAX_FILES:,} files. Leave some out, as with .dockerignore.")
            if ".." in (path := tuple(parts(header.name))) or header.issparse():
                raise BadArchive(f"{header.name[:80]!r} leads out of it, or is sparse")
            member = Member(path, tarfile.DIRTYPE, header.mode & 0o7777, (header.uid, header.gid), header.mtime)
            if header.isreg():
                members[path] = await self._keep(member, header.size, read)
            elif header.islnk():
                with suppress(KeyError):
                    members[path] = members[tuple(parts(header.linkname))]._replace(path=path)
            elif header.issym():
                members[path] = member._replace(type=tarfile.SYMTYPE, target=header.linkname)
            elif header.isdir():
                members[path] = member
        return [members[path] for path in sorted(members) if path]

    async def _keep(self, member: Member, size_bytes: int, read: Callable[[int], Any]) -> Member:
        offset, digest = self._size_bytes, hashlib.sha256()
        self._require_room(offset + size_bytes, size_bytes)
        self._admit(size_bytes)
        self._size_bytes += size_bytes
        for at in range(0, size_bytes, CHUNK_BYTES):
            digest.update(data := await read(min(CHUNK_BYTES, size_bytes - at)))
            if os.pwrite(self._descriptor(), data, offset + at) < len(data):
                raise Unavailable("The server's disk is full.")
        await read(-size_bytes % tarfile.BLOCKSIZE)
        return member._replace(type=tarfile.REGTYPE, offset=offset, size_bytes=size_bytes, digest=digest.digest())

    def _descriptor(self) -> int:
        if self._contents.closed:
            raise Conflict("The build has ended.")
        return self._contents.fileno()

    def _require_room(self, total_bytes: int, more_bytes: int) -> None:
        if total_bytes > MAX_BYTES:
            raise Invalid(f"A build can copy {MAX_BYTES >> 30} GiB. Leave some files out, as with .dockerignore.")
        require_room(self._folder, more_bytes)
