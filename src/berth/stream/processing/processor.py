"""One worker's share of a pipeline: batches in, batches out, and no I/O. All the user's steps run in here."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from berth.stream.events import codec
from berth.stream.events.codec import BATCH_EVENTS, Batch, Group
from berth.stream.events.keys import owner
from berth.stream.events.stats import Stats
from berth.stream.pipeline import Pipeline
from berth.stream.processing.watermarks import Progress, WatermarkGenerator
from berth.stream.sources import LINGER_S
from berth.stream.windows import ByEventTime


class Input(NamedTuple):
    """With no events, it only lets time pass."""

    events: list[Any] | Batch
    watermark: float = Progress().watermark


class Output(NamedTuple):
    batches: list[tuple[int | None, Batch]]
    """Each with the index of its worker, or None if any will do. From the last stage they hold JSON lines."""
    progress: Progress
    """It holds once the batches have been delivered."""
    more: bool
    """Whether another output follows from the same input."""


class Processor:
    def __init__(self, pipeline: Pipeline, position: int, stats: Stats) -> None:
        stage, *later = pipeline.stages[position:]
        self.receivers = later[0].workers if later else 0
        """The size of the next stage, to be kept up to date by whoever runs this."""
        self._stats, self._steps, self._last = stats, stage.steps, not later
        self._unpack = codec.Unpacker(stage.schema, stats)
        self._windows = stage.reduction.open(stats) if stage.reduction else None
        self._key = later[0].key if later else None
        self._watermarks = None
        if self._key and (reduction := later[0].reduction) and isinstance(reduction.window, ByEventTime):
            self._watermarks = WatermarkGenerator(self._key, reduction.window, stats)

    def feed(self, given: Input) -> Iterator[Output]:
        """At least one output. The work is done as they are asked for, so a slow receiver slows it."""
        if isinstance(given.events, Batch):
            self._stats.count("received", given.events.events)
            groups = self._unpack(given.events)
        else:
            self._stats.count("received", len(given.events))
            groups = [(None, 0, given.events)] if given.events else []
        if self._windows:
            yield from self._run(self._windows.feed(groups, given.watermark, time.time()))
        else:
            yield from self._run(chain.from_iterable(events for _, _, events in groups))

    def flush(self) -> Iterator[Output]:
        """Close every window, full or not."""
        return self._run(self._windows.flush() if self._windows else ())

    def _run(self, events: Iterable[Any]) -> Iterator[Output]:
        results = self._stats.tracked(events)
        for step in self._steps:
            results = step(results, self._stats)
        more = True
        while more:
            taken, more = _take_batch(results)
            yield self._output(taken, more=more)

    def _output(self, events: list[Any], *, more: bool) -> Output:
        batches: list[tuple[int | None, Batch]]
        progress = Progress()
        if self._watermarks:
            now = time.monotonic()
            batches, progress = self._route(self._watermarks.group(events, now)), self._watermarks.progress(now)
        elif self._key:
            batches = self._route(self._group(self._key, events))
        elif self._last:
            batches = [(None, codec.to_lines(events, self._stats))]
        else:
            batches = [(None, batch) for batch in codec.pack([(None, 0, events)], self._stats)]
        batches = [(index, batch) for index, batch in batches if batch.events]
        self._stats.count("emitted", sum(batch.events for _, batch in batches))
        return Output(batches, progress, more)

    def _group(self, key_of: Callable[[Any], Hashable], events: list[Any]) -> list[Group]:
        groups: defaultdict[Hashable, list[Any]] = defaultdict(list)
        for event in self._stats.tracked(events):
            try:
                groups[key_of(event)].append(event)
            except Exception as error:
                self._stats.record_error(error)
        return [(key, 0, members) for key, members in groups.items()]

    def _route(self, groups: list[Group]) -> list[tuple[int | None, Batch]]:
        shares: defaultdict[int, list[Group]] = defaultdict(list)
        receivers = self.receivers
        for group in groups:
            try:
                shares[owner(group[0], receivers)].append(group)
            except Exception as error:
                self._stats.record_error(error, len(group[2]))
        return [(index, batch) for index, share in shares.items() for batch in codec.pack(share, self._stats)]


def _take_batch(events: Iterator[Any]) -> tuple[list[Any], bool]:
    """And whether there may be more. It doubles while there is time, to spare each event a look at the clock."""
    batch: list[Any] = []
    due = time.monotonic() + LINGER_S
    while len(batch) < BATCH_EVENTS:
        wanted = 2 * len(batch) + 1
        batch += islice(events, wanted - len(batch))
        if len(batch) < wanted:
            return batch, False
        if time.monotonic() > due:
            break
    return batch, True
