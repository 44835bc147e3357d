"""Cgroups, v1 and v2 behind one interface, made below the one that `delegation` chooses.

A cgroup is plain data: its paths. Runtimes record it before they create it, since the next agent may start
elsewhere in the tree.
"""

import errno
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Self, cast

from msgspec import Struct

from berth.agent.linux.disk import names_in
from berth.agent.linux.groups import kill_all, poll_until
from berth.model.timeouts import stretched

AGENT_LEAF = "berth-agent"
LIMITING = ("cpu", "memory", "pids")
CPUSET = "cpuset"
CPUACCT = "cpuacct"
"""Under v1, it counts what `cpu` shares out."""
BACKGROUND_SHARES, BACKGROUND_WEIGHT = 102, 10
"""A tenth of the default in v1 and in v2. At the least that they allow, a busy node all but starves such work."""

_PERIOD_US = 100_000
_MIN_QUOTA_US = 1000
_MAX_QUOTA_US = 2**40
_CHARGE_BYTES = 2 << 20
"""The most that the kernel charges at once, as for a huge page."""
_REMOVAL_TIMEOUT_S = stretched(5)


class Limits(Struct, frozen=True, kw_only=True):
    memory_bytes: int | None = None
    cpu_millis: int | None = None
    threads: int | None = None
    """Of all its processes together."""
    background: bool = False
    """Gives way to its neighbours when CPU time is short."""
    idle: bool = False
    """Since Linux 5.15: runs only on a CPU that nothing else wants, and leaves it at once. A busy node starves it."""

    @property
    def controllers(self) -> list[str]:
        """Those that it takes to enforce them."""
        asked = {"cpu": self.cpu_millis, "memory": self.memory_bytes, "pids": self.threads}
        return [name for name, needed in asked.items() if needed]

    @property
    def cpu_share(self) -> float | None:
        """In CPUs, and no more than the host has."""
        return min(self.quota_us / _PERIOD_US, os.cpu_count() or 1) if self.quota_us else None

    @property
    def quota_us(self) -> int | None:
        if not self.cpu_millis:
            return None
        return min(max(self.cpu_millis * _PERIOD_US // 1000, _MIN_QUOTA_US), _MAX_QUOTA_US)


class _Cgroup(Struct, frozen=True):
    paths: dict[str, str]
    """The folder of each controller. There is always a `freezer`, and under v2 all are the same."""

    @property
    def folders(self) -> list[Path]:
        return list(map(_folder, dict.fromkeys(self.paths.values())))

    def child(self, name: str) -> Self:
        return type(self)({controller: f"{path}/{name}" for controller, path in self.paths.items()})

    def only(self, controllers: Iterable[str]) -> Self:
        """With the freezer, the cpuset and these. Under v1 each is another folder to make, join and remove."""
        kept = {"freezer", CPUSET, *controllers}
        return type(self)({controller: path for controller, path in self.paths.items() if controller in kept})

    def without(self, controller: str) -> Self:
        return type(self)({name: path for name, path in self.paths.items() if name != controller})

    def part(self, name: str) -> Self:
        """A child with CPUs and a quota of its own. Its memory and its count of threads stay this one's."""
        return self.child(name).without("memory").without("pids")

    def children(self, prefix: str) -> set[str]:
        """What follows the prefix, in the name of each child that has it."""
        names = (name for folder in self.folders for name in names_in(folder))
        return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}

    def exists(self) -> bool:
        return any(folder.exists() for folder in self.folders)

    def create(self, *, exist_ok: bool = False) -> None:
        for folder in self.folders:
            folder.mkdir(exist_ok=exist_ok)

    def limit_threads(self, threads: int) -> None:
        self._set("pids", "pids.max", threads)

    def confinement(self) -> tuple[str, str]:
        """Its CPUs and its NUMA nodes, as they were written."""
        return self._get(CPUSET, "cpuset.cpus").strip(), self._get(CPUSET, "cpuset.mems").strip()

    def granted(self) -> str:
        """The CPUs that it really has. Under v2 any may be written, and what its parent lacks is silently left out."""
        return self._get(CPUSET, "cpuset.cpus.effective").strip() or self.confinement()[0]

    def pids(self) -> set[int]:
        """Those of cgroups below count too: a task may be a container engine, or another Berth."""
        return {int(pid) for folder in self._tree() for pid in _read(f"{folder}/cgroup.procs").split()}

    def set_idle(self, idle: bool) -> None:
        """See `Limits.idle`. Afterwards it has the default weight."""
        self._set("cpu", "cpu.idle", int(idle))

    def ran_out_of_threads(self) -> bool:
        return bool(re.search(r"^max [1-9]", self._get("pids", "pids.events"), re.MULTILINE))

    def shared_memory_bytes(self) -> int | None:
        """What its processes keep in tmpfs and memfds, if the host counts that."""
        found = re.search(r"^shmem ([0-9]+)", self._get("memory", "memory.stat"), re.MULTILINE)
        return int(found[1]) if found else None

    def file_cache_bytes(self) -> int:
        """The pages of files that the host holds for it, and can drop."""
        found = re.search(r"^(?:cache|file) ([0-9]+)", self._get("memory", "memory.stat"), re.MULTILINE)
        return max(0, int(found[1]) - (self.shared_memory_bytes() or 0)) if found else 0

    def held_bytes(self) -> int:
        """What it and those below it have that the host cannot drop."""
        fields = r"^(?:total_rss|total_shmem) " if isinstance(self, CgroupV1) else r"^(?:anon|shmem) "
        return sum(map(int, re.findall(fields + "([0-9]+)", self._get("memory", "memory.stat"), re.MULTILINE)))

    def _tree(self) -> list[Path]:
        """Its folders and all below them, the deepest first."""
        return [below for folder in self.folders for below in _deepest_first(folder)]

    async def destroy(self) -> None:
        with suppress(OSError):
            # The usual case, and much quicker than to look first: the kernel refuses if anything is inside.
            if _try_removal(self.folders):  # The freezer is first, so the rest stay unless that one is empty.
                return
        self._set("freezer", "cgroup.kill", 1)  # Only under v2, since Linux 5.14.
        await kill_all(cast(Cgroup, self))
        # A process that has exited holds its cgroup until it has left the CPU for the last time.
        if not await poll_until(lambda: _try_removal(self._tree()), _REMOVAL_TIMEOUT_S):
            raise OSError(errno.EBUSY, "the cgroup is still in use", self.paths["freezer"])

    def _weigh(self, limits: Limits, name: str, weight: int) -> None:
        self.set_idle(limits.idle)
        if not limits.idle:  # The kernel refuses a weight for an idle cgroup.
            self._set("cpu", name, weight)

    def _get(self, controller: str, name: str) -> str:
        return _read(f"{self.paths[controller]}/{name}") if controller in self.paths else ""

    def _set(self, controller: str, name: str, value: object) -> None:
        """Does nothing if the host lacks the controller or the file, or if the cgroup is gone."""
        if controller in self.paths:
            with suppress(FileNotFoundError):
                _write(f"{self.paths[controller]}/{name}", value)


class CgroupV1(_Cgroup, frozen=True, tag="v1"):
    @property
    def join_files(self) -> list[Path]:
        """The files to which a process of one thread writes 0, to join."""
        # Unlike `cgroup.procs`, this spares the writer a machine-wide lock that takes milliseconds to get.
        return [folder / "tasks" for folder in self.folders]

    def join_files_for(self, part: str) -> list[Path]:
        return CgroupV1(self.paths | self.part(part).paths).join_files

    def create(self, *, exist_ok: bool = False) -> None:
        super().create(exist_ok=exist_ok)
        for name in ("cpuset.cpus", "cpuset.mems") if CPUSET in self.paths else ():
            # A new cpuset is empty, and lets nothing in.
            self._set(CPUSET, name, _read(f"{self.paths[CPUSET]}/../{name}"))

    def allow_parts(self) -> None:
        """Every child has its parent's controllers."""

    def confine(self, cpus: str, mems: str) -> None:
        """A cpuset must hold all that its children do, so the tree is widened from the top and narrowed from below."""
        tree = _deepest_first(Path(self.paths[CPUSET]))
        for name, wanted in (("cpuset.cpus", cpus), ("cpuset.mems", mems)):
            if tree[1:]:
                both = ",".join(filter(None, (wanted, _read(tree[-1] / name).strip())))
                for folder in reversed(tree):
                    _write(f"{folder}/{name}", both)
            for folder in tree:
                _write(f"{folder}/{name}", wanted)

    def gather(self) -> set[int]:
        """Move back into the cpuset the processes that have been moved out of it, and return their pids."""
        frozen, confined = self.without(CPUSET).only(()), CgroupV1({"freezer": self.paths[CPUSET]})
        # The second look rules out one that has merely exited.
        strays = (frozen.pids() - confined.pids()) & frozen.pids()
        for pid in strays:
            with suppress(ProcessLookupError):
                self._set(CPUSET, "cgroup.procs", pid)
        return strays

    def limit(self, limits: Limits) -> None:
        if limits.memory_bytes:
            self._set("memory", "memory.limit_in_bytes", limits.memory_bytes)
            self._set("memory", "memory.memsw.limit_in_bytes", limits.memory_bytes)
        if limits.threads:
            self.limit_threads(limits.threads)
        self._weigh(limits, "cpu.shares", BACKGROUND_SHARES if limits.background else 1024)
        try:
            self._set("cpu", "cpu.cfs_quota_us", limits.quota_us or -1)
        except OSError as error:
            if error.errno != errno.EINVAL:  # It asks for more than the agent has, whose limit then holds.
                raise

    def limit_sum(self, memory_bytes: int | None) -> None:
        """Of the memory of those below it, which keep their own rules for swap."""
        if self._get("memory", "memory.use_hierarchy").strip() == "0":  # Before Linux 5.11.
            self._set("memory", "memory.use_hierarchy", 1)
        self._set("memory", "memory.limit_in_bytes", memory_bytes or -1)

    def weigh(self, cpu_millis: int) -> None:
        """Against its neighbours, as a multiple of the default's one CPU."""
        self._set("cpu", "cpu.shares", min(cpu_millis * 1024 // 1000, 2**18))

    def cpu_seconds(self) -> float:
        return int(self._get(CPUACCT, "cpuacct.usage") or 0) / 1e9

    def reached_memory_limit(self) -> bool:
        """Its own, as opposed to one above it."""
        peak, limit = (self._get("memory", f"memory.{name}_in_bytes") for name in ("max_usage", "limit"))
        return bool(peak and limit) and int(peak) + _CHARGE_BYTES >= int(limit)

    def raise_memory_limit(self, memory_bytes: int) -> None:
        for name in ("memory.memsw.limit_in_bytes", "memory.limit_in_bytes"):  # The first may never be the lower.
            self._set("memory", name, memory_bytes)

    def freeze(self) -> None:
        self._set("freezer", "freezer.state", "FROZEN")

    def is_frozen(self) -> bool:
        return self._get("freezer", "freezer.state").strip() == "FROZEN"

    def thaw(self) -> None:
        self._set("freezer", "freezer.state", "THAWED")

    def ran_out_of_memory(self) -> bool:
        return _counts_kills(self._get("memory", "memory.oom_control"))


class CgroupV2(_Cgroup, frozen=True, tag="v2"):
    @property
    def join_files(self) -> list[Path]:
        return [folder / "cgroup.procs" for folder in self.folders]

    def join_files_for(self, part: str) -> list[Path]:
        return self.part(part).join_files

    def allow_parts(self) -> None:
        """Afterwards it can hold no process itself."""
        if wanted := [f"+{name}" for name in ("cpu", CPUSET) if name in self.paths]:
            self._set("freezer", "cgroup.subtree_control", " ".join(wanted))

    def enable_controllers(self) -> None:
        """Give its children all that it has. It must hold no process, unless it is the root."""
        if wanted := [f"+{name}" for name in (*LIMITING, CPUSET) if name in self.paths]:
            _write(f"{self.paths['freezer']}/cgroup.subtree_control", " ".join(wanted))

    def confine(self, cpus: str, mems: str) -> None:
        self._set(CPUSET, "cpuset.cpus", cpus)
        self._set(CPUSET, "cpuset.mems", mems)

    def gather(self) -> set[int]:
        """With one tree, a process cannot leave its cpuset and stay a member."""
        return set()

    def limit(self, limits: Limits) -> None:
        if limits.memory_bytes:
            self._set("memory", "memory.max", limits.memory_bytes)
            self._set("memory", "memory.swap.max", 0)
        if limits.threads:
            self.limit_threads(limits.threads)
        self._weigh(limits, "cpu.weight", BACKGROUND_WEIGHT if limits.background else 100)
        self._set("cpu", "cpu.max", f"{limits.quota_us or 'max'} {_PERIOD_US}")

    def limit_sum(self, memory_bytes: int | None) -> None:
        self._set("memory", "memory.max", memory_bytes or "max")

    def weigh(self, cpu_millis: int) -> None:
        self._set("cpu", "cpu.weight", min(cpu_millis // 10, 10_000))

    def cpu_seconds(self) -> float:
        found = re.search(r"^usage_usec ([0-9]+)", self._get("cpu", "cpu.stat"), re.MULTILINE)
        return int(found[1]) / 1e6 if found else 0

    def reached_memory_limit(self) -> bool:
        return bool(re.search(r"^oom [1-9]", self._get("memory", "memory.events"), re.MULTILINE))

    def raise_memory_limit(self, memory_bytes: int) -> None:
        self._set("memory", "memory.max", memory_bytes)

    def freeze(self) -> None:
        self._set("freezer", "cgroup.freeze", 1)

    def is_frozen(self) -> bool:
        return "frozen 1" in self._get("freezer", "cgroup.events")

    def thaw(self) -> None:
        self._set("freezer", "cgroup.freeze", 0)

    def ran_out_of_memory(self) -> bool:
        return _counts_kills(self._get("memory", "memory.events"))


Cgroup = CgroupV1 | CgroupV2


def own_cgroup(proc: Path = Path("/proc/self")) -> Cgroup | None:
    """The cgroup below which this process may make others, if there is one. Changes nothing."""
    folders = {name: path for name, path in _own_folders(proc).items() if os.access(path, os.W_OK)}
    if CPUSET in folders and not (folders[CPUSET] / "cpuset.cpus").exists():
        del folders[CPUSET]  # Mounted with `noprefix`, so that its files have other names.
    if "freezer" in folders:
        return CgroupV1(
            {name: str(folders[name]) for name in ("freezer", *LIMITING, CPUACCT, CPUSET) if name in folders}
        )
    if not (folder := folders.get("")):
        return None
    if folder.name == AGENT_LEAF:
        folder = folder.parent
    if not os.access(folder / "cgroup.procs", os.W_OK):
        return None
    # Only the root, which has no `cgroup.type`, may both hold processes and give controllers to children.
    crowded = set(_read(folder / "cgroup.procs").split()) - {str(os.getpid())}
    if crowded and (folder / "cgroup.type").exists():
        return CgroupV2({"freezer": str(folder)})
    return offered_by(folder)


def offered_by(folder: Path) -> CgroupV2:
    """With the controllers that its parent has given it."""
    offered = _read(folder / "cgroup.controllers").split()
    return CgroupV2(dict.fromkeys(["freezer", *(name for name in (*LIMITING, CPUSET) if name in offered)], str(folder)))


def in_every_hierarchy(own: Cgroup, proc: Path = Path("/proc/self")) -> Cgroup:
    """`own`, and this process's cgroups in the v1 hierarchies that Berth has no use for, but other programs do."""
    if not isinstance(own, CgroupV1):
        return own
    return CgroupV1(own.paths | {name: str(path) for name, path in _own_folders(proc).items() if name not in own.paths})


def prepare(own: Cgroup) -> Cgroup:
    """Let the children of `own` have limits. Under v2 the agent, and no other process, moves to a leaf."""
    folder = own.folders[0]
    if isinstance(own, CgroupV1) or own.paths.keys() == {"freezer"}:
        return own
    try:
        if (folder / "cgroup.type").exists():
            (folder / AGENT_LEAF).mkdir(exist_ok=True)
            (folder / AGENT_LEAF / "cgroup.procs").write_text(str(os.getpid()))
        own.enable_controllers()
    except OSError:
        return CgroupV2({"freezer": str(folder)})
    return own


def _own_folders(proc: Path) -> dict[str, Path]:
    """This process's folder for each v1 controller, and under "" for v2."""
    places: dict[str, Path] = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        places |= dict.fromkeys(controllers.split(","), Path(place))
    folders = {}
    for line in _read(proc / "mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split()
        root, point = (Path(_unescape(field)) for field in mount.split()[3:5])
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if controller in places and places[controller].is_relative_to(root):
                folders[controller] = point / places[controller].relative_to(root)
    return folders


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


@lru_cache(maxsize=256)
def _folder(path: str) -> Path:
    return Path(path)


def _deepest_first(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            children = [Path(entry) for entry in entries if entry.is_dir()]
    except FileNotFoundError:
        return []
    return [*(below for child in children for below in _deepest_first(child)), folder]


def _try_removal(folders: list[Path]) -> bool:
    for folder in folders:
        try:
            folder.rmdir()
        except OSError as error:
            if error.errno == errno.EBUSY:
                return False
            if error.errno != errno.ENOENT:
                raise
    return True


def _counts_kills(events: str) -> bool:
    return bool(re.search(r"^oom_kill [1-9]", events, re.MULTILINE))


def _read(path: str | Path) -> str:
    """Without pathlib and buffering, which cost a start more than the kernel does."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return ""
    try:
        return os.fsdecode(b"".join(iter(partial(os.read, descriptor, 1 << 16), b"")))
    finally:
        os.close(descriptor)


def _write(path: str, value: object) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
