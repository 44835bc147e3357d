"""Who holds each disk, and which stay mounted. Only those that are held or mounted take any memory."""

import asyncio
import errno
import logging
from dataclasses import dataclass, field
from functools import partial

from berth.agent.host import HostError
from berth.agent.volumes.disk import Disk, room_at
from berth.agent.volumes.store import DiskStore, terms_of
from berth.model.api.status import Reason
from berth.model.attempts import Attachment
from berth.system.cancellation import TaskSet, in_thread, uninterrupted

log = logging.getLogger(__name__)

MAX_IDLE_MOUNTS = 64
"""Each has a loop device and a kernel thread. The least recently used goes first."""


@dataclass
class Use:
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


class Uses(dict[str, Use]):
    """By the disk's id, the least recently used first."""

    def __init__(self, store: DiskStore) -> None:
        self._store = store
        self._background = TaskSet(log)

    def hold(self, disk: str, holder: object, *, write: bool = False) -> Use:
        use = self.setdefault(disk, Use())
        use.holders.add(holder)
        if write:
            use.writers.add(holder)
            use.still_since = None
        return use

    def let_go(self, disk: str, holder: object) -> None:
        if (use := self.pop(disk, None)) is None:
            return
        use.holders.discard(holder)
        use.writers.discard(holder)
        use.released.set()
        if use.holders or use.disk:
            self[disk] = use
        if not self._background and len(self._idle()) > MAX_IDLE_MOUNTS:
            self._background.start(self._trim(MAX_IDLE_MOUNTS))

    async def open(self, wanted: Attachment, *, make: bool) -> None:
        """Mount one that is held."""
        async with (use := self[wanted.disk]).lock:
            link = self._store.link(wanted.disk)
            if (deleted := use.disk) and not (deleted.exists() and link.is_symlink()):
                use.disk = None
                await in_thread(deleted.unmount)
            use.disk = use.disk or self._store.find(wanted.disk)
            if use.disk:
                await in_thread(partial(_mount, use.disk, anew_if_failed=len(use.holders) == 1))
            elif wanted.required:
                message = f'This node no longer has the disk of the volume "{wanted.name}", {link}.'
                raise HostError(message, Reason.VOLUME_LOST)
            elif make:
                await uninterrupted(self._claim(await self._store.make_blank(wanted), wanted))

    async def make(self, wanted: Attachment, blank: Disk | None) -> None:
        """One that is held, unless another holder has made it."""
        async with (use := self[wanted.disk]).lock:
            if use.disk is None:
                await uninterrupted(self._claim(blank or await self._store.make_blank(wanted), wanted))

    async def grow(self, wanted: Attachment) -> None:
        async with (use := self[wanted.disk]).lock:
            if use.disk and use.disk.is_smaller_than(wanted.size_bytes):
                await in_thread(partial(use.disk.grow, terms_of(wanted), in_use=len(use.holders) > 1))

    async def remove(self, disk: str) -> None:
        use = self.hold(disk, token := object())
        try:
            async with use.lock:
                if use.holders != {token}:
                    raise OSError(errno.EBUSY, "It is still in use")
                use.disk = None
                await uninterrupted(self._store.delete(disk))
        finally:
            self.let_go(disk, token)

    async def close(self) -> None:
        """Unmount all that nobody holds."""
        await self._background.close()
        await self._trim(0)

    async def _claim(self, blank: Disk, wanted: Attachment) -> None:
        await self._store.name(blank, wanted.disk)
        self[wanted.disk].disk = blank

    def _idle(self) -> list[str]:
        return [disk for disk, use in self.items() if not use.holders]

    async def _trim(self, keep: int) -> None:
        while len(idle := self._idle()) > keep:
            use = self.hold(idle[0], token := object())
            try:
                async with use.lock:
                    if disk := use.disk:
                        use.disk = None
                        await in_thread(disk.unmount)
            except OSError as error:
                log.warning("Disk %s cannot be unmounted: %s", idle[0], error)
            finally:
                self.let_go(idle[0], token)


def _mount(disk: Disk, *, anew_if_failed: bool) -> None:
    disk.mount()
    if anew_if_failed and disk.has_failed():
        log.warning("The disk in %s has met an error, and is mounted anew.", disk.folder)
        disk.unmount()
        disk.mount()
    disk.fit_into(room_at(disk.folder))
