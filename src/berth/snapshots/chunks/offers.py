"""Which of the packs that exist already a new layout may have, so that an owner's data goes when its layouts do.

A layout keeps all of each pack that it names. So it may name a pack only if its owner has held every chunk in it: now,
in an earlier layout of its own, or in the files that it inherited from another owner. Any other pack has something
*foreign* in it, and can only be *trimmed*, which makes a new pack of some of its chunks.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple, Self

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.packs import Layout
from berth.snapshots.local import Damaged


class Owner(NamedTuple):
    """Whatever is deleted as one, such as an actor."""

    namespace: str
    id: str
    """It is never used again, and can be part of a file's name."""


class Offer(NamedTuple):
    """A pack, and those of its chunks that would be kept."""

    path: Path
    digests: Sequence[bytes]
    sizes: Sequence[int]
    whole: bool = True

    def bytes_among(self, digests: Set[bytes]) -> int:
        return sum(compress(self.sizes, map(digests.__contains__, self.digests)))

    def trimmed_to(self, digests: Set[bytes]) -> Self:
        kept = list(map(digests.__contains__, self.digests))
        return type(self)(self.path, list(compress(self.digests, kept)), list(compress(self.sizes, kept)), whole=False)


class Offers:
    def __init__(self, paths: Iterable[Path], owner: Owner, parents: Sequence[Layout]) -> None:
        """`parents` are the layouts that the owner has written or inherited."""
        self._found: dict[str, Offer] = {}
        for path in paths:
            with suppress(Damaged):
                if (index := packs.read_index(path)).namespace == owner.namespace:
                    self._found[path.name] = Offer(path, index.digests, index.sizes)
        self._own = {name for layout in parents if layout.owner == owner.id for name in layout.packs}
        self._of_parents = {name for layout in parents for name in layout.packs}
        self._inherited = set[bytes]().union(*(self._chunks_used(each) for each in parents if each.owner != owner.id))

    def allowed(self, wanted: Set[bytes]) -> Iterator[Offer]:
        """An inherited pack may hold what its owner had overwritten. Every heir trims that off to the same new pack."""
        held = self._inherited | wanted if self._inherited else wanted
        for name, offer in self._found.items():
            if name in self._own or all(map(held.__contains__, offer.digests)):
                yield offer
            elif name in self._of_parents:
                yield offer.trimmed_to(self._inherited)

    def of_neighbours(self) -> list[Offer]:
        """These may hold anything."""
        return [offer for name, offer in self._found.items() if name not in self._of_parents]

    def _chunks_used(self, layout: Layout) -> set[bytes]:
        used = set[bytes]()
        found = {place: self._found[name] for place, name in enumerate(layout.packs) if name in self._found}
        offsets = {place: list(accumulate(offer.sizes, initial=0)) for place, offer in found.items()}
        for run in (run for file in layout.files.values() for run in file.runs if run.pack in found):
            first, end = (bisect_left(offsets[run.pack], at) for at in (run.offset, run.offset + run.size_bytes))
            used.update(found[run.pack].digests[first:end])
        return used
