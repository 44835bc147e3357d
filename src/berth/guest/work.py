"""What is at work in a sandbox: its commands, what they have left behind, and code that runs in a kernel.

The task's own program is not, nor is a kernel that waits for code, or a process that has been stopped.
"""

from __future__ import annotations

import os
import re

from . import programs

_AT_REST = b"TtZX"
_UNUSUAL = re.compile(r"[^A-Za-z0-9_+.:@-]")


def family(pid: int) -> set[int]:
    return _with_descendants({pid}, programs.processes())


def describe(running_code: list[str], kernels: set[int]) -> str:
    """Empty if nothing is. It names programs, and none of their arguments, which may be secret."""
    processes, guest = programs.processes(), os.getpid()
    # Unless the guest is process 1, orphans are not its children.
    orphans = {pid for pid, (parent, _, _) in processes.items() if parent == 1 != guest and programs.marker_of(pid)}
    pids = sorted(_with_descendants({guest, *orphans}, processes) - {guest} - kernels)
    names = [f"code in a {_UNUSUAL.sub('_', language)} kernel" for language in running_code]
    for pid in pids:
        if processes[pid][1] not in _AT_REST:
            names.append(f"{_UNUSUAL.sub('_', processes[pid][2].decode('latin-1'))} (pid {pid})")
    return f"{names[0]} and {len(names) - 1} more" if names[1:] else "".join(names)


def _with_descendants(roots: set[int], processes: dict[int, tuple[int, bytes, bytes]]) -> set[int]:
    found = set(roots)
    while more := {pid for pid, (parent, _, _) in processes.items() if parent in found} - found:
        found |= more
    return found
