"""Keeping a node's snapshots within a size, by evicting the least recently used.

The node never decides by itself that a snapshot is safe to lose. It asks the server, which looks for its own copy
first. So there is nothing to remember over a restart but the time of last use, which is that of the folder.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Container
from contextlib import suppress
from http import HTTPStatus
from itertools import count

import aiohttp
import msgspec

from berth.agent.storage.transfers import Request
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Unavailable
from berth.model.link.caches import MAX_EVICTIONS, CacheAnswer, CacheReport
from berth.model.timeouts import stretched
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread

log = logging.getLogger(__name__)

DEFAULT_BYTES = 10 << 30
MAX_SNAPSHOTS = 10_000
"""However small they are, since the server keeps a list of them."""
PAUSE_S = 0.5
MAX_RETRY_PAUSE_S = 15.0
ANSWER_TIMEOUT_S = stretched(60.0)


class SnapshotCache:
    def __init__(
        self, snapshots: SnapshotFolder, request: Request, in_use: Callable[[], Container[str]], deleting: asyncio.Lock
    ) -> None:
        """Whoever else deletes snapshots holds `deleting` meanwhile."""
        self._snapshots, self._request, self._in_use, self._deleting = snapshots, request, in_use, deleting
        self._sizes: dict[str, int] = {}
        self._reported: set[str] | None = None
        self._shared: bool | None = None
        self._evicting: str | None = None
        self._dirty = asyncio.Event()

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
            os.utime(self._snapshots.folder(snapshot))

    async def run(self, limit_bytes: int) -> None:
        while True:
            await self._dirty.wait()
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
        if self._shared is None:  # The server's own folder may be far too large to list.
            await self._ask(CacheReport())
        if self._shared:
            return True
        self._sizes = await in_thread(self._measure)
        refused = False
        if self._over(limit_bytes, self._sizes):
            in_use = self._in_use()
            queue = [each for each in await in_thread(self._newest_first) if each not in in_use]
            while unwanted := self._next_unwanted(limit_bytes, queue):
                evictable = (await self._ask(CacheReport(unwanted=unwanted))).evictable
                refused |= len(evictable) < len(unwanted)
                for snapshot in evictable:
                    await self._evict(snapshot)
        return await self._report() and not refused

    def _measure(self) -> dict[str, int]:
        def size(snapshot: str) -> int:
            return found.size_bytes if (found := self._snapshots.find(snapshot)) else 0

        return {each: self._sizes.get(each) or size(each) for each in self._snapshots.ids()}

    def _newest_first(self) -> list[str]:
        used_at = {}
        for snapshot in self._sizes:
            with suppress(FileNotFoundError):
                used_at[snapshot] = self._snapshots.folder(snapshot).stat().st_mtime_ns
        return sorted(used_at, key=used_at.__getitem__, reverse=True)

    @staticmethod
    def _over(limit_bytes: int, sizes: dict[str, int]) -> bool:
        return sum(sizes.values()) > limit_bytes or len(sizes) > MAX_SNAPSHOTS

    def _next_unwanted(self, limit_bytes: int, queue: list[str]) -> list[str]:
        left, unwanted = dict(self._sizes), list[str]()
        while queue and len(unwanted) < MAX_EVICTIONS and self._over(limit_bytes, left):
            unwanted.append(queue.pop())
            del left[unwanted[-1]]
        return unwanted

    async def _evict(self, snapshot: str) -> None:
        async with self._deleting:
            if snapshot in self._in_use():  # A wake may have begun while the server was being asked.
                return
            self._evicting = snapshot
            if self._reported is not None:
                self._reported.add(snapshot)  # The server knows of one that was taken here without being told.
            try:
                await in_thread(lambda: self._snapshots.remove(snapshot))
                self._sizes.pop(snapshot, None)
            except OSError as error:
                log.warning("Cannot evict snapshot %s: %s", snapshot, error)
            finally:
                self._evicting = None

    async def _report(self) -> bool:
        held, reported = set(self._sizes), self._reported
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
