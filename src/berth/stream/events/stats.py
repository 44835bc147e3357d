"""A worker's counters, metrics and last error. An event that goes no further is counted here, whatever the cause."""

import itertools
import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, TypeVar

from berth.model.api.streams import MAX_METRIC_CHARS, MAX_METRICS, Counters

MAX_TRACEBACK_CHARS = 4000
ERROR_EXPIRES_S = 600.0
TRACEBACK_EVERY_S = 5.0

T = TypeVar("T")
Outcome = Literal["received", "emitted", "dropped", "unsent", "malformed", "late", "errors"]


class Malformed(Exception):
    """Raise it from a step to have the event skipped as bad input, and not as a bug."""


class Stats:
    """Safe to share between threads."""

    def __init__(self) -> None:
        self.metrics: dict[str, float] = {}
        self._traceback: str | None = None
        self._steps, self._reads = itertools.count(1), itertools.count(1)
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._printed_at = -math.inf

    @property
    def counters(self) -> Counters:
        with self._lock:
            return Counters(**self._counts)

    @property
    def last_error(self) -> str | None:
        """It expires, or one bad event would have the stream reported as failing for as long as its worker lives."""
        return self._traceback if time.monotonic() - self._printed_at < ERROR_EXPIRES_S else None

    @property
    def steps(self) -> int:
        """How many events have been `tracked` into the user's code. If it stands still, so does that code."""
        return next(self._steps) - next(self._reads)  # A count can only be read by advancing it.

    def tracked(self, events: Iterable[T]) -> Iterator[T]:
        """The same events, counted as they pass without running a line of Python."""
        return itertools.compress(events, self._steps)

    def count(self, outcome: Outcome, events: int = 1) -> None:
        with self._lock:
            self._counts[outcome] += events

    def record_error(self, error: BaseException, events: int = 1) -> None:
        """Code that fails on every event must neither flood the log nor spend its time on tracebacks."""
        if isinstance(error, Malformed):
            self.count("malformed", events)
            return
        self.count("errors", events)
        if (now := time.monotonic()) - self._printed_at >= TRACEBACK_EVERY_S:
            self._printed_at = now
            text = "".join(traceback.format_exception(error))[-MAX_TRACEBACK_CHARS:]
            self._traceback = text.encode(errors="backslashreplace").decode()
            print(f"Skipping an event ({self.counters.errors} so far):\n{self._traceback}", end="", file=sys.stderr)

    def set_metric(self, name: str, value: float) -> None:
        if not (0 < len(name) <= MAX_METRIC_CHARS and name.isprintable()):
            raise ValueError(f"{name!r} cannot name a metric. Use 1 to {MAX_METRIC_CHARS} printable characters.")
        if not math.isfinite(value):
            raise ValueError(f'The metric "{name}" must be a finite number, not {value}.')
        if name not in self.metrics and len(self.metrics) >= MAX_METRICS:
            raise ValueError(f'There is no room for the metric "{name}": a worker has at most {MAX_METRICS}.')
        self.metrics[name] = float(value)
