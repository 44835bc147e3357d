"""All of the node's disks: their names, who has each, and which stay mounted.

`volumes/disks/` has a folder for each, and `volumes/names/` a link to it under the id that the server gave it. A disk
exists from when its link is made until that is removed. A folder with no link is half made, half removed or a blank,
and the next agent deletes it. Only the disks that are in use or mounted take any memory.
"""

import asyncio
import errno
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from berth.agent.host import HostError, NodeHome, host_action
from berth.agent.linux import loop_devices, mounts
from berth.agent.linux.disk import names_in, read_link
from berth.agent.volumes import support
from berth.agent.volumes.disk import Disk, Terms, room_at
from berth.agent.volumes.marks import Marks
from berth.model.api.status import Reason
from berth.model.attempts import Attachment, Launch, Snapshot
from berth.system import files
from berth.system.cancellation import TaskSet, in_thread, uninterrupted

log = logging.getLogger(__name__)

MAX_IDLE_MOUNTS = 64
"""Each has a loop device and a kernel thread. The least recently used goes first."""

Restore = Callable[[Snapshot, Path], Awaitable[Marks]]
"""Fills an empty folder from a copy."""


@dataclass
class _Use:
    disk: Disk | None = None
    """None until it has been looked for, and if there is none."""
    holders: set[object] = field(default_factory=set)
    """Attempts, and a token for each borrower. They keep it mounted."""
    writers: set[object] = field(default_factory=set)
    still_since: str | None = None
    """The save after which its writer has taken no step."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held to make, mount, grow, unmount or remove it."""
    released: asyncio.Event = field(default_factory=asyncio.Event)

    async def next_release(self) -> None:
        self.released.clear()
        await self.released.wait()


class Disks:
    def __init__(self, home: NodeHome) -> None:
        self._folders, self._names = (_folder_of(home) / name for name in ("disks", "names"))
        self.why_not = " ".join(obstacle) if (obstacle := support.obstacle()) else None
        """Why this node cannot give a disk a size. It then keeps an implied volume in a plain folder."""
        self.restore: Restore = _no_copies
        self._uses: dict[str, _Use] = {}
        """By id, the least recently used first."""
        self._attached: dict[str, tuple[Attachment, ...]] = {}
        self._unnamed: set[Disk] = set()
        self._background = TaskSet(log)

    async def recover(self) -> None:
        """Called once, first."""
        self._uses = {name: _Use(disk) for name, disk in (await in_thread(self._recover)).items()}

    def _recover(self) -> dict[str, Disk]:
        named = self._names_by_folder()
        for folder in names_in(self._folders) - named.keys():
            _remove_or_warn(Disk(self._folders / folder))
        mounted = {named[each]: Disk(self._folders / each) for each in self._mounted() if each in named}
        for disk in mounted.values():
            with suppress(OSError):  # It has failed, and is mounted anew when it is next used.
                if disk.image:
                    disk.image.thaw()
                else:
                    mounts.detach(disk.root)  # Somebody has deleted its image.
        return {name: disk for name, disk in mounted.items() if disk.image}

    # For an attempt.

    async def attach(self, launch: Launch) -> None:
        """Before its start. A disk for which a blank might do is left for `provide` to make."""
        self._attached[launch.attempt], golden = launch.volumes, launch.cold_start is not None
        for each in sorted(launch.volumes, key=lambda each: each.disk):
            use = self._hold(each.disk, launch.attempt)
            while not each.read_only and self._attempts_among(use.writers) - {launch.attempt}:
                await use.next_release()
            self._hold(each.disk, launch.attempt, write=not each.read_only)
            with host_action(f'prepare the volume "{each.name}"'):
                await self._open(each, make=each.origin is not None and not golden)
                if use.disk and not each.read_only and use.disk.is_smaller_than(each.size_bytes):
                    while use.holders - self._attempts_among(use.holders):  # A borrower soon lets go.
                        await use.next_release()
                    await self._grow(use, each)
        # Whether a golden snapshot suits a volume is for its runtime to say.
        must_suit = launch.restore if launch.restores_memory and not (golden or launch.salvages) else None
        for each in _writable(launch.volumes):
            disk = self._uses[each.disk].disk
            with host_action(f'prepare the volume "{each.name}"'):
                suits = await in_thread(partial(_unseal, disk, must_suit)) if disk else not must_suit
            if not suits:
                message = f'The volume "{each.name}" has changed since its memory was saved.'
                raise HostError(message, Reason.VOLUME_CHANGED)

    def lacking(self, launch: Launch) -> list[Attachment]:
        """Those of its volumes that have no disk yet."""
        return [each for each in launch.volumes if self._uses[each.disk].disk is None]

    async def provide(self, launch: Launch, blanks: Mapping[str, Disk] = {}) -> dict[str, Disk]:
        """For its runtime: its disks, mounted, by key. Each that it lacks is taken from `blanks`, or else made."""
        for each in self.lacking(launch):
            with host_action(f'make the volume "{each.name}"'):
                async with (use := self._uses[each.disk]).lock:
                    if use.disk is None:
                        await uninterrupted(self._claim(blanks.get(each.name) or await self.make_blank(each), each))
                if use.disk and use.disk.seals.holding() and not each.read_only:
                    await in_thread(use.disk.seals.break_all)
        return self.of_attempt(launch.attempt)

    def of_attempt(self, attempt: str) -> dict[str, Disk]:
        uses = {each.name: self._uses.get(each.disk) for each in self._attached.get(attempt, ())}
        return {key: use.disk for key, use in uses.items() if use and use.disk}

    def adopt(self, launch: Launch) -> None:
        """It has its disks from an earlier agent. After a reboot they are not mounted, and it needs none."""
        self._attached[launch.attempt] = launch.volumes
        for each in launch.volumes:
            use = self._hold(each.disk, launch.attempt, write=not each.read_only)
            if use.disk is None and (disk := self._find(each.disk)) and disk.image is None:
                use.disk = disk

    async def seal(self, launch: Launch, snapshot: str, *, final: bool) -> None:
        """While its task is paused, for good if `final`. A disk that cannot be synced gets no seal."""
        for each in _writable(launch.volumes) if launch.saves_memory else ():
            use = self._uses[each.disk]
            if use.disk and use.writers == {launch.attempt}:
                try:
                    await in_thread(partial(_seal, use.disk, snapshot, final))
                except OSError as error:
                    log.warning("Disk %s cannot be sealed, so %s will start afresh: %s", each.disk, snapshot, error)

    def note_still(self, attempt: str, since: str | None) -> None:
        """It has taken no step since this save; or, with None, it is about to."""
        for each in _writable(self._attached.get(attempt, ())):
            if (use := self._uses.get(each.disk)) and attempt in use.writers:
                use.still_since = since if len(use.writers) == 1 else None

    async def release(self, attempt: str) -> None:
        """Once nothing of its task is left. Idempotent."""
        attachments = self._attached.get(attempt, ())
        for each in _writable(attachments):
            use = self._uses.get(each.disk)
            if use and use.disk and use.still_since and use.writers == {attempt}:
                with suppress(OSError):  # Its files' ctimes will tell.
                    await in_thread(partial(use.disk.seals.confirm, use.still_since))
        self._attached.pop(attempt, None)
        for each in attachments:
            self._let_go(each.disk, attempt)

    # Disks that are made ahead of need.

    async def make_blank(self, like: Attachment) -> Disk:
        """A mounted disk with no name, empty or from `origin`, for `provide` or `discard_blank`. Its paths stay."""
        terms = _terms_of(like)
        if self.why_not and not terms.sparse:
            raise HostError(f'This node cannot give the volume "{like.name}" its size. {self.why_not}')
        for folder in (self._names.parent, self._names, self._folders):
            if not folder.exists():
                folder.mkdir(mode=0o700, parents=True)
                files.sync(folder.parent)
        self._unnamed.add(disk := Disk(self._folders / secrets.token_hex(8)))
        try:
            await in_thread(lambda: disk.make(terms, plain=bool(self.why_not)))
            marks = await self.restore(like.origin, disk.files) if like.origin else Marks()
            await in_thread(partial(disk.finish, marks))
        except BaseException:
            await uninterrupted(self.discard_blank(disk))
            raise
        return disk

    async def discard_blank(self, disk: Disk) -> None:
        """Unless it has been given a name."""
        if disk in self._unnamed:
            await in_thread(lambda: _remove_or_warn(disk))
            self._unnamed.discard(disk)

    # For copies, and for users' files.

    @asynccontextmanager
    async def borrowed(self, disk: str | Attachment, *, write: bool = False) -> AsyncIterator[Disk]:
        """It stays mounted meanwhile. Given an attachment it may be made; given an id it must exist, or VOLUME_LOST."""
        wanted = Attachment(name=disk, disk=disk, size_bytes=None, required=True) if isinstance(disk, str) else disk
        use = self._hold(wanted.disk, token := object(), write=write)
        try:
            await self._open(wanted, make=True)
            assert use.disk
            if write:
                await self._grow(use, wanted)
                await in_thread(use.disk.seals.break_all)
            yield use.disk
        finally:
            self._let_go(wanted.disk, token)

    def has_writer(self, disk: str) -> bool:
        return disk in self._uses and bool(self._uses[disk].writers)

    # The node as a whole.

    async def remove(self, disk: str) -> None:
        """It need not exist. Raises OSError if it is in use."""
        use = self._hold(disk, token := object())
        try:
            async with use.lock:
                if use.holders != {token}:
                    raise OSError(errno.EBUSY, "It is still in use")
                await uninterrupted(self._delete(disk))
        finally:
            self._let_go(disk, token)

    async def look(self) -> dict[str, str]:
        """Keep the attempts' disks within the node's room. Returns, by attempt, a volume that takes no more writes."""

        def look() -> dict[str, str]:
            room_bytes = room_at(self._folders)
            for _, _, disk in held:
                disk.fit_into(room_bytes)
            return {attempt: key for attempt, key, disk in held if disk.has_failed()}

        settled = (each for each, its in self._attached.items() if not any(map(self._is_changing, its)))
        held = [(attempt, *each) for attempt in settled for each in self.of_attempt(attempt).items()]
        return await in_thread(look) if held else {}

    def _is_changing(self, attachment: Attachment) -> bool:
        return attachment.disk in self._uses and self._uses[attachment.disk].lock.locked()

    def ids(self) -> list[str]:
        """It may block."""
        return sorted(names_in(self._names))

    async def leaks(self) -> list[str]:
        """What is on the host, and belongs to no disk."""
        unnamed = set(self._unnamed)
        found = await in_thread(self._without_names)
        known = {
            each.folder.name for each in (*unnamed, *self._unnamed, *(use.disk for use in self._uses.values())) if each
        }
        return sorted(thing for thing, folder in found.items() if folder not in known)

    def _without_names(self) -> dict[str, str]:
        named, prefix = self._names_by_folder(), f"{self._folders}/"
        found = {f"folder {self._folders / folder}": folder for folder in names_in(self._folders)}
        for device, path in loop_devices.backing_files().items():
            if path.startswith(prefix):
                found[f"loop device {device}"] = Path(path).parent.name
        return {thing: folder for thing, folder in found.items() if folder not in named}

    async def close(self) -> None:
        """Unmount all that no task has."""
        await self._background.close()
        for disk in list(self._unnamed):
            await self.discard_blank(disk)
        await self._trim(0)

    # One disk.

    async def _open(self, wanted: Attachment, *, make: bool) -> None:
        async with (use := self._uses[wanted.disk]).lock:
            if (deleted := use.disk) and not (deleted.exists() and self._link(wanted.disk).is_symlink()):
                use.disk = None
                await in_thread(deleted.unmount)
            use.disk = use.disk or self._find(wanted.disk)
            if use.disk:
                await in_thread(partial(_mount, use.disk, anew_if_failed=len(use.holders) == 1))
            elif wanted.required:
                message = f'This node no longer has the disk of the volume "{wanted.name}", {self._link(wanted.disk)}.'
                raise HostError(message, Reason.VOLUME_LOST)
            elif make:
                await uninterrupted(self._claim(await self.make_blank(wanted), wanted))

    async def _grow(self, use: _Use, wanted: Attachment) -> None:
        async with use.lock:
            if use.disk and use.disk.is_smaller_than(wanted.size_bytes):
                await in_thread(partial(use.disk.grow, _terms_of(wanted), in_use=len(use.holders) > 1))

    async def _claim(self, blank: Disk, wanted: Attachment) -> None:
        try:
            await self._delete(wanted.disk)  # What is left of one that has lost its image.
            self._link(wanted.disk).symlink_to(Path("..", self._folders.name, blank.folder.name))
        except OSError:
            await self.discard_blank(blank)
            raise
        self._unnamed.remove(blank)
        self._uses[wanted.disk].disk = blank
        await in_thread(lambda: files.sync(self._names))

    async def _delete(self, disk: str) -> None:
        if target := read_link(self._link(disk)):
            self._link(disk).unlink()
            self._uses[disk].disk = None
            self._unnamed.add(gone := Disk(self._folders / Path(target).name))
            await in_thread(lambda: files.sync(self._names))
            await self.discard_blank(gone)

    def _link(self, disk: str) -> Path:
        return self._names / disk

    def _find(self, disk: str) -> Disk | None:
        target = read_link(self._link(disk))
        found = Disk(self._folders / Path(target).name) if target else None
        return found if found and found.exists() else None

    def _names_by_folder(self) -> dict[str, str]:
        return {Path(target).name: name for name in names_in(self._names) if (target := read_link(self._link(name)))}

    def _mounted(self) -> list[str]:
        return [path.parent.name for path in mounts.mount_points(self._folders) if path.parent.parent == self._folders]

    # Who has which.

    def _hold(self, disk: str, holder: object, *, write: bool = False) -> _Use:
        use = self._uses.setdefault(disk, _Use())
        use.holders.add(holder)
        if write:
            use.writers.add(holder)
            use.still_since = None
        return use

    def _attempts_among(self, holders: set[object]) -> set[object]:
        return {each for each in holders if each in self._attached}

    def _let_go(self, disk: str, holder: object) -> None:
        if (use := self._uses.pop(disk, None)) is None:
            return
        use.holders.discard(holder)
        use.writers.discard(holder)
        use.released.set()
        if use.holders or use.disk:
            self._uses[disk] = use
        if not self._background and len(self._idle()) > MAX_IDLE_MOUNTS:
            self._background.start(self._trim(MAX_IDLE_MOUNTS))

    def _idle(self) -> list[str]:
        return [disk for disk, use in self._uses.items() if not use.holders]

    async def _trim(self, keep: int) -> None:
        while len(idle := self._idle()) > keep:
            use = self._hold(idle[0], token := object())
            try:
                async with use.lock:
                    if disk := use.disk:
                        use.disk = None
                        await in_thread(disk.unmount)
            except OSError as error:
                log.warning("Disk %s cannot be unmounted: %s", idle[0], error)
            finally:
                self._let_go(idle[0], token)


def has_mounts(home: NodeHome) -> bool:
    return bool(mounts.mount_points(_folder_of(home)))


def _folder_of(home: NodeHome) -> Path:
    return home.folder.resolve() / "volumes"


def _writable(attachments: tuple[Attachment, ...]) -> list[Attachment]:
    return [each for each in attachments if not each.read_only]


def _terms_of(attachment: Attachment) -> Terms:
    return Terms(attachment.size_bytes, sparse=attachment.implied or attachment.size_bytes is None)


async def _no_copies(copy: Snapshot, _folder: Path) -> Marks:
    raise HostError(f"This node cannot fetch copy {copy.id}.")


def _mount(disk: Disk, *, anew_if_failed: bool) -> None:
    disk.mount()
    if anew_if_failed and disk.has_failed():
        log.warning("The disk in %s has met an error, and is mounted anew.", disk.folder)
        disk.unmount()
        disk.mount()
    disk.fit_into(room_at(disk.folder))


def _unseal(disk: Disk, must_suit: Snapshot | None) -> bool:
    if must_suit and not disk.seals.holds(must_suit.id):
        return False
    disk.seals.break_all()
    return True


def _seal(disk: Disk, snapshot: str, final: bool) -> None:
    disk.sync()
    if disk.has_failed():
        raise OSError(errno.EIO, "It has lost writes")
    disk.seals.add([snapshot], intact=final)


def _remove_or_warn(disk: Disk) -> None:
    try:
        disk.remove()
    except OSError as error:
        log.warning("Cannot delete %s, which the next agent will try again: %s", disk.folder, error)
