"""The memory and CPU time of processes, as /proc tells them."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

_PROC = Path("/proc")
_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_SAMPLE_PERIOD_S = 0.1


def family(root: int) -> dict[int, str]:
    """A process and all below it, parents first, each with the name of its program."""
    names: dict[int, str] = {}
    children: defaultdict[int, list[int]] = defaultdict(list)
    for pid in (int(folder.name) for folder in _PROC.glob("[0-9]*")):
        with suppress(FileNotFoundError, ProcessLookupError):
            names[pid], fields = _stat(pid)
            children[int(fields[1])].append(pid)
    members = [root]
    for pid in members:
        members += children[pid]
    return {pid: names[pid] for pid in members if pid in names}


def pss_mib(*pids: int) -> float:
    """A page that several processes share is split among them."""
    total_kib = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            lines = (_PROC / str(pid) / "smaps_rollup").read_text().splitlines()
            total_kib += sum(int(line.split()[1]) for line in lines if line.startswith("Pss:"))
    return total_kib / 1024


@contextmanager
def daemons_memory(root: int) -> Iterator[list[float]]:
    """Gives a list that fills with samples of the PSS of a Berth's own processes. Sandboxes run another program."""

    def sample() -> None:
        while not over.wait(_SAMPLE_PERIOD_S):
            samples_mib.append(pss_mib(*filter(_runs_python, family(root))))

    over, samples_mib = Event(), list[float]()
    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples_mib
        finally:
            over.set()
    sampling.result()


def _runs_python(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return (_PROC / str(pid) / "exe").samefile(sys.executable)
    return False


def cpu_s(*pids: int) -> float:
    """With that of the children which they have reaped, so that short-lived ones are not missed."""
    ticks = 0
    for pid in pids:
        with suppress(FileNotFoundError, ProcessLookupError):
            ticks += sum(map(int, _stat(pid)[1][11:15]))
    return ticks / _TICKS_PER_S


def _stat(pid: int) -> tuple[str, list[str]]:
    """The program's name, and the fields that follow it."""
    head, _, rest = (_PROC / str(pid) / "stat").read_text(errors="replace").rpartition(")")
    return head.partition("(")[2], rest.split()
