"""Tar as a stream, in bounded memory: packs a local folder, and unpacks what a sandbox or a volume sends.

What they send is untrusted, so a link is made only if it cannot lead out.
"""

import os
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from tarfile import BLOCKSIZE, TarInfo

from berth.client.transport.io import CHUNK_BYTES, Io
from berth.client.transport.response import Response
from berth.model.errors import BerthError
from berth.system.archives import EMPTY, BadArchive, Destination, below, headers, parts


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
    try:
        return await _unpack(archive, destination, io)
    except BadArchive as why:
        raise BerthError(f"An archive was sent that cannot be trusted: {why}. The copy stopped there.") from None


async def _unpack(archive: Response, destination: Path, io: Io) -> list[str]:
    top: list[str] | None = None
    into, left_out = Destination(destination.parent, io.offload), []
    async for header in headers(archive.read_exactly):
        if top is None:
            top = parts(header.name)
            if header.issym():
                raise TopIsLink(header.linkname)
            if not (header.isdir() or header.isreg()):
                raise BerthError(f"{header.name[:200]!r} is neither a file nor a folder, so it was not copied.")
            destination.parent.mkdir(parents=True, exist_ok=True)
        path = [destination.name, *(names := below(top, header.name))]
        if header.islnk():
            made = into.link(path, [destination.name, *below(top, header.linkname)])
        else:
            leads_out = header.issym() and not _stays_inside(header.linkname, depth=len(names) - 1)
            made = not leads_out and await into.add(path, header, archive.read_exactly)
        if not made:
            left_out.append("/".join(names))
    await archive.read(tarfile.RECORDSIZE + 1)  # Its padding, so that the connection can be used again.
    if top is None:
        raise BerthError("That is neither a file nor a folder, so it was not copied.")
    return left_out


def _stays_inside(target: str, depth: int) -> bool:
    """`..` may only lead the way: after another name, which may be a link, it could go anywhere."""
    names = parts(target)
    ups = names.count("..")
    return bool(target) and not target.startswith("/") and ups <= depth and ".." not in names[ups:]
