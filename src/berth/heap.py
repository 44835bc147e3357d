"""Gives back the memory that a burst of work has freed.

Snapshots pass through a daemon in chunks of a megabyte, on many threads. Left alone, glibc keeps a heap for each thread
and every page that a heap has ever needed, so the process would stay as large as all their busiest moments together.
Other C libraries have neither the habit nor these calls.
"""

import asyncio
import ctypes

TRIM_EVERY_S = 5.0

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "gnu_get_libc_version")


def share_one() -> None:
    """Have all threads use one heap. Call it before there are any."""
    if _IS_GLIBC:
        _libc.mallopt(_M_ARENA_MAX, 1)


async def keep_trimmed() -> None:
    """Until cancelled."""
    while _IS_GLIBC:
        _libc.malloc_trim(ctypes.c_size_t(0))
        await asyncio.sleep(TRIM_EVERY_S)
