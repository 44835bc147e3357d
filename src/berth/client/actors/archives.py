"""Tar as a stream, in bounded memory: unpacks what a sandbox or a volume sends.

What they send is untrusted, so a link is made only if it cannot lead out.
"""

import tarfile
from pathlib import Path

from berth.client.transport.io import Io
from berth.client.transport.response import Response
from berth.model.errors import BerthError
from berth.system.archives import BadArchive, Destination, below, headers, parts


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
