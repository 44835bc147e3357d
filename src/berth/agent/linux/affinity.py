"""The CPUs on which threads may run, whatever has set them."""

import os
from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from berth.agent.linux.disk import names_in
from berth.agent.linux.processes import own_status
from berth.model.cpus import read_cpus


def masks_of(pids: Iterable[int]) -> dict[int, set[int]]:
    """By thread."""
    masks = {}
    for pid in pids:
        with suppress(ProcessLookupError):
            for thread in map(int, names_in(Path(f"/proc/{pid}/task"))):
                with suppress(ProcessLookupError):
                    masks[thread] = os.sched_getaffinity(thread)
    return masks


def set_mask(thread: int, cpus: Set[int]) -> None:
    with suppress(ProcessLookupError):
        os.sched_setaffinity(thread, cpus)


def own_numa_nodes() -> set[int]:
    """Those whose memory this process may use. A NUMA node may have CPUs and none."""
    return set(read_cpus(own_status().get("Mems_allowed_list", "0")))
