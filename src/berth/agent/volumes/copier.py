"""Obeys the server's orders to copy disks, a few at a time.

Most disks are tiny, and either unchanged or without a writer. Those are dealt with in a thread, in a few milliseconds.
Any other goes to a process of low priority, which stays for a while in case more follow.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable, Container
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from berth.agent.host import HostError
from berth.agent.linux.process_pool import ProcessPool
from berth.agent.linux.spawn import Child
from berth.agent.storage import remote
from berth.agent.storage.packer import Packer
from berth.agent.volumes import copying
from berth.agent.volumes.bases import Bases
from berth.agent.volumes.copying import Job
from berth.agent.volumes.disk import Disk
from berth.agent.volumes.disks import Disks
from berth.model.api.status import Reason
from berth.model.attempts import MAX_MESSAGE_CHARS
from berth.model.link.volumes import CopyOrder, CopyReport
from berth.model.quantities import show_seconds
from berth.model.timeouts import stretched
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.snapshots.trees.copying import begun_at
from berth.snapshots.trees.scanning import next_tick_ns
from berth.snapshots.trees.walking import Restless
from berth.system.cancellation import in_thread
from berth.system.clock import uptime
from berth.system.files import remove_tree
from berth.system.subprocess_loop import DONE

log = logging.getLogger(__name__)

MAX_DISKS = 8
"""So many are mounted for copies at a time, in threads, in processes or waiting for one."""
MAX_PROCESSES = 2
IDLE_S = 90.0
"""Longer than the usual time between two copies of a disk that is in use."""
STALL_S = stretched(120.0)
SMALL_BYTES, SMALL_STEPS = 1 << 20, 1500
"""The most that a thread reads, and how often it may look at a name."""


@dataclass
class _Work:
    order: CopyOrder
    urgent: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] = field(init=False)


class Copier:
    def __init__(
        self,
        directory: SnapshotDirectory,
        disks: Disks,
        bases: Bases,
        packer: Packer,
        copied_in: Callable[[str], Awaitable[None]],
        report: Callable[[CopyReport], None],
    ) -> None:
        """`copied_in` waits until no user's files are on their way into a disk. A report's time is by `uptime`."""
        self._directory, self._disks, self._bases, self._packer = directory, disks, bases, packer
        self._copied_in, self._report = copied_in, report
        self._work: dict[str, _Work] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._slots = asyncio.Semaphore(MAX_DISKS)
        self._processes = ProcessPool(copying, size=MAX_PROCESSES, idle_s=IDLE_S)

    def obey(self, order: CopyOrder) -> None:
        if not (work := self._work.get(order.snapshot)):
            work = self._work[order.snapshot] = _Work(order)
            work.task = asyncio.create_task(self._answer(work))
            work.task.add_done_callback(lambda _: self._ended(work))
        if order.urgent:
            work.urgent.set()

    def bases(self) -> set[str]:
        return {work.order.base for work in self._work.values() if work.order.base}

    def retain(self, copies: Container[str]) -> None:
        for snapshot, work in self._work.items():
            if snapshot not in copies:
                work.task.cancel()

    async def forget(self, ids: Container[str]) -> None:
        """Of copies or of disks. Once this returns, no such copy is being made."""
        await remote.end(
            work.task for work in list(self._work.values()) if work.order.snapshot in ids or work.order.disk in ids
        )

    async def close(self) -> None:
        await self.forget(set(self._work))
        await self._processes.close()

    def _ended(self, work: _Work) -> None:
        if self._work.get(work.order.snapshot) is work:
            del self._work[work.order.snapshot]

    async def _answer(self, work: _Work) -> None:
        order = work.order
        answer = partial(CopyReport, disk=order.disk, snapshot=order.snapshot)
        try:
            await self._packer.quiet(work.urgent)
            async with self._turns.setdefault(order.disk, asyncio.Lock()):
                await self._copied_in(order.disk)
                async with self._slots, self._disks.borrowed(order.disk) as disk:
                    if order.holder:
                        await in_thread(partial(disk.note_holder, order.holder))
                    taken_at = await self._copy(order, disk)
                    copy = self._directory.packed.find(order.snapshot)
                    report = answer(taken_at=taken_at, copy=copy, used_bytes=disk.used_bytes())
        except Exception as error:
            is_bug = not isinstance(error, (HostError, Damaged, *remote.TRANSIENT_ERRORS))
            message = repr(error) if is_bug else remote.describe(error)
            log.warning("Disk %s cannot be copied: %s", order.disk, message, exc_info=error if is_bug else None)
            missing = isinstance(error, HostError) and error.reason is Reason.VOLUME_LOST
            report = answer(taken_at=uptime(), error=message[:MAX_MESSAGE_CHARS], missing=missing)
        self._ended(work)  # From now on, the same order asks for another report.
        self._report(report)

    async def _copy(self, order: CopyOrder, disk: Disk) -> float:
        """Returns a time that is no later than the copy's instant."""
        packed, now = self._directory.packed, uptime()
        if packed.find(order.snapshot):  # Its report was lost.
            return now - max(0, time.time() - begun_at(packed, order.snapshot))
        scratch = Path(tempfile.mkdtemp(prefix=".", dir=packed.scratch())).absolute()
        job = None
        try:
            job = await self._job(order, disk, scratch)
            if not await self._copied_in_thread(job, disk, partial(self._disks.has_writer, order.disk)):
                (scratch / "job").write_bytes(msgspec.msgpack.encode(job))
                await self._copy_in_process(scratch / "job", disk)
        finally:
            await in_thread(partial(self._clean_up, order.snapshot, scratch, job))
        return now

    def _clean_up(self, snapshot: str, scratch: Path, job: Job | None) -> None:
        remove_tree(scratch)
        self._directory.packed.abandon(snapshot)  # A process that was killed has left its draft.
        if job and job.base:
            self._directory.packed.release(job.base[0].files)  # The base may have gone while the draft had links to it.

    async def _job(self, order: CopyOrder, disk: Disk, scratch: Path) -> Job:
        base = await self._bases.find(order.base, scratch) if order.base else None
        return Job(
            snapshots=str(self._directory.path.absolute()),
            snapshot=order.snapshot,
            owner=Owner(order.namespace, order.owner or order.disk),
            files=str(disk.files),
            image=(str(disk.image.file), str(disk.image.mount_point)) if disk.image else None,
            base=(base.manifest, str(base.folder.absolute()), frozenset(base.stored)) if base else None,
            seals=await in_thread(lambda: disk.seals.limits(next_tick_ns())),
            is_new=disk.is_new,
            era=disk.era,
            tracked=self._disks.has_writer(order.disk) and disk.used_bytes() >= copying.TRACKED_BYTES,
            urgent=order.urgent,
        )

    async def _copied_in_thread(self, job: Job, disk: Disk, has_writer: Callable[[], bool]) -> bool:
        if max(disk.used_bytes(), job.base[0].snapshot.size_bytes if job.base else 0) <= SMALL_BYTES:
            with suppress(Restless):
                small = _SmallAndStill(has_writer)
                await in_thread(lambda: copying.make_copy(job, small, small.advanced))
                return True
        return False

    async def _copy_in_process(self, job: Path, disk: Disk) -> None:
        try:
            async with self._processes.working_on(str(job)) as process:
                if not await _is_done(process):
                    outcome = await process.outcome()
                    if outcome.code == copying.EXIT_LOST_WRITES:
                        disk.note_lost_writes()
                    raise HostError(outcome.summary)
        except HostError:
            if disk.image:  # Its guard may have been killed with it.
                await in_thread(disk.image.thaw)
            raise


async def _is_done(process: Child) -> bool:
    """False if it exits first. A copy may take any time, for as long as it makes progress."""
    before = None
    while (counters := _io_counters(process)) != before:
        before = counters
        with suppress(TimeoutError):
            return await asyncio.wait_for(process.expect(DONE), STALL_S)
    raise HostError(f"Its copy read and wrote nothing for {show_seconds(STALL_S)}, and was stopped.")


def _io_counters(process: Child) -> str:
    with suppress(OSError):  # It has just exited.
        return Path(f"/proc/{process.pid}/io").read_text()
    return ""


class _SmallAndStill:
    """Gives up on a disk that turns out to be neither."""

    def __init__(self, has_writer: Callable[[], bool]) -> None:
        self._has_writer = has_writer
        self._bytes = self._steps = 0

    def flush(self) -> None:
        if self._has_writer():
            raise Restless

    def paused(self) -> AbstractContextManager[None]:
        raise Restless

    def advanced(self, count: int) -> None:
        self._bytes, self._steps = self._bytes + count, self._steps + 1
        if self._bytes > SMALL_BYTES or self._steps > SMALL_STEPS:
            raise Restless
