"""Copies of snapshots between this node and the server: up behind each suspend, and down ahead of a wake."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from http import HTTPStatus
from itertools import count

import aiohttp
import msgspec

from berth.agent.host import HostError
from berth.agent.link.http import describe_error
from berth.agent.monitoring import progress
from berth.model.api.status import Reason
from berth.model.attempts import Progress, Snapshot
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Conflict, Invalid, NotFound, Unavailable
from berth.model.link.messages import NodeProblem
from berth.snapshots import transfer_format
from berth.snapshots.local import Damaged, Manifest, SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted

log = logging.getLogger(__name__)

MAX_UPLOADS = 2
MAX_RETRY_PAUSE_S = 15.0
MAX_SLOT_PAUSE_S = 0.5
"""An upload keeps its slot for this much of a back-off, so that a long queue does not hammer a dead server."""

_REMOTE_ERRORS = (aiohttp.ClientError, ConnectionError, TimeoutError, EOFError, BerthError)
"""Those of the server, its store or the network, and not of this node's disk."""
_TRANSIENT_ERRORS = (*_REMOTE_ERRORS, OSError)
_MAX_ERROR_BYTES = 4096

Request = Callable[..., AbstractAsyncContextManager[aiohttp.ClientResponse]]


class _Download(msgspec.Struct):
    task: asyncio.Task[None]
    waiters: int = 0
    body: aiohttp.StreamReader | None = None

    def progress(self, snapshot: Snapshot) -> Progress:
        done_bytes = min(self.body.total_bytes if self.body else 0, snapshot.size_bytes)
        return Progress("Fetching its snapshot", done_bytes, snapshot.size_bytes, Reason.SNAPSHOT_UNAVAILABLE)


class Transfers:
    def __init__(self, snapshots: SnapshotFolder, request: Request) -> None:
        self._snapshots, self._request = snapshots, request
        self._uploads: dict[str, asyncio.Task[None]] = {}
        self._downloads: dict[str, _Download] = {}
        self._upload_slots = asyncio.Semaphore(MAX_UPLOADS)
        self.problems: dict[str, NodeProblem] = {}
        """The snapshots that cannot be copied. A hopeless one is damaged or missing, so nothing waits for it."""
        self._suspect: set[str] = set()

    def mark_suspect(self, snapshot: str) -> None:
        """Its restore has failed, so the next `fetch` checks every byte, and replaces it from the server if need be."""
        self._suspect.add(snapshot)

    def upload(self, ids: Iterable[str]) -> None:
        """Copy each of these until the server has it or declines it, or it is forgotten."""
        for snapshot in ids:
            if snapshot not in self._uploads and snapshot not in self.problems:
                self._uploads[snapshot] = asyncio.create_task(self._keep_sending(snapshot), name=snapshot)
                self._uploads[snapshot].add_done_callback(lambda task: self._uploads.pop(task.get_name()))

    async def fetch(self, snapshot: Snapshot) -> None:
        """Make sure that a snapshot is here. A damaged copy that the server cannot replace is left to the runtime."""
        while (ending := self._downloads.get(snapshot.id)) and ending.task.cancelling():
            await asyncio.wait([ending.task])
        with suppress(Damaged):
            self._snapshots.check_sizes(snapshot.id)
            if snapshot.id in self._suspect:
                self._suspect.remove(snapshot.id)
                await in_thread(lambda: self._snapshots.check_contents(snapshot.id))
            return
        if not (download := self._downloads.get(snapshot.id)):
            download = self._downloads[snapshot.id] = _Download(asyncio.create_task(self._download(snapshot)))
            download.task.add_done_callback(lambda _: self._downloads.pop(snapshot.id))
        download.waiters += 1
        try:
            with progress.tracked(lambda: download.progress(snapshot)):
                await asyncio.wait([download.task])
        finally:
            download.waiters -= 1
            if not download.waiters:
                await _end([download.task])
        if download.task.cancelled():
            raise HostError(f"Snapshot {snapshot.id} was discarded while it was being fetched.")
        download.task.result()

    async def forget(self, snapshot: str) -> None:
        """Once this returns, no transfer reads or writes the snapshot, so it can be deleted."""
        download = self._downloads.get(snapshot)
        await _end(filter(None, (self._uploads.get(snapshot), download.task if download else None)))
        self.problems.pop(snapshot, None)
        self._suspect.discard(snapshot)

    async def close(self) -> None:
        await _end([*self._uploads.values(), *(download.task for download in self._downloads.values())])

    # Uploads.

    async def _keep_sending(self, snapshot: str) -> None:
        for failures in count(1):
            pause_s = back_off_s(failures, MAX_RETRY_PAUSE_S)
            async with self._upload_slots:
                try:
                    # Damage that shows in the sizes costs next to nothing to look for again, and may be mended.
                    await self._send(await in_thread(lambda: self._snapshots.check_sizes(snapshot)))
                    return
                except (*_TRANSIENT_ERRORS, Damaged) as error:
                    if failures >= 3:
                        message = f"Snapshot {snapshot} cannot be copied to the server yet: {_describe(error)}"
                        self._report_problem(NodeProblem(snapshot, message, hopeless=isinstance(error, Damaged)))
                await asyncio.sleep(min(pause_s, MAX_SLOT_PAUSE_S))
            await asyncio.sleep(pause_s - MAX_SLOT_PAUSE_S)

    async def _send(self, manifest: Manifest) -> None:
        """Raises if it is worth sending again."""
        snapshot, loop = manifest.snapshot.id, asyncio.get_running_loop()

        async def body() -> AsyncIterator[bytes]:
            async for chunk in transfer_format.pack(self._snapshots, manifest):
                stall_timeout.reschedule(loop.time() + transfer_format.STALL_S)
                yield chunk

        # The client's own timeouts do not cover a body that the server has stopped reading.
        headers = {"Content-Type": transfer_format.CONTENT_TYPE}
        async with (
            asyncio.timeout(transfer_format.STALL_S) as stall_timeout,
            self._request("PUT", f"/v1/snapshots/{snapshot}", data=body(), headers=headers) as reply,
        ):
            if reply.status in (HTTPStatus.OK, Conflict.http_status):
                self.problems.pop(snapshot, None)
                return
            message = await _error_message(reply)
        if reply.status == Invalid.http_status:
            try:
                await in_thread(lambda: self._snapshots.check_contents(snapshot))
            except Damaged as damage:
                message = f"Snapshot {snapshot} is damaged, and will not be copied to the server: {damage}."
                self._report_problem(NodeProblem(snapshot, message, hopeless=True))
                return
        raise Unavailable(message)

    def _report_problem(self, problem: NodeProblem) -> None:
        known = self.problems.get(problem.subject)
        if known is None or known.hopeless != problem.hopeless:
            log.warning("%s", problem.message)
        self.problems[problem.subject] = problem

    # Downloads.

    async def _download(self, snapshot: Snapshot) -> None:
        try:
            async with self._request("GET", f"/v1/snapshots/{snapshot.id}") as reply:
                if reply.status != HTTPStatus.OK:
                    message = await _error_message(reply)
                    raise NotFound(message) if reply.status == NotFound.http_status else Unavailable(message)
                self._downloads[snapshot.id].body = reply.content
                await transfer_format.unpack(self._snapshots, snapshot, reply.content.readexactly)
        except (NotFound, Damaged) as error:
            if not self._snapshots.folder(snapshot.id).exists():
                cause = error if isinstance(error, NotFound) else f"The server's copy is damaged: {error}."
                raise HostError(f"Snapshot {snapshot.id} is not on this node. {cause}", Reason.RESTORE_FAILED) from None
        except _TRANSIENT_ERRORS as error:
            message = f"Snapshot {snapshot.id} could not be fetched from the server: {_describe(error)}"
            reason = Reason.SNAPSHOT_UNAVAILABLE if isinstance(error, _REMOTE_ERRORS) else Reason.HOST_ERROR
            raise HostError(message, reason) from error


async def _end(tasks: Iterable[asyncio.Task[None]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        await uninterrupted(asyncio.gather(*running, return_exceptions=True))


async def _error_message(reply: aiohttp.ClientResponse) -> str:
    try:
        return str(msgspec.json.decode(await reply.content.read(_MAX_ERROR_BYTES))["error"]["message"])
    except (msgspec.DecodeError, UnicodeError, LookupError, TypeError):
        return f"The server answered with HTTP status {reply.status}."


def _describe(error: Exception) -> str:
    return "the transfer stalled" if isinstance(error, TimeoutError) else describe_error(error)
