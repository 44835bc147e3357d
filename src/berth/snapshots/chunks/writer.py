"""Writes files as packs and a layout, taking what it can from the packs that its owner may have.

A pack is kept for as long as any layout names it, so reusing one for a few chunks would keep all its others too. It is
reused only if a third of it is wanted, and otherwise those chunks are written again. That is all the compaction there
is: the packs of a layout never hold more than three times its files, however long the chain of saves behind it.

What it has in common with a neighbour's pack that it may not have goes into a pack of its own. The next owner can
often take that one whole, and otherwise trims it again, so it shrinks to what they all have.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, compress, count, groupby, repeat
from operator import ne, not_, sub
from pathlib import Path
from typing import NamedTuple

import xxhash

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.cutting import BATCH_CHUNKS, Cut, split
from berth.snapshots.chunks.offers import Offer, Offers, Owner
from berth.snapshots.chunks.packs import LAYOUT, LaidOut, Layout, Run
from berth.snapshots.local import Damaged, File, describe

MIN_SHARE_WANTED = 1 / 3
MAX_SMALL_PACKS = 8
"""How many packs a layout may reuse beyond what its size calls for, since each save adds one."""
MIN_COMMON_BYTES = 64 << 10
"""Less than this in common with a neighbour is not worth a pack."""

_PACK_SPAN = 1 << 32
"""A chunk's number is its pack's times this, plus its place in the pack."""


class Source(NamedTuple):
    path: Path
    cut: Cut


def write(
    folder: Path, owner: Owner, parents: Sequence[Layout], groups: Sequence[Mapping[str, Source]]
) -> dict[str, File]:
    """Fill a folder that may hold packs to reuse, and remove those that are of no use. Returns what it then holds.

    Each group of files begins a new pack, so those that change together, or are read together, stay together.
    """
    sources = {name: source for group in groups for name, source in group.items()}
    writer = _Writer(folder, owner)
    writer.reuse([source.cut for source in sources.values()], parents)
    for group in groups:
        for source in group.values():
            writer.add(source)
        writer.end_pack()
    files = {name: LaidOut(sum(cut.sizes), cut.xxh3, list(writer.runs(cut))) for name, (_, cut) in sources.items()}
    (folder / LAYOUT).write_bytes(Layout(list(writer.packs), files, owner.id).encode())
    # In the order of the groups, whenever the packs were written.
    in_order = dict.fromkeys(run.pack for file in files.values() for run in file.runs)
    return {LAYOUT: describe(folder / LAYOUT)} | dict(map(list(writer.packs.items()).__getitem__, in_order))


class _Writer:
    def __init__(self, folder: Path, owner: Owner) -> None:
        self._folder, self._owner = folder, owner
        self.packs: dict[str, File] = {}
        self._offsets: list[list[int]] = []
        """For each pack, where each of its chunks begins, and where the last one ends."""
        self._numbers: dict[bytes, int] = {}
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes = 0

    def reuse(self, cuts: Sequence[Cut], parents: Sequence[Layout]) -> None:
        """Take the packs that have the most to give first."""
        wanted = set[bytes]().union(*(cut.digests for cut in cuts))
        limit = MAX_SMALL_PACKS + sum(sum(cut.sizes) for cut in cuts) / (packs.PACK_BYTES * MIN_SHARE_WANTED)
        paths = sorted(self._folder.glob("pack-*"))
        offers = Offers(paths, self._owner, parents)
        for offer in sorted(offers.allowed(wanted), key=lambda each: (each.bytes_among(wanted), each.whole))[::-1]:
            if len(self.packs) < limit and offer.bytes_among(wanted) >= max(1, sum(offer.sizes) * MIN_SHARE_WANTED):
                self._take(offer, wanted)
        for offer in sorted(offers.of_neighbours(), key=lambda each: each.bytes_among(wanted), reverse=True):
            if len(self.packs) < limit and offer.bytes_among(wanted) >= MIN_COMMON_BYTES:
                self._take(offer.trimmed_to(wanted), wanted)
        for path in paths:
            if path.name not in self.packs:
                path.unlink()

    def add(self, source: Source) -> None:
        """Reads only the batches that hold something new."""
        with source.path.open("rb") as file:
            for first in range(0, len(source.cut.digests), BATCH_CHUNKS):
                batch = slice(first, first + BATCH_CHUNKS)
                digests, sizes = source.cut.digests[batch], source.cut.sizes[batch]
                if not any(is_new := list(map(not_, map(self._numbers.__contains__, digests)))):
                    file.seek(sum(sizes), 1)
                    continue
                if len(data := file.read(sum(sizes))) < sum(sizes):
                    raise Damaged(f"its file {source.path.name} has been truncated")
                self._pending.update(compress(zip(digests, split(data, sizes), strict=True), is_new))
                self._pending_bytes += sum(compress(sizes, is_new))
                if self._pending_bytes >= packs.PACK_BYTES:
                    self.end_pack()

    def end_pack(self) -> None:
        if chunks := self._pending:
            self._numbers.update(zip(chunks, self._write_pack(chunks), strict=False))
            self._pending, self._pending_bytes = {}, 0

    def runs(self, cut: Cut) -> Iterator[Run]:
        if not (numbers := list(map(self._numbers.__getitem__, cut.digests))):
            return
        starts = [0, *compress(count(1), map(ne, map(sub, numbers[1:], numbers), repeat(1)))]
        lengths = map(sub, [*starts[1:], len(numbers)], starts)
        for (number, length), repeats in groupby(zip(map(numbers.__getitem__, starts), lengths, strict=True)):
            pack, first = divmod(number, _PACK_SPAN)
            offsets = self._offsets[pack]
            yield Run(pack, offsets[first], offsets[first + length] - offsets[first], len(list(repeats)))

    def _take(self, offer: Offer, wanted: set[bytes]) -> None:
        """Its chunks are then no longer wanted. Damage must not pass from one snapshot to the next."""
        with suppress(Damaged):
            index = packs.read_index(offer.path, check_chunks=True)
            if offer.whole:
                numbers = self._note_pack(offer.path.name, describe(offer.path), index.sizes)
            else:
                chunks = dict(zip(index.digests, split(packs.read_chunks(offer.path), index.sizes), strict=True))
                numbers = self._write_pack(dict(zip(offer.digests, map(chunks.pop, offer.digests), strict=True)))
            numbered = zip(offer.digests, numbers, strict=False)
            self._numbers.update(compress(numbered, map(wanted.__contains__, offer.digests)))
            wanted.difference_update(offer.digests)

    def _write_pack(self, chunks: dict[bytes, bytes]) -> Iterator[int]:
        name, pack = packs.encode_pack(self._owner.namespace, chunks)
        (self._folder / name).unlink(missing_ok=True)  # It may be a link to another layout's.
        (self._folder / name).write_bytes(pack)
        return self._note_pack(name, File(len(pack), xxhash.xxh3_128_hexdigest(pack)), map(len, chunks.values()))

    def _note_pack(self, name: str, file: File, sizes: Iterable[int]) -> Iterator[int]:
        """Returns the numbers of its chunks."""
        self.packs[name] = file
        self._offsets.append(list(accumulate(sizes, initial=0)))
        return count((len(self._offsets) - 1) * _PACK_SPAN)
