"""Syncs a large file while gVisor is still writing it, so that little is left for the sync at its end."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from berth.system.cancellation import in_thread, uninterrupted
from berth.system.files import sync

STEP_BYTES = 32 << 20
LOOK_EVERY_S = 0.02


@asynccontextmanager
async def following(file: Path) -> AsyncIterator[None]:
    """Linux reports a failed write once, so no later sync would. This therefore awaits its own, and raises."""
    written = asyncio.Event()
    task = asyncio.create_task(_follow(file, written))
    try:
        yield
    finally:
        written.set()
        await uninterrupted(task)


async def _follow(file: Path, written: asyncio.Event) -> None:
    synced_bytes = 0
    while not written.is_set():
        if file.exists() and (size_bytes := file.stat().st_size) - synced_bytes >= STEP_BYTES:
            await in_thread(lambda: sync(file))
            synced_bytes = size_bytes
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(written.wait(), LOOK_EVERY_S)
