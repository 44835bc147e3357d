"""Which disks the node has: making them, naming them and deleting them.

`volumes/disks/` has a folder for each, and `volumes/names/` a link to it under the id that the server gave it. A disk
exists from when its link is made until that is removed. A folder with no link is half made, half removed or a blank,
and the next agent deletes it.
"""

import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from berth.agent.host import HostError, NodeHome
from berth.agent.linux import loop_devices, mounts
from berth.agent.linux.disk import names_in, read_link
from berth.agent.volumes import support
from berth.agent.volumes.disk import Disk, NoRoom, Terms
from berth.agent.volumes.marks import Marks
from berth.model.attempts import Attachment, Snapshot
from berth.system import files
from berth.system.cancellation import in_thread, uninterrupted

log = logging.getLogger(__name__)

Restore = Callable[[Snapshot, Path], Awaitable[Marks]]
"""Fills an empty folder from a copy."""


class DiskStore:
    def __init__(self, home: NodeHome) -> None:
        self.folders, self._names = (_folder_of(home) / name for name in ("disks", "names"))
        self.why_not = " ".join(obstacle) if (obstacle := support.obstacle()) else None
        """Why this node cannot give a disk a size. It then keeps an implied volume in a plain folder."""
        self.restore: Restore = _no_copies
        self.short_bytes = 0
        """By how much it last lacked the room for a new disk, until someone has seen to that."""
        self._unnamed: set[Disk] = set()

    def recover(self) -> dict[str, Disk]:
        """Delete what has no name. Returns those that are mounted, thawed. It blocks."""
        named = self._names_by_folder()
        for folder in names_in(self.folders) - named.keys():
            _remove_or_warn(Disk(self.folders / folder))
        mounted = {named[each]: Disk(self.folders / each) for each in self._mounted() if each in named}
        for disk in mounted.values():
            with suppress(OSError):  # It has failed, and is mounted anew when it is next used.
                if disk.image:
                    disk.image.thaw()
                else:
                    mounts.detach(disk.root)  # Somebody has deleted its image.
        return {name: disk for name, disk in mounted.items() if disk.image}

    def ids(self) -> list[str]:
        """It may block."""
        return sorted(names_in(self._names))

    def link(self, disk: str) -> Path:
        return self._names / disk

    def find(self, disk: str) -> Disk | None:
        target = read_link(self.link(disk))
        found = Disk(self.folders / Path(target).name) if target else None
        return found if found and found.exists() else None

    async def make_blank(self, like: Attachment) -> Disk:
        """A mounted disk with no name, empty or from `origin`. Its paths stay when it gets one."""
        terms = terms_of(like)
        if self.why_not and not terms.sparse:
            raise HostError(f'This node cannot give the volume "{like.name}" its size. {self.why_not}')
        for folder in (self._names.parent, self._names, self.folders):
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True)
                files.sync(folder.parent)
        self._unnamed.add(disk := Disk(self.folders / secrets.token_hex(8)))
        try:
            await in_thread(lambda: disk.make(terms, plain=bool(self.why_not)))
            marks = await self.restore(like.origin, disk.files) if like.origin else Marks()
            await in_thread(partial(disk.finish, marks))
        except BaseException as error:
            await uninterrupted(self.discard_blank(disk))
            if isinstance(error, NoRoom):
                self.short_bytes = error.short_bytes
            raise
        return disk

    async def discard_blank(self, disk: Disk) -> None:
        """Unless it has been given a name."""
        if disk in self._unnamed:
            await in_thread(lambda: _remove_or_warn(disk))
            self._unnamed.discard(disk)

    async def name(self, blank: Disk, disk: str) -> None:
        try:
            await self.delete(disk)  # What is left of one that has lost its image.
            self.link(disk).symlink_to(Path("..", self.folders.name, blank.folder.name))
        except OSError:
            await self.discard_blank(blank)
            raise
        self._unnamed.remove(blank)
        await in_thread(lambda: files.sync(self._names))

    async def delete(self, disk: str) -> None:
        if target := read_link(self.link(disk)):
            self.link(disk).unlink()
            self._unnamed.add(gone := Disk(self.folders / Path(target).name))
            await in_thread(lambda: files.sync(self._names))
            await self.discard_blank(gone)

    async def leaks(self) -> list[str]:
        """What is on the host, and belongs to no disk. One that is made or deleted meanwhile does not count."""
        unnamed = set(self._unnamed)
        found = await in_thread(self._without_names)
        known = {each.folder.name for each in (*unnamed, *self._unnamed)}
        known.update(await in_thread(self._names_by_folder) if found else ())
        return sorted(thing for thing, folder in found.items() if folder not in known)

    async def close(self) -> None:
        for disk in list(self._unnamed):
            await self.discard_blank(disk)

    def _without_names(self) -> dict[str, str]:
        named, prefix = self._names_by_folder(), f"{self.folders}/"
        found = {f"folder {self.folders / folder}": folder for folder in names_in(self.folders)}
        for device, path in loop_devices.backing_files().items():
            if path.startswith(prefix):
                found[f"loop device {device}"] = Path(path).parent.name
        return {thing: folder for thing, folder in found.items() if folder not in named}

    def _names_by_folder(self) -> dict[str, str]:
        return {Path(target).name: name for name in names_in(self._names) if (target := read_link(self.link(name)))}

    def _mounted(self) -> list[str]:
        return [path.parent.name for path in mounts.mount_points(self.folders) if path.parent.parent == self.folders]


def has_mounts(home: NodeHome) -> bool:
    return bool(mounts.mount_points(_folder_of(home)))


def terms_of(attachment: Attachment) -> Terms:
    return Terms(attachment.size_bytes, sparse=attachment.implied or attachment.size_bytes is None)


def _folder_of(home: NodeHome) -> Path:
    return home.folder.resolve() / "volumes"


async def _no_copies(copy: Snapshot, _folder: Path) -> Marks:
    raise HostError(f"This node cannot fetch copy {copy.id}.")


def _remove_or_warn(disk: Disk) -> None:
    try:
        disk.remove()
    except OSError as error:
        log.warning("Cannot delete %s, which the next agent will try again: %s", disk.folder, error)
