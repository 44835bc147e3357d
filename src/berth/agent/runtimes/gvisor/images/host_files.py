"""The host's files that a snapshot of `image: host` needs, so that it outlasts upgrades and can move between hosts.

gVisor does not save the files that a task has open or mapped. It opens them again, by path. So the snapshot takes a
copy of each, read through gVisor's own descriptor, since the host may have replaced it already. At a restore, a copy
is mounted at each path where the host no longer has that very file.

Snapshots on one node share their copies, as hard links to a pool. So a save copies only what is new to the node.
"""

import errno
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import msgspec
import xxhash

from berth.agent.linux.disk import names_in, read_record, write_record
from berth.agent.runtimes.gvisor.images.store import Image
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import COPY_PREFIX, Damaged, File, SnapshotFolder, describe, is_essential
from berth.system.files import sync

_LISTING = "host-copies.json"
_STAND_IN = ".stand-in"
_GONE = "gone"
UNUSED_AFTER_S = 600.0
"""How long the pool keeps a copy that no snapshot has."""


class HostFile(msgspec.Struct, frozen=True, array_like=True):
    """Packages fix all of these, so hosts with the same packages agree."""

    path: str
    size_bytes: int
    mtime_ns: int
    mode: int
    uid: int
    gid: int

    @classmethod
    def of(cls, path: str, status: os.stat_result) -> Self:
        return cls(path, status.st_size, status.st_mtime_ns, status.st_mode & 0o777, status.st_uid, status.st_gid)

    @property
    def copy_name(self) -> str:
        return COPY_PREFIX + xxhash.xxh3_128_hexdigest(msgspec.json.encode(self))


class Dependencies(msgspec.Struct, frozen=True):
    """What one container holds of the host's."""

    files: tuple[HostFile, ...] = ()
    folders: dict[str, str] = {}
    """Parents come first. Each has the digest of the listing that gVisor may remember, if that is known."""

    def compare(self, image: Image) -> "HostChanges":
        """It is on the wake path, and looks at each file and folder once."""
        statuses = {path: _status_in(image, path) for path in self.folders}
        lost = [path for path, status in statuses.items() if not (status and stat.S_ISDIR(status.st_mode))]
        stale = [path for path, status in statuses.items() if self.folders[path] != _digest_of(path, status)]
        within_lost = tuple(f"{folder}/" for folder in lost)

        def is_unchanged(file: HostFile) -> bool:
            status = _status_in(image, file.path)
            return bool(status and stat.S_ISREG(status.st_mode) and HostFile.of(file.path, status) == file)

        files = [each for each in self.files if each.path.startswith(within_lost) or not is_unchanged(each)]
        return HostChanges(files, lost, stale)


class HostChanges(NamedTuple):
    """What a new sandbox would not find as its snapshot remembers it."""

    lost_files: list[HostFile]
    lost_folders: list[str]
    stale_folders: list[str]
    """Those that the host has added to or removed from."""

    @property
    def lost(self) -> list[str]:
        return [*(file.path for file in self.lost_files), *self.lost_folders]


class Substitutes(msgspec.Struct, frozen=True):
    """What is mounted in a container's root in place of the files and folders that the host no longer has."""

    files: tuple[tuple[PurePosixPath, Path], ...] = ()
    """Each with its copy."""
    folders: tuple[PurePosixPath, ...] = ()
    inodes: tuple[int, ...] = ()
    """Of the copies, so that a spare that has mounted a damaged one no longer matches once that is replaced."""


def _status_in(image: Image, path: str) -> os.stat_result | None:
    """Of what the host's image shows at a path, where it has the same path on the host."""
    if any(path == shown or path.startswith(f"{shown}/") for shown in image.host_paths):
        with suppress(OSError):
            return os.lstat(path)
    return None


def listing_digest(folder: str, unchanged_since_ns: int) -> str:
    """Of the names in one of the host's folders. Empty if they have changed since the given time."""
    try:
        status = os.lstat(folder)
    except OSError:
        return _GONE
    return "" if status.st_mtime_ns > unchanged_since_ns else _digest_of(folder, status)


def _digest_of(folder: str, status: os.stat_result | None) -> str:
    with suppress(OSError):
        return _digest(folder, status.st_mtime_ns) if status else _GONE
    return _GONE


@lru_cache(maxsize=1024)
def _digest(folder: str, _changed_at_ns: int) -> str:
    return xxhash.xxh3_64_hexdigest(b"/".join(sorted(os.listdir(os.fsencode(folder)))))  # noqa: PTH208


def _version_of(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def dependencies_of(snapshot_folder: Path) -> dict[str, Dependencies]:
    """By the key of each container."""
    return read_record(snapshot_folder / _LISTING, dict[str, Dependencies]) or {}


class HostFilePool:
    """Every method blocks, and may run beside any other."""

    def __init__(self, snapshots: SnapshotFolder) -> None:
        self._snapshots = snapshots
        self._folder = snapshots.path / ".host-files"
        self._checksums: dict[str, tuple[tuple[int, ...], File]] = {}
        """By name, with the inode, size and modification time of the file that was read."""

    def save(
        self, snapshot_folder: Path, dependencies: dict[str, Dependencies], contents: dict[HostFile, Path]
    ) -> dict[str, File]:
        """Add these to a snapshot that is being written. Returns the copies, which are synced."""
        write_record(snapshot_folder / _LISTING, dependencies)
        for file, source in contents.items():
            if not self._link(file, link := snapshot_folder / file.copy_name):
                with self._draft_of(file, source) as draft:
                    link.hardlink_to(draft)
                    draft.replace(self._folder / file.copy_name)
        return {file.copy_name: self._describe(snapshot_folder / file.copy_name) for file in contents}

    def substitutes(self, snapshot: str, changes: HostChanges) -> Substitutes:
        """Raises `Damaged` if a copy is."""
        expected, folder = self._snapshots.check_sizes(snapshot, is_essential).files, self._snapshots.folder(snapshot)
        found = {file: self._stand_in(file, expected.get(file.copy_name)) for file in changes.lost_files}
        self._complete(snapshot, {file.copy_name: expected.get(file.copy_name) for file in found if not found[file]})
        copies = {
            PurePosixPath(file.path): path
            or self._substitute(file, folder / file.copy_name, expected.get(file.copy_name))
            for file, path in found.items()
        }
        inodes = tuple(copy.stat().st_ino for copy in copies.values())
        return Substitutes(tuple(copies.items()), tuple(map(PurePosixPath, changes.lost_folders)), inodes)

    def collect(self, mounted: Iterable[Substitutes], unused_for_s: float) -> None:
        """Remove the copies that no snapshot has had, and no restore has asked for, for so long."""
        in_use = {copy.name for each in mounted for _, copy in each.files}
        for name in names_in(self._folder) - in_use:
            with suppress(FileNotFoundError):
                status = (self._folder / name).stat()
                if status.st_nlink == 1 and time.time() - status.st_ctime >= unused_for_s:
                    (self._folder / name).unlink()
                    self._checksums.pop(name, None)

    def _link(self, file: HostFile, link: Path) -> bool:
        """False if the pool has no copy that is untouched, and can take one more link."""
        copy = self._folder / file.copy_name
        try:
            status = copy.stat()
            if untouched := (status.st_size, status.st_mtime_ns) == (file.size_bytes, file.mtime_ns):
                link.hardlink_to(copy)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EMLINK):
                raise
            return False
        return untouched

    def _stand_in(self, file: HostFile, expected: File | None) -> Path | None:
        substitute = self._folder / f"{file.copy_name}{_STAND_IN}"
        with suppress(FileNotFoundError):
            substitute.chmod(file.mode)  # This marks it as lately used.
            if self._describe(substitute) == expected:
                return substitute
        return None

    def _complete(self, snapshot: str, copies: dict[str, File | None]) -> None:
        """An image that was assembled from packs has no copies. Those, and any that are damaged, come from there."""
        directory, folder = SnapshotDirectory(self._snapshots.path), self._snapshots.folder(snapshot)
        if not directory.is_packed(snapshot):
            return
        sound = {name for name in copies if (folder / name).exists() and self._describe(folder / name) == copies[name]}
        drafts = {name: folder / f"draft-{secrets.token_hex(8)}" for name in copies.keys() - sound if copies[name]}
        if not drafts:
            return
        try:
            directory.extract(snapshot, drafts)
            for name, draft in drafts.items():
                draft.replace(folder / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)

    def _substitute(self, file: HostFile, copy: Path, expected: File | None) -> Path:
        """Unlike the copy, which is private as all of a snapshot is, it has the owner and mode of the host's file."""
        substitute = self._folder / f"{file.copy_name}{_STAND_IN}"
        if not copy.exists():
            raise Damaged(f"it has no copy of {file.path}")
        with self._draft_of(file, copy) as draft:
            if (checksum := describe(draft)) != expected:
                raise Damaged(f"its copy of {file.path} does not match its checksum")
            os.chown(draft, file.uid, file.gid)
            draft.chmod(file.mode)
            self._checksums[substitute.name] = (_version_of(draft), checksum)
            return draft.replace(substitute)

    def _describe(self, copy: Path) -> File:
        version = _version_of(copy)
        if (known := self._checksums.get(copy.name)) is None or known[0] != version:
            known = self._checksums[copy.name] = (version, describe(copy))
        return known[1]

    @contextmanager
    def _draft_of(self, file: HostFile, source: Path) -> Iterator[Path]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        draft = self._folder / f"draft-{secrets.token_hex(8)}"
        try:
            draft.touch(0o600)
            shutil.copyfile(source, draft)
            os.utime(draft, ns=(file.mtime_ns, file.mtime_ns))
            sync(draft)
            yield draft
        finally:
            draft.unlink(missing_ok=True)
