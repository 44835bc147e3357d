"""Whether a sandbox is at rest, by a measure that the machine's load does not change."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path

WINDOW_S = 0.2


async def is_at_rest(actor):
    """A program that spins is on a CPU or waiting for one all the time, however little of one it gets."""
    pids = actor.node.processes(actor.attempt)
    before, began = _runnable_ns(pids), time.monotonic_ns()
    await asyncio.sleep(WINDOW_S)
    elapsed, after = time.monotonic_ns() - began, _runnable_ns(pids)
    assert after, "The sandbox has no threads."
    return sum(ns - before.get(thread, 0) for thread, ns in after.items()) < elapsed / 2


def _runnable_ns(pids):
    threads = {}
    for pid in pids:
        for path in Path(f"/proc/{pid}/task").glob("*/schedstat"):
            with suppress(OSError):
                running, waiting, _ = map(int, path.read_text().split())
                threads[path] = running + waiting
    return threads
