"""What an attempt's rules add to a sandbox: its way out, its warden, and the limit for which it was stopped.

With no such rules it does nothing. The link `exceeded` comes before the kill, so that a later agent knows why.
"""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.processes import Process
from berth.agent.runtimes.gvisor.egress.relay import Outlet
from berth.agent.runtimes.gvisor.sandbox.limit_monitor import Warden
from berth.model.api.status import Reason


class Restraints:
    def __init__(self, folder: Path, cgroup: Cgroup) -> None:
        self.outlet: Outlet | None = None
        self.warden: Warden | None = None
        self._link = folder / "exceeded"
        self._cgroup = cgroup
        self._kernel: Process | None = None
        self._opening: asyncio.Task[None] | None = None
        self._stopping_for: Reason | None = None

    def begin(self, kernel: Process | None, go: Callable[[], None]) -> None:
        """Call `go` once the task may run: its first step may be a call. `begun` must follow."""
        assert kernel
        self._kernel = kernel

        async def open_first(outlet: Outlet) -> None:
            await outlet.open(kernel)
            go()

        if self.outlet:
            self._opening = asyncio.create_task(open_first(self.outlet))
        else:
            go()

    async def begun(self) -> None:
        if self._opening:
            await self._opening

    def adopt(self, kernel: Process | None) -> None:
        self._kernel = kernel
        if self.outlet:
            self.outlet.adopt(kernel)
        if kernel and self._stopped_for:
            kernel.signal(signal.SIGKILL)

    def watch(self, on: bool) -> None:
        if self.warden and on and self._kernel and self._kernel.alive:
            self.warden.resume()
        elif self.warden:
            self.warden.pause()

    def stop_for(self, reason: Reason) -> None:
        assert self._kernel
        self._stopping_for = reason
        with suppress(OSError):  # A full disk must not save the one that filled it.
            self._link.symlink_to(reason)
        self._kernel.signal(signal.SIGKILL)

    @property
    def _stopped_for(self) -> Reason | None:
        with suppress(FileNotFoundError):
            return Reason(str(self._link.readlink()))
        return self._stopping_for

    def exceeded(self, code: int | None) -> Reason | None:
        """The limit that ended a sandbox with this exit code, if one did."""
        if (reason := self._stopped_for) or code == 0:
            return reason
        if self._cgroup.ran_out_of_memory():
            return Reason.OUT_OF_MEMORY
        return Reason.TOO_MANY_PROCESSES if self._cgroup.ran_out_of_threads() else None

    def stand_down(self) -> None:
        """The sandbox is dead, or about to be."""
        self.watch(False)
        if self._opening:
            self._opening.cancel()
        if self.outlet:
            self.outlet.shut()

    async def ended(self) -> None:
        """After `stand_down`, once the cgroup is thawed."""
        if self._opening:
            await asyncio.gather(self._opening, return_exceptions=True)
        if self.outlet:
            await self.outlet.ended()
        if self.warden:
            await self.warden.ended()

    def close(self) -> None:
        """Leave it to the next agent."""
        self.watch(False)
        if self.outlet:
            self.outlet.close()
