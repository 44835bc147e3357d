"""A snapshot on its way between machines: the length of its head, the head, and then each file in turn.

The head is the manifest, and names the packs that are left out because the receiver has them. Either end holds one
chunk at a time, and does its disk work in a thread. The receiver knows which snapshot to expect, so it reads little
more than that one's size, and publishes nothing that it has not checked.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import xxhash
from msgspec.structs import replace

from berth.model.attempts import Snapshot
from berth.model.timeouts import stretched
from berth.snapshots.chunks.packs import LAYOUT, MAX_LAYOUT_BYTES, MAX_PACK_BYTES, is_pack
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import PACKED, Damaged, File, Manifest, decode_manifest, is_file_name
from berth.system.cancellation import in_thread, uninterrupted

CONTENT_TYPE = "application/octet-stream"
CHUNK_BYTES = 1 << 20
MAX_HEAD_BYTES = 8 << 20
STALL_S = stretched(60.0)
"""A transfer that takes longer than this over one chunk is given up."""

_LENGTH_BYTES = 4
_MAX_GROWTH, _MAX_OVERHEAD_BYTES = 4, 1 << 20
"""Packs hold up to three times what their snapshot needs, and their indexes."""

ReadExactly = Callable[[int], Awaitable[bytes]]
"""Returns so many bytes, or raises EOFError."""
Omit = Callable[[Manifest], Container[str]]
"""Chooses the packs to leave out."""


class PackGone(OSError):
    """The receiver no longer has a pack that was left out. Sending the snapshot again mends that."""

    def __init__(self) -> None:
        super().__init__("some of its chunks were deleted while it was on its way")


class Head(Manifest, frozen=True, kw_only=True, omit_defaults=True):
    omitted: tuple[str, ...] = ()

    @classmethod
    def of(cls, manifest: Manifest, omitted: Container[str]) -> Self:
        names = tuple(name for name in packs_of(manifest) if name in omitted)
        return cls(format=manifest.format, snapshot=manifest.snapshot, files=manifest.files, omitted=names)

    @property
    def manifest(self) -> Manifest:
        return Manifest(format=self.format, snapshot=self.snapshot, files=self.files)

    @property
    def sent(self) -> dict[str, File]:
        omitted = set(self.omitted)
        return {name: file for name, file in self.files.items() if name not in omitted}

    @property
    def sent_bytes(self) -> int:
        return sum(file.size_bytes for file in self.sent.values())

    def encode(self) -> bytes:
        text = msgspec.json.encode(self)
        return len(text).to_bytes(_LENGTH_BYTES) + text


def packs_of(manifest: Manifest) -> dict[str, File]:
    return {name: file for name, file in manifest.files.items() if manifest.format == PACKED and is_pack(name)}


def omit_nothing(_: Manifest) -> Container[str]:
    return ()


def send(directory: SnapshotDirectory, head: Head) -> AsyncGenerator[bytes, None]:
    return send_from(directory.folder_for(head).folder(head.snapshot.id), head)


async def send_from(folder: Path, head: Head) -> AsyncGenerator[bytes, None]:
    yield head.encode()
    for name, file in head.sent.items():
        for offset, count in _chunks(file):
            yield await asyncio.to_thread(_read_chunk, folder / name, offset, count)


async def read_head(expected: Snapshot | str, read: ReadExactly) -> Head:
    """Like all that follows, raises Damaged if the stream is wrong, EOFError if it is cut short, or TimeoutError."""
    if (length := int.from_bytes(await _take(read, _LENGTH_BYTES))) > MAX_HEAD_BYTES:
        raise Damaged(f"its manifest is larger than {MAX_HEAD_BYTES >> 20} MiB")
    head = decode_manifest(await _take(read, length), Head)
    check_manifest(replace(head.snapshot, id=expected) if isinstance(expected, str) else expected, head)
    if not packs_of(head).keys() >= set(head.omitted):
        raise Damaged("it leaves out a file that is not one of its packs")
    return head


def check_manifest(expected: Snapshot, manifest: Manifest) -> None:
    if manifest.snapshot != expected:
        raise Damaged("its manifest describes another snapshot")
    packed = manifest.format == PACKED
    for name, file in manifest.files.items():
        if not is_file_name(name) or (packed and not (name == LAYOUT or is_pack(name))):
            raise Damaged(f"{name[:80]!r} is not a name for one of its files")
        if packed and file.size_bytes > (MAX_LAYOUT_BYTES if name == LAYOUT else MAX_PACK_BYTES):
            raise Damaged(f"its file {name} is larger than any that Berth writes")
    sizes, whole = [file.size_bytes for file in manifest.files.values()], expected.size_bytes
    plausible = sum(sizes) <= whole * _MAX_GROWTH + _MAX_OVERHEAD_BYTES if packed else sum(sizes) == whole
    if min(sizes, default=0) < 0 or not plausible:
        raise Damaged(f"its files do not add up to {whole} bytes")


async def read_file(head: Head, name: str, read: ReadExactly) -> AsyncGenerator[bytes, None]:
    """The stream's next file, which is sound only if this comes to its end."""
    digest = xxhash.xxh3_128()
    for _, count in _chunks(head.files[name]):
        digest.update(chunk := await _take(read, count))
        yield chunk
    if digest.hexdigest() != head.files[name].xxh3:
        raise Damaged(f"its file {name} does not match its checksum")


async def verified(head: Head, read: ReadExactly) -> AsyncGenerator[bytes, None]:
    """Pass a stream on, from its head, which has been read. It is sound only if this comes to its end."""
    yield head.encode()
    for name in head.sent:
        async for chunk in read_file(head, name, read):
            yield chunk


async def receive(directory: SnapshotDirectory, head: Head, read: ReadExactly) -> None:
    """Check the rest of a stream and commit it. However this ends, it leaves a whole snapshot or nothing."""
    snapshots, snapshot = directory.folder_for(head), head.snapshot.id
    async with _own_thread(last=partial(snapshots.abandon, snapshot)) as thread:
        on_disk = partial(asyncio.get_running_loop().run_in_executor, thread)
        folder = await on_disk(partial(snapshots.begin, snapshot))
        await on_disk(partial(_take_omitted, directory, head))
        for name in head.sent:
            await on_disk(partial((folder / name).touch, 0o600))
            async for chunk in read_file(head, name, read):
                await on_disk(partial(_append_chunk, folder / name, chunk))
        await on_disk(partial(snapshots.publish, head.manifest))


async def save_files(head: Head, read: ReadExactly, folder: Path) -> None:
    """Check the rest of a stream and put it in a folder, for one who needs only some packs, and not for long."""
    for name in head.sent:
        (folder / name).write_bytes(b"")
        async for chunk in read_file(head, name, read):
            await in_thread(partial(_append_chunk, folder / name, chunk))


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


def _take_omitted(directory: SnapshotDirectory, head: Head) -> None:
    try:
        for name in head.omitted:
            directory.packed.take_pack(head.snapshot.id, name)
    except FileNotFoundError:
        raise PackGone from None


async def _take(read: ReadExactly, count: int) -> bytes:
    async with asyncio.timeout(STALL_S):
        return await read(count)


@asynccontextmanager
async def _own_thread(last: Callable[[], None]) -> AsyncIterator[ThreadPoolExecutor]:
    """A thread that ends with `last`, after any work that a cancellation left running, and is always waited for.

    Being its own, it also keeps a long sync from holding up the pool that wakes depend on.
    """
    thread = ThreadPoolExecutor(1, "receive")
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


def _append_chunk(path: Path, chunk: bytes) -> None:
    with path.open("ab") as file:
        file.write(chunk)
