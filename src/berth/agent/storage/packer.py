"""Packs each new snapshot behind its commit, reusing the chunks of those that it is likely to resemble.

Those are its task's last save, the snapshot that its task was restored from, and its namespace's latest. The work is
done by a process of its own, which goes when there is none: a thread would take the interpreter's lock from the router
at every page. Nothing depends on it. A snapshot that could not be packed stays whole, and is sent whole.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

import msgspec

from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.process_pool import ProcessPool
from berth.snapshots import packing
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.system.cancellation import in_thread, uninterrupted
from berth.system.clock import uptime
from berth.system.subprocess_loop import DONE

T = TypeVar("T")

log = logging.getLogger(__name__)

QUIET_S, MAX_DELAY_S = 1.0, 30.0
"""Unless someone waits for it, packing begins when the node has had no wake or save for the one, or after the other."""
IDLE_S = 15.0
SMALL_BYTES = 1 << 20
"""Such a snapshot is packed in less time than a process takes to start."""
MAX_NEIGHBOUR_PACKS = 8
"""Of the namespace's latest. They begin with the host's files."""
MAX_REMEMBERED = 10_000
RETRY_S = 30.0
"""A snapshot that could not be packed is not tried again sooner."""

_ORIGIN = "origin.json"
"""In an image that has yet to be packed, for the next agent."""


class Origin(msgspec.Struct, frozen=True):
    owner: Owner
    parents: tuple[str, ...] = ()


class _Job(msgspec.Struct):
    task: asyncio.Task[None]
    awaited: asyncio.Event


class Packer:
    def __init__(self, directory: SnapshotDirectory) -> None:
        self._directory = directory
        self._jobs: dict[str, _Job] = {}
        self._last_of_attempt: dict[str, str] = {}
        self._last_of_namespace: dict[str, str] = {}
        self._failed_at: dict[str, float] = {}
        self._busy_at = 0.0
        self._turn = asyncio.Lock()
        self._processes = ProcessPool(packing, directory.path.absolute(), size=1, idle_s=IDLE_S)

    def give_way(self) -> None:
        """Wakes come in runs, and should have the machine to themselves."""
        self._busy_at = uptime()

    async def quiet(self, awaited: asyncio.Event) -> None:
        """For other work that gives way as packing does."""
        async with self._when_quiet(awaited, nullcontext()):
            pass

    def add(self, snapshot: str, owner: Owner, attempt: str, restored: str | None) -> None:
        self.give_way()
        origin = Origin(owner, tuple(filter(None, (self._last_of_attempt.get(attempt), restored))))
        _remember(self._last_of_attempt, attempt, snapshot)
        with suppress(OSError):
            write_record(self._directory.images.folder(snapshot) / _ORIGIN, origin)
        self._begin(snapshot, origin)

    async def recover(self) -> None:
        """Take up what an earlier agent left."""
        for path in sorted(await in_thread(lambda: list(self._directory.path.glob(f"[!.]*/{_ORIGIN}")))):
            await self.packed(path.parent.name)

    async def packed(self, snapshot: str) -> bool:
        """Whether it is, once it has had the chance."""
        if snapshot in self._jobs or not self._directory.is_packed(snapshot):
            await self._pack_now(snapshot)
        return self._directory.is_packed(snapshot)

    async def mended(self, snapshot: str) -> bool:
        """Whether every byte of its packs is sound. If not, they are first written again from its image."""
        is_sound = partial(self._directory.is_sound_packed, snapshot)
        if await in_thread(is_sound):
            return True
        await self._pack_now(snapshot)
        return await in_thread(is_sound)

    async def forget(self, snapshot: str) -> None:
        """Once this returns, nothing here reads or writes the snapshot."""
        if job := self._jobs.get(snapshot):
            job.task.cancel()
            await uninterrupted(asyncio.wait([job.task]))

    async def close(self) -> None:
        await asyncio.gather(*map(self.forget, list(self._jobs)))
        await self._processes.close()

    async def _pack_now(self, snapshot: str) -> None:
        # One that names no owner, as those of Berth 0.1.0 do not, shares its chunks with no other.
        origin = read_record(self._directory.images.folder(snapshot) / _ORIGIN, Origin)
        self._begin(snapshot, origin or Origin(Owner(f"snapshot:{snapshot}", snapshot)))
        if job := self._jobs.get(snapshot):
            job.awaited.set()
            await asyncio.wait([job.task])

    def _begin(self, snapshot: str, origin: Origin) -> None:
        resting = uptime() - self._failed_at.get(snapshot, -RETRY_S) < RETRY_S
        if resting or snapshot in self._jobs or not self._directory.images.folder(snapshot).exists():
            return
        try:
            self._directory.packed.begin(snapshot)
        except OSError as error:
            self._failed(snapshot, error)
            return
        # At once, since the commit of this snapshot may have its parents deleted.
        self._inherit(snapshot, origin)
        awaited = asyncio.Event()
        job = self._jobs[snapshot] = _Job(asyncio.create_task(self._pack(snapshot, origin, awaited)), awaited)
        job.task.add_done_callback(partial(self._ended, snapshot))

    def _ended(self, snapshot: str, task: asyncio.Task[None]) -> None:
        del self._jobs[snapshot]
        with suppress(OSError):
            self._directory.packed.abandon(snapshot)
        if not task.cancelled() and (error := task.exception()):
            self._failed(snapshot, error)

    def _failed(self, snapshot: str, error: BaseException) -> None:
        if snapshot not in self._failed_at:
            bug = None if isinstance(error, Damaged | OSError) else error
            log.warning("Snapshot %s stays whole for now: %s", snapshot, error, exc_info=bug)
        _remember(self._failed_at, snapshot, uptime())

    def _inherit(self, snapshot: str, origin: Origin) -> None:
        for parent in origin.parents:
            self._directory.packed.inherit(snapshot, parent, origin.owner.id)

    async def _pack(self, snapshot: str, origin: Origin, awaited: asyncio.Event) -> None:
        is_small = self._directory.images.manifest(snapshot).snapshot.size_bytes < SMALL_BYTES
        async with self._when_quiet(awaited, nullcontext() if is_small else self._turn):
            self._borrow(snapshot, origin)
            with self._directory.packed.releasing(self._directory.packed.draft(snapshot)):
                if is_small:
                    await in_thread(lambda: self._directory.pack(snapshot, origin.owner))
                else:
                    await self._pack_in_process(snapshot, origin.owner)
        _remember(self._last_of_namespace, origin.owner.namespace, snapshot)
        (self._directory.images.folder(snapshot) / _ORIGIN).unlink(missing_ok=True)

    @asynccontextmanager
    async def _when_quiet(
        self, awaited: asyncio.Event, turn: AbstractAsyncContextManager[object]
    ) -> AsyncIterator[None]:
        """It holds the turn only while it may go ahead, so one that is awaited never waits behind one that rests."""
        latest = uptime() + MAX_DELAY_S

        def wait_s() -> float:
            return 0 if awaited.is_set() else min(self._busy_at + QUIET_S, latest) - uptime()

        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(awaited.wait(), max(0, wait_s()))
            async with turn:
                if wait_s() <= 0:
                    yield
                    return

    def _borrow(self, snapshot: str, origin: Origin) -> None:
        self._inherit(snapshot, origin)  # One may have been packed since.
        if neighbour := self._last_of_namespace.get(origin.owner.namespace):
            self._directory.packed.borrow(snapshot, neighbour, MAX_NEIGHBOUR_PACKS)

    async def _pack_in_process(self, snapshot: str, owner: Owner) -> None:
        async with self._processes.working_on(f"{snapshot} {owner.namespace} {owner.id}") as process:
            if not await process.expect(DONE):
                outcome = await process.outcome()
                raise (Damaged if outcome.code == packing.EXIT_DAMAGED else OSError)(outcome.summary)


def _remember(latest: dict[str, T], key: str, value: T) -> None:
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > MAX_REMEMBERED:
        del latest[next(iter(latest))]
