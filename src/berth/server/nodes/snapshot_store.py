"""The server's copies of snapshots: taking them in from nodes, handing them out, and deleting them when told to."""

import asyncio
import logging
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path

from berth.core.events import SnapshotCopied, StoreDiscarded
from berth.model.attempts import Snapshot
from berth.model.backoff import back_off_s
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.link.messages import Artifact
from berth.server.control import Control
from berth.server.feed import rung
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.local import Damaged, Missing, SnapshotFolder

log = logging.getLogger(__name__)

MAX_RETRY_PAUSE_S = 30.0
MAX_FAILURES_IN_A_ROW = 8
"""Of deletions. So many mean that the archive is down, and the others can wait for the next round."""


class Vault:
    def __init__(self, archive: Archive, folder: Path | None = None) -> None:
        """`folder` is where the archive is, unless that is an object store."""
        self.archive, self.identity, self._folder = archive, archive.identity, folder
        self._damage: dict[str, str] = {}
        """What was found too late in a reply to be told, and is the answer to the next request."""
        self._uploads: dict[str, set[asyncio.Task[None]]] = {}
        self._unwanted: set[Artifact] = set()
        self._work = asyncio.Event()

    # In and out.

    async def receive(self, control: Control, snapshot: Snapshot, read: transfer_format.ReadExactly) -> None:
        """Store a copy that the core is waiting for, and return once it is on record."""
        # Nothing is awaited until the upload is listed, so a discard either finds it or has kept it from starting.
        uploads = self._uploads.setdefault(snapshot.id, set())
        upload = asyncio.create_task(self._take_in(snapshot, read, earlier=set(uploads)))
        uploads.add(upload)
        upload.add_done_callback(lambda _: self._strike_off(snapshot.id, upload))
        try:
            await asyncio.wait([upload])
        finally:
            upload.cancel()
        if upload.cancelled():
            raise Unavailable(f"Snapshot {snapshot.id} was discarded, or sent again, while it was being copied.")
        upload.result()
        control.step(SnapshotCopied(snapshot.id))
        await control.committed()

    async def _take_in(
        self, snapshot: Snapshot, read: transfer_format.ReadExactly, earlier: set[asyncio.Task[None]]
    ) -> None:
        await _end(earlier)  # A node that sends again has given up on them, perhaps over a link that is cut.
        try:
            await self.archive.put(snapshot, read)
        except Damaged as damage:
            raise Invalid(f"Snapshot {snapshot.id} arrived damaged: {damage}.") from None
        except (EOFError, TimeoutError, ConnectionError):
            raise Unavailable(f"Only a part of snapshot {snapshot.id} arrived. Send it again.") from None
        except OSError as error:
            raise Unavailable(f"The server cannot store snapshot {snapshot.id}: {error}.") from None

    def _strike_off(self, snapshot: str, upload: asyncio.Task[None]) -> None:
        self._uploads[snapshot].remove(upload)
        if not self._uploads[snapshot]:
            del self._uploads[snapshot]

    async def send(self, snapshot: str) -> AsyncGenerator[bytes, None]:
        if words := self._damage.pop(snapshot, None):
            raise NotFound(words)
        begun = False
        try:
            async with aclosing(self.archive.get(snapshot)) as chunks:
                async for chunk in chunks:
                    begun = True
                    yield chunk
        except Missing:
            raise NotFound("The server has no copy of it.") from None
        except Damaged as damage:
            words = f"The server's copy is damaged: {damage}."
            if begun:
                self._damage[snapshot] = words
            raise NotFound(words) from None
        except OSError as error:
            raise Unavailable(f"The server cannot read snapshot {snapshot}: {error}.") from None

    async def safely_kept(self, control: Control, snapshots: list[str]) -> list[str]:
        """Those that a node may evict. The records alone will not do: `--snapshots` may name another place now."""
        cluster = control.cluster
        copied = [each for each in snapshots if each not in cluster.files.unreplicated and each not in cluster.attempts]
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
        self._unwanted.update(artifacts)
        self._work.set()

    async def run(self, control: Control) -> None:
        """Delete what has been discarded, until cancelled. One that will not go holds up no other."""
        consecutive_failures = 0
        while True:
            await (
                rung(self._work, back_off_s(consecutive_failures, MAX_RETRY_PAUSE_S))
                if self._unwanted
                else self._work.wait()
            )
            self._work.clear()
            batch = sorted(self._unwanted)
            await _end({upload for artifact in batch for upload in self._uploads.get(artifact.id, ())})
            gone = await self._remove(batch)
            self._unwanted.difference_update(gone)
            consecutive_failures = 0 if len(gone) == len(batch) else consecutive_failures + 1
            if gone:
                with suppress(Unavailable):  # The core asks again when it has read its state afresh.
                    control.step(StoreDiscarded(gone))

    async def _remove(self, artifacts: list[Artifact]) -> list[Artifact]:
        gone, failures = [], 0
        for artifact in random.sample(artifacts, len(artifacts)):  # Or the same few could end every round.
            try:
                await self.archive.remove(artifact.id)
            except OSError as error:
                log.warning("Cannot delete the server's copy of snapshot %s yet: %s", artifact.id, error)
                if (failures := failures + 1) == MAX_FAILURES_IN_A_ROW:
                    break
            else:
                self._damage.pop(artifact.id, None)
                gone.append(artifact)
                failures = 0
        return sorted(gone)

    async def close(self) -> None:
        await _end({upload for uploads in self._uploads.values() for upload in uploads})


async def _end(uploads: set[asyncio.Task[None]]) -> None:
    for upload in uploads:
        upload.cancel()
    if uploads:
        await asyncio.wait(uploads)
