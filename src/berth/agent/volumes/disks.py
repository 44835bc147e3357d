"""Gives disks to attempts, from before a start until nothing of the task is left, and lends them for a while."""

import errno
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial

from berth.agent.host import HostError, NodeHome, host_action
from berth.agent.volumes.disk import Disk, room_at
from berth.agent.volumes.fingerprinter import Fingerprinter
from berth.agent.volumes.store import DiskStore
from berth.agent.volumes.uses import Use, Uses
from berth.model.api.status import Reason
from berth.model.attempts import Attachment, Launch, Snapshot
from berth.system.cancellation import in_thread

log = logging.getLogger(__name__)


class Disks:
    def __init__(self, home: NodeHome) -> None:
        self.store = store = DiskStore(home)
        self._uses = Uses(store)
        self._attached: dict[str, tuple[Attachment, ...]] = {}
        self._fingerprinter = Fingerprinter()

    async def recover(self) -> None:
        """Called once, first."""
        self._uses.update({name: Use(disk) for name, disk in (await in_thread(self.store.recover)).items()})

    # For an attempt.

    async def attach(self, launch: Launch) -> None:
        """Before its start. A disk for which a blank might do is left for `provide` to make."""
        self._attached[launch.attempt], golden = launch.volumes, launch.cold_start is not None
        for each in sorted(launch.volumes, key=lambda each: each.disk):
            use = self._uses.hold(each.disk, launch.attempt)
            while not each.read_only and self._attempts_among(use.writers) - {launch.attempt}:
                await use.next_release()
            self._uses.hold(each.disk, launch.attempt, write=not each.read_only)
            with host_action(f'prepare the volume "{each.name}"'):
                await self._uses.open(each, make=each.origin is not None and not golden)
                if use.disk and not each.read_only and use.disk.is_smaller_than(each.size_bytes):
                    while use.holders - self._attempts_among(use.holders):  # A borrower soon lets go.
                        await use.next_release()
                    await self._uses.grow(each)
        # Whether a golden snapshot suits a volume is for its runtime to say.
        must_suit = launch.restore if launch.restores_memory and not (golden or launch.salvages) else None
        for each in _writable(launch.volumes):
            disk = self._uses[each.disk].disk
            with host_action(f'prepare the volume "{each.name}"'):
                suits = await in_thread(partial(_unseal, disk, must_suit)) if disk else not must_suit
            if not suits:
                message = f'The volume "{each.name}" has changed since its memory was saved.'
                raise HostError(message, Reason.VOLUME_CHANGED)
            if disk and must_suit:
                self._fingerprinter.follow(disk, must_suit.id)

    def lacking(self, launch: Launch) -> list[Attachment]:
        """Those of its volumes that have no disk yet."""
        return [each for each in launch.volumes if self._uses[each.disk].disk is None]

    async def provide(self, launch: Launch, blanks: Mapping[str, Disk] = {}) -> dict[str, Disk]:
        """For its runtime: its disks, mounted, by key. Each that it lacks is taken from `blanks`, or else made."""
        for each in self.lacking(launch):
            with host_action(f'make the volume "{each.name}"'):
                await self._uses.make(each, blanks.get(each.name))
                if (disk := self._uses[each.disk].disk) and disk.seals.holding() and not each.read_only:
                    await in_thread(disk.seals.break_all)
        return self.of_attempt(launch.attempt)

    def of_attempt(self, attempt: str) -> dict[str, Disk]:
        uses = {each.name: self._uses.get(each.disk) for each in self._attached.get(attempt, ())}
        return {key: use.disk for key, use in uses.items() if use and use.disk}

    def adopt(self, launch: Launch) -> None:
        """It has its disks from an earlier agent. After a reboot they are not mounted, and it needs none."""
        self._attached[launch.attempt] = launch.volumes
        for each in launch.volumes:
            use = self._uses.hold(each.disk, launch.attempt, write=not each.read_only)
            if use.disk is None and (disk := self.store.find(each.disk)) and disk.image is None:
                use.disk = disk

    async def seal(self, launch: Launch, snapshot: str, *, final: bool) -> None:
        """While its task is paused, for good if `final`. A disk that cannot be synced gets no seal."""
        for each in _writable(launch.volumes) if launch.saves_memory else ():
            use = self._uses[each.disk]
            if (disk := use.disk) and use.writers == {launch.attempt}:
                try:
                    await in_thread(partial(_seal, disk, snapshot, final))
                except OSError as error:
                    log.warning("Disk %s cannot be sealed, so %s will not suit it: %s", each.disk, snapshot, error)
                if not final:
                    self._fingerprinter.follow(disk, snapshot)

    def note_still(self, attempt: str, since: str | None) -> None:
        """It has taken no step since this save; or, with None, it is about to."""
        for each in _writable(self._attached.get(attempt, ())):
            if (use := self._uses.get(each.disk)) and attempt in use.writers:
                use.still_since = since if len(use.writers) == 1 else None

    async def release(self, attempt: str) -> None:
        """Once nothing of its task is left. Idempotent."""
        attachments = self._attached.get(attempt, ())
        for each in _writable(attachments):
            if (use := self._uses.get(each.disk)) and (disk := use.disk) and attempt in use.writers:
                await self._fingerprinter.forget(disk)
                if use.still_since and use.writers == {attempt}:
                    with suppress(OSError):  # Its files' ctimes will tell.
                        await in_thread(partial(disk.seals.confirm, use.still_since))
        self._attached.pop(attempt, None)
        for each in attachments:
            self._uses.let_go(each.disk, attempt)

    async def look(self) -> dict[str, str]:
        """Keep the attempts' disks within the node's room. Returns, by attempt, a volume that takes no more writes."""

        def look() -> dict[str, str]:
            room_bytes = room_at(self.store.folders)
            for _, _, disk in held:
                disk.fit_into(room_bytes)
            return {attempt: key for attempt, key, disk in held if disk.has_failed()}

        settled = (each for each, its in self._attached.items() if not any(map(self._is_changing, its)))
        held = [(attempt, *each) for attempt in settled for each in self.of_attempt(attempt).items()]
        return await in_thread(look) if held else {}

    def _is_changing(self, attachment: Attachment) -> bool:
        return attachment.disk in self._uses and self._uses[attachment.disk].lock.locked()

    def _attempts_among(self, holders: set[object]) -> set[object]:
        return {each for each in holders if each in self._attached}

    # For copies, and for users' files.

    @asynccontextmanager
    async def borrowed(self, disk: str | Attachment, *, write: bool = False) -> AsyncIterator[Disk]:
        """It stays mounted meanwhile. Given an attachment it may be made; given an id it must exist, or VOLUME_LOST."""
        wanted = Attachment(name=disk, disk=disk, size_bytes=None, required=True) if isinstance(disk, str) else disk
        use = self._uses.hold(wanted.disk, token := object(), write=write)
        try:
            await self._uses.open(wanted, make=True)
            assert use.disk
            if write:
                await self._uses.grow(wanted)
                await in_thread(use.disk.seals.break_all)
            yield use.disk
        finally:
            self._uses.let_go(wanted.disk, token)

    def has_writer(self, disk: str) -> bool:
        return disk in self._uses and bool(self._uses[disk].writers)

    def is_held(self, disk: str) -> bool:
        return disk in self._uses and bool(self._uses[disk].holders)

    async def remove(self, disk: str) -> None:
        """It need not exist. Raises OSError if it is in use."""
        await self._uses.remove(disk)

    async def close(self) -> None:
        """Unmount all that no task has."""
        await self._fingerprinter.close()
        await self.store.close()
        await self._uses.close()


def _writable(attachments: tuple[Attachment, ...]) -> list[Attachment]:
    return [each for each in attachments if not each.read_only]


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
