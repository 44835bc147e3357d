"""Gives back the memory that a burst of work has freed.

Snapshots pass through a daemon in chunks of a megabyte, on many threads. Left alone, glibc keeps a heap for each thread
and every page that a heap has ever needed, so the process would stay as large as all their busiest moments together.
Other C libraries have neither this behaviour nor these calls.

Python collects garbage by the number of new objects, whatever their size. A broken TLS connection is a cycle of a few
objects and large buffers, so a quiet daemon would keep them until it is next busy.
"""

import asyncio
import ctypes
import gc
import time

TRIM_EVERY_S = 5.0
COLLECT_EVERY_S = 60.0
COLLECTING_SHARE = 0.001
"""A daemon with many objects collects less often, so that this is the most of its time that it takes."""
YOUNG_OBJECTS = 10_000
"""Python's default of 700 has a busy server spend a tenth of its time on objects that are about to be freed anyway."""

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def use_one_arena() -> None:
    """Have all threads use one heap. Call it before there are any."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


def collect_less_often() -> None:
    gc.set_threshold(YOUNG_OBJECTS)


async def keep_trimmed() -> None:
    """Until cancelled."""
    while _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))
        await asyncio.sleep(TRIM_EVERY_S)


async def keep_collected() -> None:
    """Until cancelled."""
    took_s = 0.0
    while True:
        await asyncio.sleep(max(COLLECT_EVERY_S, took_s / COLLECTING_SHARE))
        began = time.thread_time()
        gc.collect()
        took_s = time.thread_time() - began
