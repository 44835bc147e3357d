"""Kills a sandbox that has exceeded its limit on processes or on disk, and tells which limit ended one.

Only gVisor knows either figure, and asking it costs a run of runsc. So each limit also has a gauge, which the host
reads for next to nothing and which rises at least as fast as the figure. gVisor is asked when the gauge has risen
by all the room that was left, and now and then while the gauge is above the limit, since a rise can hide in a fall.

The cgroup's limit on threads is the backstop: it stops a fork bomb between two checks, and with no agent.
"""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from berth.agent.host import HostError
from berth.agent.linux.cgroup_tree import host_threads
from berth.agent.linux.cgroups import CPUSET
from berth.agent.linux.disk import read_link
from berth.agent.runtimes.gvisor.sandbox.control import Control, Kernel
from berth.model.api.status import Reason
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Bounds, Task
from berth.model.timeouts import stretched
from berth.system.cancellation import TaskSet

CHECK_EVERY_S = 0.1
STALE_AFTER_S = 2.0

_MAX_SHARE = 0.2
"""Of the time, how much may go on measuring."""
_MAX_STALE_SHARE = 0.02
_MEASURE_TIMEOUT_S = stretched(60)
_DEFAULT_THREADS = 32768
_MAX_THREADS = 1 << 22
_OWN_THREADS = 256

logger = logging.getLogger(__name__)


def thread_bound(bounds: Bounds) -> int:
    """On the host each process inside is two or three threads, and one more for each CPU that it keeps busy."""
    if bounds.processes is None:
        return _default_thread_bound()
    cpus = os.cpu_count() or 1
    most = min(bounds.processes * (3 + cpus), max(bounds.processes * 4, _default_thread_bound()))
    return min(most + _OWN_THREADS + 4 * cpus, _MAX_THREADS)


def _default_thread_bound() -> int:
    return min(_DEFAULT_THREADS, host_threads() // 4)


class _Processes:
    reason = Reason.TOO_MANY_PROCESSES

    def __init__(self, control: Control, containers: Sequence[str]) -> None:
        self._control, self._containers = control, containers
        self._members = control.cgroup.only(()).without(CPUSET)

    def gauge(self) -> int:
        return len(self._members.pids())

    async def measure(self) -> int:
        total = 0
        for container in self._containers:
            # Not `events --stats`, whose count of pids has every thread in it.
            outcome = await self._control.run("ps", "--format=json", container)
            if outcome.code == 0 or not self._containers[1:]:  # One of several may have exited.
                total += len(msgspec.json.decode(outcome.output, type=list[int]))
        return total


class _Usage(msgspec.Struct, rename="pascal"):
    tmpfs: int


class _Disk:
    """Only for a layer in memory, which the host counts as shared. One on disk has a size, and refuses the write."""

    reason = Reason.OUT_OF_DISK

    def __init__(self, control: Control) -> None:
        self._control = control

    def gauge(self) -> int | None:
        return self._control.cgroup.shared_memory_bytes()

    async def measure(self) -> int:
        usage = await self._control.run("usage", "--full", self._control.name)
        return msgspec.json.decode(usage.output, type=_Usage).tmpfs


class _Meter:
    def __init__(self, quantity: _Processes | _Disk, limit: int) -> None:
        self.quantity = quantity
        self._limit = limit
        self._measured = 0
        self._lowest_gauge = 0
        self._rested_at = self._stale_at = 0.0

    async def is_exceeded(self) -> bool:
        now, gauge = time.monotonic(), self.quantity.gauge()
        if gauge is not None:
            self._lowest_gauge = min(self._lowest_gauge, gauge)
            if gauge <= self._limit:
                return False
        risen = 0 if gauge is None else gauge - self._lowest_gauge
        if now < (self._rested_at if self._measured + risen > self._limit else self._stale_at):
            return False
        try:
            async with asyncio.timeout(_MEASURE_TIMEOUT_S):
                self._measured = await self.quantity.measure()
        finally:
            took_s = time.monotonic() - now
            self._rested_at = now + min(took_s / _MAX_SHARE, took_s + STALE_AFTER_S)
            self._stale_at = now + max(STALE_AFTER_S, min(took_s / _MAX_STALE_SHARE, _MEASURE_TIMEOUT_S))
        self._lowest_gauge = gauge or 0
        return self._measured > self._limit


class LimitMonitor:
    def __init__(self, control: Control, kernel: Kernel) -> None:
        self._control, self._kernel, self._cgroup = control, kernel, control.cgroup
        self.meters: list[_Meter] = []
        self.watches = TaskSet(logger)
        self._killed_for: Reason | None = None
        self._has_warned = False

    def configure(self, task: Task, containers: Sequence[str], *, layer_in_memory: bool) -> None:
        if task.limits.processes:
            self.meters.append(_Meter(_Processes(self._control, containers), task.limits.processes))
        if task.limits.disk and layer_in_memory:
            self.meters.append(_Meter(_Disk(self._control), amount(MEMORY, task.limits.disk)))

    def resume(self) -> None:
        paused, sentry = all(watch.cancelling() for watch in self.watches), self._kernel.sentry
        if self.meters and paused and sentry and sentry.alive:
            for meter in self.meters:
                self.watches.start(self._watch(meter))

    def pause(self) -> None:
        self.watches.cancel()

    @property
    def killed_for(self) -> Reason | None:
        return Reason(recorded) if (recorded := read_link(self._control.folder / "exceeded")) else self._killed_for

    def exceeded(self, code: int | None) -> Reason | None:
        """The limit that ended a sandbox with this exit code, if one did."""
        if (reason := self.killed_for) or code == 0:
            return reason
        if self._cgroup.ran_out_of_memory():
            return Reason.OUT_OF_MEMORY
        return Reason.TOO_MANY_PROCESSES if self._cgroup.ran_out_of_threads() else None

    async def _watch(self, meter: _Meter) -> None:
        while True:
            await asyncio.sleep(CHECK_EVERY_S)  # First, so as to stay out of the way of a wake.
            if self._cgroup.ran_out_of_threads():
                return self._kill(Reason.TOO_MANY_PROCESSES)
            try:
                if await meter.is_exceeded():
                    return self._kill(meter.quantity.reason)
            except (OSError, ValueError, HostError, msgspec.DecodeError) as error:
                await asyncio.sleep(STALE_AFTER_S)  # If the sandbox has just exited, this is cancelled.
                if not self._has_warned:
                    logger.warning("A limit of %s could not be checked: %s", self._control.name, error)
                self._has_warned = True

    def _kill(self, reason: Reason) -> None:
        """The link comes before the kill, so that a later agent knows why."""
        self._killed_for = reason
        with suppress(OSError):  # A full disk must not save the one that filled it.
            (self._control.folder / "exceeded").symlink_to(reason)
        self._kernel.kill()
