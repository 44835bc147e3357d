"""Waiting for a condition that other callbacks of the event loop, or the passing of time, will make true."""

import asyncio
import math
import time
from collections.abc import Callable

_RECHECK_S = 0.25


class Notifier(asyncio.Event):
    def notify(self) -> None:
        self.set()
        self.clear()

    async def until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if (left_s := deadline - time.monotonic()) <= 0:
                return False
            timer = asyncio.get_running_loop().call_later(min(left_s, _RECHECK_S), self.notify)
            await self.wait()
            timer.cancel()
        return True
