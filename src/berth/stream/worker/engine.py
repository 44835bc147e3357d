"""Drives a processor from an intake, on a thread of its own, and can tell whether the user's code is stuck."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from berth.stream.processing.ledger import Ledger
from berth.stream.processing.processor import Output, Processor
from berth.stream.worker.intakes import Intake

STUCK_S = 2.0
"""On one event. Heartbeats fail from then on, and the stage's `heartbeat.timeout` says how long that may last."""


class Engine:
    def __init__(self, processor: Processor, emit: Callable[[Output], Awaitable[None]], ledger: Ledger) -> None:
        self.processor = processor
        self._emit, self._ledger = emit, ledger
        self._thread = ThreadPoolExecutor(1, "processor")
        self._cut = False
        self._progress: tuple[int, float] | None = None
        """The count of steps, and since when it has been so. None unless the user's code is running."""

    @property
    def stuck(self) -> bool:
        self.beat()
        return self._progress is not None and time.monotonic() - self._progress[1] > STUCK_S

    async def run(self, intake: Intake) -> None:
        while not self._cut and (given := await intake.next()):
            await self._drive(self.processor.feed(given))
        await self._drive(self.processor.flush())

    def cut(self) -> None:
        """Take no more input, so that there is time left to pass on what the windows hold."""
        self._cut = True

    def beat(self) -> None:
        if self._progress and self._progress[0] != self._ledger.steps:
            self._progress = (self._ledger.steps, time.monotonic())

    async def _drive(self, outputs: Iterator[Output]) -> None:
        while True:
            self._progress = (self._ledger.steps, time.monotonic())
            output = await asyncio.wrap_future(self._thread.submit(_advance, outputs))
            self._progress = None
            await self._emit(output)
            if not output.more:
                return


def _advance(outputs: Iterator[Output]) -> Output:
    try:
        return next(outputs)
    except SystemExit as error:
        raise RuntimeError("A step of the pipeline tried to exit. Only a source can end it, by returning.") from error
