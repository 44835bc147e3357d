"""The format of a pack, and of the layout that refers to packs.

    pack     "BERTHPAK", the length of the index (4 bytes), the index, and one zstd frame of all its chunks
    layout   a `Layout`

An index and a layout are MessagePack in a zstd frame. Every frame has a checksum. A pack is named by the SHA-256 of all
its bytes. Those include its namespace, so no two namespaces ever have a pack in common.
"""

import re
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
import xxhash
import zstandard

from berth.snapshots.chunks.cutting import DIGEST_BYTES, split
from berth.snapshots.local import Damaged

T = TypeVar("T")

MAGIC = b"BERTHPAK"
LAYOUT = "layout"
PACK_BYTES = 16 << 20
"""Before compression. A pack ends with the batch of chunks that takes it to this."""
MAX_PACK_BYTES = 32 << 20
MAX_LAYOUT_BYTES = 256 << 20
LEVEL = 3

_NAME = re.compile(r"pack-[0-9a-f]{32}")


class Index(msgspec.Struct, frozen=True):
    namespace: str
    joined_digests: bytes
    sizes: list[int]
    xxh3: str
    """Of the frame that follows, which can thus be checked without being decompressed."""

    @property
    def digests(self) -> tuple[bytes, ...]:
        return split(self.joined_digests, [DIGEST_BYTES] * len(self.sizes))


class Run(msgspec.Struct, frozen=True, array_like=True):
    """A stretch of a pack's chunks, which a file has so many times in a row."""

    pack: int
    offset: int
    size_bytes: int
    times: int


class LaidOut(msgspec.Struct, frozen=True):
    size_bytes: int
    xxh3: str
    runs: list[Run]


class Layout(msgspec.Struct, frozen=True):
    packs: list[str]
    files: dict[str, LaidOut]
    owner: str = ""
    """Who wrote it, and so has held every chunk of its packs."""

    def encode(self) -> bytes:
        return _compress(msgspec.msgpack.encode(self))


def is_pack(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def encode_pack(namespace: str, chunks: dict[bytes, bytes]) -> tuple[str, bytes]:
    """The name and the bytes of a pack of these chunks, which are given by their digests."""
    frame = _compress(b"".join(chunks.values()))
    index = Index(namespace, b"".join(chunks), list(map(len, chunks.values())), xxhash.xxh3_128_hexdigest(frame))
    head = _compress(msgspec.msgpack.encode(index))
    pack = b"".join((MAGIC, len(head).to_bytes(4), head, frame))
    return f"pack-{sha256(pack).hexdigest()[:32]}", pack


def read_index(path: Path, *, check_chunks: bool = False) -> Index:
    with path.open("rb") as file:
        index = _decode(_index_frame(file), Index, path)
        if check_chunks and xxhash.xxh3_128_hexdigest(file.read(MAX_PACK_BYTES)) != index.xxh3:
            raise _damaged(path)
    return index


def read_chunks(path: Path) -> bytes:
    with path.open("rb") as file:
        _index_frame(file)
        return _decompress(file.read(MAX_PACK_BYTES), MAX_PACK_BYTES, path)


def read_layout(path: Path) -> Layout:
    return _decode(path.read_bytes(), Layout, path)


def _index_frame(file: BinaryIO) -> bytes:
    if file.read(len(MAGIC)) != MAGIC:
        raise _damaged(Path(file.name))
    return file.read(min(int.from_bytes(file.read(4)), MAX_PACK_BYTES))


def _compress(data: bytes) -> bytes:
    return zstandard.ZstdCompressor(LEVEL, write_checksum=True).compress(data)


def _decompress(frame: bytes, max_bytes: int, path: Path) -> bytes:
    try:
        if 0 < zstandard.frame_content_size(frame) <= max_bytes:
            return zstandard.ZstdDecompressor().decompress(frame)
    except zstandard.ZstdError:
        pass
    raise _damaged(path)


def _decode(frame: bytes, shape: type[T], path: Path) -> T:
    try:
        return msgspec.msgpack.decode(_decompress(frame, MAX_LAYOUT_BYTES, path), type=shape)
    except msgspec.DecodeError:
        raise _damaged(path) from None


def _damaged(path: Path) -> Damaged:
    return Damaged(f"its file {path.name} does not match its checksum")
