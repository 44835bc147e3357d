"""Exponential back-off, for every retry in Berth. Callers do the waiting, and add any jitter."""

from collections.abc import Iterator
from itertools import count


def back_off_s(failures: int, cap_s: float = 30.0, *, first_s: float = 0.25) -> float:
    """The delay after so many consecutive failures: none after the first, then `first_s`, doubling up to `cap_s`."""
    return 0.0 if failures <= 1 else min(cap_s, first_s * 2.0 ** min(failures - 2, 20))


def delays(first_s: float, cap_s: float) -> Iterator[float]:
    """For a loop that keeps no count: `first_s`, doubling up to `cap_s`, without end."""
    return (back_off_s(failures, cap_s, first_s=first_s) for failures in count(2))
