"""Copies a tree as it is at one instant, and holds up its writers for as short a time as it can.

It first scans the tree while they run. If a second look finds every stamp unchanged, that was an instant, and nobody is
paused at all. Otherwise they are paused for a last scan, which reads only the files that have changed again, or
with a tracker only those blocks of them.

In a large tree that scan looks only at the folders that were busy. The others are looked at after the pause: if they
have not changed since before it, they were the same during it. If they have, there is a second pause, for all of them.
"""

import math
import os
import random
import time
from collections.abc import Collection, Container, Iterator, Mapping, Set
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from berth.model.attempts import RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.snapshots.chunks import cutting, writer
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.chunks.packs import LAYOUT, Layout
from berth.snapshots.local import PACKED, Damaged, File, Manifest, describe
from berth.snapshots.packed import PackedFolder
from berth.snapshots.trees import compaction, index, reading, scanning
from berth.snapshots.trees.blocks import BlockWriter
from berth.snapshots.trees.index import FORMAT, HEAD, INDEX, Entry, Head
from berth.snapshots.trees.scanning import Advanced, Scan, Tracker
from berth.snapshots.trees.walking import FOLDER_FLAGS, Restless
from berth.system.files import remove_tree

MAX_PRE_COPIES, MAX_SHRINKING_PRE_COPIES = 3, 10
SHRINKING = 0.8
"""Further scans are made while each takes no more than so much of the time of the one before."""
BUSY_BYTES, BUSY_NAMES = 8 << 20, 500
"""A scan that met so much change took so long that another will leave less for the pause."""
FEW_NAMES = 1000
"""So many are all looked at in a pause."""
SCRUBBED_BYTES = 64 << 20
"""So much of its base's packs is checked by each copy, at random, lest damage pass down the chain for ever."""
NEEDS = RestoreNeeds(runtime=RuntimeName.PROCESS)
"""Plain files need nothing."""


class Writers(Protocol):
    """Whoever may be writing the tree."""

    def flush(self) -> None:
        """Once this returns, the writes that had begun have ended, and every page of a file has been clean since."""

    def paused(self) -> AbstractContextManager[None]:
        """Flushed, and kept from writing. Raises `Restless` if they cannot be, or were not until its end."""


class Base(NamedTuple):
    """An earlier copy."""

    manifest: Manifest
    folder: Path
    """It has the layout and the packs of the index, and perhaps others."""
    stored: Collection[str] = ()
    """The packs that need not be at hand, since they are where the new copy is to be sent."""


def _unheeded(_bytes: int) -> None:
    pass


@contextmanager
def copying(
    packed: PackedFolder,
    snapshot: str,
    root: Path,
    owner: Owner,
    base: Base | None,
    advanced: Advanced = _unheeded,
    era: str = "",
) -> Iterator["Copy"]:
    """However this ends, it leaves a whole snapshot or nothing. A base that is damaged counts as none."""
    with ExitStack() as stack:
        stack.callback(os.close, descriptor := os.open(root, FOLDER_FLAGS))
        stack.callback(packed.abandon, snapshot)
        packed.begin(snapshot)
        yield Copy(packed, snapshot, descriptor, owner, base, advanced, era)


def begun_at(packed: PackedFolder, snapshot: str) -> float:
    """Of a copy that was made in this folder, by the wall clock. Its instant is no earlier."""
    return (packed.folder(snapshot) / LAYOUT).stat().st_mtime


class Copy:
    """`take` it, and then `publish` it."""

    def __init__(
        self,
        packed: PackedFolder,
        snapshot: str,
        root: int,
        owner: Owner,
        base: Base | None,
        advanced: Advanced,
        era: str,
    ) -> None:
        self._packed, self._snapshot, self._root, self._owner, self._advanced = packed, snapshot, root, owner, advanced
        self._draft, self._begun_at, self._era = packed.draft(snapshot), time.time(), era
        self._work = self._draft / "work"
        self._work.mkdir()
        self._blocks = BlockWriter(self._draft, owner.namespace)
        self._lost: set[int] = set()
        """The base's packs that this copy cannot have."""
        self._scans = count()
        self._tracker: Tracker | None = None
        self._base: _OpenBase | None = None
        self._index = self._work / "empty"
        self._index.touch()
        if base:
            with suppress(Damaged):
                self._base = _OpenBase(base, *reading.extract_index(base.folder, self._work))
                self._index = self._work / INDEX
                if self._base.head.era != era:
                    self._index = _without_stamps(self._index, self._work / "unstamped")

    @cached_property
    def is_unchanged(self) -> bool:
        """Whether the tree is as its base has it, as far as stamps tell. It reads no file, and holds up nobody."""
        with suppress(Restless):
            if self._base and self._base.head.era == self._era:
                return scanning.is_as_indexed(self._root, self._work / INDEX, self._advanced)
        return False

    def adds_nothing(self, notes: Mapping[str, str]) -> bool:
        """If so, there is no need to take it."""
        return self._base is not None and self._base.head.notes == notes and self.is_unchanged

    def take(self, writers: Writers, max_pause_s: float = math.inf, tracker: Tracker | None = None) -> None:
        """The instant is no earlier than the start of `copying`. No pause is begun that is sure to overrun."""
        self._inherit()
        if self.is_unchanged and not self._lost:
            return
        self._blocks.retired, self._tracker = self._retired(), tracker
        last, least_s, before_s = None, 0.0, 0.0
        for number in range(MAX_SHRINKING_PRE_COPIES):
            if number >= MAX_PRE_COPIES and least_s >= SHRINKING * before_s:
                break
            before_s = least_s
            stored_bytes, horizon_ns = self._blocks.stored_bytes, scanning.next_tick_ns()
            writers.flush()
            with suppress(Restless):
                began_s = time.thread_time()
                last, least_s = self._scan(horizon_ns), time.thread_time() - began_s
                self._blocks.retired = self._lost = set()
                if scanning.is_as_indexed(self._root, self._index, self._advanced):
                    return
                is_calm = self._blocks.stored_bytes - stored_bytes < BUSY_BYTES and last.changes < BUSY_NAMES
                if is_calm and least_s <= max_pause_s:
                    break
        if least_s > max_pause_s:
            raise Restless(f"the files that keep changing cannot be read within {max_pause_s:g} s")
        if last and last.names > FEW_NAMES:
            with writers.paused():
                skipped = self._scan(scanning.next_tick_ns(), only=last.busy).skipped
            with suppress(Restless):
                if scanning.are_still(self._root, self._index, skipped, self._advanced):
                    return
        with writers.paused():
            self._scan(scanning.next_tick_ns())

    def newest_change_ns(self) -> int | None:
        """When the tree had last changed, at the copy's instant. None if that was only just before."""
        newest_ns = 0
        for entry in reading.entries(self._index):
            if entry.ctime_ns is None:
                return None
            newest_ns = max(newest_ns, entry.ctime_ns)
        return newest_ns

    def publish(self, notes: Mapping[str, str]) -> Snapshot | None:
        """None if it would be just as its base is."""
        base, blocks = self._base, self._blocks
        if (
            base
            and (base.head.notes, base.head.era) == (notes, self._era)
            and _are_alike(self._index, self._work / INDEX)
        ):
            return None
        blocks.end_pack()
        used = {number: blocks.packs[number] for number in sorted(compaction.uses_in(self._index))}
        head = Head(format=FORMAT, namespace=self._owner.namespace, packs=used, notes=dict(notes), era=self._era)
        files = self._write_index(head)
        files |= {pack.name: blocks.files[pack.name] for pack in used.values()}
        os.utime(self._draft / LAYOUT, (self._begun_at, self._begun_at))
        remove_tree(self._work)
        unused = [path.name for path in self._draft.iterdir() if path.name not in files]
        for name in unused:
            (self._draft / name).unlink()
        self._packed.release(unused)
        whole = Snapshot(id=self._snapshot, size_bytes=sum(file.size_bytes for file in files.values()), needs=NEEDS)
        present = {name: (self._draft / name).stat() for name in files if (self._draft / name).exists()}
        self._packed.note_elsewhere(self._snapshot, files.keys() - present.keys())
        linked = {name for name, status in present.items() if status.st_nlink > 1}
        self._packed.publish(Manifest(format=PACKED, snapshot=whole, files=files), linked)
        return whole

    def _scan(self, horizon_ns: int, only: Set[int] | None = None) -> Scan:
        target = self._work / f"scan-{next(self._scans)}"
        (scan := Scan(self._index, target, self._blocks, horizon_ns, self._advanced, self._tracker)).run(
            self._root, only
        )
        self._index = target
        return scan

    def _retired(self) -> set[int]:
        uses = compaction.uses_in(self._index)
        kept = {number: use for number, use in uses.items() if number not in self._lost}
        return self._lost | compaction.to_retire(self._blocks.packs, kept)

    def _inherit(self) -> None:
        """Link the base's packs, which may go at any time."""
        if (base := self._base) is None:
            return
        scrubbed_bytes, at_hand = 0, set()
        for number, pack in random.sample(list(base.head.packs.items()), len(base.head.packs)):
            file = base.given.manifest.files.get(pack.name, File(0, ""))
            self._blocks.adopt(number, pack, file)
            if self._link(base.given.folder, pack.name, file, scrub=scrubbed_bytes < SCRUBBED_BYTES):
                at_hand.add(number)
                scrubbed_bytes += file.size_bytes
            elif pack.name not in base.given.stored:
                self._lost.add(number)
        if base.head.namespace != self._owner.namespace:
            self._lost.update(base.head.packs)
        elif base.layout.owner != self._owner.id:
            self._trim(at_hand)

    def _link(self, folder: Path, name: str, file: File, *, scrub: bool) -> bool:
        path = self._draft / name
        with suppress(OSError):
            if not path.exists():
                path.hardlink_to(folder / name)
            if describe(path) == file if scrub else path.stat().st_size == file.size_bytes:
                return True
        path.unlink(missing_ok=True)
        return False

    def _trim(self, at_hand: Container[int]) -> None:
        """An heir may not keep what the base's owner had overwritten. See `chunks.offers`."""
        blocks, trimmed = self._blocks, {}
        for number, use in compaction.uses_in(self._index).items():
            if use.size_bytes == (pack := blocks.packs[number]).size_bytes:
                continue
            self._lost.add(number)
            if number in at_hand:
                with suppress(Damaged):
                    blocks.adopt(number, *blocks.write_pack(compaction.chunks_in_use(self._draft / pack.name, use)))
                    trimmed[number] = use
                    self._lost.remove(number)
                self._advanced(pack.size_bytes)
        if trimmed:
            compaction.follow_trimming(self._index, target := self._work / "trimmed", trimmed)
            self._index = target

    def _write_index(self, head: Head) -> dict[str, File]:
        """In packs of its own, which are as any snapshot's, and so have what they can of the base's."""
        (folder := self._work / "packs").mkdir()
        (head_path := self._work / "head").write_bytes(msgspec.json.encode(head))
        if base := self._base:
            for name in base.layout.packs:
                with suppress(OSError):
                    (folder / name).hardlink_to(base.given.folder / name)
        paths = {INDEX: self._index, HEAD: head_path}
        sources = {name: writer.Source(path, cutting.cut(path, paged=False)) for name, path in paths.items()}
        files = writer.write(folder, self._owner, [base.layout] if base else [], [sources])
        for name in files:
            (folder / name).replace(self._draft / name)
        return files


class _OpenBase(NamedTuple):
    given: Base
    layout: Layout
    head: Head


def _without_stamps(source: Path, target: Path) -> Path:
    with target.open("wb") as out:
        for record in index.records(source):
            if isinstance(record, Entry):
                record.ctime_ns = None
            out.write(index.encode(record))
    return target


def _are_alike(one: Path, other: Path) -> bool:
    return one == other or describe(one) == describe(other)
