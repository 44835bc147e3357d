"""The archive in an object store.

A snapshot's stream, without its packs, goes into an envelope, which is cut between frames into objects: `<id>/head`,
then `<id>/<salt>-1` and so on. Each pack is an envelope and an object of its own, which `claims` lets snapshots share.
The head is written last, so a snapshot that has one is whole. No multipart upload is used: what a crash leaves behind
can be listed, and goes when its snapshot does. The salt keeps two writers of one snapshot out of each other's way.
"""

import asyncio
import hmac
import os
import re
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import timedelta
from itertools import count
from typing import Self

import msgspec
from obstore.exceptions import BaseError
from obstore.store import from_url

from berth.model.attempts import Snapshot
from berth.model.errors import Invalid
from berth.snapshots import transfer_format
from berth.snapshots.audit import Audit
from berth.snapshots.bucket import claims, envelope
from berth.snapshots.bucket.claims import DATA, Claims, Upload
from berth.snapshots.bucket.objects import CLEAN_UP_S, Objects
from berth.snapshots.local import IMAGE, Damaged, Manifest, Missing
from berth.snapshots.transfer_format import CHUNK_BYTES, Head, Omit, PackGone, ReadExactly, omit_nothing, packs_of

HEAD = "head"
PART_BYTES = 8 << 20
"""An object ends with the frame that takes it past this."""

_S3_POOL = {"AWS_POOL_MAX_IDLE_PER_HOST": "4", "AWS_POOL_IDLE_TIMEOUT": "15s"}
"""As `client_options`, these would replace all else that the environment sets, such as AWS_ALLOW_HTTP."""
_OWN = re.compile(rf"[^/]+/({HEAD}|(?P<salt>[0-9a-f]{{32}})-(\d+|(?P<list>{'|'.join(claims.LISTS)})))")


class _Packed(msgspec.Struct):
    """What the envelope of a packed snapshot holds, as MessagePack."""

    manifest: Manifest
    copies: dict[str, str]
    """Where each pack is."""
    other_files: dict[str, bytes]


class BucketArchive:
    def __init__(self, objects: Objects, url: str, key: bytes) -> None:
        self._objects, self._key, self._claims = objects, key, Claims(objects)
        self.identity, self.title = url, f"The object store {url}"

    @classmethod
    def at(cls, url: str, key: bytes) -> Self:
        if url.startswith("s3") and os.environ.get("AWS_PROFILE") and not os.environ.get("AWS_ACCESS_KEY_ID"):
            # The library would pass over it, and act in the machine's role.
            raise Invalid(
                f"AWS_PROFILE is set, but Berth reads no profile. For {url}, set AWS_ACCESS_KEY_ID, "
                "AWS_SECRET_ACCESS_KEY and AWS_REGION, or unset AWS_PROFILE to use the machine's role."
            )
        for name, value in _S3_POOL.items():
            os.environ.setdefault(name, value)
        try:
            # Few retries, since whoever asks tries again, and meanwhile can say what is wrong.
            store = from_url(url, retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=10)})
        except (BaseError, ValueError):
            raise Invalid(
                f"{url} cannot be opened. Check it, and the store's settings in the environment, such as "
                "AWS_ACCESS_KEY_ID with AWS_SECRET_ACCESS_KEY."
            ) from None
        return cls(Objects(store), url, key)

    async def ids(self) -> list[str]:
        paths = await self._objects.paths(None)
        return [path.partition("/")[0] for path in paths if _OWN.fullmatch(path) and path.endswith(f"/{HEAD}")]

    async def has(self, snapshot: str) -> bool:
        return await self._objects.exists(f"{snapshot}/{HEAD}")

    async def packs_held(self, manifest: Manifest) -> list[str]:
        return list(await self._find(packs_of(manifest)))

    async def put(self, snapshot: Snapshot, read: ReadExactly) -> None:
        head = await transfer_format.read_head(snapshot, read)
        writer, parts = envelope.Writer(self._key, snapshot.id, head.format), list[str]()
        upload = Upload(snapshot.id, writer.salt)
        stream = transfer_format.verified(head, read) if head.format == IMAGE else self._put_packs(upload, head, read)
        try:
            async with aclosing(_objects(writer, stream)) as objects:
                first = await anext(objects)
                async for body in objects:
                    parts.append(f"{snapshot.id}/{writer.salt}-{len(parts) + 1}")
                    await self._objects.write(parts[-1], body)
        except BaseException:
            with suppress(OSError):
                async with asyncio.timeout(CLEAN_UP_S):
                    await self._objects.delete(parts)
                    await self._claims.release(upload)
            raise
        # If this fails the head may be there all the same, so the rest stays.
        await self._objects.write(f"{snapshot.id}/{HEAD}", first)

    async def get(self, snapshot: str, omit: Omit = omit_nothing) -> AsyncGenerator[bytes, None]:
        reader, frames = envelope.opened(self._key, snapshot, await self._objects.read(f"{snapshot}/{HEAD}"))
        async with aclosing(self._chunks(reader, frames, snapshot)) as chunks:
            if reader.version == IMAGE:
                async for chunk in chunks:
                    yield chunk
                return
            packed = msgspec.msgpack.decode(b"".join([chunk async for chunk in chunks]), type=_Packed)
        yield (head := Head.of(packed.manifest, omit(packed.manifest))).encode()
        for name in head.sent:
            pack = packed.copies.get(name)
            for chunk in await self._read_pack(name, pack) if pack else _split(packed.other_files[name]):
                yield chunk

    async def remove(self, snapshot: str) -> None:
        """Only what Berth may have written, since a bucket can hold other things."""
        own = list(filter(None, map(_OWN.fullmatch, await self._objects.paths(snapshot))))
        await self._objects.delete(each[0] for each in own if not each["salt"])
        for salt in sorted({each["salt"] for each in own if each["list"]}):
            await self._claims.release(Upload(snapshot, salt))
        await self._objects.delete(each[0] for each in own if each["salt"] and not each["list"])

    async def collect(self) -> None:
        """A request can land after its sender has died or given up. This lists the whole store."""
        for copy in (await self.audit()).unused_packs:
            await self._claims.sweep(copy)

    async def audit(self) -> Audit:
        return claims.audit(set(await self._objects.paths(None)))

    async def _find(self, packs: Iterable[str]) -> dict[str, claims.Claim]:
        names = {self._disguised(name): name for name in packs}
        return {names[each]: claim for each, claim in (await self._claims.find(names)).items()}

    def _disguised(self, pack: str) -> str:
        """The store must not be able to confirm a guess at a pack's contents."""
        return hmac.digest(self._key, pack.encode(), "sha256").hex()[:32]

    async def _put_packs(self, upload: Upload, head: Head, read: ReadExactly) -> AsyncGenerator[bytes, None]:
        """Store or claim each pack, and then give what is to go into the snapshot's own envelope."""
        shared = await self._find(packs_of(head))
        if not shared.keys() >= set(head.omitted):
            raise PackGone
        new = {name: claims.new_copy(self._disguised(name)) for name in packs_of(head) if name not in shared}
        packed = _Packed(head.manifest, new | {name: claim.copy for name, claim in shared.items()}, {})
        await self._claims.make(upload, packed.copies.values(), {claim.copy: claim for claim in shared.values()})
        for name in head.sent:
            chunks = [chunk async for chunk in transfer_format.read_file(head, name, read)]
            if name in new:
                body = await asyncio.to_thread(envelope.sealed, self._key, name, chunks)
                await self._objects.write(f"{new[name]}/{DATA}", body)
            elif name not in shared:
                packed.other_files[name] = b"".join(chunks)
        await self._claims.confirm(upload, packed.copies.values())
        for chunk in _split(msgspec.msgpack.encode(packed)):
            yield chunk

    async def _read_pack(self, name: str, copy: str) -> list[bytes]:
        try:
            return await asyncio.to_thread(envelope.unsealed, self._key, name, await self._read_part(f"{copy}/{DATA}"))
        except Damaged:
            self._claims.avoid(copy)
            raise

    async def _chunks(self, reader: envelope.Reader, frames: memoryview, snapshot: str) -> AsyncGenerator[bytes, None]:
        numbers = count(1)
        while not reader.ended:
            frames = frames or await self._read_part(f"{snapshot}/{reader.salt}-{next(numbers)}")
            chunk, frames = await asyncio.to_thread(reader.chunk, frames)
            if chunk:
                yield chunk

    async def _read_part(self, path: str) -> memoryview:
        try:
            return await self._objects.read(path)
        except Missing:
            raise Damaged("a part of it is missing") from None


def _split(data: bytes) -> list[bytes]:
    return [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]


async def _objects(writer: envelope.Writer, stream: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    frames, size = [writer.header], 0
    async with aclosing(stream):
        async for chunk in stream:
            frames.append(await asyncio.to_thread(writer.frame, chunk))
            if (size := size + len(frames[-1])) >= PART_BYTES:
                body, frames, size = await asyncio.to_thread(b"".join, frames), [], 0
                yield body
    yield await asyncio.to_thread(b"".join, [*frames, writer.frame(b"", last=True)])
