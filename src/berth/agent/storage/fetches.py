"""Gets a snapshot's image ready for a restore: from the cache, from this node's packs, or with the server's help."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from http import HTTPStatus

import msgspec

from berth.agent.host import HostError
from berth.agent.monitoring import progress
from berth.agent.storage import remote
from berth.agent.storage.packer import Packer
from berth.agent.storage.remote import REMOTE_ERRORS, TRANSIENT_ERRORS, Request
from berth.model.api.status import Reason
from berth.model.attempts import Progress, Snapshot
from berth.model.errors import NotFound, Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import PACKED, Damaged, is_essential
from berth.snapshots.transfer_format import Head, ReadExactly
from berth.system.cancellation import in_thread

_FETCHING, _UNPACKING = "Fetching its snapshot", "Unpacking its snapshot"


class _Fetch(msgspec.Struct):
    snapshot: Snapshot
    suspect: bool
    task: asyncio.Task[None] | None = None
    waiters: int = 0
    progress: Progress | None = None

    def begin(self, activity: str, total_bytes: int) -> None:
        if_stalled = Reason.SNAPSHOT_UNAVAILABLE if activity == _FETCHING else Reason.HOST_ERROR
        self.progress = Progress(activity, 0, total_bytes, if_stalled)

    def advance(self, by_bytes: int) -> None:
        """From any thread, which it ends if nobody waits any longer."""
        if not self.waiters:
            raise InterruptedError
        if self.progress:
            self.progress = msgspec.structs.replace(self.progress, done_bytes=self.progress.done_bytes + by_bytes)


class Fetches:
    def __init__(self, directory: SnapshotDirectory, packer: Packer, request: Request) -> None:
        self._directory, self._packer, self._request = directory, packer, request
        self._fetches: dict[str, _Fetch] = {}
        self._suspect: set[str] = set()

    def mark_suspect(self, snapshot: str) -> None:
        """Its restore has failed, so the next `fetch` checks every byte, and replaces what is damaged."""
        self._suspect.add(snapshot)

    async def fetch(self, snapshot: Snapshot, *, packs_only: bool = False) -> None:
        """Make sure that its image is here. A damaged one that nothing can replace is left to the runtime.

        A volume's copy has no image, and is read from its packs.
        """
        while (ending := self._task_for(snapshot.id)) and ending.cancelling():
            await asyncio.wait([ending])
        if snapshot.id not in self._suspect and not packs_only and self._has_image(snapshot.id):
            return
        if not (fetch := self._fetches.get(snapshot.id)):
            fetch = self._fetches[snapshot.id] = _Fetch(snapshot, snapshot.id in self._suspect)
            self._suspect.discard(snapshot.id)
            fetch.task = asyncio.create_task(self._fetch_packs(fetch) if packs_only else self._fetch(fetch))
            fetch.task.add_done_callback(lambda _: self._fetches.pop(snapshot.id))
        assert fetch.task
        fetch.waiters += 1
        try:
            with progress.tracked(lambda: fetch.progress):
                await asyncio.wait([fetch.task])
        finally:
            fetch.waiters -= 1
            if not fetch.waiters:
                await remote.end([fetch.task])
        if fetch.task.cancelled():
            raise HostError(f"Snapshot {snapshot.id} was discarded while it was being fetched.")
        fetch.task.result()

    async def forget(self, snapshot: str) -> None:
        """Once this returns, no fetch writes the snapshot."""
        await remote.end(filter(None, [self._task_for(snapshot)]))
        self._suspect.discard(snapshot)

    async def close(self) -> None:
        await remote.end(filter(None, map(self._task_for, list(self._fetches))))

    def _task_for(self, snapshot: str) -> asyncio.Task[None] | None:
        return fetch.task if (fetch := self._fetches.get(snapshot)) else None

    def _has_image(self, snapshot: str, *, thorough: bool = False) -> bool:
        images = self._directory.images
        check = images.check_contents if thorough else images.check_sizes
        with suppress(Damaged):
            # With packs to take them from, it needs no copies of the host's files.
            check(snapshot, is_essential) if self._directory.is_packed(snapshot) else check(snapshot)
            return True
        return False

    async def _fetch(self, fetch: _Fetch) -> None:
        directory, snapshot, damage = self._directory, fetch.snapshot.id, None
        if fetch.suspect and not directory.is_packed(snapshot):
            if await in_thread(lambda: self._has_image(snapshot, thorough=True)):
                return
        elif directory.is_packed(snapshot):
            try:
                if fetch.suspect:
                    await in_thread(lambda: directory.packed.check_contents(snapshot))
                await self._assemble(fetch)
                return
            except Damaged as error:
                damage = error
        with self._failing(snapshot, damage, Reason.RESTORE_FAILED):
            await self._packer.forget(snapshot)
            if await self._download(fetch) == PACKED:
                await self._assemble(fetch)

    async def _fetch_packs(self, fetch: _Fetch) -> None:
        snapshot, damage = fetch.snapshot.id, None
        if self._directory.is_packed(snapshot):
            try:
                await in_thread(lambda: self._directory.packed.check_contents(snapshot))
                return
            except Damaged as error:
                damage = error
        # The memory that it may have been started with is not at fault.
        with self._failing(snapshot, damage, Reason.HOST_ERROR):
            await self._download(fetch)

    @contextmanager
    def _failing(self, snapshot: str, damage: Damaged | None, if_lost: Reason) -> Iterator[None]:
        """Words the failure of a download, which `damage` to this node's packs may have called for."""
        try:
            yield
        except (NotFound, Damaged) as error:
            if not self._directory.images.folder(snapshot).exists():
                here = f"cannot be restored: {damage}" if damage else "is not on this node"
                there = error if isinstance(error, NotFound) else f"The server's copy is damaged: {error}."
                raise HostError(f"Snapshot {snapshot} {here}. {there}", if_lost) from None
        except TRANSIENT_ERRORS as error:
            message = f"Snapshot {snapshot} could not be fetched from the server: {remote.describe(error)}"
            reason = Reason.SNAPSHOT_UNAVAILABLE if isinstance(error, REMOTE_ERRORS) else Reason.HOST_ERROR
            raise HostError(message, reason) from error

    async def _assemble(self, fetch: _Fetch) -> None:
        snapshot = fetch.snapshot.id
        fetch.begin(_UNPACKING, fetch.snapshot.size_bytes)
        # A sound image is left alone, since other tasks may be restoring from it.
        if not (fetch.suspect and await in_thread(lambda: self._has_image(snapshot, thorough=True))):
            await in_thread(lambda: self._directory.assemble(snapshot, fetch.advance))

    async def _download(self, fetch: _Fetch) -> int:
        """It asks for no packs first, and asks again only if it lacks some. Returns the format that has come."""
        wanted = 0
        while True:
            async with self._stream(fetch, wanted) as (head, read):
                packs = transfer_format.packs_of(head)
                held = set() if wanted else set(await in_thread(partial(self._directory.packed.sound_packs, packs)))
                if wanted or held.issuperset(head.omitted):
                    fetch.begin(_FETCHING, head.sent_bytes)
                    await transfer_format.receive(self._directory, head, read)
                    return head.format
            wanted = sum(1 << place for place, name in enumerate(packs) if name not in held)

    @asynccontextmanager
    async def _stream(self, fetch: _Fetch, wanted: int) -> AsyncIterator[tuple[Head, ReadExactly]]:
        async def read(count: int) -> bytes:
            data = await reply.content.readexactly(count)
            fetch.advance(count)
            return data

        fetch.begin(_FETCHING, fetch.snapshot.size_bytes)
        async with self._request("GET", f"/v1/snapshots/{fetch.snapshot.id}?packs={wanted:x}") as reply:
            if reply.status != HTTPStatus.OK:
                message = await remote.error_message(reply)
                raise NotFound(message) if reply.status == NotFound.http_status else Unavailable(message)
            yield await transfer_format.read_head(fetch.snapshot, read), read
