"""Whose turn it is to be saved. Nobody waits for a save, so few run at once, and they give way to wakes."""

import math
from itertools import chain, islice
from typing import NamedTuple

MAX_AT_ONCE = 2


class Patience(NamedTuple):
    quiet_s: float
    """How long after the node's last wake or suspend a save may begin."""
    at_most_s: float
    """On a node that is never that quiet, one that has waited this long goes ahead."""


URGENT = Patience(0.08, 2.0)
"""Time for the request that caused a wake, or for the wake that follows an eviction to begin."""
LEISURELY = Patience(1.0, 5.0)
"""Wakes come in runs, and a save that has begun cannot make way for the next."""


class SaveSlots:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._first: dict[str, None] = {}
        """The urgent ones among those that wait."""
        self._others: dict[str, None] = {}
        self._foreground: set[str] = set()
        self._quiet_since = -math.inf
        self._changed = False

    @property
    def quiet_from(self) -> float | None:
        """When the node's last wake or suspend will have been answered. None while one is under way."""
        return None if self._foreground else self._quiet_since + URGENT.quiet_s

    def opens_at(self, waiting_since: float, *, urgent: bool) -> float | None:
        """None while all are taken."""
        if len(self._taken) >= MAX_AT_ONCE:
            return None
        patience = URGENT if urgent else LEISURELY
        latest = waiting_since + patience.at_most_s
        return latest if self._foreground else min(self._quiet_since + patience.quiet_s, latest)

    def wait(self, attempt: str, *, urgent: bool) -> None:
        (self._others if urgent else self._first).pop(attempt, None)
        (self._first if urgent else self._others)[attempt] = None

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

    def note_foreground(self, attempt: str, awaited: bool, now: float) -> None:
        """Someone may be waiting for an actor that is being woken or suspended."""
        if awaited:
            self._foreground.add(attempt)
        elif attempt in self._foreground:
            self._foreground.remove(attempt)
            self._quiet_since, self._changed = now, True

    def take_turns(self) -> list[str]:
        """Those at the head of the line, if they have cause to look again."""
        if not self._changed:
            return []
        self._changed = False
        return list(islice(chain(self._first, self._others), MAX_AT_ONCE - len(self._taken)))
