"""A store of copies of trees, and what the tests compare them by."""

import math
import os
import stat
from contextlib import contextmanager
from hashlib import sha256

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.trees.copying import Base, copying
from berth.snapshots.trees.restoring import restore


class Writers:
    """Stands in for a frozen file system, where the test is the only writer."""

    def __init__(self, at_pause=lambda: None):
        self.at_pause, self.pauses, self.is_paused = at_pause, 0, False
        self.max_pause_s = math.inf

    def flush(self):
        pass

    @contextmanager
    def paused(self):
        self.at_pause()
        self.pauses, self.is_paused = self.pauses + 1, True
        yield
        self.is_paused = False


class Store:
    """A copy's name is its owner's, a dash and a number."""

    def __init__(self, path):
        self.directory, self._path, self._restores = SnapshotDirectory(path / "snapshots"), path, 0
        self.packed = self.directory.packed

    def copy(self, name, root, base=None, *, writers=None, notes=None, stored=(), advanced=lambda _: None):
        given = Base(self.packed.manifest(base), self.packed.folder(base), stored) if base else None
        with copying(self.packed, name, root, Owner("shop", name.partition("-")[0]), given, advanced) as copy:
            copy.take(writers := writers or Writers(), writers.max_pause_s)
            return copy.publish(notes or {})

    def restore(self, name):
        self._restores += 1
        (root := self._path / f"restored-{self._restores}").mkdir()
        self.notes = restore(self.directory, name, root)
        return root

    def files(self, name):
        return {each: file.size_bytes for each, file in self.packed.manifest(name).files.items()}

    def added_bytes(self, name, base):
        before = self.files(base)
        return sum(size for each, size in self.files(name).items() if each not in before or each == packs.LAYOUT)

    def chunks(self, name):
        return b"".join(packs.read_chunks(path) for path in self.packed.folder(name).glob("pack-*"))


def picture(root):
    """All that a copy must keep, by path."""
    shown, first_names = {}, {}
    for path in sorted([root, *root.rglob("*")]):
        name, status = str(path.relative_to(root)), path.lstat()
        content = None
        if stat.S_ISREG(status.st_mode):
            content = sha256(path.read_bytes()).digest()
        elif stat.S_ISLNK(status.st_mode):
            content = str(path.readlink())
        names = os.listxattr(path, follow_symlinks=False)
        xattrs = {each: os.getxattr(path, each, follow_symlinks=False) for each in names}
        same_as = first_names.setdefault(status.st_ino, name)
        shown[name] = status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns, content, xattrs, same_as
    return shown


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
