"""Where tasks' cgroups lie: in a group for their namespace, within one for all the node's tasks.

    berth-INSTALLATION-tasks        the sum of their memory; together they weigh as much as one of Berth's daemons
      ns-NAMESPACE                  its share of the CPU and of the host's threads, however many tasks it has
        berth-INSTALLATION-RUNTIME-...

Under v1 that goes for the hierarchies that limit. In the others a task is directly below the agent's cgroup, as it is
in all of them if release 0.1.0 started it. A group exists only while it holds a task.
"""

from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path

from berth.agent.linux.cgroups import CPUACCT, LIMITING, Cgroup, CgroupV2

MIN_WEIGHT_MILLIS = 1000
"""A namespace weighs what its tasks reserve of the CPU, or else this."""
NAMESPACE_THREADS, NODE_THREADS = 0.75, 0.875
"""Of those that the host can have."""

_NAMESPACE = "ns-"


@cache
def host_threads() -> int:
    return min(int(Path("/proc/sys/kernel", name).read_text()) for name in ("pid_max", "threads-max"))


class CgroupTree:
    def __init__(self, parent: Cgroup, installation: str, offered_bytes: int | None = None) -> None:
        self.parent, self.offered_bytes, self._name = parent, offered_bytes, f"berth-{installation}-tasks"
        limiting = {parent.paths[name] for name in (*LIMITING, CPUACCT) if name in parent.paths}
        nested = {name: path for name, path in parent.paths.items() if path in limiting}
        self.all_tasks = type(parent)(nested).child(self._name)
        self._members: dict[str, set[str]] = {}
        """By namespace, the names that this agent has placed. Their cgroups may be yet to be made."""
        self._reserved_millis: Counter[str] = Counter()
        self._memory_bytes: int | None = None

    @property
    def namespaces(self) -> set[str]:
        return self.all_tasks.children(_NAMESPACE)

    def group_of(self, namespace: str) -> Cgroup:
        return self.all_tasks.child(_NAMESPACE + namespace)

    def place(self, name: str, namespace: str) -> Cgroup:
        """For the caller to create, and to `release` once it is gone."""
        if namespace not in self._members and self.all_tasks.paths:
            try:
                self._create_groups(namespace)
            except OSError:
                self._remove_if_empty(namespace)
                raise
        self._members.setdefault(namespace, set()).add(name)
        return self._in(namespace, name)

    def locate(self, name: str) -> Cgroup:
        """That of a task which has lost its record."""
        found = (self._in(each, name) for each in self.namespaces if self.group_of(each).child(name).exists())
        return next(found, self.parent.child(name))

    def names(self, prefix: str) -> set[str]:
        """What follows the prefix, in the name of each task's cgroup that has it."""
        return self.parent.children(prefix).union(*(self.group_of(each).children(prefix) for each in self.namespaces))

    def release(self, name: str, cgroup: Cgroup) -> None:
        """It is where its record says, which may be below an earlier agent's cgroup."""
        for namespace in [each for each, names in self._members.items() if name in names]:
            self._members[namespace].remove(name)
            if not self._members[namespace]:
                del self._members[namespace]
                self._remove_if_empty(namespace)
            return
        for group in (folder.parent for folder in cgroup.folders if folder.parent.parent.name == self._name):
            if group.name.removeprefix(_NAMESPACE) not in self._members:
                _remove_empty(group, group.parent)

    def prune(self) -> None:
        """An agent may have died between making a group and making a task's cgroup in it, or while one was idle."""
        for namespace in self.namespaces:
            self.set_idle(namespace, False)
            self._remove_if_empty(namespace)
        _remove_empty(*self.all_tasks.folders)

    def limit_memory(self, memory_bytes: int) -> None:
        if memory_bytes != self._memory_bytes:
            self._memory_bytes = memory_bytes
            with suppress(OSError):  # Under v1, they hold more than that. The limit before it stays.
                self.all_tasks.limit_sum(memory_bytes)

    def reserve_cpu(self, namespace: str, millis: int) -> None:
        """A negative amount gives it back."""
        if millis:
            self._reserved_millis[namespace] += millis
            self._weigh(namespace)
            if not self._reserved_millis[namespace]:
                del self._reserved_millis[namespace]

    def weight_of(self, namespace: str) -> int:
        return max(MIN_WEIGHT_MILLIS, self._reserved_millis[namespace])

    def set_idle(self, namespace: str, idle: bool) -> None:
        with suppress(OSError):  # It is no reason for another's start to fail.
            self.group_of(namespace).set_idle(idle)
        self._weigh(namespace)

    def _weigh(self, namespace: str) -> None:
        with suppress(OSError):  # The kernel refuses a weight for an idle cgroup.
            self.group_of(namespace).weigh(self.weight_of(namespace))

    def _in(self, namespace: str, name: str) -> Cgroup:
        return type(self.parent)(self.parent.paths | self.group_of(namespace).paths).child(name)

    def _create_groups(self, namespace: str) -> None:
        if not self._members:
            _create(self.all_tasks, NODE_THREADS)
            with suppress(OSError):
                self.all_tasks.limit_sum(self._memory_bytes)
        _create(self.group_of(namespace), NAMESPACE_THREADS)
        self._weigh(namespace)

    def _remove_if_empty(self, namespace: str) -> None:
        _remove_empty(*self.group_of(namespace).folders, *(() if self._members else self.all_tasks.folders))


def _create(group: Cgroup, share_of_threads: float) -> None:
    group.create(exist_ok=True)
    group.limit_threads(int(host_threads() * share_of_threads))
    if isinstance(group, CgroupV2):
        group.enable_controllers()


def _remove_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # The kernel refuses if anything is inside.
            folder.rmdir()
