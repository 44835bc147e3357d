"""How this process is doing: how late its event loop runs, and what it has of memory and disk."""

import asyncio
import os
import resource
from pathlib import Path
from time import monotonic

from berth.model.link.metrics import Histogram

SAMPLE_PERIOD_S = 0.1


async def measure_lag(lag: Histogram) -> None:
    """Until cancelled. A stall is one observation however long it lasts, so the sum says more than a quantile."""
    while True:
        due_at = monotonic() + SAMPLE_PERIOD_S
        await asyncio.sleep(SAMPLE_PERIOD_S)
        lag.observe(monotonic() - due_at)


def memory_bytes() -> int:
    """Resident. Zero if it cannot be read, as when no file descriptor is left."""
    try:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()
    except OSError:
        return 0


def free_bytes(folder: Path) -> int:
    """What can still be written there: nothing, if the disk has failed or turned read-only."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return 0
    return 0 if disk.f_flag & os.ST_RDONLY else disk.f_bavail * disk.f_frsize
