"""A whole pipeline in one process. It has as many processors as it would have workers, and encodes as they do."""

import threading
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

from berth.model.api.streams import Counters
from berth.stream.events import codec
from berth.stream.events.stats import Stats
from berth.stream.pipeline import Pipeline
from berth.stream.processing.processor import Input, Output, Processor
from berth.stream.processing.watermarks import Progress, SenderState, merged
from berth.stream.sources import LINGER_S, Context, Pulled, SourceReader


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
        self._stats = {stage.name: Stats() for stage in pipeline.stages}
        self._stages = [
            [Processor(pipeline, position, self._stats[stage.name]) for _ in range(stage.workers)]
            for position, stage in enumerate(pipeline.stages)
        ]
        self._progress = [[Progress() for _ in stage] for stage in self._stages]
        self._turns = [count() for _ in self._stages]

    @property
    def counters(self) -> dict[str, Counters]:
        """Of each stage, so far."""
        return {name: stats.counters for name, stats in self._stats.items()}

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        return {name: dict(stats.metrics) for name, stats in self._stats.items()}

    def __iter__(self) -> Iterator[Any]:
        wake, stats, workers = threading.Event(), next(iter(self._stats.values())), len(self._stages[0])
        contexts = [Context(index, workers, self._parameters, stats.set_metric) for index in range(workers)]
        readers = {context.index: SourceReader(self._source, context, wake.set) for context in contexts}
        try:
            while readers:
                wake.wait(LINGER_S)
                wake.clear()
                yield from self._pull(readers)
                yield from self._tick()
        finally:
            for reader in readers.values():
                reader.stop()
        for position in range(1, len(self._stages)):
            for index in range(len(self._stages[position])):
                yield from self._finish(position, index)

    def _pull(self, readers: dict[int, SourceReader]) -> Iterator[Any]:
        for index, reader in list(readers.items()):
            yield from self._pass_on(0, index, self._stages[0][index].feed(Input(reader.take())))
            if reader.exhausted:
                if reader.error:
                    raise reader.error
                del readers[index]
                yield from self._finish(0, index)

    def _tick(self) -> Iterator[Any]:
        for position in range(1, len(self._stages)):
            for index in range(len(self._stages[position])):
                yield from self._feed(position, index, [])

    def _finish(self, position: int, index: int) -> Iterator[Any]:
        yield from self._pass_on(position, index, self._stages[position][index].flush())
        self._progress[position][index] = Progress(self._progress[position][index].watermark, SenderState.FINISHED)

    def _feed(self, position: int, index: int, events: list[Any] | codec.Batch) -> Iterator[Any]:
        given = Input(events, merged(self._progress[position - 1]))
        return self._pass_on(position, index, self._stages[position][index].feed(given))

    def _pass_on(self, position: int, index: int, outputs: Iterator[Output]) -> Iterator[Any]:
        for output in outputs:
            for receiver, batch in output.batches:
                if position + 1 == len(self._stages):
                    yield from codec.from_lines(batch.data, Stats())
                    continue
                if receiver is None:
                    receiver = next(self._turns[position]) % len(self._stages[position + 1])
                yield from self._feed(position + 1, receiver, batch)
            self._progress[position][index] = output.progress
