"""Snapshots as chunks, in a local folder. Each is a folder with a layout, and a hard link to every pack that it needs.

So the file system counts the references, and a pack's bytes go with its last link. No crash and no other process can
take a pack from a snapshot that has it. A pool has one more link to each pack, by which later snapshots find it. The
pool is only an index: a pack that is missing from it is written or sent again.
"""

import errno
import os
import secrets
import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.snapshots.chunks.packs import is_pack
from berth.snapshots.local import PACKED, Damaged, File, Manifest, SnapshotFolder, describe


class PackedFolder(SnapshotFolder):
    format = PACKED

    def __init__(self, path: Path, *, partial: str) -> None:
        super().__init__(path, partial=partial)
        self._pool = path / ".packs"

    def sound_packs(self, packs: Mapping[str, File]) -> list[str]:
        """Those of these that the pool has. It reads every byte of them."""
        return [name for name, file in packs.items() if self._has_sound(name, file)]

    def take_pack(self, snapshot: str, name: str) -> None:
        """Add one of the pool's to a snapshot that is being written. Raises FileNotFoundError if it has gone."""
        try:
            (self.draft(snapshot) / name).hardlink_to(self._pool / name)
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            shutil.copyfile(self._pool / name, self.draft(snapshot) / name)

    def borrow(self, snapshot: str, base: str, limit: int | None = None) -> None:
        """Offer a snapshot that is being written the first packs of another, or all that the other was offered."""
        try:
            folder, names = self.folder(base), list(filter(is_pack, self.manifest(base).files))
        except Damaged:
            folder, names = self.draft(base), _packs_in(self.draft(base))
        for name in names[:limit]:
            with suppress(OSError):  # Its chunks are then written again.
                (self.draft(snapshot) / name).hardlink_to(folder / name)

    def publish(self, manifest: Manifest, linked: Container[str] = (), *, durable: bool = True) -> None:
        draft = self.draft(manifest.snapshot.id)
        for name in filter(is_pack, manifest.files):
            self._share(draft / name, manifest.files[name])
        with self._releasing(self.folder(manifest.snapshot.id)):
            super().publish(manifest, linked, durable=durable)

    def abandon(self, snapshot: str) -> None:
        with self._releasing(self.draft(snapshot)):
            super().abandon(snapshot)

    def remove(self, snapshot: str) -> None:
        with self._releasing(self.draft(snapshot), self.folder(snapshot)):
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

    def _has_sound(self, name: str, file: File) -> bool:
        with suppress(OSError):
            return describe(self._pool / name) == file
        return False

    @contextmanager
    def _releasing(self, *folders: Path) -> Iterator[None]:
        names = [name for folder in folders for name in _packs_in(folder)]
        try:
            yield
        finally:
            self.release(names)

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


def _packs_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("pack-*")]
