"""Waiting for a condition that other callbacks of the event loop, or the passing of time, will make true."""

import asyncio
import math
import time
from collections.abc import Callable

_RECHECK_S = 0.25


class Pulse:
    def __init__(self) -> None:
        self._waiters: set[asyncio.Future[None]] = set()

    def fire(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + timeout_s
        while not condition():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            self._waiters.add(waiter := loop.create_future())
            timer = loop.call_later(min(left_s, _RECHECK_S), self.fire)
            try:
                await waiter
            finally:
                timer.cancel()
                self._waiters.discard(waiter)
        return True
