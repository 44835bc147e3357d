"""Makes one copy of a disk. It all blocks, and is also a program: `python -m berth.agent.volumes.copying`.

Each of its jobs is the path of a `Job`.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from berth.agent.linux import mounts
from berth.agent.linux.block_writes import BlockWrites
from berth.agent.volumes.ext4 import Image
from berth.agent.volumes.freezing import Freezer, LostWrites
from berth.agent.volumes.marks import Marks
from berth.agent.volumes.tracking import Tracker
from berth.model.timeouts import stretched
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged, Manifest
from berth.snapshots.trees.copying import Base, Writers, copying
from berth.snapshots.trees.scanning import Advanced
from berth.snapshots.trees.walking import Restless
from berth.system.priority import BACKGROUND_NICENESS, set_niceness
from berth.system.subprocess_loop import serve

EXIT_LOST_WRITES = 3
MAX_FREEZE_S = stretched(5.0)
TRACKED_BYTES = 32 << 20
"""On a disk with less, all can be read in a short freeze."""


class Job(msgspec.Struct, frozen=True, kw_only=True):
    snapshots: str
    """The node's folder of them."""
    snapshot: str
    owner: Owner
    files: str
    image: tuple[str, str] | None
    """Its file and its mount point."""
    base: tuple[Manifest, str, frozenset[str]] | None
    seals: dict[str, int]
    """For each snapshot, the latest ctime that a file may have and still suit it."""
    is_new: bool
    era: str
    tracked: bool
    urgent: bool
    """Someone waits for it, so it does not give way to the node's tasks."""

    @property
    def niceness(self) -> int:
        return 0 if self.urgent else BACKGROUND_NICENESS


def make_copy(job: Job, writers: Writers, advanced: Advanced, tracker: Tracker | None = None) -> None:
    """It leaves no snapshot if the disk is just as the base has it."""
    base = Base(job.base[0], Path(job.base[1]), job.base[2]) if job.base else None
    packed = SnapshotDirectory(Path(job.snapshots)).packed
    with copying(packed, job.snapshot, Path(job.files), job.owner, base, advanced, job.era) as copy:

        def notes() -> dict[str, str]:
            newest_ns = copy.newest_change_ns() if job.seals else None
            holding = [each for each, limit_ns in job.seals.items() if newest_ns is not None and newest_ns <= limit_ns]
            return Marks(holding, job.is_new).as_notes()

        if not (copy.is_unchanged and copy.adds_nothing(notes())):
            copy.take(writers, MAX_FREEZE_S, tracker)
            copy.publish(notes())


class PlainFolder:
    """Its writers cannot be paused, so it can be copied only in a moment when they rest."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def flush(self) -> None:
        mounts.sync_file_system(self._folder)

    def paused(self) -> AbstractContextManager[None]:
        raise Restless("its files keep changing, and this node cannot freeze them")

    def advanced(self, _bytes: int) -> None:
        pass


class Freezable:
    def __init__(self, freezer: Freezer, image: Image, niceness: int, tracker: Tracker | None) -> None:
        self._freezer, self._image, self._niceness, self._tracker = freezer, image, niceness, tracker
        self._deadline: float | None = None

    def flush(self) -> None:
        """A sync alone would not wait for a direct write."""
        with self._freezer.frozen(self._image, MAX_FREEZE_S):
            self._note_frozen()

    def _note_frozen(self) -> None:
        if self._tracker:
            self._tracker.frozen()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Others wait for this process meanwhile, so it does not give way to them."""
        set_niceness(0)
        try:
            with self._freezer.frozen(self._image, MAX_FREEZE_S):
                self._deadline = time.monotonic() + MAX_FREEZE_S
                self._note_frozen()
                yield
        except TimeoutError:
            raise Restless(f"the files that keep changing cannot be read within {MAX_FREEZE_S:g} s") from None
        finally:
            self._deadline = None
            set_niceness(self._niceness)

    def advanced(self, _bytes: int) -> None:
        if self._deadline and time.monotonic() > self._deadline:
            raise TimeoutError


def main() -> None:
    freezer = Freezer()

    def copy(path: str) -> None:
        job = msgspec.msgpack.decode(Path(path).read_bytes(), type=Job)
        set_niceness(job.niceness)
        image = Image(*map(Path, job.image)) if job.image else None
        with ExitStack() as stack:
            tracker = None
            if image and job.tracked:
                with suppress(OSError):  # Then the files that keep changing are read whole.
                    tracker = Tracker(stack.enter_context(BlockWrites(image.mount_point.stat().st_dev)))
            writers = Freezable(freezer, image, job.niceness, tracker) if image else PlainFolder(Path(job.files))
            make_copy(job, writers, writers.advanced, tracker)

    serve(copy, {LostWrites: EXIT_LOST_WRITES, Damaged: 1, OSError: 1})


if __name__ == "__main__":
    main()
