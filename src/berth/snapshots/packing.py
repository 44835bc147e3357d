"""The program that packs a node's snapshots: `python -m berth.snapshots.packing FOLDER`.

Each job is a snapshot's id, namespace and owner.
"""

import sys
from pathlib import Path

from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.system.priority import BACKGROUND_NICENESS, set_niceness
from berth.system.subprocess_loop import serve

EXIT_DAMAGED = 3


def main(folder: Path) -> None:
    directory = SnapshotDirectory(folder)

    def pack(job: str) -> None:
        snapshot, *owner = job.split()
        directory.pack(snapshot, Owner(*owner))

    set_niceness(BACKGROUND_NICENESS)
    serve(pack, {Damaged: EXIT_DAMAGED, OSError: 1})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
