"""A whole pipeline in one process. It has as many processors as it would have workers, and encodes as they do."""

import threading
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from berth.model.api.streams import Counters
from berth.stream.pipeline import Pipeline
from berth.stream.processing import codec
from berth.stream.processing.ledger import Ledger
from berth.stream.processing.processor import Input, Output, Processor
from berth.stream.processing.watermarks import Flowing, Mark, merged
from berth.stream.sources import LINGER_S, Context, Pulled, Puller


class Run:
    """Iterate over it, once, for the sink's events as a subscriber would get them.

    `events` take the place of the source. A pipeline that is pushed to, or follows a stream, needs them.
    """

    def __init__(self, pipeline: Pipeline, events: Iterable[Any] | None = None) -> None:
        if events is not None:
            self._source = Pulled(lambda context: () if context.index else events)
        elif isinstance(pipeline.source, Pulled):
            self._source = pipeline.source
        else:
            raise ValueError("This pipeline's events come from outside. Give it some: Run(pipeline, events).")
        self._parameters = pipeline.parameters
        self._ledgers = {stage.name: Ledger() for stage in pipeline.stages}
        self._stages = [
            [Processor(pipeline, position, self._ledgers[stage.name]) for _ in range(stage.workers)]
            for position, stage in enumerate(pipeline.stages)
        ]
        self._marks = [[Mark() for _ in stage] for stage in self._stages]
        self._turns = [count() for _ in self._stages]

    @property
    def counters(self) -> dict[str, Counters]:
        """Of each stage, so far."""
        return {name: ledger.counters for name, ledger in self._ledgers.items()}

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        return {name: dict(ledger.metrics) for name, ledger in self._ledgers.items()}

    def __iter__(self) -> Iterator[Any]:
        wake, ledger, workers = threading.Event(), next(iter(self._ledgers.values())), len(self._stages[0])
        contexts = [Context(index, workers, self._parameters, ledger.set_metric) for index in range(workers)]
        pullers = {context.index: Puller(self._source, context, wake.set) for context in contexts}
        try:
            while pullers:
                wake.wait(LINGER_S)
                wake.clear()
                yield from self._pull(pullers)
                yield from self._tick()
        finally:
            for puller in pullers.values():
                puller.stop()
        for position in range(1, len(self._stages)):
            for index in range(len(self._stages[position])):
                yield from self._finish(position, index)

    def _pull(self, pullers: dict[int, Puller]) -> Iterator[Any]:
        for index, puller in list(pullers.items()):
            yield from self._pass_on(0, index, self._stages[0][index].feed(Input(puller.take())))
            if puller.exhausted:
                if puller.error:
                    raise puller.error
                del pullers[index]
                yield from self._finish(0, index)

    def _tick(self) -> Iterator[Any]:
        for position in range(1, len(self._stages)):
            for index in range(len(self._stages[position])):
                yield from self._feed(position, index, [])

    def _finish(self, position: int, index: int) -> Iterator[Any]:
        yield from self._pass_on(position, index, self._stages[position][index].flush())
        self._marks[position][index] = Mark(self._marks[position][index].watermark, Flowing.FINISHED)

    def _feed(self, position: int, index: int, events: list[Any] | codec.Parcel) -> Iterator[Any]:
        given = Input(events, merged(self._marks[position - 1]))
        return self._pass_on(position, index, self._stages[position][index].feed(given))

    def _pass_on(self, position: int, index: int, outputs: Iterator[Output]) -> Iterator[Any]:
        for output in outputs:
            for receiver, parcel in output.parcels:
                if position + 1 == len(self._stages):
                    yield from codec.from_lines(parcel.data, Ledger())
                    continue
                if receiver is None:
                    receiver = next(self._turns[position]) % len(self._stages[position + 1])
                yield from self._feed(position + 1, receiver, parcel)
            self._marks[position][index] = output.mark
