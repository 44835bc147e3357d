"""What nodes have told of streams' workers. None of it is stored: a new server has it all again in a second."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from berth.model.api.streams import Sample

MIN_FRESH_S = 5.0


class Reading(NamedTuple):
    sample: Sample
    fresh_until: float


@dataclass
class Trend:
    """One stage's recent past, as its scaling rules see it."""

    next_at: float
    values: dict[int, deque[float]] = field(default_factory=dict)
    """By the rule's place in the list."""


@dataclass
class Readings:
    latest: dict[str, Reading] = field(default_factory=dict)
    """By attempt."""
    watched_at: dict[str, float] = field(default_factory=dict)
    trends: dict[str, dict[str, Trend]] = field(default_factory=dict)
    """Both by the stream's uid."""

    def last(self, attempt: str) -> Sample | None:
        return reading.sample if (reading := self.latest.get(attempt)) else None

    def fresh(self, attempt: str, now: float) -> Sample | None:
        reading = self.latest.get(attempt)
        return reading.sample if reading and now <= reading.fresh_until else None

    def forget(self, stream: str) -> None:
        self.watched_at.pop(stream, None)
        self.trends.pop(stream, None)
