"""Measuring the disks that a daemon writes to, and the folders on them. All of it may block."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import monotonic

from berth.model.disks import Disk, PressureGauge, Space

log = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0
MAX_FILES_MEASURED = 200_000
_TAR_BLOCK_BYTES = 512


class DiskWatch:
    def __init__(self, whose: str) -> None:
        self._whose = whose
        self._gauges: dict[str, PressureGauge] = {}
        self.disks: list[Disk] = []
        """As of the last look."""

    def look(self, saves_bytes: Mapping[Path, int]) -> None:
        """At these folders, each with what is yet to be saved in it. Those that share a disk go by the first's name."""
        spaces: dict[int, Space] = {}
        totals = Counter[int]()
        for folder, size_bytes in saves_bytes.items():
            space = space_at(folder)
            spaces.setdefault(space.device, space)
            totals[space.device] += size_bytes
        before, now = {disk.path for disk in self.disks if disk.pressure}, monotonic()
        self.disks = [
            self._gauges.setdefault(space.path, PressureGauge()).judge(space, totals[device], now)
            for device, space in spaces.items()
        ]
        for disk in self.disks:
            if disk.pressure and disk.path not in before:
                log.warning("%s", disk.describe(self._whose))
            elif disk.path in before and not disk.pressure:
                log.info("%s disk at %s has room again.", self._whose, disk.path)


def space_at(folder: Path) -> Space:
    """Of the disk that a folder is on, or will be made on. One that has failed or turned read-only has no room."""
    folder = folder.absolute()
    for place in (folder, *folder.parents):
        try:
            disk, device = os.statvfs(place), place.stat().st_dev
        except FileNotFoundError:
            continue
        except OSError:
            break
        return Space(
            path=str(folder),
            device=device,
            size_bytes=disk.f_blocks * disk.f_frsize,
            free_bytes=0 if disk.f_flag & os.ST_RDONLY else disk.f_bavail * disk.f_frsize,
            free_files=disk.f_favail if disk.f_files else None,
        )
    return Space(path=str(folder), device=0, size_bytes=0, free_bytes=0)


def archive_bytes(folder: Path) -> int:
    """About what a tar file of a folder would take, without what is mounted in it. Its owner may be changing it."""
    device = space_at(folder).device
    total_bytes, seen, folders, linked = 0, 0, [str(folder)], set[int]()
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if (seen := seen + 1) > MAX_FILES_MEASURED:
                    return total_bytes
                total_bytes += _TAR_BLOCK_BYTES
                with suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        folders += [entry.path] if entry.stat(follow_symlinks=False).st_dev == device else []
                    elif (status := entry.stat(follow_symlinks=False)).st_ino not in linked:
                        total_bytes += status.st_size
                        if status.st_nlink > 1:
                            linked.add(status.st_ino)
    return total_bytes
