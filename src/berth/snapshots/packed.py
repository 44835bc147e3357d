"""Snapshots as chunks, in a local folder. Each is a folder with a layout, and a hard link to every pack that it needs.

So the file system counts the references, and a pack's bytes go with its last link. No crash and no other process can
take a pack from a snapshot that has it. A pool has one more link to each pack, by which later snapshots find it. The
pool is only an index: a pack that is missing from it is written or sent again.
"""

import errno
import os
import secrets
import shutil
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from berth.snapshots.chunks.packs import LAYOUT, Layout, is_pack, read_layout
from berth.snapshots.local import PACKED, Damaged, File, Manifest, SnapshotFolder, describe

RECALL_S = 3600
"""Each copy of a volume has nearly all the packs of the last, which would otherwise be read every minute."""

_SETTLED_S = 2
_PARENT = "parent-of-"
"""Begins the name of a link, in a draft, to a parent's layout."""
_ELSEWHERE = "elsewhere"
"""Lists the packs that a snapshot lacks here, because the server had them when it was written."""


class PackedFolder(SnapshotFolder):
    format = PACKED

    def __init__(self, path: Path, *, partial: str) -> None:
        super().__init__(path, partial=partial)
        self._pool = path / ".packs"

    def sound_packs(self, packs: Mapping[str, File], *, recall: bool = False) -> list[str]:
        """Those of these that the pool has. It reads every byte of them; with `recall`, only now and then."""
        return [name for name, file in packs.items() if self._has_sound(name, file, recall=recall)]

    def take_pack(self, snapshot: str, name: str) -> None:
        """Add one of the pool's to a snapshot that is being written. Raises FileNotFoundError if it has gone."""
        try:
            (self.draft(snapshot) / name).hardlink_to(self._pool / name)
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            shutil.copyfile(self._pool / name, self.draft(snapshot) / name)

    def inherit(self, snapshot: str, parent: str, heir: str) -> None:
        """Offer a snapshot that is being written the packs of one that its owner, `heir`, wrote or was restored from.

        If that one is being written too, it passes on what it has so far, and the parents that `heir` has given it.
        """
        if names := self._packs_of(parent):
            folder = self.folder(parent)
        else:
            folder = self.draft(parent)
            names = [*_packs_in(folder), *(path.name for path in folder.glob(f"{_PARENT}{heir}@*"))]
        self._offer(snapshot, {name: folder / name for name in names} | {f"{_PARENT}{heir}@{parent}": folder / LAYOUT})

    def borrow(self, snapshot: str, neighbour: str, limit: int | None = None) -> None:
        """Offer it the first packs of anybody's snapshot. It takes only those that hold nothing foreign to it."""
        self._offer(snapshot, {name: self.folder(neighbour) / name for name in self._packs_of(neighbour)[:limit]})

    def parents(self, snapshot: str, heir: str) -> list[Layout]:
        layouts = []
        for path in self.draft(snapshot).glob(f"{_PARENT}{heir}@*"):
            with suppress(Damaged):
                layouts.append(read_layout(path))
        return layouts

    def note_elsewhere(self, snapshot: str, names: Set[str]) -> None:
        """Of a snapshot that is being written. It can then be sent, but must be fetched before it is read."""
        if names:
            (self.draft(snapshot) / _ELSEWHERE).write_text("\n".join(sorted(names)))

    def elsewhere(self, snapshot: str) -> set[str]:
        with suppress(FileNotFoundError):
            return set((self.folder(snapshot) / _ELSEWHERE).read_text().split())
        return set()

    def publish(self, manifest: Manifest, linked: Container[str] = (), *, durable: bool = True) -> None:
        draft = self.draft(manifest.snapshot.id)
        for path in list(draft.glob(f"{_PARENT}*")):
            path.unlink()
        for name in filter(is_pack, manifest.files):
            self._share(draft / name, manifest.files[name])
        with self.releasing(self.folder(manifest.snapshot.id)):
            super().publish(manifest, linked, durable=durable)

    def abandon(self, snapshot: str) -> None:
        with self.releasing(self.draft(snapshot)):
            super().abandon(snapshot)

    def remove(self, snapshot: str) -> None:
        with self.releasing(self.draft(snapshot), self.folder(snapshot)):
            super().remove(snapshot)

    def unused_packs(self) -> list[str]:
        """Those that only the pool has, as after a crash in a removal. It looks at every pack."""
        with suppress(FileNotFoundError), os.scandir(self._pool) as entries:
            return [entry.name for entry in entries if self._is_unused(entry.name)]
        return []

    def incomplete(self) -> list[str]:
        """The snapshots of which a file is missing or cut short. It looks at every one."""

        def is_incomplete(snapshot: str) -> bool:
            with suppress(Damaged):
                return not self.check_sizes(snapshot)
            return self.folder(snapshot).exists()

        return list(filter(is_incomplete, self.ids()))

    def release(self, names: Iterable[str]) -> None:
        """Drop from the pool those of these packs that no snapshot has."""
        for name in filter(self._is_unused, names):
            (self._pool / name).unlink(missing_ok=True)

    @contextmanager
    def releasing(self, *folders: Path) -> Iterator[None]:
        """Around whatever may unlink the packs that are now in these folders."""
        names = [name for folder in folders for name in _packs_in(folder)]
        try:
            yield
        finally:
            self.release(names)

    def _packs_of(self, snapshot: str) -> list[str]:
        with suppress(Damaged):
            return list(filter(is_pack, self.manifest(snapshot).files))
        return []

    def _offer(self, snapshot: str, links: Mapping[str, Path]) -> None:
        for name, target in links.items():
            with suppress(OSError):  # Its chunks are then written again.
                (self.draft(snapshot) / name).hardlink_to(target)

    def _share(self, pack: Path, file: File) -> None:
        """Make a sound pack and the pool's entry one file, where the file system can."""
        pooled = self._pool / pack.name
        with suppress(OSError):
            if pooled.exists() and pooled.samefile(pack):
                return
            if self._has_sound(pack.name, file):
                self._link_over(pack, pooled)
                return
        with suppress(OSError):
            self._link_over(pooled, pack)

    def _has_sound(self, name: str, file: File, *, recall: bool = False) -> bool:
        with suppress(OSError):
            status, now = (path := self._pool / name).stat(), time.time()
            if recall and status.st_mtime < now - _SETTLED_S:
                period = int(now + hash(name) % RECALL_S) // RECALL_S  # Not all of them run out at once.
                return _described(str(path), status.st_ino, status.st_size, status.st_mtime_ns, period) == file
            return describe(path) == file
        return False

    def _is_unused(self, name: str) -> bool:
        with suppress(FileNotFoundError):
            return (self._pool / name).stat().st_nlink == 1
        return False

    def _link_over(self, link: Path, target: Path) -> None:
        self._pool.mkdir(mode=0o700, exist_ok=True)
        (new := self._partial / f"link-{secrets.token_hex(8)}").hardlink_to(target)
        try:
            new.replace(link)
        finally:
            new.unlink(missing_ok=True)


@lru_cache(maxsize=8192)
def _described(path: str, *_version: int) -> File:
    return describe(Path(path))


def _packs_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("pack-*")]
