"""Stores what a sandbox has written, as a layer. The stream's format is in `guest.changes`."""

import json
import secrets
import stat
import tempfile
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path

import msgspec

from berth.core.records.attempts import Attempt
from berth.model.attempts import Snapshot
from berth.model.errors import BerthError, Unavailable
from berth.model.link.calls import BaseNames, ListBase
from berth.server.auth.grants import Grant
from berth.server.builds.uploads import require_room
from berth.server.operations.actors.guest import GuestRequest, extended, stream
from berth.server.operations.base import Context
from berth.server.stored_trees import fetch_files, fetch_index
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.local import Damaged, Manifest
from berth.snapshots.trees.index import INDEX, SEGMENT_BYTES, Entry, is_name
from berth.snapshots.trees.layers import BadLayer, Changed, Earlier, Item, LayerWriter, Unchanged
from berth.system.cancellation import in_thread

MAX_LINE_BYTES = 64 << 10
BATCH_BYTES, BATCH_ITEMS = 4 << 20, 500

_Record = tuple[int, str, int, int, int, int, int, int, str, bool]
_UNSIGNED = 2**63 - 1


class Capture:
    def __init__(self, context: Context, grant: Grant, attempt: Attempt, watched: Collection[bytes] = ()) -> None:
        self._context, self._grant, self._attempt = context, grant, attempt
        self._watched = set(watched)
        self.untouched: set[bytes] = set()
        """Those of the `watched` paths that the sandbox has as it was given them."""

    async def store(self, layer: str, earlier: str, *, volumes: Sequence[str] = (), step: bool = False) -> Snapshot:
        """`earlier` is the layer that has all that the sandbox does not send."""
        key, archive = self._attempt.launch.workload, self._context.snapshots.archive
        request = GuestRequest("GET", extended("/changes", volumes="\0".join(volumes), step=step))
        try:
            with tempfile.TemporaryDirectory(dir=self._context.builds.scratch()) as scratch:
                (before := Path(scratch, "earlier")).mkdir()
                base = Earlier(*await fetch_index(archive, earlier, before), before / INDEX) if earlier else None
                with LayerWriter(folder := Path(scratch), key.namespace, base) as writer:
                    async with aclosing(stream(self._context, self._grant, key, request)) as chunks:
                        async for batch in _batches(self._items(_Reader(chunks))):
                            require_room(folder)
                            await in_thread(partial(writer.add, batch))
                    manifest = await in_thread(partial(writer.finish, layer))
                await _put(archive, manifest, folder, earlier)
        except (Damaged, EOFError) as damage:
            raise BerthError(f"The image's earlier layer is damaged: {damage}. Build it with no cache.") from None
        except OSError as error:
            raise Unavailable(f"The server cannot store the image: {error}.") from None
        return manifest.snapshot

    async def _items(self, reader: "_Reader") -> AsyncIterator[Item]:
        folders: list[tuple[bytes, set[bytes]]] = []
        """The paths of those above the present name, and the names that the base has in each."""
        while record := await reader.record():
            depth, name = (record.entry.depth, record.entry.name) if isinstance(record, Changed) else record
            del folders[max(depth, 0) :]
            path = (folders[-1][0] + b"/" + name) if folders else b""
            if depth and not is_name(name):
                raise BadLayer("The sandbox's list of its files has a name that no file can have.")
            if isinstance(record, Unchanged):
                self.untouched |= {each for each in self._watched if (each + b"/").startswith(path + b"/")}
            elif stat.S_ISDIR(record.entry.mode):
                names = await self._names_in_base(path) if not folders or name in folders[-1][1] else []
                folders.append((path, set(names)))
                record = record._replace(in_base=names)
            yield record
            size_bytes = record.entry.size_bytes if isinstance(record, Changed) and record.has_data else 0
            for at in range(0, size_bytes, SEGMENT_BYTES):
                yield await reader.exactly(min(SEGMENT_BYTES, size_bytes - at))

    async def _names_in_base(self, folder: bytes) -> list[bytes]:
        question = ListBase(self._attempt.id, folder or b"/")
        return (await self._context.control.ask(self._attempt.node, question, BaseNames)).names


class _Reader:
    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks, self._held, self._salt = chunks, bytearray(), secrets.randbits(63)

    async def record(self) -> Changed | Unchanged | None:
        while (end := self._held.find(b"\n", 0, MAX_LINE_BYTES)) < 0 and len(self._held) < MAX_LINE_BYTES:
            await self._receive()
        try:
            match fields := json.loads(await self.exactly(end + 1)):
                case []:
                    return None
                case [str(problem)]:
                    raise BerthError(f"The sandbox's files cannot be read: {problem[:500]}.")
                case [int(depth), str(name)]:
                    return Unchanged(depth, name.encode("latin-1"))
            depth, name, mode, uid, gid, mtime_ns, size, inode, link, sent = msgspec.convert(fields, _Record)
            # Another sandbox's files, in the earlier layer, may have the same numbers.
            inode = inode and (inode ^ self._salt) & _UNSIGNED
            named, linked = name.encode("latin-1"), link.encode("latin-1")
            entry = Entry(depth, named, mode & 0xFFFF, uid, gid, mtime_ns, size, inode, None, bool(inode), linked)
            return Changed(entry, has_data=sent)
        except (ValueError, RecursionError):
            raise BadLayer("The sandbox's list of its files cannot be read.") from None

    async def exactly(self, count: int) -> bytes:
        while len(self._held) < count:
            await self._receive()
        taken = bytes(self._held[:count])
        del self._held[:count]
        return taken

    async def _receive(self) -> None:
        if (chunk := await anext(self._chunks, None)) is None:
            raise BadLayer("The sandbox's list of its files stops short.")
        self._held += chunk


async def _batches(items: AsyncIterator[Item]) -> AsyncIterator[list[Item]]:
    batch, size_bytes = list[Item](), 0
    async for item in items:
        batch.append(item)
        size_bytes += len(item) if isinstance(item, bytes) else 0
        if size_bytes >= BATCH_BYTES or len(batch) >= BATCH_ITEMS:
            yield batch
            batch, size_bytes = [], 0
    yield batch


async def _put(archive: Archive, manifest: Manifest, folder: Path, earlier: str) -> None:
    head = transfer_format.Head.of(manifest, set(await archive.packs_held(manifest)))
    if lacking := {name for name in head.sent if not (folder / name).exists()}:
        await fetch_files(archive, earlier, lacking, folder / "earlier")
        for name in lacking:
            (folder / "earlier" / name).rename(folder / name)
    async with aclosing(transfer_format.send_from(folder, head)) as chunks:
        await archive.put(manifest.snapshot, transfer_format.reader(chunks))
