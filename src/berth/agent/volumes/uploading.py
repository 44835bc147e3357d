"""Puts a user's file, or the contents of an archive, on a disk, or removes one. It blocks, on a loop of its own."""

import errno
import os
import stat
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack

from berth.agent.volumes.disk import Disk
from berth.model.errors import Conflict, Invalid
from berth.model.link.files import Attributes, BeginUpload, MakeFolder, Remove, SetAttributes, Unpack, WriteFile
from berth.snapshots import transfer_format
from berth.snapshots.trees import views, walking
from berth.system import archives
from berth.system.archives import BadArchive, Destination
from berth.system.files import remove_tree

USUAL_MODE = 0o644


async def upload(disk: Disk, order: BeginUpload, pieces: AsyncIterator[bytes]) -> None:
    """Each file is replaced whole or not at all, and all is synced at the end."""
    if isinstance(order.change, Remove):
        with views.explained(order.path):
            _remove(disk, order.path, recursive=order.change.recursive)
    elif not isinstance(order.change, SetAttributes):
        await _write(disk, order, pieces)
    if isinstance(order.change, Attributes):
        with views.explained(order.path):
            _set_attributes(disk, order.path, order.change)
    disk.sync()


def _set_attributes(disk: Disk, path: list[bytes], given: Attributes) -> None:
    """Nothing else writes to the disk, so what has been seen to be no link stays none. No set-id bit is given."""
    *folders, name = path or [b"."]
    with archives.opened_folder(disk.files, folders) as parent:
        is_link = stat.S_ISLNK(os.stat(name, dir_fd=parent, follow_symlinks=False).st_mode)
        if is_link and given.mode is not None:
            raise Conflict(f"{views.shown(path)} is a link, which has no mode.")
        if (given.uid, given.gid) != (None, None):
            uid, gid = (-1 if each is None else each for each in (given.uid, given.gid))
            os.chown(name, uid, gid, dir_fd=parent, follow_symlinks=False)
        if given.mode is not None:
            os.chmod(name, given.mode & ~(stat.S_ISUID | stat.S_ISGID), dir_fd=parent)


def _remove(disk: Disk, path: list[bytes], *, recursive: bool) -> None:
    """It needs no room, so it can make some on a full disk."""
    with archives.opened_folder(disk.files, path[:-1]) as parent:
        if not stat.S_ISDIR(os.stat(path[-1], dir_fd=parent, follow_symlinks=False).st_mode):
            os.unlink(path[-1], dir_fd=parent)
            return
        if recursive:
            _empty(parent, path[-1])
        try:
            os.rmdir(path[-1], dir_fd=parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            raise Conflict(f"{views.shown(path)} is a folder that is not empty. Remove it recursively.") from None


def _empty(parent: int, name: bytes) -> None:
    """A task may have made it deeper than Python can recurse."""
    with walking.Descent() as descent:
        descent.enter(os.open(name, walking.FOLDER_FLAGS, dir_fd=parent))
        levels = [(name, walking.names_in(descent.folder))]
        while (left := levels[-1][1]) or levels[1:]:
            if not left:
                os.close(descent.leave())
                os.rmdir(levels.pop()[0], dir_fd=descent.folder)
                continue
            try:
                os.unlink(each := left.pop(), dir_fd=descent.folder)
            except IsADirectoryError:
                descent.enter(os.open(each, walking.FOLDER_FLAGS, dir_fd=descent.folder))
                levels.append((each, walking.names_in(descent.folder)))


async def _write(disk: Disk, order: BeginUpload, pieces: AsyncIterator[bytes]) -> None:
    path, drafts = list(map(os.fsdecode, order.path)), disk.root / "drafts"
    with views.explained(order.path), ExitStack() as stack:
        remove_tree(drafts)  # An agent that was killed has left its last.
        drafts.mkdir()
        stack.callback(remove_tree, drafts)
        stack.callback(os.close, descriptor := os.open(drafts, os.O_RDONLY))
        destination = Destination(disk.files, _at_once, descriptor, as_owner=True)
        match order.change:
            case Unpack():
                await _unpack(destination, path, pieces)
            case MakeFolder():
                destination.make_folders(path)
            case WriteFile(mode) if path:
                await destination.write_file(path, pieces, USUAL_MODE if mode is None else mode)
            case WriteFile():
                raise Conflict("A file cannot take the place of the volume's own folder. Give it a name.")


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
