"""Measures, in /proc, the memory of the tasks below one `berth up`."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_PROC = Path("/proc")


def task_sizes(root: int) -> list[int]:
    """The PSS in bytes of each sandbox or task below the process `root`, largest first.

    The processes of one task share a cgroup or, where Berth cannot make cgroups, a session.
    """
    sizes: Counter[object] = Counter()
    own_cgroups = (_PROC / str(root) / "cgroup").read_bytes()
    for pid, session in _descendants(root):
        with suppress(OSError):  # It has exited meanwhile.
            cgroups = (_PROC / str(pid) / "cgroup").read_bytes()
            sizes[session if cgroups == own_cgroups else cgroups] += _pss(pid)
    return sorted((size for group, size in sizes.items() if size and group != root), reverse=True)


def _descendants(root: int) -> Iterator[tuple[int, int]]:
    children = defaultdict(list)
    for stat in _PROC.glob("[0-9]*/stat"):
        with suppress(OSError):
            parent, _, session = map(int, stat.read_bytes().rpartition(b")")[2].split()[1:4])
            children[parent].append((int(stat.parent.name), session))
    pending = [root]
    while pending:
        for pid, session in children.pop(pending.pop(), ()):
            pending.append(pid)
            yield pid, session


def _pss(pid: int) -> int:
    lines = (_PROC / str(pid) / "smaps_rollup").read_bytes().splitlines()
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(b"Pss:"))
