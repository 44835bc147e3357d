"""Where the server keeps its copies of snapshots: a folder, or an object store.

Snapshots go in and come out in the transfer format, so what one archive gives, any other takes.
"""

import asyncio
import shutil
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from berth.model.attempts import Snapshot
from berth.model.errors import Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.local import Damaged, Missing, SnapshotFolder
from berth.snapshots.location import parse_location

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

    async def put(self, snapshot: Snapshot, read: transfer_format.ReadExactly) -> None:
        """Check a stream and keep it, whole or not at all. Raises what `transfer_format.unpack` does."""

    def get(self, snapshot: str) -> AsyncGenerator[bytes, None]:
        """Its stream, in the transfer format. Raises Missing, or at any point Damaged."""

    async def remove(self, snapshot: str) -> None:
        """One that is not there is no error."""


def open_archive(location: str | Path, key_for: Callable[[str], bytes]) -> Archive:
    """`location` is as `--snapshots` takes it, and `key_for` is the keyring's. An object store is not called yet."""
    if isinstance(location := parse_location(location) if isinstance(location, str) else location, Path):
        return FolderArchive(location)
    try:
        from berth.snapshots.bucket import BucketArchive
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"Keeping snapshots in {location} takes the package {error.name}. Run: pip install 'berth-orchestrator[s3]'"
        ) from None
    return BucketArchive.at(location, key_for("snapshots"))


class FolderArchive:
    """A node may keep its own snapshots in the same folder, so unfinished work has a subfolder of its own."""

    title = "The server's snapshot folder"

    def __init__(self, path: Path) -> None:
        self._snapshots = SnapshotFolder(path, partial=".incoming")
        try:
            self._snapshots.clear_partial()
            self.identity = self._snapshots.identity()
        except OSError as error:
            raise Unavailable(
                f"Snapshots cannot be kept in {path}: {error.strerror}. Choose another folder with --snapshots."
            ) from None

    async def ids(self) -> list[str]:
        return await asyncio.to_thread(lambda: list(self._snapshots.ids()))

    async def has(self, snapshot: str) -> bool:
        with suppress(Damaged):
            await asyncio.to_thread(self._snapshots.check_sizes, snapshot)
            return True
        return False

    async def put(self, snapshot: Snapshot, read: transfer_format.ReadExactly) -> None:
        with suppress(Damaged):  # It is here already if only the answer was lost.
            await asyncio.to_thread(self._snapshots.check_contents, snapshot.id)
            return
        if shutil.disk_usage(self._snapshots.path).free < snapshot.size_bytes + RESERVED_BYTES:
            raise OSError("its disk has no room for it")
        await transfer_format.unpack(self._snapshots, snapshot, read)

    async def get(self, snapshot: str) -> AsyncGenerator[bytes, None]:
        try:
            manifest = await asyncio.to_thread(self._snapshots.check_sizes, snapshot)
        except Damaged:
            if not self._snapshots.folder(snapshot).exists():
                raise Missing("there is no copy of it") from None
            raise
        async for chunk in transfer_format.pack(self._snapshots, manifest):
            yield chunk

    async def remove(self, snapshot: str) -> None:
        await asyncio.to_thread(self._snapshots.remove, snapshot)
