"""How much of the CPU a process asks for."""

import os
from contextlib import suppress
from pathlib import Path

BACKGROUND_NICENESS = 10


def set_niceness(niceness: int) -> None:
    """Of the calling thread, which must lead a session of its own. Only root may lower it again."""
    with suppress(PermissionError):
        os.setpriority(os.PRIO_PROCESS, 0, niceness)
    with suppress(OSError):  # Where Linux shares the CPU among sessions, only the niceness of its own session counts.
        Path("/proc/self/autogroup").write_text(str(niceness))
