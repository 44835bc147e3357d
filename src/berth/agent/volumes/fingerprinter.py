"""Gives a seal its fingerprint while the task runs on, if its disk was too large for that to be done in the pause."""

import asyncio
import logging
import threading
import time
from functools import partial

from berth.agent.storage import remote
from berth.agent.volumes.disk import Disk
from berth.system.cancellation import TaskSet, uninterrupted

log = logging.getLogger(__name__)

DELAY_S = 0.5
"""A wake, or the rest of a save, goes first."""
MAX_SHARE = 0.1
"""Of one CPU, for each disk."""
MAX_AT_ONCE = 2


class Fingerprinter:
    def __init__(self) -> None:
        self._wanted: dict[Disk, str] = {}
        self._tasks: dict[Disk, asyncio.Task[None]] = {}
        self._all = TaskSet(log)
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)

    def follow(self, disk: Disk, snapshot: str) -> None:
        """The disk stays mounted until `forget`."""
        if disk.seals.lacks_fingerprint(snapshot):
            self._wanted[disk] = snapshot
            if disk not in self._tasks or self._tasks[disk].done():
                self._tasks[disk] = self._all.start(self._work(disk))

    async def forget(self, disk: Disk) -> None:
        self._wanted.pop(disk, None)
        if task := self._tasks.pop(disk, None):
            await remote.end([task])

    async def close(self) -> None:
        await self._all.close()

    async def _work(self, disk: Disk) -> None:
        await asyncio.sleep(DELAY_S)
        while disk in self._wanted:
            async with self._slots:
                cancelled = threading.Event()
                work = asyncio.ensure_future(asyncio.to_thread(_take, disk, self._wanted.pop(disk), cancelled))
                try:
                    used_s = await asyncio.shield(work)
                finally:
                    cancelled.set()
                    await uninterrupted(asyncio.gather(work, return_exceptions=True))
            await asyncio.sleep(used_s / MAX_SHARE)


def _take(disk: Disk, snapshot: str, cancelled: threading.Event) -> float:
    """Returns the CPU time that it took."""
    began_s = time.thread_time()
    disk.seals.add_fingerprint(snapshot, partial(_unless, cancelled))
    return time.thread_time() - began_s


def _unless(cancelled: threading.Event, _bytes: int) -> None:
    if cancelled.is_set():
        raise InterruptedError
