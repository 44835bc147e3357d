"""The process around a worker: its signals, its final log line and its exit code."""

import asyncio
import os
import resource
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

import msgspec

from berth.model.errors import BerthError, Invalid
from berth.stream.loading import load
from berth.stream.pipeline import Pipeline
from berth.stream.worker.app import Worker
from berth.stream.worker.identity import WorkerIdentity

GRACE_S = 9.0
"""From SIGTERM. Just within the node's, so that the counters reach the log. Code that is stuck gets none."""


def main(arguments: list[str]) -> int:
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # Each subscriber has a socket for each worker of the last stage.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        if len(arguments) != 1:
            raise Invalid("Usage: python -m berth.stream FILE")
        me = WorkerIdentity.of(os.environ)
        asyncio.run(_run(load(arguments[0], me.parameters), me))
    except BerthError as error:
        print(error, file=sys.stderr)
        return 1
    return 0


async def _run(pipeline: Pipeline, me: WorkerIdentity) -> None:
    worker, loop = Worker(pipeline, me), asyncio.get_running_loop()

    def report(how: str) -> None:
        print(f"{how}: {msgspec.json.encode(worker.stats.counters).decode()}", file=sys.stderr)

    def give_up() -> None:
        worker.close()
        report("Out of time to drain")
        _exit_now(0)

    def stop() -> None:
        worker.stop()
        loop.call_later(0 if worker.stuck else GRACE_S, give_up)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    try:
        await worker.run()
    except (Exception, SystemExit) as error:
        traceback.print_exception(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
        _exit_now(1)
    report("Ended")


def _exit_now(code: int) -> NoReturn:
    """An ordinary exit would wait for the user's code to return."""
    sys.stdout.flush()
    os._exit(code)
