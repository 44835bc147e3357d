"""Users' files on their way to and from this node's disks. `berth.model.link.files` has the protocol.

Each transfer has a thread, since a disk may be frozen or slow, and holds no more than a few pieces.
"""

import asyncio
import queue
from collections.abc import AsyncIterator, Callable, Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from berth.agent.host import HostError
from berth.agent.storage import remote
from berth.agent.volumes import uploading
from berth.agent.volumes.disk import Disk
from berth.agent.volumes.disks import Disks
from berth.model.api.status import Reason
from berth.model.errors import BerthError, Unavailable
from berth.model.link.files import (
    BeginDownload,
    BeginUpload,
    EndTransfer,
    Exchange,
    Exchanged,
    FileQuestion,
    ListFolder,
    Listing,
)
from berth.model.timeouts import stretched
from berth.snapshots.trees import views
from berth.system.cancellation import in_thread, uninterrupted

MAX_TRANSFERS = 8
ANSWER_WITHIN_S = 10.0
IDLE_S = stretched(600.0)


class _Transfer:
    """Its thread and the loop take turns: a call grants one piece, and is answered when that has been dealt with."""

    def __init__(self, order: BeginDownload | BeginUpload, disks: Disks, threads: ThreadPoolExecutor) -> None:
        self.is_upload = isinstance(order, BeginUpload)
        self.disk = order.volume.disk if isinstance(order, BeginUpload) else order.disk
        self._loop = asyncio.get_running_loop()
        self._grants = queue.SimpleQueue[bytes | None]()
        self._answer: asyncio.Future[bytes] | None = None
        self.task = asyncio.create_task(self._run(order, disks, threads))
        self.expiry: asyncio.TimerHandle | None = None

    async def exchange(self, data: bytes | None) -> Exchanged:
        if self._answer is None:
            self._answer = self._loop.create_future()
            self._grants.put(data or b"")
        elif data is not None:
            raise Unavailable("The node was given a piece before it had dealt with the last.")
        either: list[asyncio.Future[bytes] | asyncio.Future[None]] = [self._answer, self.task]
        await asyncio.wait(either, timeout=ANSWER_WITHIN_S, return_when=asyncio.FIRST_COMPLETED)
        if self._answer.done():
            answer, self._answer = self._answer, None
            return Exchanged(answer.result())
        if self.task.cancelled():
            raise Unavailable("The volume's disk has gone, or its node is stopping. Try again.")
        if self.task.done():
            self.task.result()
        return Exchanged(ready=False, done=self.task.done())

    async def _run(self, order: BeginDownload | BeginUpload, disks: Disks, threads: ThreadPoolExecutor) -> None:
        wanted = order.volume if isinstance(order, BeginUpload) else order.disk
        async with disks.borrowed(wanted, write=self.is_upload) as disk:
            work = self._loop.run_in_executor(threads, self._work, order, disk)
            try:
                await asyncio.shield(work)
            finally:
                self._grants.put(None)
                await uninterrupted(asyncio.gather(work, return_exceptions=True))

    # In its thread.

    def _work(self, order: BeginDownload | BeginUpload, disk: Disk) -> None:
        if isinstance(order, BeginUpload):
            asyncio.run(uploading.upload(disk, order, self._arriving()))
            return
        with closing(views.download(views.RealTree(disk.files), order.path, as_archive=order.as_archive)) as pieces:
            for piece in pieces:
                self._next_grant()
                self._dealt_with(piece)

    async def _arriving(self) -> AsyncIterator[bytes]:
        while piece := self._next_grant():
            self._dealt_with(b"")
            yield piece

    def _next_grant(self) -> bytes:
        if (grant := self._grants.get()) is None:
            raise InterruptedError
        return grant

    def _dealt_with(self, piece: bytes) -> None:
        assert self._answer
        self._loop.call_soon_threadsafe(self._answer.set_result, piece)


class Transfers:
    def __init__(self, disks: Disks) -> None:
        self._disks = disks
        self._open: dict[str, _Transfer] = {}
        self._threads = ThreadPoolExecutor(MAX_TRANSFERS, "transfer")

    async def answer(self, question: FileQuestion) -> Listing | Exchanged:
        """A `BerthError` is for the user."""
        try:
            return await self._answer(question)
        except HostError as error:
            raise (Unavailable if error.reason is Reason.VOLUME_LOST else BerthError)(str(error)) from None

    async def _answer(self, question: FileQuestion) -> Listing | Exchanged:
        match question:
            case ListFolder():
                async with self._disks.borrowed(question.disk) as disk:
                    return await in_thread(partial(views.answer, views.RealTree(disk.files), question))
            case BeginDownload() | BeginUpload():
                if len(self._open) >= MAX_TRANSFERS:
                    raise Unavailable(f"The volume's node has {MAX_TRANSFERS} copies under way. Try again shortly.")
                self._open[question.transfer] = _Transfer(question, self._disks, self._threads)
                self._renew(question.transfer)
            case Exchange(transfer, data):
                if transfer not in self._open:
                    raise Unavailable("The copy was interrupted. Try again.")
                self._renew(transfer)
                return await self._open[transfer].exchange(data)
            case EndTransfer(transfer):
                await self._end(lambda name, _: name == transfer)
        return Exchanged()

    async def copied_in(self, disk: str) -> None:
        """Returns when nothing is being written to it."""
        if uploads := [each.task for each in self._open.values() if each.is_upload and each.disk == disk]:
            await asyncio.wait(uploads)

    async def forget(self, disks: Container[str]) -> None:
        await self._end(lambda _, transfer: transfer.disk in disks)

    async def end_all(self) -> None:
        await self._end(lambda *_: True)

    async def close(self) -> None:
        await self.end_all()
        self._threads.shutdown(wait=False)

    def _renew(self, name: str) -> None:
        if expiry := self._open[name].expiry:
            expiry.cancel()
        self._open[name].expiry = asyncio.get_running_loop().call_later(IDLE_S, self._drop, name)

    def _drop(self, name: str) -> None:
        with suppress(KeyError):
            transfer = self._open.pop(name)
            if transfer.expiry:
                transfer.expiry.cancel()
            if not transfer.task.cancel() and not transfer.task.cancelled():
                transfer.task.exception()  # Marks it as seen.

    async def _end(self, chosen: Callable[[str, _Transfer], bool]) -> None:
        ending = {name: transfer.task for name, transfer in self._open.items() if chosen(name, transfer)}
        try:
            await remote.end(ending.values())
        finally:
            for name in ending:
                self._drop(name)
