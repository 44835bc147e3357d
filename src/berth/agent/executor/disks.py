"""Watches the node's disks, against what it would take to save every task that can be saved."""

import asyncio
from contextlib import suppress
from pathlib import Path
from time import monotonic

from berth.agent.executor.launches import Launches
from berth.model.attempts import Launch
from berth.model.disks import CLEARING_FACTOR, Disk, room_for_saves
from berth.system.disks import DiskWatch, archive_bytes

MAX_MEASURING_SHARE = 0.02
"""Of the time. A folder of many files is thus measured seldom."""
MAX_AGE_S = 60.0


class NodeDisks:
    def __init__(self, launches: Launches) -> None:
        self._launches = launches
        self._watch = DiskWatch("The node's")
        self._sizes: dict[str, tuple[int, float]] = {}
        """By attempt, the bytes of its next snapshot, and when to measure that again."""

    @property
    def latest(self) -> list[Disk]:
        return self._watch.disks

    @property
    def room_wanted_bytes(self) -> int:
        """On the snapshots' disk, so as to stay clear of pressure."""
        disk = max(self.latest, key=lambda each: each.saves_bytes, default=None)
        return int(disk.needed_bytes * CLEARING_FACTOR) if disk and disk.saves_bytes else 0

    async def look(self) -> None:
        await asyncio.to_thread(self._look, [each for each in self._launches.values() if each.can_checkpoint])

    def _look(self, launches: list[Launch]) -> None:
        self._sizes = {launch.attempt: self._size_of(launch, len(launches)) for launch in launches}
        home, saves_bytes = self._launches.home, room_for_saves([size for size, _ in self._sizes.values()])
        self._watch.look({home.folder: 0, home.snapshots: saves_bytes, home.logs: 0})

    def _size_of(self, launch: Launch, among: int) -> tuple[int, float]:
        began = monotonic()
        if (known := self._sizes.get(launch.attempt)) and began < known[1]:
            return known
        runtime = self._launches.runtimes.get(launch.runtime)
        contents = None
        with suppress(OSError):  # It may be going.
            contents = runtime.snapshot_contents(launch.attempt) if runtime else None
        if contents is None:
            contents = launch.restore.size_bytes if launch.restore else 0
        size_bytes = archive_bytes(contents) if isinstance(contents, Path) else contents
        return size_bytes, began + min((monotonic() - began) * among / MAX_MEASURING_SHARE, MAX_AGE_S)
