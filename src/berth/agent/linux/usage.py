"""What a set of processes uses, read from /proc, so that it is the same with or without cgroups."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from berth.agent.linux.processes import stat_fields

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_PROPORTIONAL_KB = re.compile(rb"^Pss: +([0-9]+)", re.MULTILINE)


class Usage(NamedTuple):
    cpu_s: float
    """With that of the children that they have waited for."""
    memory_bytes: int
    """Pages that several share are counted once."""


def usage_of(pids: Iterable[int]) -> Usage:
    """It takes a walk of their page tables, so call it off the event loop."""
    ticks = kilobytes = 0
    for pid in pids:
        ticks += sum(map(int, stat_fields(pid)[11:15]))
        with suppress(OSError):
            kilobytes += sum(map(int, _PROPORTIONAL_KB.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())))
    return Usage(ticks / _TICKS_PER_S, kilobytes * 1024)
