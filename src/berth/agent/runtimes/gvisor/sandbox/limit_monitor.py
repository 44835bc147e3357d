"""Tells when a sandbox has passed its limit on processes or on disk.

Only gVisor knows either figure, and to ask it costs a run of runsc. So each limit also has a gauge, which the host
reads for next to nothing and which rises at least as fast as the figure. gVisor is asked when the gauge has risen
by all the room that was left, and now and then while the gauge is above the limit, since a rise can hide in a fall.

The cgroup's bound on threads stands behind this: it stops a fork bomb between two looks, and with no agent.
"""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol

import msgspec

from berth.agent.linux.cgroups import CPUSET, Cgroup
from berth.agent.linux.spawn import Outcome
from berth.model.api.status import Reason
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Bounds
from berth.model.timeouts import stretched

LOOK_EVERY_S = 0.1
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


@cache
def _default_thread_bound() -> int:
    room = (int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max"))
    return min(_DEFAULT_THREADS, min(room) // 4)


@dataclass(frozen=True, kw_only=True)
class Subject:
    """What the warden needs of a sandbox."""

    cgroup: Cgroup
    ask: Callable[..., Awaitable[Outcome]]
    """Runs a runsc command."""
    sandbox: str
    containers: Sequence[str]
    run: Callable[..., Awaitable[Outcome]]
    """Runs a program in its cgroup."""
    open_files: Callable[[], Sequence[os.stat_result]]
    durable: Path | None


class _Quantity(Protocol):
    reason: Reason

    def gauge(self) -> int | None: ...

    def ceiling(self, gauge: int) -> int | None:
        """What the figure cannot be above, if the gauge shows that."""

    async def measure(self) -> int: ...


class _Processes:
    reason = Reason.TOO_MANY_PROCESSES

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._members = subject.cgroup.only(()).without(CPUSET)

    def gauge(self) -> int:
        return len(self._members.pids())

    def ceiling(self, gauge: int) -> int:
        return gauge

    async def measure(self) -> int:
        total = 0
        for container in self._subject.containers:
            # Not `events --stats`, whose count of pids has every thread in it.
            outcome = await self._subject.ask("ps", "--format=json", container)
            if outcome.code == 0 or not self._subject.containers[1:]:  # One of several may have exited.
                total += len(msgspec.json.decode(outcome.output, type=list[int]))
        return total


class _Usage(msgspec.Struct, rename="pascal"):
    tmpfs: int


class _Disk:
    """Written files are in gVisor's memory, which the host counts as shared, or else in the durable folder."""

    reason = Reason.OUT_OF_DISK

    def __init__(self, subject: Subject) -> None:
        self._subject = subject

    def gauge(self) -> int | None:
        in_memory = self._subject.cgroup.shared_memory_bytes()
        if in_memory is None or not self._subject.durable:
            return in_memory
        disk = os.statvfs(self._subject.durable)
        return in_memory + (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def ceiling(self, gauge: int) -> int | None:
        return None if self._subject.durable else gauge

    async def measure(self) -> int:
        usage = await self._subject.ask("usage", "--full", self._subject.sandbox)
        in_memory = msgspec.json.decode(usage.output, type=_Usage).tmpfs
        if not (durable := self._subject.durable):
            return in_memory
        # du complains of each file that goes while it looks, and then gives its total all the same.
        listed = await self._subject.run("du", "--summarize", "--one-file-system", "--block-size=1", durable)
        total = listed.output.removesuffix(f"\t{durable}\n").rpartition("\n")[2]
        device = durable.stat().st_dev
        unlinked = {
            status.st_ino: status.st_blocks * 512
            for status in self._subject.open_files()
            if not status.st_nlink and status.st_dev == device
        }
        return in_memory + int(total) + sum(unlinked.values())


class _Meter:
    def __init__(self, quantity: _Quantity, limit: int) -> None:
        self.quantity = quantity
        self._limit = limit
        self._measured = 0
        self._lowest_gauge = 0
        self._rested_at = self._stale_at = 0.0

    async def is_passed(self) -> bool:
        now, gauge = time.monotonic(), self.quantity.gauge()
        if gauge is not None:
            self._lowest_gauge = min(self._lowest_gauge, gauge)
            if (ceiling := self.quantity.ceiling(gauge)) is not None and ceiling <= self._limit:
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


class Warden:
    def __init__(self, subject: Subject, bounds: Bounds, stop: Callable[[Reason], None]) -> None:
        self._cgroup = subject.cgroup
        self._stop = stop
        self._meters = [_Meter(_Processes(subject), bounds.processes)] if bounds.processes else []
        self._meters += [_Meter(_Disk(subject), amount(MEMORY, bounds.disk))] if bounds.disk else []
        self._watches: set[asyncio.Task[None]] = set()
        self._on_duty = False
        self._has_complained = False

    def resume(self) -> None:
        if not self._on_duty:
            self._on_duty = True
            for meter in self._meters:
                self._watches.add(watch := asyncio.create_task(self._watch(meter)))
                watch.add_done_callback(self._watches.discard)

    def pause(self) -> None:
        self._on_duty = False
        for watch in self._watches:
            watch.cancel()

    async def ended(self) -> None:
        """After `pause`, once the cgroup is thawed."""
        await asyncio.gather(*self._watches, return_exceptions=True)

    async def _watch(self, meter: _Meter) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)  # First, so as to stay out of the way of a wake.
            if self._cgroup.ran_out_of_threads():
                return self._stop(Reason.TOO_MANY_PROCESSES)
            try:
                if await meter.is_passed():
                    return self._stop(meter.quantity.reason)
            except (OSError, ValueError, msgspec.DecodeError) as error:
                await asyncio.sleep(STALE_AFTER_S)  # If the sandbox has just exited, this is cancelled.
                if not self._has_complained:
                    logger.warning("A limit of %s could not be checked: %s", self._cgroup.folders[0].name, error)
                self._has_complained = True
