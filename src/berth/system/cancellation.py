"""Work that a cancellation must not leave half done, or running on behind its clean-up."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from berth.model.errors import BerthError

T = TypeVar("T")


async def to_the_end(work: Awaitable[T]) -> T:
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


async def regardless(work: Awaitable[T]) -> T:
    """Await something that goes on if its caller is cancelled. A refusal that nobody is left to hear is dropped."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(_overhear)
    await asyncio.wait([future])
    return future.result()


def _overhear(future: asyncio.Future[T]) -> None:
    if not future.cancelled() and (error := future.exception()) and not isinstance(error, BerthError):
        future.get_loop().call_exception_handler({"message": "Work failed", "exception": error, "future": future})


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike `asyncio.to_thread`, never leaves the thread running, to create things after their clean-up."""
    return await to_the_end(asyncio.get_running_loop().run_in_executor(None, work))
