"""The server's copies of snapshots: uploads from nodes, downloads to them, and deletion."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path

from berth.core.events import SnapshotCopied, StoreDiscarded
from berth.model.attempts import Snapshot, attempt_of
from berth.model.backoff import back_off_s
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.link.messages import Artifact
from berth.server.control.feed import wait_and_clear
from berth.server.control.loop import ControlLoop
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.local import PACKED, Damaged, Manifest, Missing, SnapshotFolder
from berth.system.clock import uptime

log = logging.getLogger(__name__)

MAX_RETRY_PAUSE_S = 30.0
MAX_FAILURES_IN_A_ROW = 8
"""Of deletions. So many mean that the archive is down, and the others can wait for the next round."""
LATE_WRITE_S, MAX_COLLECTING_SHARE = 5.0, 0.05
"""An object store is collected again so long after an upload has broken off, but for no more of the time than that."""

_Upload = asyncio.Task[None]


class SnapshotStore:
    def __init__(self, archive: Archive, folder: Path | None = None) -> None:
        """`folder` is where the archive is, unless that is an object store."""
        self.archive, self.identity, self._folder = archive, archive.identity, folder
        self.doubted = asyncio.Event()
        """Set when there is a sign that it lacks something."""
        self._damage: dict[str, str] = {}
        """Damage that was found in mid-download, too late for an error. The next request gets it."""
        self._uploads: dict[_Upload, str] = {}
        self._discarded: set[Artifact] = set()
        self._work, self._upload_broke = asyncio.Event(), asyncio.Event()

    # Transfers.

    async def receive(self, control: ControlLoop, snapshot: Snapshot, read: transfer_format.ReadExactly) -> None:
        """Store a copy that the core is waiting for, and return once it is on record."""
        # Nothing is awaited until the upload is listed, so a discard either finds it or has kept it from starting.
        upload = asyncio.create_task(self._store(snapshot, read, earlier=self._uploads_of({snapshot.id})))
        self._uploads[upload] = snapshot.id
        upload.add_done_callback(self._uploads.pop)
        try:
            await asyncio.wait([upload])
        finally:
            upload.cancel()
        if upload.cancelled():
            raise Unavailable(f"Snapshot {snapshot.id} was discarded, or sent again, while it was being copied.")
        upload.result()
        control.step(SnapshotCopied(snapshot.id))
        await control.committed()

    async def _store(self, snapshot: Snapshot, read: transfer_format.ReadExactly, earlier: list[_Upload]) -> None:
        await _cancel(earlier)  # A node that sends again has given up on them, perhaps over a link that is cut.
        try:
            with _storing(snapshot):
                await self.archive.put(snapshot, read)
        except BaseException:
            self._upload_broke.set()
            raise

    def _uploads_of(self, snapshots: set[str]) -> list[_Upload]:
        return [upload for upload, snapshot in self._uploads.items() if snapshot in snapshots]

    async def packs_held(self, snapshot: Snapshot, manifest: Manifest) -> list[str]:
        with _storing(snapshot):
            transfer_format.check_manifest(snapshot, manifest)
            return await self.archive.packs_held(manifest)

    async def send(self, snapshot: str, wanted: int | None) -> AsyncGenerator[bytes, None]:
        """`wanted` has a bit for each of its packs, in order. None is from a node that cannot read packs."""

        def omit(manifest: Manifest) -> set[str]:
            if wanted is None and manifest.format == PACKED:
                raise Unavailable(f"Snapshot {snapshot} is in a format that this node's agent cannot read. Upgrade it.")
            packs = enumerate(transfer_format.packs_of(manifest))
            return {name for place, name in packs if not (wanted or 0) >> place & 1}

        if message := self._damage.pop(snapshot, None):
            raise NotFound(message)
        begun = False
        try:
            async with aclosing(self.archive.get(snapshot, omit)) as chunks:
                async for chunk in chunks:
                    begun = True
                    yield chunk
        except Missing:
            raise NotFound("The server has no copy of it.") from None
        except Damaged as damage:
            message = f"The server's copy is damaged: {damage}."
            if begun:
                self._damage[snapshot] = message
            raise NotFound(message) from None
        except OSError as error:
            raise Unavailable(f"The server cannot read snapshot {snapshot}: {error}.") from None

    async def evictable(self, control: ControlLoop, snapshots: list[str]) -> list[str]:
        """Those that a node may evict. The records alone will not do: `--snapshots` may name another place now."""
        cluster = control.cluster
        settled = (each for each in snapshots if attempt_of(each) not in cluster.attempts)
        copied = [each for each in settled if each not in cluster.files.unreplicated]
        if not copied:
            return []
        await control.committed()
        try:
            # A node that has made the folder anew shares it unawares, and the copies found there are its own.
            if self._folder and await asyncio.to_thread(SnapshotFolder(self._folder).identity) != self.identity:
                log.warning("%s has been replaced. No snapshot is evicted until the server restarts.", self._folder)
                return []
            return [each for each in copied if await self.archive.has(each)]
        except OSError as error:
            raise Unavailable(f"The server cannot look for its copies: {error}.") from None

    # Deleting.

    def discard(self, artifacts: list[Artifact]) -> None:
        self._discarded.update(artifacts)
        self._work.set()

    async def run(self, control: ControlLoop) -> None:
        """Delete what has been discarded or left behind, until cancelled."""
        collecting = asyncio.create_task(self._collect())
        try:
            await self._delete_discarded(control)
        finally:
            await _cancel([collecting])

    async def _collect(self) -> None:
        self._upload_broke.set()  # The last server's may have.
        while True:
            began = uptime()
            with suppress(OSError):  # `berth check` tells of what stays.
                await self.archive.collect()
            if self._folder:  # No write to a folder outlives its writer.
                return
            rested_at = began + (uptime() - began) / MAX_COLLECTING_SHARE
            await self._upload_broke.wait()
            self._upload_broke.clear()
            await asyncio.sleep(max(LATE_WRITE_S, rested_at - uptime()))

    async def _delete_discarded(self, control: ControlLoop) -> None:
        """One that will not go holds up no other."""
        failures = 0
        while True:
            await (
                wait_and_clear(self._work, back_off_s(failures, MAX_RETRY_PAUSE_S))
                if self._discarded
                else self._work.wait()
            )
            self._work.clear()
            batch = sorted(self._discarded)
            await _cancel(self._uploads_of({artifact.id for artifact in batch}))
            removed = await self._remove(batch)
            self._discarded.difference_update(removed)
            failures = 0 if len(removed) == len(batch) else failures + 1
            if removed:
                with suppress(Unavailable):  # The core asks again when it has read its state afresh.
                    control.step(StoreDiscarded(removed))

    async def _remove(self, artifacts: list[Artifact]) -> list[Artifact]:
        removed, failures = [], 0
        for artifact in random.sample(artifacts, len(artifacts)):  # Or the same few could end every round.
            try:
                await self.archive.remove(artifact.id)
            except OSError as error:
                log.warning("Cannot delete the server's copy of snapshot %s yet: %s", artifact.id, error)
                if (failures := failures + 1) == MAX_FAILURES_IN_A_ROW:
                    break
            else:
                self._damage.pop(artifact.id, None)
                removed.append(artifact)
                failures = 0
        return sorted(removed)

    async def close(self) -> None:
        await _cancel(list(self._uploads))


@contextmanager
def _storing(snapshot: Snapshot) -> Iterator[None]:
    """Words what goes wrong for the node that sends it."""
    try:
        yield
    except Damaged as damage:
        raise Invalid(f"Snapshot {snapshot.id} arrived damaged: {damage}.") from None
    except (EOFError, TimeoutError, ConnectionError):
        raise Unavailable(f"Only a part of snapshot {snapshot.id} arrived. Send it again.") from None
    except OSError as error:
        raise Unavailable(f"The server cannot store snapshot {snapshot.id}: {error}.") from None


async def _cancel(uploads: list[_Upload]) -> None:
    for upload in uploads:
        upload.cancel()
    if uploads:
        await asyncio.wait(uploads)
