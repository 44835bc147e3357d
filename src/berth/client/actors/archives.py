"""Tar as a stream, in bounded memory: unpacks what a sandbox or a volume sends.

What they send is untrusted, so a link is made only if it cannot lead out, and a copy has a bound. It is unpacked in a
hidden folder, and takes its place only once it is whole.
"""

import errno
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

from berth.client.transport.io import Io
from berth.client.transport.response import Response
from berth.model.errors import BerthError
from berth.system.archives import BadArchive, Destination, below, headers, parts

COPY_BYTES = 4 * 2**30
COPY_ENTRIES = 250_000
MAX_DEPTH = 256

_TOP = "copy"
_MAX_NAME_CHARS = 1024


class Bound(NamedTuple):
    size_bytes: int
    entries: int


class TopIsLink(Exception):
    """Nothing was written: the caller may ask for the link's `target` instead."""

    def __init__(self, target: str) -> None:
        self.target = target


def too_large(max_bytes: int) -> str:
    return f"The copy has more than {max_bytes:,} bytes. To allow more, give --max-size, or `max_bytes` in Python."


async def unpack(archive: Response, destination: Path, bound: Bound, io: Io) -> list[str]:
    """Make `destination` the archive's top entry. Returns what was left out: devices, and links that lead out."""
    # On the file system of its place, so that it can be renamed.
    beside = next(each for each in (destination, *destination.parents) if each.is_dir())
    (draft := beside / f".berth-{os.urandom(8).hex()}").mkdir(mode=0o700)
    try:
        left_out = await _unpack(archive, draft, bound, io)
        await io.offload(lambda: _put_in_place(draft / _TOP, destination))
    except BadArchive as why:
        raise BerthError(f"An archive was sent that cannot be trusted: {why}. Nothing was copied.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return left_out


async def _unpack(archive: Response, draft: Path, bound: Bound, io: Io) -> list[str]:
    top: list[str] | None = None
    into, left_out, size_bytes, entries = Destination(draft, io.offload), [], 0, 0
    folder: list[str] = []
    """Where the last entry was. Any other folder on the way to the next may be new."""
    async for header in headers(archive.read_exactly):
        if top is None:
            top = parts(header.name)
            if header.issym():
                raise TopIsLink(header.linkname)
            if not (header.isdir() or header.isreg()):
                raise BerthError(f"{header.name[:200]!r} is neither a file nor a folder, so it was not copied.")
        path = [_TOP, *(names := below(top, header.name))]
        if len(names) > MAX_DEPTH:
            raise BadArchive(f"it has folders within folders more than {MAX_DEPTH} deep")
        entries += max(1, len(names) - sum(takewhile(bool, map(eq, folder, names[:-1]))))
        folder = names if header.isdir() else names[:-1]
        if entries > bound.entries:
            mend = "To allow more, give --max-entries, or `max_entries` in Python."
            raise BerthError(f"The copy has more than {bound.entries:,} files and folders. {mend} Nothing was copied.")
        if (size_bytes := size_bytes + header.size) > bound.size_bytes:
            raise BerthError(f"{too_large(bound.size_bytes)} Nothing was copied.")
        if header.islnk():
            made = into.link(path, [_TOP, *below(top, header.linkname)])
        else:
            leads_out = header.issym() and not _stays_inside(header.linkname, depth=len(names) - 1)
            made = not leads_out and await into.add(path, header, archive.read_exactly)
        if not made:
            left_out.append("/".join(names)[:_MAX_NAME_CHARS])
    await archive.read(tarfile.RECORDSIZE + 1)  # Its padding, so that the connection can be used again.
    if top is None or not (draft / _TOP).exists():
        raise BerthError("That is neither a file nor a folder, so it was not copied.")
    return left_out


def _put_in_place(copy: Path, destination: Path) -> None:
    """Whatever stands in the way is found before anything is moved."""
    moves = list(_moves(copy, destination))
    destination.parent.mkdir(parents=True, exist_ok=True)
    for source, target in moves:
        try:
            source.rename(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # Another file system is mounted within the destination.
            with suppress(FileNotFoundError):
                target.unlink()
            shutil.move(source, target)


def _moves(source: Path, target: Path) -> Iterator[tuple[Path, Path]]:
    """A folder is merged with one that is there. No link is followed."""
    try:
        has_folder = stat.S_ISDIR(target.lstat().st_mode)
    except FileNotFoundError:
        yield source, target
        return
    if has_folder != stat.S_ISDIR(source.lstat().st_mode):
        problem = errno.EISDIR if has_folder else errno.ENOTDIR
        raise OSError(problem, os.strerror(problem), target.name)
    if not has_folder:
        yield source, target
        return
    for entry in source.iterdir():
        yield from _moves(entry, target / entry.name)


def _stays_inside(target: str, depth: int) -> bool:
    """`..` may only lead the way: after another name, which may be a link, it could go anywhere."""
    names = parts(target)
    ups = names.count("..")
    return bool(target) and not target.startswith("/") and ups <= depth and ".." not in names[ups:]
