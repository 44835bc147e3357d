"""The host's cores: from sysfs, or from a description in the form that `lscpu -p` prints."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Set
from contextlib import suppress
from functools import cache
from pathlib import Path

from berth.model.cpus import Core, read_cpus, show_cpus
from berth.model.errors import Invalid

MAX_DESCRIPTION_BYTES = 1 << 20

_SYSFS = Path("/sys/devices/system/cpu")

_Thread = tuple[int, Hashable, int, int]
"""Its number, what it has in common with its siblings, its NUMA node and its last-level cache."""


def host_cores(allowed: Set[int], sysfs: Path = _SYSFS) -> tuple[Core, ...]:
    """What the kernel does not tell, as in some virtual machines, counts as one thread a core, and one NUMA node."""

    def thread(cpu: int) -> _Thread:
        folder = sysfs / f"cpu{cpu}"
        numa = min((int(each.name[4:]) for each in folder.glob("node[0-9]*")), default=0)
        last_level = max(folder.glob("cache/index[0-9]*"), key=lambda each: _listed(each / "level"), default=folder)
        siblings, sharers = _listed(folder / "topology/thread_siblings_list"), _listed(last_level / "shared_cpu_list")
        return cpu, siblings or cpu, numa, min(sharers, default=0)

    return _cores(map(thread, sorted(allowed)))


def isolated_cpus() -> set[int]:
    """Those of `isolcpus`, which no process has in its affinity unless it was given them."""
    return set(_listed(_SYSFS / "isolated"))


@cache
def cpu_features() -> str:
    """The kernel's line that lists them."""
    with Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")


def described_cores(path: Path, allowed: Set[int]) -> tuple[Core, ...]:
    try:
        with path.open("rb") as file:
            cores = read_lscpu(file.read(MAX_DESCRIPTION_BYTES).decode("utf-8-sig", errors="replace"))
    except (OSError, Invalid) as error:
        raise Invalid(f"{path}: {getattr(error, 'strerror', error)}") from None
    if lacking := {cpu for core in cores for cpu in core.threads} - allowed:
        raise Invalid(f"{path} describes CPU {show_cpus(lacking)}, and the agent may use only {show_cpus(allowed)}.")
    return cores


def read_lscpu(text: str) -> tuple[Core, ...]:
    names: list[str] = []
    threads: dict[int, _Thread] = {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        fields = re.split(r"\s*[,:]\s*", line.lstrip("# ").lower())
        if line.startswith("#"):
            names = fields if "cpu" in fields else names
        elif line:
            columns = zip(names, fields, strict=False)
            row = {name: int(value) for name, value in columns if re.fullmatch(r"[0-9]{1,9}", value)}
            if "cpu" not in row or row["cpu"] in threads:
                hint = 'Give what `lscpu -p` prints, with its "# CPU,Core" line.'
                raise Invalid(f"line {number} names no new CPU. {hint}")
            cpu, last_level = row["cpu"], row.get("l3", row.get("l2", 0))
            threads[cpu] = cpu, (row.get("socket"), row.get("core", cpu)), row.get("node", 0), last_level
    if not threads:
        raise Invalid("it describes no CPU. Give what `lscpu -p` prints.")
    return _cores(threads.values())


def _cores(threads: Iterable[_Thread]) -> tuple[Core, ...]:
    by_core = defaultdict(list)
    for thread in threads:
        by_core[thread[1]].append(thread)
    return tuple(sorted(Core(tuple(sorted(each[0] for each in its)), *its[0][2:]) for its in by_core.values()))


def _listed(path: Path) -> tuple[int, ...]:
    with suppress(OSError, Invalid):
        return read_cpus(path.read_text())
    return ()
