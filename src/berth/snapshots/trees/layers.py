"""Writes an image's layer: the layer before it, with what a sandbox has changed. Nothing is unpacked for that.

A sandbox says whatever it likes. So each name is checked here, and a layer holds only folders, links, pipes and files
with no set-id bit and no extended attribute. It also has **whiteouts**, for what has been deleted from the base.
"""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth.model.attempts import Snapshot
from berth.model.errors import BerthError
from berth.snapshots.chunks import cutting, writer
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.local import PACKED, Manifest
from berth.snapshots.trees import compaction, index
from berth.snapshots.trees.blocks import BlockWriter
from berth.snapshots.trees.copying import NEEDS
from berth.snapshots.trees.index import FORMAT, HEAD, INDEX, SEGMENT_BYTES, WHITEOUT, Cursor, Entry, Head, Segment

MAX_BYTES = 32 << 30
"""Of all its files, with their holes."""
MAX_NAMES = 2_000_000
MAX_DEPTH = 200
SIZE_NOTE = "bytes"
"""In the head: the size of all its files."""

_MAX_NAME_BYTES, _MAX_TARGET_BYTES, _MAX_ID, _MAX_TIME_NS = 255, 4095, 2**32 - 2, 2**62


class BadLayer(BerthError):
    """What a sandbox has sent cannot be a layer."""


class Earlier(NamedTuple):
    manifest: Manifest
    head: Head
    its_index: Path


class Unchanged(NamedTuple):
    depth: int
    name: bytes


class Changed(NamedTuple):
    entry: Entry
    in_base: Sequence[bytes] = ()
    """For a folder: the names that the base has in it. Those that do not follow have been deleted."""
    has_data: bool = False
    """Its bytes follow, in whole segments but for the last. If not, it is empty, or a further name of a file."""


Item = Unchanged | Changed | bytes


class _Folder(msgspec.Struct):
    unseen: list[bytes]
    """The base's names, the lowest last."""
    last: bytes = b""


class LayerWriter(AbstractContextManager["LayerWriter"]):
    """Give it every name of each folder that has changed, in the order of an index. It blocks."""

    def __init__(self, folder: Path, namespace: str, earlier: Earlier | None) -> None:
        self._folder, self._namespace, self._blocks = folder, namespace, BlockWriter(folder, namespace)
        if earlier:
            for number, pack in earlier.head.packs.items():
                self._blocks.adopt(number, pack, earlier.manifest.files[pack.name])
        self._earlier, self._index = (
            Cursor(earlier.its_index if earlier else Path(os.devnull)),
            (folder / INDEX).open("wb"),
        )
        self._open: list[_Folder] = []
        self._linked: dict[int, tuple[Entry, list[bytes]]] = {}
        self._segments: list[bytes] = []
        self._before: dict[int, Segment] = {}
        """The present file's segments, and those that the earlier layer has under its name."""
        self._names = self._size_bytes = self._awaited_bytes = self._segment = 0

    def __exit__(self, *_: object) -> None:
        self._earlier.__exit__()
        self._index.close()

    def add(self, items: Iterable[Item]) -> None:
        for item in items:
            if isinstance(item, bytes):
                self._add_data(item)
            elif isinstance(item, Changed):
                self._add_changed(item)
            else:
                self._keep(*item)

    def finish(self, snapshot: str) -> Manifest:
        """The folder then has those of the manifest's files that the earlier layer lacks."""
        _require(bool(self._open) and not self._awaited_bytes, "it is cut short")
        self._leave_for(0)
        self._index.close()
        self._blocks.end_pack()
        used = {number: self._blocks.packs[number] for number in sorted(compaction.uses_in(self._folder / INDEX))}
        head = Head(format=FORMAT, namespace=self._namespace, packs=used, notes={SIZE_NOTE: str(self._size_bytes)})
        (self._folder / HEAD).write_bytes(msgspec.json.encode(head))
        paths = {name: self._folder / name for name in (INDEX, HEAD)}
        sources = {name: writer.Source(path, cutting.cut(path, paged=False)) for name, path in paths.items()}
        (own := self._folder / "of-the-index").mkdir()
        files = writer.write(own, Owner(self._namespace, snapshot), [], [sources])
        for name in files:
            (own / name).replace(self._folder / name)
        files |= {pack.name: self._blocks.files[pack.name] for pack in used.values()}
        size_bytes = sum(file.size_bytes for file in files.values())
        return Manifest(format=PACKED, snapshot=Snapshot(id=snapshot, size_bytes=size_bytes, needs=NEEDS), files=files)

    def _keep(self, depth: int, name: bytes) -> None:
        self._advance_to(depth, name)
        _require(depth > 0, "it has no root")
        if kept := self._earlier.find(depth, name):
            self._write(kept)
            for line in self._earlier.lines_below(depth):
                if index.is_entry(line):
                    self._count(index.decode(line).size_bytes)
                self._index.write(line)

    def _add_changed(self, changed: Changed) -> None:
        entry = _harmless(changed.entry)
        self._advance_to(entry.depth, entry.name)
        _require(entry.depth > 0 or entry.is_folder, "its root is no folder")
        self._earlier.find(entry.depth, entry.name)
        self._before = {segment.number: segment for segment in self._earlier.segments()}
        self._segments, self._segment = [], 0
        if entry.linked and not changed.has_data:
            _require(entry.inode in self._linked, "it has a link to no file")
            first, segments = self._linked[entry.inode]
            self._write(msgspec.structs.replace(first, depth=entry.depth, name=entry.name))
            self._index.writelines(segments)
            return
        _require(changed.has_data or not entry.size_bytes, "a file has no contents")
        self._write(entry)
        self._awaited_bytes = entry.size_bytes
        if entry.linked:
            self._linked[entry.inode] = entry, self._segments
        if entry.is_folder:
            self._open.append(_Folder(sorted(changed.in_base, reverse=True)))

    def _add_data(self, data: bytes) -> None:
        _require(0 < len(data) == min(self._awaited_bytes, SEGMENT_BYTES), "a file is not of its stated size")
        if segment := self._blocks.store(self._segment, data, self._before.get(self._segment)):
            self._segments.append(line := index.encode(segment))
            self._index.write(line)
        self._segment, self._awaited_bytes = self._segment + 1, self._awaited_bytes - len(data)

    def _advance_to(self, depth: int, name: bytes) -> None:
        _require(not self._awaited_bytes, "a file is cut short")
        if not self._open:
            _require(depth == 0 and not name, "it has no root")
            return
        _require(0 < depth <= len(self._open), "it is no tree")
        _require(index.is_name(name) and len(name) <= _MAX_NAME_BYTES, "it has a name that no file can have")
        if depth > MAX_DEPTH:
            raise BadLayer(f"An image can have folders {MAX_DEPTH} deep, and no deeper.")
        self._leave_for(depth)
        folder = self._open[-1]
        _require(name > folder.last, "its names are out of order")
        folder.last = name
        while folder.unseen and folder.unseen[-1] <= name:
            if (passed := folder.unseen.pop()) != name:
                self._white_out(depth, passed)

    def _leave_for(self, depth: int) -> None:
        while len(self._open) > depth:
            for name in reversed(self._open.pop().unseen):
                self._white_out(len(self._open) + 1, name)

    def _white_out(self, depth: int, name: bytes) -> None:
        self._write(Entry(depth, name, WHITEOUT, 0, 0, 0, 0, 0, None, False))

    def _write(self, entry: Entry) -> None:
        self._count(entry.size_bytes)
        self._index.write(index.encode(entry))

    def _count(self, size_bytes: int) -> None:
        self._names, self._size_bytes = self._names + 1, self._size_bytes + size_bytes
        if self._names > MAX_NAMES or self._size_bytes > MAX_BYTES:
            raise BadLayer(f"An image can add {MAX_NAMES:,} files and {MAX_BYTES >> 30} GiB to its base, and no more.")


def _harmless(entry: Entry) -> Entry:
    kind, is_link = stat.S_IFMT(entry.mode & 0xFFFF), stat.S_ISLNK(entry.mode & 0xFFFF)
    _require(kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO), "it has a device or a socket")
    _require(0 <= entry.uid <= _MAX_ID and 0 <= entry.gid <= _MAX_ID, "a file has an owner that there cannot be")
    _require(is_link == (0 < len(entry.target) <= _MAX_TARGET_BYTES) and b"\0" not in entry.target, "a link is bad")
    _require(
        entry.size_bytes >= 0 and (kind == stat.S_IFREG or not (entry.size_bytes or entry.linked)), "it is no tree"
    )
    allowed = 0o3777 if kind == stat.S_IFDIR else 0o777
    mode, mtime_ns = kind | entry.mode & allowed, max(0, min(entry.mtime_ns, _MAX_TIME_NS))
    target = entry.target if is_link else b""
    return msgspec.structs.replace(entry, mode=mode, mtime_ns=mtime_ns, target=target, ctime_ns=None, xattrs=())


def _require(is_sound: bool, otherwise: str) -> None:
    if not is_sound:
        raise BadLayer(f"The sandbox's list of its files cannot be used: {otherwise}.")
