"""What a host has to offer: its CPUs and memory, as far as the agent's cgroup may use them, and its GPUs.

GPUs are found by their names in /dev and /proc. No device is opened, and no vendor's library is loaded.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path, PurePath

from berth.agent.linux.cgroups import Limits
from berth.model.errors import Invalid
from berth.model.quantities import CPU, DEFAULT_TASKS, MEMORY, NVIDIA_GPU, TASKS, Amounts, is_gpu

MAX_GPUS = 1024

_ROOT = Path("/")
_GPU_NAME = re.compile(r"[0-9]{1,4}|(GPU|MIG)-\S+")


def host_capacity(root: Path = _ROOT) -> Amounts:
    cpu = min([len(os.sched_getaffinity(0)) * 1000, *_cpu_limits(root)])
    memory = min([physical_memory_bytes(), *_memory_limits(root)])
    capacity = {CPU: cpu, MEMORY: memory >> 20 << 20, TASKS: DEFAULT_TASKS}
    if (count := _count_gpus(root)) and (gpus := _visible_gpus(count)):
        capacity[NVIDIA_GPU] = len(gpus)
    return capacity


def physical_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def own_limits(root: Path = _ROOT) -> Limits:
    """The tightest of those on the agent's cgroup and above it."""
    return Limits(memory_bytes=min(_memory_limits(root), default=None), cpu_millis=min(_cpu_limits(root), default=None))


def find_gpus(capacity: Amounts, root: Path = _ROOT) -> tuple[str, ...]:
    """What `CUDA_VISIBLE_DEVICES` calls each GPU that a node offers. If none is found, the user's word is taken."""
    offered = {resource: count for resource, count in capacity.items() if is_gpu(resource)}
    wanted, names = sum(offered.values()), _visible_gpus(_count_gpus(root) or MAX_GPUS)
    if wanted > len(names):
        offer = ", ".join(f"{resource}={count}" for resource, count in sorted(offered.items()))
        raise Invalid(
            f"This node offers {wanted} GPUs ({offer}), and the agent can use at most {len(names)}. "
            "Offer fewer with --capacity, or name more in the agent's CUDA_VISIBLE_DEVICES."
        )
    return names[:wanted]


def _count_gpus(root: Path) -> int:
    # A container sees all the host's GPUs in /proc, but only its own in /dev. A host has none there until first use.
    devices = [path for path in root.glob("dev/nvidia*") if re.fullmatch(r"nvidia[0-9]+", path.name)]
    return len(devices or list(root.glob("proc/driver/nvidia/gpus/*")))


def _visible_gpus(count: int) -> tuple[str, ...]:
    """CUDA numbers the devices that it can open from 0, and reads its variable up to the first name that is wrong."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return tuple(map(str, range(count)))

    def exists(name: str) -> bool:
        return bool(_GPU_NAME.fullmatch(name)) and not (name.isdigit() and int(name) >= count)

    return tuple(dict.fromkeys(takewhile(exists, map(str.strip, chosen.split(",")))))


def _cpu_limits(root: Path) -> Iterator[int]:
    for folder in _cgroups(root, "cpu"):
        match _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us"):
            case [quota_us, period_us]:
                yield max(1, quota_us * 1000 // period_us)


def _memory_limits(root: Path) -> Iterator[int]:
    for folder in _cgroups(root, "memory"):
        yield from _numbers(folder / "memory.max", folder / "memory.limit_in_bytes")


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The agent's cgroup and those above it, v1 or v2. In a container, only the topmost of these may exist."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = PurePath(place.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))


def _numbers(*paths: Path) -> list[int]:
    """Leaves out "max" and "-1", which stand for no limit."""
    return [int(word) for path in paths for word in _read(path).split() if word.isdigit()]


def _read(path: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(path.read_bytes())
    return ""
