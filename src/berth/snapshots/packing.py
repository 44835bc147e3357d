"""The program that packs a node's snapshots: `python -m berth.snapshots.packing FOLDER`.

It reads a snapshot's id, namespace and owner from each line, and answers `packed`. At a failure it says why and exits.
It also exits at once when its input ends, so it never outlives the agent.
"""

import os
import sys
import threading
from pathlib import Path
from queue import SimpleQueue

from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import Damaged
from berth.system.priority import BACKGROUND_NICENESS, set_niceness

DONE = "packed"
EXIT_DAMAGED = 3


def main(folder: Path) -> None:
    set_niceness(BACKGROUND_NICENESS)
    directory, lines = SnapshotDirectory(folder), SimpleQueue[str]()

    def read_lines() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=read_lines, daemon=True).start()
    try:
        while True:
            snapshot, *owner = lines.get().split()
            directory.pack(snapshot, Owner(*owner))
            print(DONE, flush=True)
    except (Damaged, OSError) as error:
        print(error, flush=True)
        os._exit(EXIT_DAMAGED if isinstance(error, Damaged) else 1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
