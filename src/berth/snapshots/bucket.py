"""Snapshots in an object store.

A snapshot's envelope is cut between frames into objects: `<id>/head`, then `<id>/<salt>-1` and so on. The head is
written last, so a snapshot that has one is whole. No multipart upload is used: what a crash leaves behind can be
listed, and goes when its snapshot does. The salt keeps two writers of one snapshot out of each other's way.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Self

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from berth.model.attempts import Snapshot
from berth.model.errors import Invalid
from berth.snapshots import envelope, transfer_format
from berth.snapshots.local import Damaged, Missing

HEAD = "head"
PART_BYTES = 8 << 20
"""An object ends with the frame that takes it past this."""
MAX_OBJECT_BYTES = 16 << 20
CLEAN_UP_S = 3.0
"""How long an upload that has failed may take over each step of clearing up."""

_OWN = re.compile(rf"[^/]+/({HEAD}|[0-9a-f]{{32}}-\d+)")


class BucketArchive:
    def __init__(self, store: ObjectStore, url: str, key: bytes) -> None:
        self._store, self._key = store, key
        self.identity, self.title = url, f"The object store {url}"

    @classmethod
    def at(cls, url: str, key: bytes) -> Self:
        try:
            # Few retries, since whoever asks tries again, and meanwhile can say what is wrong.
            store = from_url(url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)})
        except (BaseError, ValueError):
            raise Invalid(
                f"{url} cannot be opened. Check it, and the store's settings in the environment, such as "
                "AWS_ACCESS_KEY_ID with AWS_SECRET_ACCESS_KEY."
            ) from None
        return cls(store, url, key)

    async def ids(self) -> list[str]:
        return [path.partition("/")[0] for path in await self._list(None) if path.endswith(f"/{HEAD}")]

    async def has(self, snapshot: str) -> bool:
        with suppress(Missing), _plain_errors():
            await obstore.head_async(self._store, f"{snapshot}/{HEAD}")
            return True
        return False

    async def put(self, snapshot: Snapshot, read: transfer_format.ReadExactly) -> None:
        writer, head, parts = envelope.Writer(self._key, snapshot.id), b"", list[str]()
        try:
            async with aclosing(_objects(writer, transfer_format.verified(snapshot, read))) as objects:
                head = await anext(objects)
                async for body in objects:
                    parts.append(f"{snapshot.id}/{writer.salt}-{len(parts) + 1}")
                    await self._write(parts[-1], body)
        except BaseException:
            with suppress(OSError):
                async with asyncio.timeout(CLEAN_UP_S):
                    await self._delete(parts)
            raise
        # If this fails the head may be there all the same, so the parts stay.
        await self._write(f"{snapshot.id}/{HEAD}", head)

    async def get(self, snapshot: str) -> AsyncGenerator[bytes, None]:
        frames = await self._read(f"{snapshot}/{HEAD}")
        reader = envelope.Reader(self._key, snapshot, bytes(frames[: envelope.HEADER_BYTES]))
        frames, numbers = frames[envelope.HEADER_BYTES :], count(1)
        while not reader.ended:
            if not frames:
                try:
                    frames = await self._read(f"{snapshot}/{reader.salt}-{next(numbers)}")
                except Missing:
                    raise Damaged("a part of it is missing") from None
            chunk, frames = await asyncio.to_thread(reader.chunk, frames)
            if chunk:
                yield chunk

    async def remove(self, snapshot: str) -> None:
        paths = await self._list(snapshot)
        await self._delete(sorted(paths, key=lambda path: not path.endswith(HEAD)))

    async def _list(self, prefix: str | None) -> list[str]:
        """Only what Berth may have written, since a bucket can hold other things."""
        with _plain_errors(of_object=False):
            pages = obstore.list(self._store, prefix, chunk_size=1000)
            return [each["path"] async for page in pages for each in page if _OWN.fullmatch(each["path"])]

    async def _read(self, path: str) -> memoryview:
        with _plain_errors():
            reply = await obstore.get_async(self._store, path)
            if reply.meta["size"] > MAX_OBJECT_BYTES:
                raise Damaged("a part of it is larger than any that Berth writes")
            return memoryview(await reply.bytes_async())

    async def _write(self, path: str, body: bytes) -> None:
        async def request() -> None:
            with _plain_errors(of_object=False):
                await obstore.put_async(self._store, path, body, use_multipart=False)

        writing = asyncio.create_task(request())
        try:
            await asyncio.wait([writing])
        except asyncio.CancelledError:
            # A request that is dropped may still land, after the deletion that it was cancelled for.
            with suppress(OSError):
                await asyncio.wait_for(writing, CLEAN_UP_S)
            raise
        writing.result()

    async def _delete(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(Missing), _plain_errors():
                await obstore.delete_async(self._store, path)


async def _objects(writer: envelope.Writer, stream: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    frames, size = [writer.header], 0
    async with aclosing(stream):
        async for chunk in stream:
            frames.append(await asyncio.to_thread(writer.frame, chunk))
            if (size := size + len(frames[-1])) >= PART_BYTES:
                body, frames, size = await asyncio.to_thread(b"".join, frames), [], 0
                yield body
    yield await asyncio.to_thread(b"".join, [*frames, writer.frame(b"", last=True)])


@contextmanager
def _plain_errors(*, of_object: bool = True) -> Iterator[None]:
    """The library's messages quote requests and replies, which can hold credentials, so none is passed on."""
    try:
        yield
    except (BaseError, OSError) as error:
        code = re.search(r"<Code>([A-Za-z]{1,60})</Code>", text := str(error))
        no_bucket = code and code[1] in ("NoSuchBucket", "ContainerNotFound")
        if of_object and not no_bucket and isinstance(error, FileNotFoundError | obstore.exceptions.NotFoundError):
            raise Missing("there is no copy of it") from None
        if answer := code or re.search(r"status code: (\d{3})\b", text):
            raise OSError(f"the object store answered {answer[1]}") from None
        if "BadScheme" in text:
            raise OSError("the object store's endpoint is plain HTTP, which takes AWS_ALLOW_HTTP=true") from None
        raise OSError("the object store, or the source of its credentials, does not answer") from None
