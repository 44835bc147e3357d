"""CPUs as Linux numbers them: lists of them, a machine's cores, and where tasks are told to run."""

import re
from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct

from berth.model.errors import Invalid

MAX_CPUS = 8192
"""Linux's own bound."""

VARIABLES = ("EXCLUSIVE_CPUS", "SHARED_CPUS", "CPU_POOLS")

Cpus = tuple[int, ...]
"""Hardware threads, in ascending order."""

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")


def read_cpus(text: str) -> Cpus:
    ranges = []
    for part in text.split(",") if text.strip() else ():
        if not (match := _RANGE.fullmatch(part)):
            raise Invalid(f'"{text[:80]}" is not a list of CPUs. Write numbers and ranges, such as 2-5,8.')
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise Invalid(f'"{part.strip()}" runs backwards. Write {last}-{first}.')
        if last >= MAX_CPUS:
            raise Invalid(f'"{text[:80]}" goes beyond the {MAX_CPUS} CPUs that Linux can have.')
        ranges.append((first, last))
    cpus: list[int] = []
    for first, last in sorted(ranges):
        cpus += range(max(first, cpus[-1] + 1 if cpus else 0), last + 1)
    return tuple(cpus)


def show_cpus(cpus: Iterable[int]) -> str:
    """In the kernel's notation: `4-5,8`."""
    runs = ([cpu for _, cpu in run] for _, run in groupby(enumerate(sorted(set(cpus))), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


class Core(Struct, frozen=True, order=True, array_like=True):
    threads: Cpus
    numa: int = 0
    cache: int = 0
    """Cores of one NUMA node that have the same number share their last-level cache."""


class Pin(Struct, frozen=True, omit_defaults=True):
    """Where one process runs: on its exclusive CPUs, and on the shared pool if it has any of that."""

    exclusive: Cpus = ()
    shared_millis: int = 0
    numa: tuple[int, ...] = ()
    """The NUMA nodes to which its memory is bound, if it is."""

    @property
    def quota_millis(self) -> int | None:
        """A quota holds for a whole cgroup, so in a process with both it would throttle the exclusive threads too."""
        return None if self.exclusive else self.shared_millis


class Pinning(Struct, frozen=True, omit_defaults=True):
    """The part of a launch spec that a task has if it asks for CPU pools."""

    whole: Pin
    parts: tuple[Pin, ...]
    """One for each of its processes, and then for each companion that is pinned apart."""
    held: Cpus = ()
    """Every thread of its exclusive cores, those that are left idle included."""


class CpuLayout(Struct, frozen=True):
    """Where a node runs all that has no core of its own. The empty one confines nothing."""

    shared: Cpus = ()
    default: Cpus = ()
