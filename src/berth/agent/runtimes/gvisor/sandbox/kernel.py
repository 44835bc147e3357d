"""gVisor's two processes: the sentry, which is the kernel, and the gofer, which serves it the host's files."""

import asyncio
import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from berth.agent.linux.processes import Identity, Process
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.model.timeouts import stretched
from berth.system.cancellation import race

WIND_DOWN_TIMEOUT_S = stretched(2)


class OpenFile(NamedTuple):
    path: str
    status: os.stat_result
    descriptor: Path
    """In /proc, where it can be read even if it has been deleted."""


class Kernel:
    def __init__(self, control: Control) -> None:
        self._control = control
        self.sentry: Process | None = None
        self.gofer: Process | None = None

    @property
    def pid(self) -> int | None:
        """The sentry's, while both are alive. Neither is of any use without the other."""
        return self.sentry.pid if self.sentry and self.sentry.alive and self.gofer and self.gofer.alive else None

    def find(self, sentry: Identity | None) -> None:
        self.sentry, self.gofer = Process.find(sentry), self._control.gofer_of(self._control.name)

    def kill(self) -> None:
        if self.sentry:
            self.sentry.signal(signal.SIGKILL)

    async def died(self) -> None:
        if self.sentry and self.gofer:
            await race(self.sentry.wait(), self.gofer.wait())

    async def reap(self) -> int | None:
        """The sentry's exit code. The gofer goes first when a task ends by itself, so the sentry is given a moment."""
        if not self.sentry:
            return None
        with suppress(TimeoutError):
            return await asyncio.wait_for(self.sentry.wait(), WIND_DOWN_TIMEOUT_S)
        self.kill()
        with suppress(OSError):
            self._control.cgroup.thaw()  # Under cgroup v1 a frozen process cannot die.
        return await self.sentry.wait()

    def open_files(self) -> list[OpenFile]:
        """The host's files that the sentry has open. Several containers may each have one at a path."""
        files = []
        for descriptor in Path(f"/proc/{self.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                path = str(descriptor.readlink()).removesuffix(" (deleted)").removesuffix("//deleted")
                files.append(OpenFile(path, descriptor.stat(), descriptor))
        return files
