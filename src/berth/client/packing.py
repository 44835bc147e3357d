"""Packs local files as a stream of tar, in bounded memory. Sockets, pipes and devices are left out."""

import os
import stat
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from tarfile import BLOCKSIZE, TarInfo

from berth.client.transport.io import CHUNK_BYTES
from berth.model.errors import BerthError
from berth.system.archives import EMPTY


def pack(folder: Path) -> Iterator[bytes]:
    """What is in `folder`."""
    return pack_files(_contents(folder, ""))


def pack_files(files: Iterable[tuple[str, Path]]) -> Iterator[bytes]:
    """Each under its name, and a folder without its contents."""
    pending = bytearray()
    for piece in (piece for name, path in files for piece in _entry(name, path)):
        pending += piece
        if len(pending) >= CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    yield bytes(pending) + EMPTY


def _contents(folder: Path, prefix: str) -> Iterator[tuple[str, Path]]:
    for path in sorted(folder.iterdir()):
        yield prefix + path.name, path
        if path.is_dir() and not path.is_symlink():
            yield from _contents(path, f"{prefix}{path.name}/")


def _entry(name: str, path: Path) -> Iterator[bytes]:
    found, header = path.lstat(), TarInfo(name)
    header.mode, header.mtime = stat.S_IMODE(found.st_mode), int(found.st_mtime)
    if stat.S_ISDIR(found.st_mode):
        header.type = tarfile.DIRTYPE
        yield header.tobuf()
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
