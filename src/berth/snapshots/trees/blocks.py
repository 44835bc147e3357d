"""Stores the blocks of a segment that its earlier form does not have."""

from collections.abc import Iterator, Mapping, Set
from hashlib import sha256
from itertools import chain, repeat
from pathlib import Path

import xxhash

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.cutting import DIGEST_BYTES
from berth.snapshots.local import File
from berth.snapshots.trees.index import BLOCK_BYTES, HOLE, SEGMENT_BYTES, Extent, Pack, Segment

MAX_PACK_CHUNKS = 1 << 15
"""Each takes memory until its pack is written, however small it is."""

_XXH3_BYTES = 8
_ZEROS = bytes(SEGMENT_BYTES)


class BlockWriter:
    def __init__(self, folder: Path, namespace: str) -> None:
        self.folder, self._namespace = folder, namespace
        self.packs: dict[int, Pack] = {}
        self.files: dict[str, File] = {}
        self.retired: Set[int] = frozenset()
        """The packs whose blocks are to be stored again."""
        self.stored_bytes = 0
        self._chunks: dict[bytes, bytes] = {}
        self._offsets: dict[bytes, int] = {}
        self._size_bytes = 0
        self._number = 0

    def adopt(self, number: int, pack: Pack, file: File) -> None:
        """One of the base's, before anything is stored."""
        self.packs[number], self.files[pack.name] = pack, file
        self._number = max(self._number, number + 1)

    def can_keep(self, segment: Segment) -> bool:
        return not any(pack in self.retired for pack, _, _ in segment.extents)

    def store(self, number: int, data: bytes, earlier: Segment | None) -> Segment | None:
        """None if it is all zeros."""
        xxh3 = xxhash.xxh3_128_digest(data)
        if earlier and earlier.xxh3 == xxh3 and self.can_keep(earlier):
            return earlier
        if _ZEROS.startswith(data):
            return None
        blocks = [data[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)]
        if len(blocks) == 1:
            return Segment(number, xxh3, b"", [self._add(data)])
        sums, extents = list(map(xxhash.xxh3_64_digest, blocks)), list[Extent]()
        before = chain(_blocks_of(earlier) if earlier else (), repeat((b"", (HOLE, 0, 0))))
        for block, its_sum, (earlier_sum, place) in zip(blocks, sums, before, strict=False):
            is_kept = its_sum == earlier_sum and place[2] == len(block) and place[0] not in self.retired
            _extend(extents, place if is_kept else self._add(block))
        return Segment(number, xxh3, b"".join(sums), extents)

    def patch(self, earlier: Segment, blocks: Mapping[int, bytes]) -> Segment:
        """A whole segment, with these blocks in their places."""
        sums, extents, before = bytearray(), list[Extent](), _blocks_of(earlier)
        for index, (earlier_sum, place) in enumerate(before):
            its_sum = xxhash.xxh3_64_digest(blocks[index]) if index in blocks else earlier_sum
            _extend(extents, place if its_sum == earlier_sum else self._add(blocks[index]))
            sums += its_sum
        return earlier if sums == earlier.block_xxh3s else Segment(earlier.number, b"", bytes(sums), extents)

    def end_pack(self) -> None:
        if self._chunks:
            self.adopt(self._number, *self.write_pack(self._chunks))
            self._chunks, self._offsets, self._size_bytes = {}, {}, 0

    def write_pack(self, chunks: dict[bytes, bytes]) -> tuple[Pack, File]:
        name, pack = packs.encode_pack(self._namespace, chunks)
        (self.folder / name).unlink(missing_ok=True)  # It may be a link to another snapshot's.
        (self.folder / name).write_bytes(pack)
        return Pack(name, sum(map(len, chunks.values()))), File(len(pack), xxhash.xxh3_128_hexdigest(pack))

    def _add(self, block: bytes) -> Extent:
        if _ZEROS.startswith(block):
            return HOLE, 0, len(block)
        if (digest := sha256(block).digest()[:DIGEST_BYTES]) not in self._chunks:
            if self._size_bytes >= packs.PACK_BYTES or len(self._chunks) >= MAX_PACK_CHUNKS:
                self.end_pack()
            self._chunks[digest], self._offsets[digest] = block, self._size_bytes
            self._size_bytes += len(block)
            self.stored_bytes += len(block)
        return self._number, self._offsets[digest], len(block)


def _blocks_of(segment: Segment) -> Iterator[tuple[bytes, Extent]]:
    sums = (segment.block_xxh3s[at : at + _XXH3_BYTES] for at in range(0, len(segment.block_xxh3s), _XXH3_BYTES))
    places = (
        (pack, 0 if pack == HOLE else offset + at, min(BLOCK_BYTES, size - at))
        for pack, offset, size in segment.extents
        for at in range(0, size, BLOCK_BYTES)
    )
    return zip(sums, places, strict=False)


def _extend(extents: list[Extent], extent: Extent) -> None:
    if extents:
        pack, offset, size = extents[-1]
        if pack == extent[0] and (pack == HOLE or offset + size == extent[1]):
            extents[-1] = pack, offset, size + extent[2]
            return
    extents.append(extent)
