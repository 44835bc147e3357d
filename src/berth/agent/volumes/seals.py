"""Seals, which keep old memory from meeting newer files. All of it may block.

A seal says that a disk's files were synced, at a known time, just as a snapshot's memory knew them. It is *intact* if
nothing could write since. Otherwise it holds only if no file's ctime is later. That proves nothing after a power cut,
since data may reach a disk before its ctime does, or once the clock has been set back. So a seal also
gets a fingerprint of the files, and is intact again if that matches when the disk is next mounted.
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from berth.agent.linux.processes import boot_id
from berth.agent.volumes import fingerprints
from berth.snapshots.trees.scanning import Advanced

MAX_SEALS = 32
"""The newest are kept."""
FILE_BYTES = 8192

_COARSE_CLOCK = 5
"""CLOCK_REALTIME_COARSE, by which files are stamped. It is up to a tick behind."""
_MAX_CLOCK_ERROR_NS = 1_000_000


class _Seal(Struct, frozen=True, array_like=True):
    snapshot: str
    at_ns: int
    intact: bool
    boot: str
    booted_at_ns: int
    """By the same clock, so it changes when that is set."""
    fingerprint: str | None = None

    @property
    def trusts_ctimes(self) -> bool:
        return self.boot == boot_id() and _booted_at_ns() > self.booted_at_ns - _MAX_CLOCK_ERROR_NS

    def holds(self, changed_at_ns: int) -> bool:
        return self.intact or (self.trusts_ctimes and changed_at_ns <= self.at_ns)

    def broken(self) -> "_Seal":
        """An intact one is as true now as it ever was, so ctimes can tell from here on."""
        if self.intact and not self.trusts_ctimes:
            now_ns = time.clock_gettime_ns(_COARSE_CLOCK) - 1
            return replace(self, intact=False, at_ns=now_ns, boot=boot_id(), booted_at_ns=_booted_at_ns())
        return replace(self, intact=False)


class Seals:
    """One disk's. Their file is overwritten in place, which is quick, and works on a full disk. A torn one has none."""

    def __init__(self, file: Path, files: Path) -> None:
        self._file, self._files, self._index = file, files, file.with_name("fingerprinted")
        self._lock = threading.Lock()
        self._seals: list[_Seal] = []
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._seals = msgspec.json.decode(file.read_bytes(), type=list[_Seal])

    def make_file(self) -> None:
        self._file.write_bytes(b"[]".ljust(FILE_BYTES))

    def add(self, snapshots: Sequence[str], *, intact: bool) -> None:
        """The disk has been synced, and nothing writes until this returns."""
        now_ns, contents = time.time_ns(), fingerprints.of_still(self._files, if_small=True) if snapshots else None
        added = {each: _Seal(each, now_ns, intact, boot_id(), _booted_at_ns(), contents) for each in snapshots}
        with self._lock:
            self._write([*(seal for seal in self._seals if seal.snapshot not in added), *added.values()][-MAX_SEALS:])
        while not intact and time.clock_gettime_ns(_COARSE_CLOCK) <= now_ns <= time.time_ns():
            time.sleep(0.001)

    def confirm(self, snapshot: str) -> None:
        """Nothing has written since this seal after all."""
        with self._lock:
            self._write([replace(seal, intact=True) if seal.snapshot == snapshot else seal for seal in self._seals])

    def break_all(self) -> None:
        """Before anything may write."""
        with self._lock:
            self._write([seal.broken() for seal in self._seals])

    def distrust_ctimes(self) -> None:
        """Writes may have reached the disk without them."""
        self._index.unlink(missing_ok=True)
        with self._lock:
            self._write([replace(seal, boot="") for seal in self._seals])

    def lacks_fingerprint(self, snapshot: str) -> bool:
        return bool((seal := self._find(snapshot)) and not seal.fingerprint and seal.trusts_ctimes)

    def add_fingerprint(self, snapshot: str, advanced: Advanced) -> None:
        """While the task runs. It gets none if the files have changed since."""
        if not (seal := self._find(snapshot)):
            return
        found = fingerprints.as_it_was(self._files, seal.at_ns, self._index, advanced)
        if found and seal.trusts_ctimes:
            with self._lock, suppress(OSError):
                self._write([replace(it, fingerprint=found) if it.snapshot == snapshot else it for it in self._seals])

    def compare_fingerprints(self) -> None:
        """The disk has just been mounted, and nothing writes until this returns. It may read every file, once.

        A fingerprint has each file's ctime. So if one matches, no file had changed at any later seal either.
        """
        doubted = [seal for seal in self._seals if not seal.holds(0)]
        if not (newest := next((seal for seal in reversed(doubted) if seal.fingerprint), None)):
            return
        may_match = last_change_ns(self._files) <= newest.at_ns
        found, matched, seals = may_match and fingerprints.of_still(self._files), False, []
        with self._lock:
            for seal in self._seals:
                matched |= bool(found) and seal.fingerprint == found
                seals.append(replace(seal, intact=True, fingerprint=found or None) if matched else seal)
            self._write([seal for seal in seals if seal.holds(0)])

    def forget(self) -> None:
        with self._lock:
            self._write([])

    def holds(self, snapshot: str) -> bool:
        """At once for an intact seal, and otherwise after a look at every file."""
        seal = self._find(snapshot)
        return seal is not None and (seal.intact or (seal.holds(0) and seal.holds(last_change_ns(self._files))))

    def holding(self, changed_at_ns: int | None = None) -> list[str]:
        """The snapshots that the files suit, given their latest ctime. Without that, those with intact seals."""
        if changed_at_ns is None:
            return [seal.snapshot for seal in self._seals if seal.intact]
        return [seal.snapshot for seal in self._seals if seal.holds(changed_at_ns)]

    def limits(self, tick_ns: int) -> dict[str, int]:
        """For each snapshot, the latest ctime that suits it from now on. No later write is stamped before `tick_ns`."""
        return {seal.snapshot: tick_ns - 1 if seal.intact else seal.at_ns for seal in self._seals if seal.holds(0)}

    def _find(self, snapshot: str) -> _Seal | None:
        return next((seal for seal in self._seals if seal.snapshot == snapshot), None)

    def _write(self, seals: list[_Seal]) -> None:
        if seals == self._seals:
            return
        with self._file.open("r+b", buffering=0) as file:
            file.write(msgspec.json.encode(seals).ljust(max(FILE_BYTES, os.fstat(file.fileno()).st_size)))
            os.fdatasync(file.fileno())
        self._seals = seals


def last_change_ns(folder: Path) -> int:
    """The latest ctime in a tree, in which it follows no link. What cannot be looked at counts as changed just now."""
    try:
        latest, levels = folder.lstat().st_ctime_ns, [os.scandir(folder)]
    except OSError:
        return time.time_ns()
    try:
        while levels:
            if (entry := next(levels[-1], None)) is None:
                levels.pop()
                continue
            latest = max(latest, entry.stat(follow_symlinks=False).st_ctime_ns)
            if entry.is_dir(follow_symlinks=False):
                levels.append(os.scandir(entry.path))
    except OSError:
        return time.time_ns()
    finally:
        for level in levels:
            level.close()
    return latest


def _booted_at_ns() -> int:
    """The best of a few readings, since the thread may lose the CPU between the two clocks."""
    return max(time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME) for _ in range(3))
