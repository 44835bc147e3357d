"""Drives a processor from its input, on a thread of its own, and can tell whether the user's code is stuck."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from berth.stream.events.stats import Stats
from berth.stream.processing.processor import Output, Processor
from berth.stream.worker.inputs import InputSource

STUCK_S = 2.0
"""On one event. Heartbeats fail from then on, and the stage's `heartbeat.timeout` says how long that may last."""


class ProcessorRunner:
    def __init__(self, processor: Processor, emit: Callable[[Output], Awaitable[None]], stats: Stats) -> None:
        self.processor = processor
        self._emit, self._stats = emit, stats
        self._thread = ThreadPoolExecutor(1, "processor")
        self._input_stopped = False
        self._last_step: tuple[int, float] | None = None
        """The count of steps, and since when it has been so. None unless the user's code is running."""

    @property
    def stuck(self) -> bool:
        self.tick()
        return self._last_step is not None and time.monotonic() - self._last_step[1] > STUCK_S

    async def run(self, source: InputSource) -> None:
        while not self._input_stopped and (given := await source.next()):
            await self._drive(self.processor.feed(given))
        await self._drive(self.processor.flush())

    def stop_input(self) -> None:
        """Take no more input, so that there is time left to pass on what the windows hold."""
        self._input_stopped = True

    def tick(self) -> None:
        if self._last_step and self._last_step[0] != self._stats.steps:
            self._last_step = (self._stats.steps, time.monotonic())

    async def _drive(self, outputs: Iterator[Output]) -> None:
        while True:
            self._last_step = (self._stats.steps, time.monotonic())
            output = await asyncio.wrap_future(self._thread.submit(_advance, outputs))
            self._last_step = None
            await self._emit(output)
            if not output.more:
                return


def _advance(outputs: Iterator[Output]) -> Output:
    try:
        return next(outputs)
    except SystemExit as error:
        raise RuntimeError("A step of the pipeline tried to exit. Only a source can end it, by returning.") from error
