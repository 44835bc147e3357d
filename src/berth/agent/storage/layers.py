"""Built images' layers, unpacked. Each is a folder that is mounted only in sandboxes' own namespaces, read-only.

Its packs are needed just once, so they do not go into the snapshot cache.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator, Set
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from weakref import WeakValueDictionary

from berth.agent.host import HostError, NodeHome
from berth.agent.linux.disk import names_in, remove_tree
from berth.agent.linux.spawn import run
from berth.agent.monitoring import progress
from berth.agent.storage import remote
from berth.agent.storage.remote import REMOTE_ERRORS, Request
from berth.model.api.status import Reason
from berth.model.attempts import Progress
from berth.model.errors import Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.chunks import packs
from berth.snapshots.local import Damaged
from berth.snapshots.trees import index, reading, restoring
from berth.snapshots.trees.layers import SIZE_NOTE
from berth.system.cancellation import uninterrupted
from berth.system.disks import space_at

RESERVED_BYTES = 256 << 20
_SCRATCH = "scratch-"
_RECORD_BYTES = 256
"""What a name counts for, so that a layer of empty files makes progress too."""


def layers_folder(home: NodeHome) -> Path:
    return home.folder.resolve() / "layers"


@dataclass
class _Fetch:
    """Shared by all the starts that need one layer."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    progress: Progress | None = None
    cancelled: bool = False

    def begin(self, activity: str, total_bytes: int | None, if_stalled: Reason = Reason.HOST_ERROR) -> None:
        self.progress, self.cancelled = Progress(activity, 0, total_bytes, if_stalled), False

    def advance(self, by_bytes: int) -> None:
        """From any thread, which it ends if the start has been given up."""
        if self.cancelled:
            raise InterruptedError
        if now := self.progress:
            self.progress = Progress(now.activity, now.done_bytes + by_bytes, now.total_bytes, now.if_stalled)


class Layers:
    def __init__(self, home: NodeHome, request: Request) -> None:
        self._folder, self._request = layers_folder(home), request
        self._fetches: WeakValueDictionary[str, _Fetch] = WeakValueDictionary()
        self._scratches: set[str] = set()

    async def fetch(self, layer: str) -> None:
        fetch = self._fetches.setdefault(layer, _Fetch())
        with progress.tracked(lambda: fetch.progress):
            async with fetch.lock:
                if (self._folder / layer).exists():
                    return
                try:
                    async with self._scratch() as scratch:
                        await self._download(fetch, layer, scratch)
                        await _unpack(fetch, scratch, scratch / "files")
                        (scratch / "files").rename(self._folder / layer)
                except REMOTE_ERRORS as error:
                    message = f"Its image could not be fetched from the server: {remote.describe(error)}"
                    raise HostError(message, Reason.SNAPSHOT_UNAVAILABLE) from error
                except Damaged as damage:
                    raise HostError(f"Its image is damaged: {damage}. Build it again, with no cache.") from None
                except OSError as error:
                    raise HostError(f"Its image could not be unpacked: {error}.") from error

    async def retain(self, wanted: Set[str]) -> None:
        """It also removes what an earlier agent has left half done."""
        if unwanted := names_in(self._folder) - wanted - self._scratches:
            async with self._scratch() as scratch:
                for name in unwanted:
                    (self._folder / name).rename(scratch / name)

    async def _download(self, fetch: _Fetch, layer: str, folder: Path) -> None:
        """The first answer says how many packs there are to ask for."""
        wanted = 0
        while True:
            async with self._request("GET", f"/v1/snapshots/{layer}?packs={wanted:x}") as reply:
                if reply.status != HTTPStatus.OK:
                    raise Unavailable(await remote.error_message(reply))

                async def read(count: int) -> bytes:
                    fetch.advance(len(data := await reply.content.readexactly(count)))
                    return data

                head = await transfer_format.read_head(layer, read)
                if not head.omitted:
                    _require_room(folder, head.sent_bytes)
                    fetch.begin("Fetching its image", head.sent_bytes, Reason.SNAPSHOT_UNAVAILABLE)
                    return await transfer_format.save_files(head, read, folder)
            if wanted:
                raise Damaged("the server leaves out some of its packs")
            wanted = (1 << len(transfer_format.packs_of(head))) - 1

    @asynccontextmanager
    async def _scratch(self) -> AsyncIterator[Path]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (scratch := self._folder / f"{_SCRATCH}{secrets.token_hex(8)}").mkdir(mode=0o700)
        self._scratches.add(scratch.name)
        try:
            yield scratch
        finally:
            self._scratches.remove(scratch.name)
            await remove_tree(scratch)


async def _unpack(fetch: _Fetch, packed: Path, target: Path) -> None:
    def chunks(pack: str) -> bytes:
        fetch.advance(len(data := packs.read_chunks(packed / pack)))
        return data

    def records() -> Iterator[index.Entry | index.Segment]:
        for record in index.records(packed / index.INDEX):
            fetch.advance(_RECORD_BYTES)
            yield record

    def write() -> None:
        _, head = reading.extract_index(packed, packed)
        _require_room(packed, int(head.notes[SIZE_NOTE]))
        target.mkdir()
        restoring.write(reading.with_data(reading.checked(records()), head, chunks), target, whiteouts=True)

    fetch.begin("Unpacking its image", None)
    work = asyncio.ensure_future(asyncio.to_thread(write))
    try:
        await asyncio.shield(work)
    finally:
        fetch.cancelled = not work.done()
        await uninterrupted(asyncio.gather(work, return_exceptions=True))
        fetch.cancelled = False
    syncing = progress.writeback("Syncing its image to disk")
    with progress.tracked(syncing):
        (await run("sync", "--file-system", target)).require("Could not sync its image:")


def _require_room(folder: Path, size_bytes: int) -> None:
    if space_at(folder).free_bytes < size_bytes + RESERVED_BYTES:
        raise HostError(f"Its image does not fit on the node's disk: it needs {size_bytes >> 20:,} MiB more.")
