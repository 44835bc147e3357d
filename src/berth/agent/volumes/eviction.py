"""Makes room on the node by giving up the disks that have lain unused for longest.

The node only offers them. If a disk's copy is current, the server takes it off the record and has it deleted like any
other, and its holder's next start makes a new one from the copy.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from time import monotonic

import aiohttp
import msgspec

from berth.agent.linux.groups import poll_until
from berth.agent.storage import cache
from berth.agent.storage.remote import Request
from berth.agent.volumes.disks import Disks
from berth.model.errors import BerthError
from berth.model.link.volumes import MAX_OFFERED, DisksOffered, IdleDisk
from berth.system.cancellation import in_thread
from berth.system.disks import space_at

LOOK_EVERY_S = 1.0
OFFER_AGAIN_S = 30.0
DELETION_S = 10.0
"""The next look waits so long for offered disks to go, or it would give up others for the same room."""
MAX_SHARE = 0.02
"""Of the time, for looking in vain."""
FREE_BYTES, FREE_SHARE = cache.FREE_BYTES // 2, cache.FREE_SHARE / 2
"""Disks give way until the lesser of these is free. So the snapshot cache, which is quicker to refill, goes first."""


class Evictor:
    def __init__(self, disks: Disks, request: Request) -> None:
        self._disks, self._request = disks, request
        self._offered_at: dict[str, float] = {}

    async def run(self, needed_bytes: Callable[[], int], awaited_bytes: Callable[[], int]) -> None:
        """They give what the node's tasks need free, and what some waiting work would."""
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            with suppress(aiohttp.ClientError, OSError, BerthError):  # The next look tries again.
                began = monotonic()
                if not await self._offer(needed_bytes(), awaited_bytes()):
                    await asyncio.sleep((monotonic() - began) / MAX_SHARE)

    async def _offer(self, needed_bytes: int, awaited_bytes: int) -> bool:
        """False if room is short, and there is nothing to offer."""
        store = self._disks.store
        space = await in_thread(lambda: space_at(store.folders))
        refused_bytes, store.short_bytes = store.short_bytes, 0
        low_bytes = max(min(FREE_BYTES, int(space.size_bytes * FREE_SHARE)), needed_bytes) - space.free_bytes
        for_new_bytes = refused_bytes or awaited_bytes - space.free_bytes
        if max(low_bytes, for_new_bytes) <= 0:
            return True
        self._offered_at = {disk: at for disk, at in self._offered_at.items() if at > monotonic() - OFFER_AGAIN_S}
        found = await in_thread(self._oldest_first)
        idle = [each for each in found if not (self._disks.is_held(each[0].disk) or each[0].disk in self._offered_at)]
        would_help = for_new_bytes <= sum(size_bytes for _, size_bytes in idle)
        short_bytes, chosen = max(low_bytes, for_new_bytes if would_help else 0), []
        for disk, size_bytes in idle[:MAX_OFFERED]:
            if short_bytes > 0:
                chosen.append(disk)
                short_bytes -= size_bytes
        if not chosen:
            return False
        offer = DisksOffered(chosen, awaited=low_bytes <= 0 and not refused_bytes)
        folders = [store.link(each.disk).resolve() for each in chosen]
        async with (
            asyncio.timeout(cache.ANSWER_TIMEOUT_S),
            self._request("POST", "/v1/idle-disks", data=msgspec.json.encode(offer)) as reply,
        ):
            is_taken = reply.status == HTTPStatus.OK
        if is_taken:
            self._offered_at |= {each.disk: monotonic() for each in chosen}
            await poll_until(lambda: not any(folder.exists() for folder in folders), DELETION_S)
        return True

    def _oldest_first(self) -> list[tuple[IdleDisk, int]]:
        """With the room that each takes."""
        found = []
        for name in self._disks.store.ids():
            with suppress(OSError):
                if (disk := self._disks.store.find(name)) and disk.image and (noted := disk.holder()):
                    holder, used_at = noted
                    found.append((used_at, IdleDisk(name, holder), disk.image.file.stat().st_blocks * 512))
        return [(disk, size_bytes) for _, disk, size_bytes in sorted(found, key=lambda each: each[0])]
