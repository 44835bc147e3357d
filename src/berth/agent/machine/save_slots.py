"""Whose turn it is to be saved. Nobody waits for a save, so few run at once, and they give way to wakes."""

from itertools import chain, islice

MAX_AT_ONCE = 2
QUIET_AFTER_S = 0.15
"""After a wake: time for the request that caused it. After an eviction: for the wake that follows to begin."""
MAX_YIELD_S = 2.0
"""On a node that is never quiet, a save that has waited this long goes ahead."""


class SaveSlots:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._first: dict[str, None] = {}
        """Those that wait and are next in line for eviction."""
        self._others: dict[str, None] = {}
        self._foreground: set[str] = set()
        self._quiet_at = 0.0
        self._changed = False

    def opens_at(self, waiting_since: float) -> float | None:
        """None while all are taken."""
        if len(self._taken) >= MAX_AT_ONCE:
            return None
        latest = waiting_since + MAX_YIELD_S
        return latest if self._foreground else min(self._quiet_at, latest)

    def wait(self, attempt: str, *, first: bool) -> None:
        (self._others if first else self._first).pop(attempt, None)
        (self._first if first else self._others)[attempt] = None

    def take(self, attempt: str) -> None:
        self.leave(attempt)
        self._taken.add(attempt)

    def leave(self, attempt: str) -> None:
        """It neither holds a slot nor waits for one."""
        if attempt in self._taken or attempt in self._first or attempt in self._others:
            self._taken.discard(attempt)
            self._first.pop(attempt, None)
            self._others.pop(attempt, None)
            self._changed = True

    def set_foreground(self, attempt: str, active: bool, now: float) -> None:
        """Whether it is being woken or suspended, which someone may be waiting for."""
        if active:
            self._foreground.add(attempt)
        elif attempt in self._foreground:
            self._foreground.remove(attempt)
            self._quiet_at, self._changed = now + QUIET_AFTER_S, True

    def take_turns(self) -> list[str]:
        """Those at the head of the line, if they have cause to look again."""
        if not self._changed:
            return []
        self._changed = False
        return list(islice(chain(self._first, self._others), MAX_AT_ONCE - len(self._taken)))
