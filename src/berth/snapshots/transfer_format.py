"""A snapshot on its way between machines: the length of its manifest, the manifest, and then each file in turn.

Either end holds one chunk at a time, and does its disk work in a thread. The receiver knows which snapshot to
expect, so it reads no more than that one's size, and publishes nothing that it has not checked.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import msgspec
import xxhash

from berth.model.attempts import Snapshot
from berth.model.timeouts import stretched
from berth.snapshots.local import MANIFEST, Damaged, File, Manifest, SnapshotFolder, decode_manifest
from berth.system.cancellation import uninterrupted

CONTENT_TYPE = "application/octet-stream"
CHUNK_BYTES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 20
STALL_S = stretched(60.0)
"""A transfer that takes longer than this over one chunk is given up."""

_LENGTH_BYTES = 4
_MAX_NAME_BYTES = 255

ReadExactly = Callable[[int], Awaitable[bytes]]
"""Returns so many bytes, or raises EOFError."""


async def pack(snapshots: SnapshotFolder, manifest: Manifest) -> AsyncGenerator[bytes, None]:
    yield _head(manifest)
    for name, file in manifest.files.items():
        path = snapshots.folder(manifest.snapshot.id) / name
        for offset, count in _chunks(file):
            yield await asyncio.to_thread(_read_chunk, path, offset, count)


async def unpack(snapshots: SnapshotFolder, expected: Snapshot, read: ReadExactly) -> None:
    """Check a stream and commit it. However this ends, it leaves a whole snapshot or nothing.

    Raises Damaged if the stream is wrong, EOFError if it is cut short, and TimeoutError if it stalls.
    """
    take = partial(_take, read)
    manifest = await _read_manifest(expected, read)
    async with _own_thread(last=partial(snapshots.abandon, expected.id)) as thread:
        on_disk = partial(asyncio.get_running_loop().run_in_executor, thread)
        folder = await on_disk(partial(snapshots.begin, expected.id))
        for name, file in manifest.files.items():
            digest = xxhash.xxh3_128()
            await on_disk(partial((folder / name).touch, 0o600))
            for _, count in _chunks(file):
                await on_disk(partial(_append_chunk, folder / name, await take(count), digest))
            if digest.hexdigest() != file.xxh3:
                raise Damaged(f"its file {name} does not match its checksum")
        await on_disk(partial(snapshots.publish, manifest))


async def verified(expected: Snapshot, read: ReadExactly) -> AsyncGenerator[bytes, None]:
    """Pass a stream on, with the checks and the errors of `unpack`. It is sound only if this comes to its end."""
    manifest = await _read_manifest(expected, read)
    yield _head(manifest)
    for name, file in manifest.files.items():
        digest = xxhash.xxh3_128()
        for _, count in _chunks(file):
            await asyncio.to_thread(digest.update, chunk := await _take(read, count))
            yield chunk
        if digest.hexdigest() != file.xxh3:
            raise Damaged(f"its file {name} does not match its checksum")


def reader(chunks: AsyncIterator[bytes]) -> ReadExactly:
    held = bytearray()

    async def read(count: int) -> bytes:
        while len(held) < count:
            if (chunk := await anext(chunks, None)) is None:
                raise EOFError
            held.extend(chunk)
        taken = bytes(held[:count])
        del held[:count]
        return taken

    return read


def _head(manifest: Manifest) -> bytes:
    text = msgspec.json.encode(manifest)
    return len(text).to_bytes(_LENGTH_BYTES) + text


async def _take(read: ReadExactly, count: int) -> bytes:
    async with asyncio.timeout(STALL_S):
        return await read(count)


async def _read_manifest(expected: Snapshot, read: ReadExactly) -> Manifest:
    if (length := int.from_bytes(await _take(read, _LENGTH_BYTES))) > MAX_MANIFEST_BYTES:
        raise Damaged(f"its manifest is larger than {MAX_MANIFEST_BYTES >> 20} MiB")
    manifest = decode_manifest(await _take(read, length))
    if manifest.snapshot != expected:
        raise Damaged("its manifest describes another snapshot")
    for name in manifest.files:
        if name in ("", ".", "..", MANIFEST) or "/" in name or "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
            raise Damaged(f"{name[:80]!r} is not a name for one of its files")
    sizes = [file.size_bytes for file in manifest.files.values()]
    if min(sizes, default=0) < 0 or sum(sizes) != expected.size_bytes:
        raise Damaged(f"its files do not add up to {expected.size_bytes} bytes")
    return manifest


@asynccontextmanager
async def _own_thread(last: Callable[[], None]) -> AsyncIterator[ThreadPoolExecutor]:
    """A thread that ends with `last`, after any work that a cancellation left running, and is always waited for.

    Being its own, it also keeps a long sync from holding up the pool that wakes depend on.
    """
    thread = ThreadPoolExecutor(1, "unpack")
    try:
        yield thread
    finally:
        ended = asyncio.wrap_future(thread.submit(last))
        thread.shutdown(wait=False)
        await uninterrupted(ended)


def _chunks(file: File) -> Iterator[tuple[int, int]]:
    return ((offset, min(CHUNK_BYTES, file.size_bytes - offset)) for offset in range(0, file.size_bytes, CHUNK_BYTES))


def _read_chunk(path: Path, offset: int, count: int) -> bytes:
    # Opened for each chunk, so that a stream that is dropped half way holds nothing.
    with path.open("rb") as file:
        file.seek(offset)
        if len(chunk := file.read(count)) < count:
            raise OSError(f"{path} has been truncated")
        return chunk


def _append_chunk(path: Path, chunk: bytes, digest: xxhash.xxh3_128) -> None:
    digest.update(chunk)
    with path.open("ab") as file:
        file.write(chunk)
