"""Watermarks: how far event time has advanced.

Each sender keeps a watermark of its own and holds back the events that are late by it. A window closes at the lowest
of its senders' watermarks. So what is late depends on the order of each sender's events, and not on which is faster.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from enum import IntEnum
from typing import Any

from msgspec import Struct

from berth.stream.events.codec import Group
from berth.stream.events.stats import Stats
from berth.stream.windows import ByEventTime

_MAX_PANE = 2**53


class SenderState(IntEnum):
    ACTIVE = 0
    IDLE = 1
    LEAVING = 2
    """This attempt sends no more, but another may."""
    FINISHED = 3
    """This index sends no more."""


class Progress(Struct, frozen=True, array_like=True):
    """A sender will send no more events of the panes below `watermark`."""

    watermark: float = -math.inf
    state: SenderState = SenderState.ACTIVE

    @property
    def last(self) -> bool:
        return self.state >= SenderState.LEAVING


def merged(senders: Iterable[Progress]) -> float:
    senders = list(senders)
    holding = [each.watermark for each in senders if each.state in (SenderState.ACTIVE, SenderState.LEAVING)]
    return min(holding) if holding else max((each.watermark for each in senders), default=-math.inf)


class WatermarkGenerator:
    """The sender's half of windows by event time."""

    def __init__(self, key: Callable[[Any], Hashable], window: ByEventTime[Any], stats: Stats) -> None:
        self._key, self._window, self._stats = key, window, stats
        self._newest = self._watermark = -math.inf
        self._quiet_since: float | None = None

    def progress(self, now: float) -> Progress:
        idle = self._quiet_since is not None and now - self._quiet_since >= self._window.idle_s
        return Progress(self._watermark, SenderState.IDLE if idle else SenderState.ACTIVE)

    def group(self, events: list[Any], now: float) -> list[Group]:
        if events:
            self._quiet_since = None
        elif self._quiet_since is None:
            self._quiet_since = now
        key_of, time_of, pane_s = self._key, self._window.time, self._window.pane_s
        groups: defaultdict[tuple[Hashable, float], list[Any]] = defaultdict(list)
        for event in self._stats.tracked(events):
            try:
                pane = (time := time_of(event)) // pane_s
                if not -_MAX_PANE < pane < _MAX_PANE:
                    self._stats.count("malformed")
                elif pane < self._watermark:
                    self._stats.count("late")
                else:
                    groups[key_of(event), pane].append(event)
                    if time > self._newest:
                        self._newest = time
                        self._watermark = float((time - self._window.lateness_s) // pane_s)
            except Exception as error:
                self._stats.record_error(error)
        return [(key, int(pane), members) for (key, pane), members in groups.items()]
