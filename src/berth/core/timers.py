"""Deadlines for a core: at most one per key, found in logarithmic time."""

import heapq
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

STEADY_AFTER_S = 10.0
"""An attempt that has run for this long ends a run of consecutive failures, and is followed at once."""


class Timers(Generic[K]):
    def __init__(self) -> None:
        self._due: dict[K, float] = {}
        # Entries that `_due` no longer agrees with are dropped when they surface.
        self._heap: list[tuple[float, int, K]] = []
        self._order = count()

    def set(self, key: K, at: float | None) -> None:
        if at is None:
            self._due.pop(key, None)
        elif self._due.get(key) != at:
            self._due[key] = at
            heapq.heappush(self._heap, (at, next(self._order), key))
        if len(self._heap) > 2 * len(self._due) + 64:
            self._heap = [entry for entry in self._heap if self._due.get(entry[2]) == entry[0]]
            heapq.heapify(self._heap)

    def get(self, key: K) -> float | None:
        return self._due.get(key)

    def earliest(self) -> float | None:
        while self._heap and self._due.get(self._heap[0][2]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def expire(self, now: float) -> Iterator[K]:
        """Take out the keys that are due, earliest first."""
        while (at := self.earliest()) is not None and at <= now:
            key = heapq.heappop(self._heap)[2]
            del self._due[key]
            yield key
