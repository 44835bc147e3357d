"""Showing volumes to a task that runs on the host's own kernel, and giving new ones their first contents."""

import errno
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError, TaskFault
from berth.agent.linux import mounts
from berth.agent.runtimes.common.programs import Program, Role
from berth.agent.volumes.disk import Disk, Owner
from berth.model.spec.tasks import VolumeMount


class View(Struct, frozen=True):
    """One entry of a program's `volumes`, with its disk."""

    program: Program
    entry: VolumeMount
    disk: Disk
    read_only: bool
    seeds: bool
    """Its program is the first that may write to the disk, and so gives a new one its contents and its owner."""

    @property
    def folder(self) -> Path:
        """If this is a `subPath`, a task may have put a link in its place."""
        return self.disk.files / (self.entry.sub_path or "")

    def bind(self, target: Path) -> None:
        """It blocks."""
        folder = self.open()
        try:
            mounts.bind(Path(f"/proc/self/fd/{folder}"), target, read_only=self.read_only)
        finally:
            os.close(folder)

    def open(self) -> int:
        """Its folder, for the caller to close. It blocks."""
        if not self.read_only:
            with suppress(FileExistsError):
                self.folder.mkdir()
                os.chown(self.folder, *_owner_of(self.disk.files), follow_symlinks=False)
        try:
            return os.open(self.folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
            problem = f'The volume at "{self.entry.path}" has no folder "{self.entry.sub_path}".'
            raise TaskFault(f"{problem} Choose another subPath.") from None


def views_of(programs: Sequence[Program], disks: Mapping[str, Disk]) -> list[View]:
    """The task's own come first."""
    views, seeders = [], dict[str, Program]()
    for program in sorted(programs, key=lambda each: each.role is not Role.MAIN):
        for entry in program.launch.task.volumes:
            if entry.key not in disks:
                raise HostError(f'The server has named no disk for the volume at "{entry.path}".')
            read_only = entry.read_only or any(
                each.read_only and each.name == entry.key for each in program.launch.volumes
            )
            seeds = not read_only and seeders.setdefault(entry.key, program) is program
            views.append(View(program, entry, disks[entry.key], read_only, seeds))
    return views


def to_seed(views: Sequence[View]) -> list[list[View]]:
    """For each new disk, the views that seed it."""
    new = dict.fromkeys(view.disk for view in views if view.seeds and view.disk.is_new)
    return [[view for view in views if view.seeds and view.disk is disk] for disk in new]


def seed(views: Sequence[View], fill: Callable[[View], None], owner: Owner | None) -> None:
    """One of `to_seed`'s lists. `fill` writes a view's folder. It blocks."""
    views[0].disk.seed(partial(_fill_all, views, fill), owner)


def _fill_all(views: Sequence[View], fill: Callable[[View], None], _files: Path) -> None:
    """The whole comes last, for what it brings might be a link in place of a part."""
    for view in sorted(views, key=lambda each: not each.entry.sub_path):
        if not view.entry.sub_path or not os.path.lexists(view.folder):
            view.folder.mkdir(exist_ok=True)
            fill(view)


def unbind_below(folder: Path) -> None:
    """Before a folder is deleted, or the volumes' files would go with it. It blocks."""
    for target in reversed(mounts.mount_points(folder.resolve())):
        mounts.detach(target)
    if left := mounts.mount_points(folder.resolve()):
        raise OSError(errno.EBUSY, "A volume is still mounted there", str(left[0]))


def _owner_of(folder: Path) -> Owner:
    status = folder.stat()
    return status.st_uid, status.st_gid
