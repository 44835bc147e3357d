"""Makes a real tree from a stored one."""

import errno
import os
import secrets
import stat
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from berth.snapshots.chunks import packs
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.snapshots.trees import index, reading
from berth.snapshots.trees.index import INDEX, WHITEOUT, Entry, Piece
from berth.snapshots.trees.walking import FOLDER_FLAGS, Descent

_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_PRIVILEGED_XATTRS = (b"security.", b"trusted.")


def restore(
    directory: SnapshotDirectory, snapshot: str, root: Path, advanced: Callable[[int], None] = lambda _: None
) -> dict[str, str]:
    """Fill an empty folder, which nobody else is using, and return the copy's notes. Nothing is synced.

    `advanced` is told of the stored bytes that have been dealt with, and may raise to end the work.
    """
    folder, files = directory.packed.folder(snapshot), directory.packed.check_sizes(snapshot).files
    unread = {name: file.size_bytes for name, file in files.items()}

    def chunks(pack: str) -> bytes:
        advanced(unread.pop(pack, 0))
        try:
            return packs.read_chunks(folder / pack)
        except FileNotFoundError:
            raise Damaged(f"its file {pack} is missing") from None

    with tempfile.TemporaryDirectory(prefix=".", dir=directory.packed.scratch()) as scratch:
        _, head = reading.extract_index(folder, Path(scratch))
        write(reading.with_data(reading.checked(index.records(Path(scratch, INDEX))), head, chunks), root)
    return head.notes


def write(stream: Iterable[Entry | Piece], root: Path, *, whiteouts: bool = False) -> None:
    with Descent() as descent, ExitStack() as stack:
        descent.enter(os.open(root, FOLDER_FLAGS))
        stack.callback((builder := _Builder(descent, whiteouts)).close)
        for item in stream:
            if isinstance(item, Entry):
                builder.add(item)
            else:
                builder.write(item)
        builder.finish()


class _Builder:
    """A folder gets its attributes once it is filled, since those may forbid that, or pass to what is made in it."""

    def __init__(self, descent: Descent, whiteouts: bool) -> None:
        self._descent, self._whiteouts = descent, whiteouts
        self._folders: list[Entry] = []
        self._file: tuple[int, Entry] | None = None
        self._links_name = f".links-{secrets.token_hex(16)}"
        os.mkdir(self._links_name, 0o700, dir_fd=descent.folder)
        self._links = os.open(self._links_name, FOLDER_FLAGS, dir_fd=descent.folder)
        """Holds a name for each file that has several, since a path to its first might be of any length."""

    def add(self, entry: Entry) -> None:
        self._end_file()
        while len(self._folders) > entry.depth:
            self._end_folder()
        folder, name = self._descent.folder, entry.name
        if entry.is_folder:
            if entry.depth:
                os.mkdir(name, 0o700, dir_fd=folder)
                self._descent.enter(os.open(name, FOLDER_FLAGS, dir_fd=folder))
            self._folders.append(entry)
        elif not (entry.linked and self._link(entry)):
            self._make(entry, folder)
            if entry.linked:
                os.link(name, str(entry.inode), src_dir_fd=folder, dst_dir_fd=self._links, follow_symlinks=False)

    def write(self, piece: Piece) -> None:
        """A further name of a file needs none of its pieces."""
        offset, left = piece.offset, memoryview(piece.data)
        while self._file and left:
            written = os.pwrite(self._file[0], left, offset)
            offset, left = offset + written, left[written:]

    def finish(self) -> None:
        self._end_file()
        while len(self._folders) > 1:
            self._end_folder()
        with os.scandir(self._links) as links:
            for link in links:
                os.unlink(link.name, dir_fd=self._links)
        os.rmdir(self._links_name, dir_fd=self._descent.folder)
        if not self._folders:
            raise Damaged("its index is empty")
        self._end_folder()

    def close(self) -> None:
        os.close(self._links)
        if self._file:
            os.close(self._file[0])

    def _make(self, entry: Entry, folder: int) -> None:
        name = entry.name
        if entry.is_file:
            self._file = os.open(name, _FILE_FLAGS, 0o600, dir_fd=folder), entry
            return
        if stat.S_ISLNK(entry.mode):
            os.symlink(entry.target, name, dir_fd=folder)
        elif stat.S_ISFIFO(entry.mode) or stat.S_ISSOCK(entry.mode):
            os.mknod(name, entry.mode, dir_fd=folder)
        elif self._whiteouts and entry.mode == WHITEOUT:
            os.mknod(name, WHITEOUT, device=0, dir_fd=folder)
        else:
            raise Damaged("its index has a device")
        with suppress(PermissionError):
            os.chown(name, entry.uid, entry.gid, dir_fd=folder, follow_symlinks=False)
        if not stat.S_ISLNK(entry.mode):
            os.chmod(name, stat.S_IMODE(entry.mode), dir_fd=folder)
        os.utime(name, ns=(entry.mtime_ns, entry.mtime_ns), dir_fd=folder, follow_symlinks=False)

    def _link(self, entry: Entry) -> bool:
        """False if it is the first name."""
        source, folder = str(entry.inode), self._descent.folder
        try:
            os.link(source, entry.name, src_dir_fd=self._links, dst_dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        except OSError as error:
            if error.errno != errno.EMLINK:
                raise
            os.rename(source, entry.name, src_dir_fd=self._links, dst_dir_fd=folder)  # Ours was the one too many.
        return True

    def _end_file(self) -> None:
        if self._file:
            file, entry = self._file
            os.ftruncate(file, entry.size_bytes)
            _set_attributes(file, entry)
            self._file = None
            os.close(file)

    def _end_folder(self) -> None:
        folder = self._descent.leave()
        try:
            _set_attributes(folder, self._folders.pop())
        finally:
            os.close(folder)


def _set_attributes(descriptor: int, entry: Entry) -> None:
    """The owner comes first, since a change of owner clears some of the rest. Only root can give a file away."""
    with suppress(PermissionError):
        os.fchown(descriptor, entry.uid, entry.gid)
    for name, value in entry.xattrs:
        with suppress(PermissionError) if name.startswith(_PRIVILEGED_XATTRS) else nullcontext():
            os.setxattr(descriptor, name, value)
    os.fchmod(descriptor, stat.S_IMODE(entry.mode))
    os.utime(descriptor, ns=(entry.mtime_ns, entry.mtime_ns))
