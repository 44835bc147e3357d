"""How the slow steps of a start, such as pulling an image, tell the agent that they are getting somewhere.

`recovery.startTimeout` counts from a start's last progress. The listener travels in the context of the start's
asyncio task, so no call between the agent and the step has to pass it on.
"""

import asyncio
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from berth.model.attempts import Progress

MAX_PERIOD_S = 1.0
MIN_STEP_BYTES = 64 * 1024
"""Less than this may be the chatter of a tool that has stalled."""

Measure = Callable[[], Progress | None]
"""How far a step has got, or None if that is not known just now."""
Listener = Callable[[Progress | None], None]
"""Hears of each advance, and is given None when a step that it has heard of is done."""

_listener: ContextVar[tuple[Listener, float] | None] = ContextVar("listener", default=None)


def listen(listener: Listener, timeout_s: float) -> None:
    """For the rest of this asyncio task, and often enough for a deadline of `timeout_s`."""
    _listener.set((listener, min(MAX_PERIOD_S, timeout_s / 4)))


@contextmanager
def tracked(measure: Measure) -> Iterator[None]:
    """Report on the block while it runs. A quick one is never measured."""
    if (listening := _listener.get()) is None:
        yield
        return
    (listener, period_s), loop = listening, asyncio.get_running_loop()
    reported: Progress | None = None
    timer: asyncio.TimerHandle

    def sample() -> None:
        nonlocal reported, timer
        timer = loop.call_later(period_s, sample)
        if (found := measure()) and _has_advanced(reported, found):
            listener(reported := found)

    timer = loop.call_later(period_s, sample)
    try:
        yield
    finally:
        timer.cancel()
    if reported:
        listener(None)


def _has_advanced(before: Progress | None, after: Progress) -> bool:
    if before is None or before.activity != after.activity:
        return True
    return abs(after.done_bytes - before.done_bytes) >= MIN_STEP_BYTES  # Fewer, if the step has begun again.


class ToolOutput:
    """A `Measure` of what a program has written, to files and to pipes. Give `follow` to `run` as `on_spawn`."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._counters: Path | None = None

    def follow(self, pid: int) -> None:
        self._counters = Path(f"/proc/{pid}/io")

    def __call__(self) -> Progress | None:
        with suppress(OSError):  # It has just exited.
            if self._counters:
                return Progress(self._activity, _counters(self._counters)["wchar:"])
        return None


def writeback(activity: str) -> Measure:
    """For a sync that begins now. Linux counts this only for the whole host, so it ends at what is dirty now."""
    counters = Path("/proc/vmstat")
    start = _counters(counters)
    dirty = start["nr_dirty"] + start["nr_writeback"]

    def measure() -> Progress:
        written = min(dirty, _counters(counters)["nr_written"] - start["nr_written"])
        return Progress(activity, written * mmap.PAGESIZE, dirty * mmap.PAGESIZE)

    return measure


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, path.read_text().splitlines())}
