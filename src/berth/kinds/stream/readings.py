"""What nodes have told of a stream's workers. None of it is stored: a new server has it all again in a second."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.kinds.stream.record import StreamRecord
from berth.model.api.streams import Sample
from berth.model.quantities import seconds

MIN_FRESH_S = 5.0


class Reading(NamedTuple):
    sample: Sample
    fresh_until: float


class Trend(Struct):
    """One stage's recent past, as its scaling rules see it."""

    next_at: float
    values: dict[int, deque[float]] = {}
    """By the rule's place in the list."""


class Readings(Struct):
    latest: dict[str, Reading] = {}
    """By attempt."""
    watched_at: float = 0
    trends: dict[str, Trend] = {}

    @classmethod
    def of(cls, cluster: Cluster, stream: StreamRecord) -> "Readings":
        """For reading only."""
        return cluster.table(cls).get(stream.uid) or cls()

    @classmethod
    def kept_for(cls, cluster: Cluster, stream: StreamRecord) -> "Readings":
        return cluster.table(cls).setdefault(stream.uid, cls())

    def take(self, attempt: Attempt, sample: Sample, now: float) -> None:
        fresh_s = MIN_FRESH_S + (2 * seconds(heartbeat.every) if (heartbeat := attempt.launch.heartbeat) else 0)
        self.latest[attempt.id] = Reading(sample, now + fresh_s)
        if sample.figures.subscribers:
            self.watched_at = now

    def last(self, attempt: Attempt) -> Sample | None:
        return reading.sample if (reading := self.latest.get(attempt.id)) else None

    def fresh(self, attempts: Iterable[Attempt], now: float) -> list[Sample]:
        """Of those that are ready, and have been heard from lately."""
        readings = (self.latest.get(attempt.id) for attempt in attempts if attempt.ready)
        return [reading.sample for reading in readings if reading and now <= reading.fresh_until]


def deadlines(cluster: Cluster, stream: StreamRecord) -> tuple[float | None, float | None]:
    """When the serving run's time is up, and when it ends for want of subscribers."""
    if (run := stream.serving) is None:
        return None, None
    limit, idle = run.spec.time_limit, run.spec.end_when_unwatched
    watched_at = max(run.serving_since, cluster.resumed_at, Readings.of(cluster, stream).watched_at)
    return run.serving_since + seconds(limit) if limit else None, watched_at + seconds(idle) if idle else None
