"""A disk that Berth writes to, and the rule by which it is under pressure: too full for what must yet be saved."""

import re
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

MIN_MARGIN_BYTES, MAX_MARGIN_BYTES = 32 << 20, 512 << 20
"""A twentieth of a disk, within these bounds, is for all that is no snapshot: logs, journals, a database."""
MIN_FREE_FILES = 256
CLEARING_FACTOR = 1.25
CLEAR_AFTER_S = 3.0
NEED_REMEMBERED_S = 60.0
"""Pressure ends by the greatest need of this long, so an actor that wakes and sleeps does not switch it on and off."""

_PLACE = re.compile(
    r"(?<= disk) at /[^\n]{0,4096}?(?= has room for only | was nearly full | is full, or | is nearly full: )"
)


class Space(Struct, frozen=True, kw_only=True, rename="camel"):
    """What the file system says."""

    path: str
    """A folder of Berth's on it. Empty to a token of one namespace."""
    device: int
    size_bytes: int
    free_bytes: int
    free_files: int | None = None
    """Null if the file system has no fixed number of inodes."""


class Disk(Space, frozen=True, kw_only=True):
    saves_bytes: int = 0
    """What the snapshots that are yet to be written there would take."""
    needed_bytes: int = 0
    """With less than this free, it is under pressure. That is more while it is, so that it does not flap."""
    pressure: bool = False

    def describe(self, whose: str = "The") -> str:
        disk = f"{whose} disk at {self.path}" if self.path else f"{whose} disk"
        if self.free_files is not None and self.free_files < MIN_FREE_FILES * CLEARING_FACTOR:
            return f"{disk} has room for only {self.free_files} more files."
        free = f"{show_bytes(self.free_bytes)} of {show_bytes(self.size_bytes)} is free"
        if self.free_bytes >= self.needed_bytes:
            return f"{disk} was nearly full a moment ago: {free}."
        state = "is full, or cannot be written" if self.free_bytes < 1 << 20 else "is nearly full"
        purpose = f", {show_bytes(self.saves_bytes)} of it for snapshots" if self.saves_bytes >= 1 << 20 else ""
        return f"{disk} {state}: {free}, and it needs {show_bytes(self.needed_bytes)}{purpose}."


def without_paths(text: str) -> str:
    """Of a text that may hold what `Disk.describe` has said."""
    return _PLACE.sub("", text)


def room_for_saves(sizes_bytes: Sequence[int]) -> int:
    """All may have to be saved at once, as at a shutdown. One that is being stored is on the disk in two forms."""
    return sum(sizes_bytes) + max(sizes_bytes, default=0)


class PressureGauge:
    """Judges one disk over time. Pressure begins at once, and ends when there has been room to spare for a while."""

    def __init__(self) -> None:
        self._pressure = False
        self._short_at = 0.0
        self._peaks: deque[tuple[float, int]] = deque()
        """When each need was last seen, of those that no later one has matched. So the greatest is first."""

    def judge(self, space: Space, saves_bytes: int, now: float) -> Disk:
        needed_bytes = saves_bytes + min(max(space.size_bytes // 20, MIN_MARGIN_BYTES), MAX_MARGIN_BYTES)
        clearing_bytes = int(self._greatest(needed_bytes, now) * CLEARING_FACTOR)
        least_bytes, least_files = needed_bytes, float(MIN_FREE_FILES)
        if self._pressure:
            least_bytes, least_files = clearing_bytes, MIN_FREE_FILES * CLEARING_FACTOR
        if space.free_bytes < least_bytes or (space.free_files is not None and space.free_files < least_files):
            self._pressure, self._short_at = True, now
        elif now - self._short_at >= CLEAR_AFTER_S:
            self._pressure = False
        return Disk(
            path=space.path,
            device=space.device,
            size_bytes=space.size_bytes,
            free_bytes=space.free_bytes,
            free_files=space.free_files,
            saves_bytes=saves_bytes,
            needed_bytes=clearing_bytes if self._pressure else needed_bytes,
            pressure=self._pressure,
        )

    def _greatest(self, needed_bytes: int, now: float) -> int:
        while self._peaks and self._peaks[-1][1] <= needed_bytes:
            self._peaks.pop()
        self._peaks.append((now, needed_bytes))
        while self._peaks[0][0] < now - NEED_REMEMBERED_S:
            self._peaks.popleft()
        return self._peaks[0][1]


def show_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 10 << 30 else f"{count >> 20:,} MiB"
