"""Finds what a new copy needs of its base: the index, from this node or else from the server, and none of the data."""

import asyncio
from collections.abc import Container
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path

from berth.agent.storage import remote
from berth.agent.storage.remote import Request
from berth.agent.storage.uploads import Uploads
from berth.model.errors import Conflict, NotFound, Unavailable
from berth.snapshots import transfer_format
from berth.snapshots.chunks.packs import LAYOUT, read_layout
from berth.snapshots.local import Damaged, Manifest
from berth.snapshots.packed import PackedFolder
from berth.snapshots.transfer_format import packs_of
from berth.snapshots.trees.copying import Base
from berth.system.cancellation import in_thread


class Bases:
    def __init__(self, packed: PackedFolder, uploads: Uploads, request: Request) -> None:
        self._packed, self._uploads, self._request = packed, uploads, request

    async def find(self, snapshot: str, scratch: Path) -> Base | None:
        """None if there is no sound one, so that all must be stored anew. It may be put in `scratch`."""
        with suppress(Damaged):
            manifest, folder = await in_thread(partial(self._packed.manifest, snapshot)), self._packed.folder(snapshot)
            is_whole = not self._packed.elsewhere(snapshot)
            return Base(manifest, folder, frozenset() if is_whole else await self._stored(manifest))
        with suppress(Damaged, NotFound):
            manifest = await self._download(snapshot, scratch, 0)
            await self._download(snapshot, scratch, _bits(manifest, read_layout(scratch / LAYOUT).packs))
            return Base(manifest, scratch, await self._stored(manifest))
        return None

    async def _stored(self, manifest: Manifest) -> frozenset[str]:
        with suppress(Conflict):  # The server has let go of it.
            return frozenset(await self._uploads.packs_held(manifest))
        return frozenset()

    async def _download(self, snapshot: str, folder: Path, packs: int) -> Manifest:
        async with (
            asyncio.timeout(transfer_format.STALL_S) as stall_timeout,
            self._request("GET", f"/v1/snapshots/{snapshot}?packs={packs:x}") as reply,
        ):
            stall_timeout.reschedule(None)  # Each read has its own.
            if reply.status != HTTPStatus.OK:
                message = await remote.error_message(reply)
                raise NotFound(message) if reply.status == NotFound.http_status else Unavailable(message)
            head = await transfer_format.read_head(snapshot, read := reply.content.readexactly)
            await transfer_format.save_files(head, read, folder)
        return head.manifest


def _bits(manifest: Manifest, wanted: Container[str]) -> int:
    return sum(1 << place for place, name in enumerate(packs_of(manifest)) if name in wanted)
