"""Where the server keeps its copies of snapshots: a folder, or an object store.

Snapshots go in and come out in the transfer format, so what one archive gives, any other takes.
"""

import asyncio
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from berth.model.attempts import Snapshot
from berth.model.errors import Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.audit import Audit
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged, Manifest, Missing, SnapshotFolder
from berth.snapshots.location import parse_location
from berth.snapshots.transfer_format import Head, Omit, ReadExactly, omit_nothing, packs_of
from berth.system.disks import space_at

RESERVED_BYTES = 64 << 20
"""Left free, since the database is usually on the same disk."""


class Archive(Protocol):
    """Any method raises OSError, whose text holds no secret, if the place cannot be used at present."""

    identity: str
    """Equal to that of a node's snapshot folder if this is the same folder."""
    title: str
    """What to call it at the start of a sentence."""

    async def ids(self) -> list[str]: ...

    async def has(self, snapshot: str) -> bool:
        """A cheap look, which does not read every byte."""

    async def packs_held(self, manifest: Manifest) -> list[str]:
        """Those that a stream of this snapshot may leave out."""

    async def put(self, snapshot: Snapshot, read: ReadExactly) -> None:
        """Check a stream and keep it, whole or not at all. Raises what reading a stream does, and PackGone."""

    def get(self, snapshot: str, omit: Omit = omit_nothing) -> AsyncGenerator[bytes, None]:
        """Its stream, in the transfer format. Raises Missing, or at any point Damaged."""

    async def remove(self, snapshot: str) -> None:
        """With it go the packs that no other snapshot has. One that is not there is no error."""

    async def collect(self) -> None:
        """Finish the removals that a crash cut short, and that calling `remove` again would not."""

    async def audit(self) -> Audit:
        """It lists everything, and reads no pack."""


def open_archive(location: str | Path, key_for: Callable[[str], bytes]) -> Archive:
    """`location` is as `--snapshots` takes it, and `key_for` is the keyring's. An object store is not called yet."""
    if isinstance(location := parse_location(location) if isinstance(location, str) else location, Path):
        return FolderArchive(location)
    try:
        from berth.snapshots.bucket.archive import BucketArchive
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"Keeping snapshots in {location} takes the package {error.name}. Run: pip install 'berth-orchestrator[s3]'"
        ) from None
    return BucketArchive.at(location, key_for("snapshots"))


def identify(location: str | Path) -> str:
    """Equal for servers that use the same store. Unlike opening it, this disturbs no other server's uploads."""
    if isinstance(location, Path):
        with _usable(location):
            return SnapshotFolder(location).identity()
    endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
    host = endpoint.rpartition("@")[2].rpartition("://")[2].rstrip("/")
    return f"{location} at {host}" if host and location.startswith("s3") else location


@contextmanager
def _usable(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(
            f"Snapshots cannot be kept in {folder}: {error.strerror}. Choose another folder with --snapshots."
        ) from None


class FolderArchive:
    """A node may keep its own snapshots in the same folder, so unfinished work has a subfolder of its own."""

    title = "The server's snapshot folder"

    def __init__(self, path: Path) -> None:
        self._directory = SnapshotDirectory(path, partial=".incoming")
        with _usable(path):
            self._directory.clear_partial()
            self.identity = self._directory.images.identity()

    async def ids(self) -> list[str]:
        return list(await asyncio.to_thread(self._directory.ids))

    async def has(self, snapshot: str) -> bool:
        with suppress(Damaged):
            await asyncio.to_thread(self._directory.smallest, snapshot)
            return True
        return False

    async def packs_held(self, manifest: Manifest) -> list[str]:
        return await asyncio.to_thread(self._directory.packed.sound_packs, packs_of(manifest), recall=True)

    async def put(self, snapshot: Snapshot, read: ReadExactly) -> None:
        head = await transfer_format.read_head(snapshot, read)
        with suppress(Damaged):  # It is here already if only the answer was lost.
            if await asyncio.to_thread(self._has_sound, head):
                return
        if space_at(self._directory.path).free_bytes < head.sent_bytes + RESERVED_BYTES:
            raise OSError("its disk has no room for it")
        await transfer_format.receive(self._directory, head, read)

    async def get(self, snapshot: str, omit: Omit = omit_nothing) -> AsyncGenerator[bytes, None]:
        try:
            manifest = await asyncio.to_thread(self._directory.smallest, snapshot)
        except Damaged:
            if not self._directory.has_trace_of(snapshot):
                raise Missing("there is no copy of it") from None
            raise
        async for chunk in transfer_format.send(self._directory, Head.of(manifest, omit(manifest))):
            yield chunk

    async def remove(self, snapshot: str) -> None:
        await asyncio.to_thread(self._directory.remove, snapshot)

    async def collect(self) -> None:
        await asyncio.to_thread(self._directory.collect)

    async def audit(self) -> Audit:
        packed = self._directory.packed
        return await asyncio.to_thread(lambda: Audit(packed.unused_packs(), packed.incomplete()))

    def _has_sound(self, head: Head) -> bool:
        """With its packs in the pool too, as the streams that follow it in a backup expect."""
        snapshots, snapshot = self._directory.folder_for(head), head.snapshot.id
        snapshots.check_contents(snapshot)
        held = snapshots.manifest(snapshot)
        return held == head.manifest and len(self._directory.packed.sound_packs(packs_of(held))) == len(packs_of(held))
