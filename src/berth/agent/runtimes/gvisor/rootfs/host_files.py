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
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec
import xxhash

from berth.agent.linux.disk import names_in, read_record, write_record
from berth.agent.runtimes.gvisor.rootfs.images import Image
from berth.snapshots.local import Damaged, File, SnapshotFolder, describe
from berth.system.files import sync

_LISTING = "host-copies.json"
_COPY_PREFIX = "copy-"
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
        return _COPY_PREFIX + xxhash.xxh3_128_hexdigest(msgspec.json.encode(self))


class Dependencies(msgspec.Struct, frozen=True):
    """What one container holds of the host's."""

    files: tuple[HostFile, ...] = ()
    folders: dict[str, str] = {}
    """Parents come first. Each has the digest of the listing that gVisor may remember, if that is known."""

    def __bool__(self) -> bool:
        return bool(self.files or self.folders)

    def lacking_in(self, image: Image) -> "Dependencies":
        """Those that a new sandbox would not find as they were."""
        folders = {path: "" for path in self.folders if not stat.S_ISDIR(_mode(_status_in(image, path)))}
        lost = tuple(f"{folder}/" for folder in folders)

        def is_as_it_was(file: HostFile) -> bool:
            status = _status_in(image, file.path)
            return bool(status and stat.S_ISREG(status.st_mode) and HostFile.of(file.path, status) == file)

        files = tuple(each for each in self.files if each.path.startswith(lost) or not is_as_it_was(each))
        return Dependencies(files, folders)

    def changed_folders(self) -> list[str]:
        """Those that the host has added to or removed from."""
        return [path for path, digest in self.folders.items() if digest != listing_digest(path)]


@dataclass(frozen=True)
class StandIns:
    """What a container's root gets in place of what the host has lost."""

    files: tuple[tuple[PurePosixPath, Path], ...] = ()
    """Each with its copy."""
    folders: tuple[PurePosixPath, ...] = ()


def _status_in(image: Image, path: str) -> os.stat_result | None:
    """Of what the host's image shows at a path, where it has the same path on the host."""
    if any(path == shown or path.startswith(f"{shown}/") for shown in image.borrowed):
        with suppress(OSError):
            return os.lstat(path)
    return None


def _mode(status: os.stat_result | None) -> int:
    return status.st_mode if status else 0


def listing_digest(folder: str, unchanged_since_ns: int | None = None) -> str:
    """Of the names in one of the host's folders. Empty if they have changed since the given time."""
    try:
        changed_at_ns = os.lstat(folder).st_mtime_ns
        return "" if unchanged_since_ns and changed_at_ns > unchanged_since_ns else _digest(folder, changed_at_ns)
    except OSError:
        return "gone"


@lru_cache(maxsize=1024)
def _digest(folder: str, _changed_at_ns: int) -> str:
    return xxhash.xxh3_64_hexdigest(b"/".join(sorted(os.listdir(os.fsencode(folder)))))  # noqa: PTH208


def is_essential(name: str) -> bool:
    """Whether every restore needs this file of a snapshot. A copy is shared, and its damage must not crash them all."""
    return not name.startswith(_COPY_PREFIX)


def dependencies_of(snapshot_folder: Path) -> dict[str, Dependencies]:
    """By the key of each container."""
    return read_record(snapshot_folder / _LISTING, dict[str, Dependencies]) or {}


class HostFilePool:
    """Every method blocks, and may run beside any other."""

    def __init__(self, snapshots: SnapshotFolder) -> None:
        self._snapshots = snapshots
        self._folder = snapshots.path / ".host-files"
        self._checksums: dict[str, tuple[int, File]] = {}
        """By name, with the inode that was read."""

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

    def stand_ins(self, snapshot: str, lacking: Dependencies) -> StandIns:
        """Raises `Damaged` if a copy is."""
        expected, folder = self._snapshots.check_sizes(snapshot, is_essential).files, self._snapshots.folder(snapshot)
        files = [
            (PurePosixPath(file.path), self._stand_in(file, folder / file.copy_name, expected.get(file.copy_name)))
            for file in lacking.files
        ]
        return StandIns(tuple(files), tuple(map(PurePosixPath, lacking.folders)))

    def collect(self, mounted: Iterable[StandIns], unused_for_s: float) -> None:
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

    def _stand_in(self, file: HostFile, copy: Path, expected: File | None) -> Path:
        """Unlike the copy, which is private as all of a snapshot is, it has the owner and mode of the host's file."""
        stand_in = self._folder / f"{file.copy_name}.stand-in"
        with suppress(FileNotFoundError):
            stand_in.chmod(file.mode)  # This marks it as lately used.
            if describe(stand_in) == expected:
                return stand_in
        if not copy.exists():
            raise Damaged(f"it has no copy of {file.path}")
        with self._draft_of(file, copy) as draft:
            if describe(draft) != expected:
                raise Damaged(f"its copy of {file.path} does not match its checksum")
            os.chown(draft, file.uid, file.gid)
            draft.chmod(file.mode)
            return draft.replace(stand_in)

    def _describe(self, copy: Path) -> File:
        inode = copy.stat().st_ino
        if (known := self._checksums.get(copy.name)) is None or known[0] != inode:
            known = self._checksums[copy.name] = (inode, describe(copy))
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
