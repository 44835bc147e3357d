"""Snapshots in a local folder.

A snapshot is written under `.partial/`, synced, and then renamed to `<id>/`; removal takes the same way back.
So a folder that bears an id is whole, and clearing up after a crash never lists the snapshots themselves.
Every method blocks. A snapshot holds a program's memory, secrets included, so only its owner may read it.
"""

import errno
import os
import re
import shutil
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

import msgspec
import xxhash

from berth.model.attempts import RestoreNeeds, Snapshot
from berth.system.files import remove_tree, sync

IMAGE, PACKED = 1, 2
"""The formats. A manifest lists a runtime's own files in the first, and a layout and its packs in the second."""
MANIFEST = "manifest.json"
COPY_PREFIX = "copy-"

_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,199}")
_CHUNK_BYTES = 1 << 20
_MAX_NAME_BYTES = 255


class Damaged(Exception):
    """A snapshot is missing, or is not as it was written."""


class Missing(Damaged):
    """There is no trace of it."""


class File(msgspec.Struct, frozen=True):
    size_bytes: int
    xxh3: str


_NO_FILES: Mapping[str, File] = MappingProxyType({})


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    snapshot: Snapshot
    files: dict[str, File]


M = TypeVar("M", bound=Manifest)


def is_essential(name: str) -> bool:
    """Whether every restore needs this file. A copy of a host's file is shared, and must not crash them all."""
    return not name.startswith(COPY_PREFIX)


def is_file_name(name: str) -> bool:
    return name not in ("", ".", "..", MANIFEST) and not {"/", "\0"} & {*name} and len(name.encode()) <= _MAX_NAME_BYTES


def _any_file(name: str) -> bool:
    return True


class SnapshotFolder:
    format = IMAGE

    def __init__(self, path: Path, *, partial: str = ".partial") -> None:
        """Two processes may share a folder, if each has a `partial` of its own."""
        self.path = path
        self._partial = path / partial

    def identity(self) -> str:
        """A random id, by which a node and its server can tell that they share this folder."""
        link = self.path / ".identity"
        if not link.is_symlink():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            # A link is made and filled in one step, so of two racing processes one wins, and both read its id.
            with suppress(FileExistsError):
                link.symlink_to(os.urandom(16).hex())
            sync(self.path)
        return str(link.readlink())

    def folder(self, snapshot: str) -> Path:
        if not _ID.fullmatch(snapshot):
            raise ValueError(f"{snapshot!r} is not a snapshot id")
        return self.path / snapshot

    def begin(self, snapshot: str) -> Path:
        """An empty folder for the snapshot's files, which `commit`, `abandon` or `remove` must follow."""
        partial = self.draft(snapshot)
        self.scratch()
        self.abandon(snapshot)
        partial.mkdir(mode=0o700)
        return partial

    def scratch(self) -> Path:
        """The folder for unfinished work, which is cleared after a crash. What is no snapshot begins with a dot."""
        if not self._partial.exists():
            for folder in (self.path.parent, self.path, self._partial):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            sync(self.path.parent)
        return self._partial

    def commit(self, snapshot: str, needs: RestoreNeeds, linked: Mapping[str, File] = _NO_FILES) -> Snapshot:
        """Make what was written since `begin` durable, and only then visible.

        `linked` describes those of its files that are hard links to synced ones, which are left as they are.
        """
        paths = [path for path in self.draft(snapshot).iterdir() if path.name not in linked]
        with ThreadPoolExecutor(1, "sync") as disk:
            # The disk works while the CPU does. A failed write is told of once, so these results count.
            syncs = disk.map(sync, paths)
            files = {path.name: describe(path) for path in paths} | dict(linked)
            list(syncs)
        whole = Snapshot(id=snapshot, size_bytes=sum(file.size_bytes for file in files.values()), needs=needs)
        self.publish(Manifest(format=self.format, snapshot=whole, files=files), linked)
        return whole

    def publish(self, manifest: Manifest, linked: Container[str] = (), *, durable: bool = True) -> None:
        """Commit files whose checksums are known already. They take the place of any earlier copy."""
        snapshot = manifest.snapshot.id
        partial = self.draft(snapshot)
        (partial / MANIFEST).write_bytes(msgspec.json.encode(manifest))
        paths = [path for path in partial.iterdir() if path.name not in linked]
        for path in paths:
            path.chmod(0o600)
        for path in (*paths, partial) if durable else ():
            sync(path)
        try:
            partial.rename(self.folder(snapshot))
        except OSError as error:
            # Only now may a copy go: a server that was paused meanwhile has nothing left to put in its place.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            remove_tree(self.folder(snapshot))
            partial.rename(self.folder(snapshot))
        if durable:
            sync(self.path)

    def abandon(self, snapshot: str) -> None:
        """Remove what was written since `begin`, and leave any earlier copy."""
        remove_tree(self.draft(snapshot))

    def find(self, snapshot: str) -> Snapshot | None:
        try:
            return self.manifest(snapshot).snapshot
        except Damaged:
            return None

    def check_sizes(self, snapshot: str, needed: Callable[[str], bool] = _any_file) -> Manifest:
        """The check that costs next to nothing, and catches a lost or truncated file."""
        manifest = self.manifest(snapshot)
        for name in filter(needed, manifest.files):
            file = manifest.files[name]
            try:
                size = (self.folder(snapshot) / name).stat().st_size
            except OSError as error:
                raise Damaged(f"its file {name} cannot be read ({error.strerror})") from error
            if size != file.size_bytes:
                raise Damaged(f"its file {name} has {size} bytes, not {file.size_bytes}")
        return manifest

    def check_contents(self, snapshot: str, needed: Callable[[str], bool] = _any_file) -> None:
        files = self.check_sizes(snapshot, needed).files
        for name in filter(needed, files):
            try:
                checksum = describe(self.folder(snapshot) / name).xxh3
            except OSError as error:
                raise Damaged(f"its file {name} cannot be read ({error.strerror})") from error
            if checksum != files[name].xxh3:
                raise Damaged(f"its file {name} does not match its checksum")

    def remove(self, snapshot: str) -> None:
        partial = self.draft(snapshot)
        remove_tree(partial)
        if not self.folder(snapshot).exists():
            return
        try:
            self.folder(snapshot).rename(partial)
        except OSError:
            # Even a rename can need room, and removing snapshots is how a full disk gets some.
            (self.folder(snapshot) / MANIFEST).unlink(missing_ok=True)
            remove_tree(self.folder(snapshot))
        remove_tree(partial)

    def ids(self) -> Iterator[str]:
        """Every snapshot, damaged ones too, in no order and in constant memory."""
        with suppress(FileNotFoundError), os.scandir(self.path) as entries:
            yield from (entry.name for entry in entries if _ID.fullmatch(entry.name) and entry.is_dir())

    def clear_partial(self) -> None:
        """Remove what a crash left half written. No checkpoint may be under way."""
        shutil.rmtree(self._partial, ignore_errors=True)  # What will not go is no reason for a node not to start.

    def partial_ids(self) -> list[str]:
        """Those that are being written or removed, or whose removal has failed."""
        with suppress(FileNotFoundError):
            return [path.name for path in self._partial.iterdir() if _ID.fullmatch(path.name)]
        return []

    def draft(self, snapshot: str) -> Path:
        return self._partial / self.folder(snapshot).name

    def manifest(self, snapshot: str) -> Manifest:
        try:
            manifest = decode_manifest((self.folder(snapshot) / MANIFEST).read_bytes(), Manifest)
        except FileNotFoundError as error:
            raise Damaged("it is not on this node, or has lost its manifest") from error
        except (OSError, ValueError) as error:
            raise Damaged(f"its manifest cannot be read ({error})") from error
        if manifest.format != self.format:
            raise Damaged(f"it has format {manifest.format}, where {self.format} belongs")
        if manifest.snapshot.id != snapshot:
            raise Damaged(f"its folder holds another snapshot, {manifest.snapshot.id}")
        return manifest


def decode_manifest(data: bytes, shape: type[M]) -> M:
    try:
        manifest = msgspec.json.decode(data, type=shape)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise Damaged(f"its manifest cannot be read ({error})") from error
    if manifest.format not in (IMAGE, PACKED):
        raise Damaged(f"it has format {manifest.format}, and this version of Berth reads formats up to {PACKED}")
    return manifest


def describe(path: Path) -> File:
    digest, chunk = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(chunk):
            digest.update(chunk[:count])
        return File(file.tell(), digest.hexdigest())
