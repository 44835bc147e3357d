"""Which packs a copy gives up, so that neither they nor their dead blocks pile up over a long chain of copies.

The blocks of a **retired** pack are read from the tree again, so the pack itself need not be at hand.
"""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate, compress
from pathlib import Path
from typing import Self

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.cutting import split
from berth.snapshots.chunks.writer import MAX_SMALL_PACKS, MIN_SHARE_WANTED
from berth.snapshots.trees import index
from berth.snapshots.trees.index import HOLE, Pack, Segment

SMALL_SHARE = 1 / 4
"""Of a full pack's bytes."""


class Use:
    """The stretches of one pack that an index refers to, in order, none touching the next."""

    def __init__(self, starts: "array[int]", ends: "array[int]") -> None:
        self._starts, self._ends = starts, ends
        self._before = array("I", accumulate(map(int.__sub__, ends, starts), initial=0))

    @classmethod
    def of(cls, bounds: "array[int]") -> Self:
        """From starts and ends in turn, in any order."""
        starts, ends = array("I"), array("I")
        for start, end in sorted(zip(bounds[::2], bounds[1::2], strict=True)):
            if ends and start <= ends[-1]:
                ends[-1] = max(ends[-1], end)
            else:
                starts.append(start)
                ends.append(end)
        return cls(starts, ends)

    @property
    def size_bytes(self) -> int:
        return self._before[-1]

    def __contains__(self, offset: int) -> bool:
        return (place := bisect_right(self._starts, offset)) > 0 and offset < self._ends[place - 1]

    def trimmed(self, offset: int) -> int:
        """Where a block lies once all that is not in use has been cut out."""
        place = bisect_right(self._starts, offset) - 1
        return self._before[place] + offset - self._starts[place]


def uses_in(path: Path) -> dict[int, Use]:
    bounds: defaultdict[int, array[int]] = defaultdict(lambda: array("I"))
    for segment in _segments(path):
        for pack, offset, size in segment.extents:
            if pack == HOLE:
                continue
            if (its := bounds[pack]) and its[-1] == offset:
                its[-1] += size
            else:
                its.extend((offset, offset + size))
    return {pack: Use.of(its) for pack, its in bounds.items()}


def to_retire(known: Mapping[int, Pack], uses: Mapping[int, Use]) -> set[int]:
    """Those that are mostly dead. And if there are too many small ones, the smallest, up to a step in their sizes.

    A block is thus stored again only with as many others, which happens a few times before its pack is not small.
    """
    used = {number: use.size_bytes for number, use in uses.items()}
    retired = {number for number in used if used[number] < known[number].size_bytes * MIN_SHARE_WANTED}
    small_bytes = packs.PACK_BYTES * SMALL_SHARE
    small = sorted((each for each in used.keys() - retired if used[each] < small_bytes), key=used.__getitem__)
    merged_bytes = 0
    for place, number in enumerate(small if len(small) > MAX_SMALL_PACKS else ()):
        if len(small) - place <= MAX_SMALL_PACKS // 2 and used[number] > merged_bytes:
            break
        retired.add(number)
        merged_bytes += used[number]
    return retired


def chunks_in_use(pack: Path, use: Use) -> dict[bytes, bytes]:
    """By their digests, and in their order, so that every heir of a copy trims a pack to the same new one."""
    listed = packs.read_index(pack)
    chunks = zip(listed.digests, split(packs.read_chunks(pack), listed.sizes), strict=True)
    return dict(compress(chunks, map(use.__contains__, accumulate(listed.sizes, initial=0))))


def follow_trimming(source: Path, target: Path, trimmed: Mapping[int, Use]) -> None:
    """Write an index again, for packs that have been trimmed."""
    with target.open("wb") as file:
        for record in index.records(source):
            if isinstance(record, Segment):
                record.extents = [
                    (pack, trimmed[pack].trimmed(offset) if pack in trimmed else offset, size)
                    for pack, offset, size in record.extents
                ]
            file.write(index.encode(record))


def _segments(path: Path) -> Iterator[Segment]:
    return (record for record in index.records(path) if isinstance(record, Segment))
