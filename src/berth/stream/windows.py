"""Windows, and the values that are open in them.

Time is cut into panes, each as long as the step between two windows. Window `n` is the `span` panes that end with
pane `n`, so a tumbling window is a sliding one with a span of 1. A watermark `w` closes the windows below `w`.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from msgspec import Struct

from berth.stream.events.codec import Group
from berth.stream.events.keys import restored
from berth.stream.events.stats import Stats

K = TypeVar("K")
A = TypeVar("A")
T = TypeVar("T")

MAX_SPAN = 1000
MAX_OPEN = 100_000

_UNSET: Any = object()


class Window(Struct, Generic[K, A], frozen=True):
    """What `reduce` made of a key's events from `start` to before `end`: seconds, or places in the key's count."""

    key: K
    start: float
    end: float
    value: A


@dataclass(frozen=True)
class _Timed:
    size_s: float
    _: KW_ONLY
    every_s: float | None = None

    def __post_init__(self) -> None:
        if not (0 < self.pane_s <= self.size_s < math.inf and self.size_s / self.pane_s <= MAX_SPAN):
            raise ValueError(f"A window needs a size above 0, and `every_s` from 1/{MAX_SPAN} of it to all of it.")
        if not math.isclose(self.span * self.pane_s, self.size_s):
            raise ValueError(
                f"A window of {self.size_s} s cannot slide by {self.pane_s} s. Use a step that divides it."
            )

    @property
    def pane_s(self) -> float:
        return self.size_s if self.every_s is None else self.every_s

    @property
    def span(self) -> int:
        return round(self.size_s / self.pane_s)


@dataclass(frozen=True)
class ByClock(_Timed):
    """Windows of the time at which events reach their worker. With `every_s` they slide."""


@dataclass(frozen=True, kw_only=True)
class ByEventTime(_Timed, Generic[T]):
    """Windows of the time, in seconds, that events carry. With `every_s` they slide."""

    time: Callable[[T], float]
    lateness_s: float = 0
    """How long a window stays open, in event time, after its end."""
    idle_s: float = 60
    """A worker of the stage before that has had no event for this long holds no window open."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 <= self.lateness_s < math.inf and self.idle_s > 0):
            raise ValueError("A window needs a `lateness_s` of 0 or more, and an `idle_s` above 0.")


@dataclass(frozen=True)
class ByCount:
    """Windows of so many events of a key. With `every` they slide."""

    size: int
    _: KW_ONLY
    every: int | None = None

    def __post_init__(self) -> None:
        if not (0 < self.step <= self.size <= self.step * MAX_SPAN):
            raise ValueError(f"A window needs a size above 0, and `every` from 1/{MAX_SPAN} of it to all of it.")

    @property
    def step(self) -> int:
        return self.size if self.every is None else self.every


@dataclass(frozen=True)
class Reduction:
    window: ByClock | ByEventTime[Any] | ByCount
    add: Callable[[Any, Any], Any]
    initial: Callable[[], Any]
    max_open: int

    def open(self, stats: Stats) -> "TimeWindows | CountWindows":
        if isinstance(self.window, ByCount):
            return CountWindows(self, self.window, stats)
        return TimeWindows(self, self.window, stats)

    def fold(self, value: Any, events: list[Any], stats: Stats) -> Any:
        """A value stays unset until an event has been added to it, so that no empty window is emitted."""
        add = self.add
        for event in stats.tracked(events):
            try:
                value = add(self.initial() if value is _UNSET else value, event)
            except Exception as error:
                stats.record_error(error)
        return value


class TimeWindows:
    def __init__(self, reduction: Reduction, shape: _Timed, stats: Stats) -> None:
        self._reduction, self._shape, self._stats = reduction, shape, stats
        self._windows: dict[int, dict[Hashable, Any]] = {}
        self._open = 0
        self._watermark = -math.inf

    def feed(self, groups: list[Group], watermark: float, now: float) -> Iterator[Window[Any, Any]]:
        if isinstance(self._shape, ByClock):
            # A clock that is set back must not make events late.
            watermark = max(self._watermark, now // self._shape.pane_s)
            groups = [(key, int(watermark), events) for key, _, events in groups]
        for key, pane, events in groups:
            if pane < self._watermark:
                self._stats.count("late", len(events))
            else:
                self._add(restored(key), pane, events)
        return self._close(watermark)

    def flush(self) -> Iterator[Window[Any, Any]]:
        return self._close(math.inf)

    def _add(self, key: Hashable, pane: int, events: list[Any]) -> None:
        numbers = range(pane, pane + self._shape.span)
        if self._open + len(numbers) > self._reduction.max_open:
            needed = sum(key not in self._windows.get(number, ()) for number in numbers)
            if self._open + needed > self._reduction.max_open:
                self._stats.count("dropped", len(events))
                return
        for number in numbers:
            before = self._windows[number].get(key, _UNSET) if number in self._windows else _UNSET
            if (value := self._reduction.fold(before, events, self._stats)) is not _UNSET:
                self._windows.setdefault(number, {})[key] = value
                self._open += before is _UNSET

    def _close(self, watermark: float) -> Iterator[Window[Any, Any]]:
        if watermark <= self._watermark:
            return
        self._watermark = watermark
        pane_s, span = self._shape.pane_s, self._shape.span
        for number in sorted(number for number in self._windows if number < watermark):
            values = self._windows.pop(number)
            self._open -= len(values)
            for key, value in values.items():
                yield Window(key, (number + 1 - span) * pane_s, (number + 1) * pane_s, value)


class _Tally(Struct):
    seen: int = 0
    values: dict[int, Any] = {}
    """By the start of each open window."""


class CountWindows:
    def __init__(self, reduction: Reduction, shape: ByCount, stats: Stats) -> None:
        self._reduction, self._shape, self._stats = reduction, shape, stats
        self._tallies: dict[Hashable, _Tally] = {}
        self._idle_counts: dict[Hashable, int] = {}
        """The counts of keys with no open window, oldest first. They are forgotten to make room."""
        self._max_keys = max(1, reduction.max_open // math.ceil(shape.size / shape.step))

    def feed(self, groups: list[Group], watermark: float, now: float) -> Iterator[Window[Any, Any]]:
        for key, _, events in groups:
            key = restored(key)
            if tally := self._tallies.pop(key, None) or self._admit(key):
                yield from self._add(key, tally, events)
                if tally.values:
                    self._tallies[key] = tally
                else:
                    self._set_idle(key, tally.seen)
            else:
                self._stats.count("dropped", len(events))

    def flush(self) -> Iterator[Window[Any, Any]]:
        tallies, self._tallies = self._tallies, {}
        for key, tally in tallies.items():
            for start, value in tally.values.items():
                if value is not _UNSET:
                    yield Window(key, start, tally.seen, value)

    def _admit(self, key: Hashable) -> _Tally | None:
        return _Tally(self._idle_counts.pop(key, 0)) if len(self._tallies) < self._max_keys else None

    def _set_idle(self, key: Hashable, seen: int) -> None:
        if len(self._idle_counts) >= self._max_keys:
            self._idle_counts = dict(list(self._idle_counts.items())[len(self._idle_counts) // 2 + 1 :])
        self._idle_counts[key] = seen

    def _add(self, key: Hashable, tally: _Tally, events: list[Any]) -> Iterator[Window[Any, Any]]:
        values = tally.values
        for event in events:
            if tally.seen % self._shape.step == 0:
                values[tally.seen] = _UNSET
            for start, value in values.items():
                values[start] = self._reduction.fold(value, [event], self._stats)
            tally.seen += 1
            if (value := values.pop(start := tally.seen - self._shape.size, _UNSET)) is not _UNSET:
                yield Window(key, start, tally.seen, value)
