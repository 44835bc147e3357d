"""Fills a new disk from a copy whose packs are on this node."""

import asyncio
import threading
from pathlib import Path

from berth.agent.host import HostError
from berth.agent.monitoring import progress
from berth.agent.volumes.marks import Marks
from berth.model.api.status import Reason
from berth.model.attempts import Progress, Snapshot
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.snapshots.trees.restoring import restore
from berth.system.cancellation import uninterrupted


async def unpack(directory: SnapshotDirectory, copy: Snapshot, folder: Path) -> Marks:
    done_bytes, cancelled = 0, threading.Event()

    def advanced(count: int) -> None:
        nonlocal done_bytes
        if cancelled.is_set():
            raise InterruptedError
        done_bytes += count

    work = asyncio.ensure_future(asyncio.to_thread(restore, directory, copy.id, folder, advanced))
    try:
        with progress.tracked(lambda: Progress("Unpacking its volume", done_bytes, copy.size_bytes, Reason.HOST_ERROR)):
            return Marks.from_notes(await asyncio.shield(work))
    except Damaged as damage:
        raise HostError(f"Copy {copy.id} of its volume cannot be restored: {damage}.") from None
    finally:
        cancelled.set()
        await uninterrupted(asyncio.gather(work, return_exceptions=True))
