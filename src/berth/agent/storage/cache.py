"""Keeps a node's snapshots within a size, by evicting the least recently used.

An image can go as soon as it has been packed, and costs its next wake only the time to assemble it. Packs are a cache
too, unless the folder is the server's. The node never decides by itself that those are safe to lose: it asks the
server, which looks for its own copy first. So there is nothing to remember over a restart but the time of last use,
which is that of the folder.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Container
from contextlib import suppress
from http import HTTPStatus
from itertools import count

import aiohttp
import msgspec

from berth.agent.storage.packer import Packer
from berth.agent.storage.remote import Request
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Unavailable
from berth.model.link.caches import MAX_EVICTIONS, CacheAnswer, CacheReport
from berth.model.timeouts import stretched
from berth.snapshots.chunks.packs import is_pack
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged, SnapshotFolder, is_essential
from berth.snapshots.packed import PackedFolder
from berth.system.cancellation import in_thread
from berth.system.disks import space_at

log = logging.getLogger(__name__)

DEFAULT_BYTES = 10 << 30
MAX_SNAPSHOTS = 10_000
"""However small they are, since the server keeps a list of them."""
PACKS_SHARE = 0.5
"""Of the size: how much packs may keep when images want it too."""
FREE_BYTES, FREE_SHARE = 2 << 30, 0.2
"""Whatever its size, the cache gives way until its disk has the lesser of these free."""
PAUSE_S = 0.5
DISK_CHECK_S = 5.0
MAX_RETRY_PAUSE_S = 15.0
ANSWER_TIMEOUT_S = stretched(60.0)

Files = dict[str, int]
"""Sizes, by a name that only the snapshots that share a file have in common."""


class SnapshotCache:
    def __init__(
        self,
        directory: SnapshotDirectory,
        packer: Packer,
        request: Request,
        in_use: Callable[[], Container[str]],
        deleting: asyncio.Lock,
    ) -> None:
        """Whoever else deletes snapshots holds `deleting` meanwhile."""
        self._directory, self._packer, self._request = directory, packer, request
        self._in_use, self._deleting = in_use, deleting
        self._images: dict[str, Files] = {}
        self._packed: dict[str, Files] = {}
        self._reported: set[str] | None = None
        self._shared: bool | None = None
        self._evicting: str | None = None
        self._dirty = asyncio.Event()
        self.needed_bytes = 0
        """What the node's tasks need free in order to be saved. The cache gives way to that too."""

    def mark_dirty(self) -> None:
        """What is in the folder, what is in use, or what the server knows may have changed."""
        self._dirty.set()

    def reconnected(self) -> None:
        self._shared = None
        self.mark_dirty()

    async def use(self, snapshot: str) -> None:
        """It must be among `in_use` already. Once this returns it is here or gone, and will not be evicted."""
        if snapshot == self._evicting:
            async with self._deleting:
                pass
        with suppress(OSError):
            os.utime(self._directory.images.folder(snapshot))

    async def run(self, limit_bytes: int) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._dirty.wait(), DISK_CHECK_S)
            if not (self._dirty.is_set() or self._shortfall_bytes()):
                continue
            for failures in count():
                self._dirty.clear()
                try:
                    if await self.trim(limit_bytes):
                        break
                except (aiohttp.ClientError, OSError, BerthError, msgspec.DecodeError) as error:
                    if failures == 3:
                        log.warning("The snapshot cache cannot be trimmed yet: %s", str(error) or "no answer")
                await asyncio.sleep(PAUSE_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._dirty.wait(), back_off_s(failures + 1, MAX_RETRY_PAUSE_S))
            await asyncio.sleep(PAUSE_S)

    async def trim(self, limit_bytes: int) -> bool:
        """Evict what can be, and tell the server what is left. False if it is worth trying again later."""
        self._images = await in_thread(lambda: _measure(self._directory.images, self._images))
        # This much needs no server.
        await self._evict_images(min(limit_bytes, _total(self._images) - self._shortfall_bytes()))
        if self._shared is None:  # The server's own packs may be far too many to list.
            await self._ask(CacheReport())
        if self._shared:
            return True
        self._packed = await in_thread(lambda: _measure(self._directory.packed, self._packed))
        await self._evict_images(limit_bytes - min(_total(self._packed), limit_bytes * PACKS_SHARE))
        self._packed = await in_thread(lambda: _measure(self._directory.packed, self._packed))
        if shortfall_bytes := self._shortfall_bytes():
            limit_bytes = min(limit_bytes, _total(self._images) + _total(self._packed) - shortfall_bytes)
        refused = await self._evict_snapshots(limit_bytes)
        return await self._report() and not refused

    def _shortfall_bytes(self) -> int:
        space = space_at(self._directory.path)
        return max(0, max(min(FREE_BYTES, int(space.size_bytes * FREE_SHARE)), self.needed_bytes) - space.free_bytes)

    async def _oldest_first(self, snapshots: set[str]) -> list[str]:
        """Of those that are not in use."""

        def used_at(snapshot: str) -> int:
            for folder in (self._directory.images, self._directory.packed):
                with suppress(FileNotFoundError):
                    return folder.folder(snapshot).stat().st_mtime_ns
            return 0

        in_use = self._in_use()
        return await in_thread(lambda: sorted((each for each in snapshots if each not in in_use), key=used_at))

    # Images.

    async def _evict_images(self, limit_bytes: float) -> None:
        total_bytes = _total(self._images)
        if total_bytes <= limit_bytes and len(self._images) <= MAX_SNAPSHOTS:
            return
        for snapshot in await self._oldest_first(set(self._images)):
            size_bytes = sum(self._images[snapshot].values())
            if await self._is_safely_packed(snapshot) and await self._evict(snapshot, self._remove_image):
                total_bytes -= size_bytes
            if total_bytes <= limit_bytes and len(self._images) <= MAX_SNAPSHOTS:
                return

    async def _is_safely_packed(self, snapshot: str) -> bool:
        """This is the last chance to mend its packs, so it reads them all."""
        return await self._packer.packed(snapshot) and await self._packer.mended(snapshot)

    def _remove_image(self, snapshot: str) -> None:
        used_at = self._directory.images.folder(snapshot).stat().st_mtime_ns
        os.utime(self._directory.packed.folder(snapshot), ns=(used_at, used_at))
        self._directory.images.remove(snapshot)

    # Whole snapshots.

    async def _evict_snapshots(self, limit_bytes: int) -> bool:
        """Returns whether the server has refused any."""
        refused, held = False, {*self._images, *self._packed}
        if not self._next_unwanted(limit_bytes, list(held)):
            return False
        queue = await self._oldest_first(held)
        while unwanted := self._next_unwanted(limit_bytes, queue):
            del queue[: len(unwanted)]
            evictable = (await self._ask(CacheReport(unwanted=unwanted))).evictable
            refused |= len(evictable) < len(unwanted)
            for snapshot in evictable:
                if self._reported is not None:
                    self._reported.add(snapshot)  # The server knows of one that was taken here without being told.
                await self._packer.forget(snapshot)
                if await self._evict(snapshot, self._directory.remove):
                    self._packed.pop(snapshot, None)
        return refused

    def _next_unwanted(self, limit_bytes: int, queue: list[str]) -> list[str]:
        """As many from the front of the queue as would bring the rest within the limit."""
        left_bytes, left = _total(self._images) + _total(self._packed), len({*self._images, *self._packed})
        holders = Counter(name for files in (*self._images.values(), *self._packed.values()) for name in files)
        for taken, snapshot in enumerate(queue[:MAX_EVICTIONS]):
            if left_bytes <= limit_bytes and left <= MAX_SNAPSHOTS:
                return queue[:taken]
            holders.subtract((files := self._images.get(snapshot, {}) | self._packed.get(snapshot, {})).keys())
            left_bytes, left = left_bytes - sum(size for name, size in files.items() if not holders[name]), left - 1
        return queue[:MAX_EVICTIONS]

    async def _evict(self, snapshot: str, remove: Callable[[str], None]) -> bool:
        async with self._deleting:
            if snapshot in self._in_use():  # A wake may have begun meanwhile.
                return False
            self._evicting = snapshot
            try:
                await in_thread(lambda: remove(snapshot))
            except FileNotFoundError:
                pass
            except OSError as error:
                log.warning("Cannot evict snapshot %s: %s", snapshot, error)
                return False
            finally:
                self._evicting = None
        self._images.pop(snapshot, None)
        return True

    # The server.

    async def _report(self) -> bool:
        held, reported = {*self._images, *self._packed}, self._reported
        if held == reported:
            return True
        self._reported = None  # If the answer is lost, there is no telling what the server knows.
        before = reported or set()
        report = CacheReport(whole=reported is None, added=sorted(held - before), removed=sorted(before - held))
        if known := (await self._ask(report)).known:
            self._reported = held
        return known

    async def _ask(self, report: CacheReport) -> CacheAnswer:
        async with (
            asyncio.timeout(ANSWER_TIMEOUT_S),
            self._request("POST", "/v1/snapshot-cache", data=msgspec.json.encode(report)) as reply,
        ):
            if reply.status != HTTPStatus.OK:
                raise Unavailable(f"The server answered with HTTP status {reply.status}.")
            answer = msgspec.json.decode(await reply.read(), type=CacheAnswer)
        self._shared = answer.shared
        if not answer.known:
            self._reported = None
        return answer


def _measure(folder: SnapshotFolder, known: dict[str, Files]) -> dict[str, Files]:
    """Copies of the host's files are left out, as the node has each once and for as long as it needs it."""

    def files(snapshot: str) -> Files:
        with suppress(Damaged):
            listed = folder.manifest(snapshot).files
            absent = folder.elsewhere(snapshot) if isinstance(folder, PackedFolder) else set()
            own = ((name, file.size_bytes) for name, file in listed.items() if name not in absent)
            return {name if is_pack(name) else f"{snapshot}/{name}": size for name, size in own if is_essential(name)}
        return {}

    return {each: known.get(each) or files(each) for each in folder.ids()}


def _total(snapshots: dict[str, Files]) -> int:
    return sum({name: size for files in snapshots.values() for name, size in files.items()}.values())
