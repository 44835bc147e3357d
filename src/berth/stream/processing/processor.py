"""One worker's share of a pipeline: batches in, batches out, and no I/O. All the user's steps run in here."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from berth.stream.pipeline import Pipeline
from berth.stream.processing import codec
from berth.stream.processing.codec import BATCH_EVENTS, Group, Parcel
from berth.stream.processing.keys import owner
from berth.stream.processing.ledger import Ledger
from berth.stream.processing.watermarks import Mark, Stamper
from berth.stream.sources import LINGER_S
from berth.stream.windows import ByEventTime


class Input(NamedTuple):
    """With no events, it only lets time pass."""

    events: list[Any] | Parcel
    watermark: float = Mark().watermark


class Output(NamedTuple):
    parcels: list[tuple[int | None, Parcel]]
    """Each with the index of its worker, or None if any will do. From the last stage they hold JSON lines."""
    mark: Mark
    """It holds once the parcels have been delivered."""
    more: bool
    """Whether another output follows from the same input."""


class Processor:
    def __init__(self, pipeline: Pipeline, position: int, ledger: Ledger) -> None:
        stage, *later = pipeline.stages[position:]
        self.receivers = later[0].workers if later else 0
        """The size of the next stage, to be kept up to date by whoever runs this."""
        self._ledger, self._steps, self._last = ledger, stage.steps, not later
        self._unpack = codec.Unpacker(stage.schema, ledger)
        self._windows = stage.reduction.open(ledger) if stage.reduction else None
        self._key = later[0].key if later else None
        self._stamper = None
        if self._key and (reduction := later[0].reduction) and isinstance(reduction.window, ByEventTime):
            self._stamper = Stamper(self._key, reduction.window, ledger)

    def feed(self, given: Input) -> Iterator[Output]:
        """At least one output. The work is done as they are asked for, so a slow receiver slows it."""
        if isinstance(given.events, Parcel):
            self._ledger.count("received", given.events.events)
            groups = self._unpack(given.events)
        else:
            self._ledger.count("received", len(given.events))
            groups = [(None, 0, given.events)] if given.events else []
        if self._windows:
            yield from self._run(self._windows.feed(groups, given.watermark, time.time()))
        else:
            yield from self._run(chain.from_iterable(events for _, _, events in groups))

    def flush(self) -> Iterator[Output]:
        """Close every window, full or not."""
        return self._run(self._windows.flush() if self._windows else ())

    def _run(self, events: Iterable[Any]) -> Iterator[Output]:
        results = self._ledger.watched(events)
        for step in self._steps:
            results = step(results, self._ledger)
        more = True
        while more:
            batch, more = _next_batch(results)
            yield self._output(batch, more=more)

    def _output(self, events: list[Any], *, more: bool) -> Output:
        parcels: list[tuple[int | None, Parcel]]
        mark = Mark()
        if self._stamper:
            now = time.monotonic()
            parcels, mark = self._route(self._stamper.group(events, now)), self._stamper.mark(now)
        elif self._key:
            parcels = self._route(self._group(self._key, events))
        elif self._last:
            parcels = [(None, codec.to_lines(events, self._ledger))]
        else:
            parcels = [(None, parcel) for parcel in codec.pack([(None, 0, events)], self._ledger)]
        parcels = [(index, parcel) for index, parcel in parcels if parcel.events]
        self._ledger.count("emitted", sum(parcel.events for _, parcel in parcels))
        return Output(parcels, mark, more)

    def _group(self, key_of: Callable[[Any], Hashable], events: list[Any]) -> list[Group]:
        groups: defaultdict[Hashable, list[Any]] = defaultdict(list)
        for event in self._ledger.watched(events):
            try:
                groups[key_of(event)].append(event)
            except Exception as error:
                self._ledger.blame(error)
        return [(key, 0, members) for key, members in groups.items()]

    def _route(self, groups: list[Group]) -> list[tuple[int | None, Parcel]]:
        shares: defaultdict[int, list[Group]] = defaultdict(list)
        receivers = self.receivers
        for group in groups:
            try:
                shares[owner(group[0], receivers)].append(group)
            except Exception as error:
                self._ledger.blame(error, len(group[2]))
        return [(index, parcel) for index, share in shares.items() for parcel in codec.pack(share, self._ledger)]


def _next_batch(events: Iterator[Any]) -> tuple[list[Any], bool]:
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
