"""Puts a user's file, or the contents of an archive, on a disk. It blocks, and so runs on a loop of its own."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack

from berth.agent.volumes.disk import Disk
from berth.model.errors import Conflict, Invalid
from berth.model.link.files import BeginUpload
from berth.snapshots import transfer_format
from berth.snapshots.trees import views
from berth.system import archives
from berth.system.archives import BadArchive, Destination
from berth.system.files import remove_tree

USUAL_MODE = 0o644


async def upload(disk: Disk, order: BeginUpload, pieces: AsyncIterator[bytes]) -> None:
    """Each file is replaced whole or not at all, and all is synced at the end."""
    path, drafts = list(map(os.fsdecode, order.path)), disk.root / "drafts"
    with views.explained(order.path), ExitStack() as stack:
        remove_tree(drafts)  # An agent that was killed has left its last.
        drafts.mkdir()
        stack.callback(remove_tree, drafts)
        stack.callback(os.close, descriptor := os.open(drafts, os.O_RDONLY))
        destination = Destination(disk.files, _at_once, descriptor, as_owner=True)
        if order.as_archive:
            await _unpack(destination, path, pieces)
        elif path:
            await destination.write_file(path, pieces, USUAL_MODE if order.mode is None else order.mode)
        else:
            raise Conflict("A file cannot take the place of the volume's own folder. Give it a name.")
    disk.sync()


async def _unpack(destination: Destination, path: list[str], pieces: AsyncIterator[bytes]) -> None:
    """Devices and pipes are left out. A link may lead anywhere, since only tasks follow it."""
    destination.make_folders(path)
    read = transfer_format.reader(pieces)
    try:
        async for header in archives.headers(read):
            if header.issparse():
                raise BadArchive(f"{header.name[:200]!r} is in it as a sparse file")
            if not (names := archives.below([], header.name)):
                if header.isdir():
                    continue
                raise BadArchive("one of its files has no name")
            if not await destination.add([*path, *names], header, read) and header.islnk():
                destination.link([*path, *names], [*path, *(archives.below([], header.linkname) or ["."])])
    except (BadArchive, EOFError) as why:
        cause = str(why) or "it stops short"
        raise Invalid(f"The archive cannot be unpacked: {cause}. The copy stopped there.") from None
    async for _ in pieces:
        pass


async def _at_once(work: Callable[[], object]) -> object:
    return work()
