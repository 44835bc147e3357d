"""Python processes that run `system.subprocess_loop`. They start when needed, and go after a while without work."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from types import ModuleType

from berth.agent.linux.spawn import Child, spawn
from berth.system.cancellation import uninterrupted


class ProcessPool:
    def __init__(self, program: ModuleType, *arguments: Path, size: int, idle_s: float) -> None:
        self._command: tuple[str | Path, ...] = (sys.executable, "-P", "-m", program.__name__, *arguments)
        self._slots, self._idle_s = asyncio.Semaphore(size), idle_s
        self._idle: dict[Child, asyncio.TimerHandle] = {}

    @asynccontextmanager
    async def working_on(self, job: str) -> AsyncIterator[Child]:
        """The process is killed if the block does not come to its end."""
        async with self._slots:
            process = self._take()
            try:
                process.send_line(job)
                yield process
            except BaseException:
                process.signal(signal.SIGKILL)
                await uninterrupted(process.wait())
                raise
            self._idle[process] = asyncio.get_running_loop().call_later(self._idle_s, self._dismiss, process)

    async def close(self) -> None:
        for process in list(self._idle):
            self._dismiss(process)
            await process.wait()

    def _take(self) -> Child:
        while self._idle:
            process, timer = self._idle.popitem()
            timer.cancel()
            if process.alive:
                return process
        process = spawn(self._command, environment=os.environ)
        process.release()
        return process

    def _dismiss(self, process: Child) -> None:
        if timer := self._idle.pop(process, None):
            timer.cancel()
        process.signal(signal.SIGKILL)
