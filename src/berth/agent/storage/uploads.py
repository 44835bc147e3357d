"""Copies each snapshot to the server behind its commit, without the packs that the server has."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from itertools import count

import aiohttp
import msgspec

from berth.agent.storage import remote
from berth.agent.storage.packer import Packer
from berth.agent.storage.remote import TRANSIENT_ERRORS, Request
from berth.model.backoff import back_off_s
from berth.model.errors import Conflict, Invalid, Unavailable
from berth.model.link.caches import PacksHeld
from berth.model.link.messages import NodeProblem
from berth.snapshots import transfer_format
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import PACKED, Damaged, Manifest
from berth.snapshots.transfer_format import Head
from berth.system.cancellation import in_thread

log = logging.getLogger(__name__)

MAX_UPLOADS = 2
MAX_RETRY_PAUSE_S = 15.0
MAX_SLOT_PAUSE_S = 0.5
"""An upload keeps its slot for this much of a back-off, so that a long queue does not hammer a dead server."""


class Uploads:
    def __init__(self, directory: SnapshotDirectory, packer: Packer, request: Request) -> None:
        self._directory, self._packer, self._request = directory, packer, request
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(MAX_UPLOADS)
        self.problems: dict[str, NodeProblem] = {}
        """The snapshots that cannot be copied. A hopeless one is damaged or missing, so nothing waits for it."""

    def add(self, ids: Iterable[str]) -> None:
        """Copy each of these until the server has it or declines it, or it is forgotten."""
        for snapshot in ids:
            if snapshot not in self._tasks and snapshot not in self.problems:
                self._tasks[snapshot] = asyncio.create_task(self._keep_sending(snapshot), name=snapshot)
                self._tasks[snapshot].add_done_callback(lambda task: self._tasks.pop(task.get_name()))

    async def forget(self, snapshot: str) -> None:
        """Once this returns, no upload reads the snapshot."""
        await remote.end(filter(None, [self._tasks.get(snapshot)]))
        self.problems.pop(snapshot, None)

    async def close(self) -> None:
        await remote.end(list(self._tasks.values()))

    async def _keep_sending(self, snapshot: str) -> None:
        await self._packer.packed(snapshot)
        for failures in count(1):
            pause_s = back_off_s(failures, MAX_RETRY_PAUSE_S)
            async with self._slots:
                try:
                    # Damage that shows in the sizes costs next to nothing to look for again, and may be mended.
                    await self._send(await in_thread(lambda: self._sendable(snapshot)))
                    return
                except (*TRANSIENT_ERRORS, Damaged) as error:
                    if failures >= 3:
                        message = f"Snapshot {snapshot} cannot be copied to the server yet: {remote.describe(error)}"
                        self._report_problem(NodeProblem(snapshot, message, hopeless=isinstance(error, Damaged)))
                await asyncio.sleep(min(pause_s, MAX_SLOT_PAUSE_S))
            await asyncio.sleep(pause_s - MAX_SLOT_PAUSE_S)

    def _sendable(self, snapshot: str) -> Manifest:
        if elsewhere := self._directory.packed.elsewhere(snapshot):
            return self._directory.packed.check_sizes(snapshot, lambda name: name not in elsewhere)
        return self._directory.smallest(snapshot)

    async def _send(self, manifest: Manifest) -> None:
        """Raises if it is worth sending again."""
        snapshot = manifest.snapshot.id
        try:
            held = await self.packs_held(manifest)
            if not self._directory.packed.elsewhere(snapshot) <= held:
                raise Damaged("the server has lost chunks that it shares with an earlier copy")
            await self._put(Head.of(manifest, held))
        except Conflict:
            pass
        except Invalid:
            if not (damage := await self._lasting_damage(manifest)):
                raise
            message = f"Snapshot {snapshot} is damaged, and will not be copied to the server: {damage}."
            self._report_problem(NodeProblem(snapshot, message, hopeless=True))
            return
        self.problems.pop(snapshot, None)

    async def packs_held(self, manifest: Manifest) -> set[str]:
        """By the server."""
        if not transfer_format.packs_of(manifest):
            return set()
        path = f"/v1/snapshots/{manifest.snapshot.id}/packs"
        async with (
            asyncio.timeout(transfer_format.STALL_S * (1 + (manifest.snapshot.size_bytes >> 30))),
            self._request("POST", path, data=msgspec.json.encode(manifest)) as reply,
        ):
            await _require_success(reply)
            return set(msgspec.json.decode(await reply.read(), type=PacksHeld).packs)

    async def _put(self, head: Head) -> None:
        async def body() -> AsyncIterator[bytes]:
            async for chunk in transfer_format.send(self._directory, head):
                stall_timeout.reschedule(asyncio.get_running_loop().time() + transfer_format.STALL_S)
                yield chunk

        # The client's own timeouts do not cover a body that the server has stopped reading.
        headers = {"Content-Type": transfer_format.CONTENT_TYPE}
        async with (
            asyncio.timeout(transfer_format.STALL_S) as stall_timeout,
            self._request("PUT", f"/v1/snapshots/{head.snapshot.id}", data=body(), headers=headers) as reply,
        ):
            await _require_success(reply)

    async def _lasting_damage(self, manifest: Manifest) -> Damaged | None:
        """Packs that are damaged are written again, if the image is sound."""
        snapshot, folder = manifest.snapshot.id, self._directory.folder_for(manifest)
        if manifest.format == PACKED and await self._packer.mended(snapshot):
            return None
        elsewhere = self._directory.packed.elsewhere(snapshot)
        try:
            await in_thread(lambda: folder.check_contents(snapshot, lambda name: name not in elsewhere))
        except Damaged as damage:
            return damage
        return None

    def _report_problem(self, problem: NodeProblem) -> None:
        known = self.problems.get(problem.subject)
        if known is None or known.hopeless != problem.hopeless:
            log.warning("%s", problem.message)
        self.problems[problem.subject] = problem


async def _require_success(reply: aiohttp.ClientResponse) -> None:
    if reply.status != HTTPStatus.OK:
        errors = {each.http_status: each for each in (Conflict, Invalid)}
        raise errors.get(reply.status, Unavailable)(await remote.error_message(reply))
