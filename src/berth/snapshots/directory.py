"""A snapshot folder as a whole. It has each snapshot as an **image**, or **packed**, or both.

An image is the files that a runtime wrote and can restore from. Once it has been packed it is only a cache, and can be
assembled again. Every method blocks.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from berth.snapshots.chunks import cutting, packs, reader, writer
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.local import IMAGE, PACKED, Damaged, File, Manifest, SnapshotFolder, is_essential, is_file_name
from berth.snapshots.packed import PackedFolder

MEMORY_FILE = "pages.img"


def _unheeded(_bytes: int) -> None:
    pass


class SnapshotDirectory:
    def __init__(self, path: Path, *, partial: str = ".partial") -> None:
        """Two processes may share one, if each has a `partial` of its own."""
        self.path = path
        self.images = SnapshotFolder(path, partial=partial)
        self.packed = PackedFolder(path / ".packed", partial=partial)

    def folder_for(self, manifest: Manifest) -> SnapshotFolder:
        return self.packed if manifest.format == PACKED else self.images

    def ids(self) -> set[str]:
        return {*self.images.ids(), *self.packed.ids()}

    def has_trace_of(self, snapshot: str) -> bool:
        return self.images.folder(snapshot).exists() or self.is_packed(snapshot)

    def is_packed(self, snapshot: str) -> bool:
        return self.packed.folder(snapshot).exists()

    def smallest(self, snapshot: str) -> Manifest:
        """That of the form to send: the packed one, unless it is absent or cut short."""
        for folder in (self.packed, self.images):
            with suppress(Damaged):
                return folder.check_sizes(snapshot)
        # It may have been packed, and its image evicted, between those two.
        return (self.packed if self.is_packed(snapshot) else self.images).check_sizes(snapshot)

    def remove(self, snapshot: str) -> None:
        self.images.remove(snapshot)  # First, since `pack` looks for it at its end.
        self.packed.remove(snapshot)

    def clear_partial(self) -> None:
        self.images.clear_partial()
        self.packed.clear_partial()

    def collect(self) -> None:
        """Finish the removals that a crash cut short."""
        self.packed.release(self.packed.unused_packs())

    def pack(self, snapshot: str, owner: Owner) -> None:
        """Follows `packed.begin`, and any `inherit` or `borrow`.

        It unlinks the offered packs that it does not take, so the caller is `releasing` the draft. If this fails, the
        caller abandons the draft too.
        """
        image, draft = self.images.check_sizes(snapshot), self.packed.draft(snapshot)
        sources = {name: _source(self.images.folder(snapshot) / name, file) for name, file in image.files.items()}
        # Copies of the host's files are the same in many snapshots, and few restores read them.
        copies = {name: sources.pop(name) for name in sorted(sources) if not is_essential(name)}
        files = writer.write(draft, owner, self.packed.parents(snapshot, owner.id), (copies, sources))
        self.packed.publish(Manifest(format=PACKED, snapshot=image.snapshot, files=files))
        if not self.images.folder(snapshot).exists():  # Another process has removed the snapshot meanwhile.
            self.packed.remove(snapshot)

    def assemble(self, snapshot: str, advanced: Callable[[int], None] = _unheeded) -> None:
        """Make its image, with the essential files alone. That is not synced, and every restore checks it."""
        packed, draft = self.packed.check_sizes(snapshot), self.images.begin(snapshot)
        try:
            with self._reading(snapshot) as layout:
                targets = {name: draft / name for name in filter(is_essential, layout.files)}
                reader.assemble(self.packed.folder(snapshot), layout, targets, advanced)
            files = {name: File(file.size_bytes, file.xxh3) for name, file in layout.files.items()}
            self.images.publish(Manifest(format=IMAGE, snapshot=packed.snapshot, files=files), durable=False)
        finally:
            self.images.abandon(snapshot)

    def extract(self, snapshot: str, targets: Mapping[str, Path]) -> None:
        """Write some of a packed snapshot's files."""
        with self._reading(snapshot) as layout:
            if absent := targets.keys() - layout.files.keys():
                raise Damaged(f"it has no file {min(absent)}")
            reader.assemble(self.packed.folder(snapshot), layout, targets, _unheeded)

    def is_sound_packed(self, snapshot: str) -> bool:
        """It reads every byte."""
        with suppress(Damaged):
            self.packed.check_contents(snapshot)
            return True
        return False

    @contextmanager
    def _reading(self, snapshot: str) -> Iterator[packs.Layout]:
        try:
            layout = packs.read_layout(self.packed.folder(snapshot) / packs.LAYOUT)
            if not all(map(is_file_name, (*layout.files, *layout.packs))):
                raise Damaged("its layout names a file outside its folder")
            yield layout
        except FileNotFoundError as error:
            raise Damaged(f"its file {Path(error.filename).name} cannot be read ({error.strerror})") from error


def _source(path: Path, file: File) -> writer.Source:
    if is_essential(path.name):
        cut = cutting.cut(path, paged=path.name == MEMORY_FILE)
    else:
        status = path.stat()
        cut = _cut_once(_Shared(path, (status.st_ino, status.st_size, status.st_mtime_ns, file.xxh3)))
    if cut.xxh3 != file.xxh3:
        raise Damaged(f"its file {path.name} does not match its checksum")
    return writer.Source(path, cut)


@dataclass(frozen=True)
class _Shared:
    """A file that many snapshots have links to."""

    path: Path = field(compare=False)
    version: tuple[int | str, ...]


@lru_cache(maxsize=1024)
def _cut_once(file: _Shared) -> cutting.Cut:
    return cutting.cut(file.path, paged=False)
