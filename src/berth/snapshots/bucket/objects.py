"""The few requests that Berth makes of an object store, with errors that are safe to show."""

import asyncio
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import obstore
from obstore.exceptions import BaseError
from obstore.store import ObjectStore

from berth.snapshots.local import Damaged, Missing
from berth.system.cancellation import uninterrupted

MAX_OBJECT_BYTES = 40 << 20
CLEAN_UP_S = 3.0
"""How long an upload that has failed may take over each step of clearing up."""

_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")


class Objects:
    def __init__(self, store: ObjectStore) -> None:
        self._store = store

    async def paths(self, prefix: str | None, limit: int | None = None) -> list[str]:
        found: list[str] = []
        with _plain_errors(of_object=False):
            async for page in obstore.list(self._store, prefix, chunk_size=limit or 1000):
                found += (each["path"] for each in page)
                if limit:
                    break
        return found

    async def exists(self, path: str) -> bool:
        with suppress(Missing), _plain_errors():
            await obstore.head_async(self._store, path)
            return True
        return False

    async def read(self, path: str) -> memoryview:
        with _plain_errors():
            reply = await obstore.get_async(self._store, path)
            if reply.meta["size"] > MAX_OBJECT_BYTES:
                raise Damaged("a part of it is larger than any that Berth writes")
            return memoryview(await reply.bytes_async())

    async def write(self, path: str, body: bytes) -> None:
        async def request() -> None:
            with _plain_errors(of_object=False):
                await obstore.put_async(self._store, path, body, use_multipart=False)

        writing = asyncio.create_task(request())
        try:
            await asyncio.wait([writing])
        except asyncio.CancelledError:
            # A request that is dropped may still land, after the deletion that it was cancelled for.
            with suppress(OSError):
                await uninterrupted(asyncio.wait_for(writing, CLEAN_UP_S))
            raise
        writing.result()

    async def delete(self, paths: Iterable[str]) -> None:
        """In order."""
        for path in paths:
            with suppress(Missing), _plain_errors():
                await obstore.delete_async(self._store, path)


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
        if "Received redirect" in text or (code and code[1] in _WRONG_REGION):
            raise OSError("the bucket is in another region, so set AWS_REGION to the bucket's") from None
        if answer := code or re.search(r"status code: (\d{3})\b", text):
            raise OSError(f"the object store answered {answer[1]}") from None
        if "BadScheme" in text:
            raise OSError("the object store's endpoint is plain HTTP, which takes AWS_ALLOW_HTTP=true") from None
        raise OSError("the object store, or the source of its credentials, does not answer") from None
