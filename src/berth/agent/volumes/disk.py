"""One disk, which is a folder with a name that never changes. All of it blocks.

image          its file system, unless the node cannot mount one
terms.json     how large that is
seals.json     and `fingerprinted`, the index behind their last fingerprint
holder.json    the actor or job whose own volume it is
root/          where it is mounted, or else a plain folder
    files/     what tasks see
    ballast    takes up what the file system has beyond the volume's size
    new        there until it has its first contents, and `seeding` while it gets them
"""

import errno
import logging
import os
import threading
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.linux import mounts
from berth.agent.linux.disk import read_record
from berth.agent.linux.spawn import Outcome, run_blocking
from berth.agent.volumes import ext4
from berth.agent.volumes.marks import Marks
from berth.agent.volumes.seals import Seals
from berth.model.disks import show_bytes
from berth.model.names import Key
from berth.model.timeouts import stretched
from berth.system import files
from berth.system.disks import space_at

log = logging.getLogger(__name__)

Owner = tuple[int, int]
"""A uid and a gid."""

MAX_UNSTATED_BYTES = 1 << 40
KEPT_FREE_BYTES, KEPT_FREE_SHARE = 256 << 20, 0.05
"""No disk is given the lesser of these, which the node needs for itself."""
_SEED_TIMEOUT_S = stretched(600)
_SECOND_NS = 10**9

_allocating = threading.Lock()


class NoRoom(HostError):
    def __init__(self, message: str, short_bytes: int) -> None:
        super().__init__(message)
        self.short_bytes = short_bytes


class Terms(Struct, frozen=True):
    size_bytes: int | None
    """None is as much as the node has."""
    sparse: bool
    """It takes room on the node only as it is filled."""


class Disk:
    def __init__(self, folder: Path) -> None:
        self.folder, self.root, self.files = folder, folder / "root", folder / "root/files"
        self.seals = Seals(folder / "seals.json", self.files)
        self.terms = read_record(folder / "terms.json", Terms) or Terms(None, sparse=True)
        image = ext4.Image(folder / "image", self.root)
        self.image = image if image.file.exists() else None
        self._lost_writes, self._may_be_limited = False, self.image is not None
        self._ballast, self._new, self._seeding = self.root / "ballast", self.root / "new", self.root / "seeding"

    # Making it.

    def make(self, terms: Terms, *, plain: bool) -> None:
        """It is then mounted and empty. `finish` comes once it has been filled, if it is to be."""
        self.folder.mkdir(mode=0o700)
        self.terms = terms
        (self.folder / "terms.json").write_bytes(msgspec.json.encode(terms))
        self.seals.make_file()
        if plain:
            self.root.mkdir(mode=0o700)
        else:
            self.image = ext4.Image(self.folder / "image", self.root)
            self.image.format(terms.size_bytes or min(space_at(self.folder).size_bytes, MAX_UNSTATED_BYTES))
            self._allocate(self.image, terms)
            self.image.mount(discard=terms.sparse)
        self.files.mkdir()
        self.files.chmod(0o755)

    def finish(self, marks: Marks) -> None:
        """Afterwards it survives a power cut."""
        if marks.is_new:
            self._new.touch()
        self._fit_ballast(self.terms)
        self.sync()
        self.seals.add(marks.seals, intact=True)
        for path in (self.folder / "terms.json", self.folder / "seals.json", self.folder, self.folder.parent):
            files.sync(path)
        self.fit_into(room_at(self.folder))

    def _allocate(self, image: ext4.Image, terms: Terms) -> None:
        """Lengthen the image for these terms, and unless they are sparse, take all of its room now."""
        if terms.size_bytes is None:
            return
        wanted_bytes = ext4.image_bytes(terms.size_bytes)
        with _allocating, image.file.open("r+b") as file:
            status = os.fstat(file.fileno())
            if terms.sparse:
                file.truncate(max(wanted_bytes, status.st_size))
                return
            room_bytes = room_at(self.folder)
            if (needed_bytes := wanted_bytes - status.st_blocks * 512) > room_bytes:
                raise NoRoom(
                    f"This node has no room for a volume of {show_bytes(terms.size_bytes)}: that takes "
                    f"{show_bytes(needed_bytes)} more of its disk at {self.folder.parent.parent}, which can spare "
                    f"{show_bytes(room_bytes)}. Make room there, or ask for a smaller size.",
                    needed_bytes - room_bytes,
                )
            try:
                mounts.allocate(file.fileno(), wanted_bytes)
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:  # Some file systems can promise no room, as ZFS and NFS 3.
                    raise
                file.truncate(max(wanted_bytes, status.st_size))

    def _fit_ballast(self, terms: Terms) -> None:
        if not (self.image and terms.size_bytes):
            return
        with self._ballast.open("wb") as ballast:
            os.fsync(ballast.fileno())  # Its old blocks are free once that is in the journal.
            space = os.statvfs(self.root)
            free_bytes = space.f_bavail * space.f_frsize
            if (excess_bytes := min(free_bytes, free_bytes + self.used_bytes() - terms.size_bytes)) > 0:
                with suppress(OSError):  # A full one may lack a block for the ballast's own extents.
                    mounts.allocate(ballast.fileno(), excess_bytes)

    # Using it.

    def exists(self) -> bool:
        return (self.image.file if self.image else self.files).exists()

    def mount(self) -> None:
        """Unless it is. After a power cut it is repaired first."""
        if self.image is None or self.image.is_mounted or self.image.rejoin(discard=self.terms.sparse):
            return
        if self.image.needs_repair():
            self._distrust_ctimes()
            if self.image.repair():
                log.warning("The disk in %s was damaged, and has been repaired.", self.folder)
                self.seals.forget()
        self.image.mount(discard=self.terms.sparse)
        self.seals.compare_fingerprints()

    def unmount(self) -> None:
        if self.image:
            if self._lost_writes:
                self._distrust_ctimes()
            self.image.unmount()
            self._lost_writes = False

    @property
    def era(self) -> str:
        """It changes whenever a file may have changed without its ctime, as data reaches a disk before that does."""
        return str((self.folder / "terms.json").stat().st_mtime_ns)

    def _distrust_ctimes(self) -> None:
        """It takes no room, so it works on a node that is full."""
        self.seals.distrust_ctimes()
        os.utime(terms := self.folder / "terms.json", ns=(0, int(self.era) + _SECOND_NS))
        files.sync(terms)

    def note_holder(self, holder: Key) -> None:
        """Whenever it has been used."""
        with suppress(OSError):
            if self.holder():
                (self.folder / "holder.json").touch()
            else:
                (self.folder / "holder.json").write_bytes(msgspec.json.encode(holder))

    def holder(self) -> tuple[Key, float] | None:
        """With the time at which it was last noted."""
        holder = read_record(path := self.folder / "holder.json", Key)
        return (holder, path.stat().st_mtime) if holder else None

    def has_failed(self) -> bool:
        """If so, it is repaired when it is next mounted."""
        return self.image is not None and (self._lost_writes or self.image.has_failed())

    def note_lost_writes(self) -> None:
        self._lost_writes = True

    def fit_into(self, room_bytes: int) -> None:
        """Have a sparse disk refuse a write for which its node has no room, rather than accept it and then lose it."""
        short = room_bytes < (self.terms.size_bytes or MAX_UNSTATED_BYTES)
        if self.image and self.terms.sparse and (short or self._may_be_limited):
            with suppress(OSError):  # It was unmounted meanwhile, or this is a container whose /sys is read-only.
                self.image.limit_free(room_bytes if short else MAX_UNSTATED_BYTES)
            self._may_be_limited = short

    def is_smaller_than(self, size_bytes: int | None) -> bool:
        return bool(self.image and self.terms.size_bytes and size_bytes and self.terms.size_bytes < size_bytes)

    def grow(self, terms: Terms, *, in_use: bool) -> None:
        """The terms are written last, so that all is done again after a crash."""
        assert self.image
        self._allocate(self.image, terms)
        if not in_use:
            self.unmount()
        try:
            self.image.grow()
        except HostError as error:
            if not in_use:
                raise
            log.warning("The disk in %s keeps its size until its writer starts with no reader. %s", self.folder, error)
            return
        finally:
            self.mount()
        self.fit_into(MAX_UNSTATED_BYTES)
        self._fit_ballast(terms)
        self.sync()
        files.replace_file(self.folder / "terms.json", msgspec.json.encode(terms), durable=True)
        self.terms = terms

    def sync(self) -> None:
        try:
            with self.image.root() if self.image else nullcontext():  # Unmounted, it would sync the node's instead.
                mounts.sync_file_system(self.root)
        except OSError as error:
            self._lost_writes |= error.errno in (errno.EIO, errno.ENOSPC, errno.EROFS)  # The kernel tells only once.
            raise

    def used_bytes(self) -> int:
        """0 for a plain folder."""
        if self.image is None:
            return 0
        space, ballast_bytes = os.statvfs(self.root), 0
        with suppress(FileNotFoundError):
            ballast_bytes = self._ballast.stat().st_blocks * 512
        return max(0, (space.f_blocks - space.f_bfree) * space.f_frsize - ballast_bytes)

    def remove(self) -> None:
        self.unmount()
        if os.path.ismount(self.root):  # Somebody has deleted its image.
            mounts.detach(self.root)
        files.remove_tree(self.folder)

    # Its first contents.

    @property
    def is_new(self) -> bool:
        """No task has had it yet."""
        return self._new.exists() or self._seeding.exists()

    def seed(self, fill: Callable[[Path], None] | None, owner: Owner | None) -> None:
        """Give a new disk its first contents, unless a user has copied some in, and give all of them to `owner`.

        The markers are in the disk's own journal, so no write that a task syncs later can outlast them.
        """
        if not self.is_new:
            return
        if self._seeding.exists():
            for path in self.files.iterdir():
                (files.remove_tree if path.is_dir() and not path.is_symlink() else Path.unlink)(path)
            self._seeding.rename(self._new)
        marker = self._new
        if fill and _is_empty(self.files):
            marker = self._new.rename(self._seeding)
            fill(self.files)
            self.sync()
        if owner:
            os.chown(self.files, *owner)
            for _, folders, names, parent in os.fwalk(self.files):
                for name in (*folders, *names):
                    os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)
        marker.unlink()


def room_at(folder: Path) -> int:
    """What the node can spare for its disks."""
    space = space_at(folder)
    return max(0, space.free_bytes - min(KEPT_FREE_BYTES, int(space.size_bytes * KEPT_FREE_SHARE)))


def copy_into(source: Path, target: Path) -> None:
    """Copy a folder's contents, owner and mode, following no link within it. It ends if the agent does."""
    command = ("setpriv", "--pdeathsig=KILL", "cp", "--archive", "--no-target-directory", "--", source, target)
    result = run_blocking(*command, timeout_s=_SEED_TIMEOUT_S)
    Outcome(result.returncode, result.stderr).require("Could not give the new volume its first contents:")


def _is_empty(folder: Path) -> bool:
    with os.scandir(folder) as entries:
        return next(entries, None) is None
