"""Time and ids, for the shells to pass into the cores."""

import asyncio
import os
import time
from collections.abc import Callable

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_BOOTED_AT = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def uptime() -> float:
    """Seconds that never go back and that count the machine's sleep, as a lease must."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def epoch_now() -> float:
    """The time of day as it was set when this process began. Resetting the system's clock expires no deadline."""
    return _BOOTED_AT + uptime()


def clock_offset_s() -> float:
    """How far the system's clock has been set ahead of `epoch_now`. Slewing moves both alike."""
    return time.time() - epoch_now()


def new_id() -> str:
    """A ULID: 48 bits of milliseconds and 80 random bits, so ids sort by age and are never used twice."""
    return _spelt(int(epoch_now() * 1000) << 80 | int.from_bytes(os.urandom(10)))


def first_id_at(epoch_s: float) -> str:
    """No id that is made from then on sorts before it."""
    return _spelt(max(int(epoch_s * 1000), 0) << 80)


def _spelt(value: int) -> str:
    return "".join([_CROCKFORD[value >> shift & 31] for shift in range(125, -1, -5)])


class AlarmClock:
    """One event-loop timer that follows a core's earliest deadline."""

    def __init__(self, now: Callable[[], float], callback: Callable[[], None]) -> None:
        self._now, self._callback = now, callback
        self._at: float | None = None
        self._handle: asyncio.TimerHandle | None = None

    def set(self, at: float | None) -> None:
        if at == self._at:
            return
        if self._handle:
            self._handle.cancel()
        self._at, self._handle = at, None
        if at is not None:
            # uvloop rounds to milliseconds, and firing early would only mean firing again.
            self._handle = asyncio.get_running_loop().call_later(max(0, at - self._now()) + 0.001, self._fired)

    def set_no_later_than(self, at: float) -> None:
        """For a deadline that recedes at every step. To fire early now and then costs less than to follow it."""
        if self._at is None or at < self._at:
            self.set(at)

    def _fired(self) -> None:
        self._at = self._handle = None
        self._callback()
