"""Asyncio work under cancellation: what must not be left half done, or left running behind its clean-up."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from berth.model.errors import BerthError

T = TypeVar("T")


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await something that must not be left half done. A cancellation takes effect once it has ended."""
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        future.exception()  # Marks it as seen.
        raise cancellation
    return future.result()


async def shielded(work: Awaitable[T]) -> T:
    """Await something that goes on if its caller is cancelled. A `BerthError` that nobody awaits is dropped."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(_log_unexpected)
    await asyncio.wait([future])
    return future.result()


def _log_unexpected(future: asyncio.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()) and not isinstance(error, BerthError):
        future.get_loop().call_exception_handler({"message": "Work failed", "exception": error, "future": future})


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, never leaves the thread running, to create things after their clean-up."""
    return await uninterrupted(asyncio.get_running_loop().run_in_executor(None, work))


async def race(*work: Coroutine[Any, Any, object]) -> None:
    """Until the first has ended, and the others have been cancelled. Results and errors are dropped."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await uninterrupted(asyncio.gather(*tasks, return_exceptions=True))


class TaskSet(set[asyncio.Task[None]]):
    """Background tasks, each kept until it is done. Unlike in a `TaskGroup`, a failure is only logged."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.add(task := asyncio.create_task(work))
        task.add_done_callback(self._ended)
        return task

    def cancel(self) -> None:
        for task in self:
            task.cancel()

    async def wait(self) -> None:
        if self:
            await asyncio.wait(self)

    async def close(self) -> None:
        self.cancel()
        await self.wait()

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._log.error("A background step failed", exc_info=error)
