"""A sandbox's cgroup: its limits, and the CPUs that it runs on.

A pinned sandbox's cgroup has two parts, so that runsc's commands stay off the task's cores. A sandbox that has no
attempt yet runs on the default pool, at a low weight, and for a moment after each start on the node only on a CPU
that is idle.
"""

import asyncio
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from berth.agent.linux.cgroups import Cgroup, Limits
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Assignment, CpuAssigner
from berth.agent.runtimes.common.reservations import CONTAINER_OVERHEAD_BYTES, OVERHEAD_BYTES, OVERSHOOT_BYTES
from berth.agent.runtimes.gvisor.sandbox.limit_monitor import thread_bound
from berth.model.attempts import Launch
from berth.model.spec.tasks import Task

GIVE_WAY_S = 0.3
"""Time for a wake and its first request. It is short, since a process that is starved may hold a kernel's lock."""

_SANDBOX, _COMMANDS = "0", "berth"


class Resources:
    def __init__(self, number: str, cgroup: Cgroup, assigner: CpuAssigner, *, pinned: bool) -> None:
        self._number, self._cgroup, self._assigner, self._pinned = number, cgroup, assigner, pinned
        self.sandbox_join = cgroup.join_files_for(_SANDBOX) if pinned else cgroup.join_files
        self.commands_join = cgroup.join_files_for(_COMMANDS) if pinned else self.sandbox_join
        self._limits = self._cpu_in_force = Limits()
        self._may_overshoot = False
        self._giving_way: asyncio.TimerHandle | None = None
        self._assignment: Assignment | None = None

    def size_for(self, task: Task, pod_containers: int) -> None:
        limits = tasks.limits_of(task)
        overhead_bytes = OVERHEAD_BYTES + pod_containers * CONTAINER_OVERHEAD_BYTES
        memory_bytes = limits.memory_bytes + overhead_bytes if limits.memory_bytes else None
        self._limits = replace(limits, memory_bytes=memory_bytes, threads=thread_bound(task.limits))

    @property
    def usage_file(self) -> Path | None:
        return Path(folder, "memory.stat") if (folder := self._cgroup.paths.get("memory")) else None

    def allow_overshoot(self) -> None:
        if self._limits.memory_bytes and not self._may_overshoot:
            self._cgroup.raise_memory_limit(self._limits.memory_bytes + OVERSHOOT_BYTES)
        self._may_overshoot = True

    def create(self, *, background: bool) -> None:
        self._cgroup.create()
        self._cgroup.limit(replace(self._limits, cpu_millis=None, background=background))
        self._cpu_in_force = Limits(background=background)
        if self._pinned:
            self._cgroup.allow_parts()
            for part in (_SANDBOX, _COMMANDS):
                self._cgroup.part(part).create()

    def assign_to(self, launch: Launch | None) -> None:
        attempt, pin = (launch.attempt, launch.pinning and launch.pinning.whole) if launch else (None, None)
        if self._assignment and not self._pinned:
            self._assignment.attempt = attempt
            return
        self._assigner.release(self._number)
        own = self._cgroup
        if self._pinned:
            commands, own = own.part(_COMMANDS), own.part(_SANDBOX)
            self._assigner.assign(self._number, None, UNPINNED, commands.pids, commands)
        self._assignment = self._assigner.assign(self._number, attempt, pin or UNPINNED, own.pids, own)
        if pin:
            self._limits = replace(self._limits, cpu_millis=pin.quota_millis)

    def move_to_cpus(self) -> None:
        """Once the sandbox is created, and before it is started."""
        if self._assignment and self._pinned:
            self._assigner.enforce(self._assignment)
        else:
            self._assigner.resync(self._number)

    def throttle(self, on: bool) -> None:
        """The CPU limit is for the task. It would only drag out what runsc does to save and restore it."""
        background = not (self._assignment and self._assignment.attempt)
        self._cpu_in_force = Limits(cpu_millis=self._limits.cpu_millis, background=background) if on else Limits()
        self._stop_giving_way()

    def give_way(self) -> None:
        """If it is nobody's yet. At a low weight it would still keep a CPU for a whole slice while a wake waits."""
        if self._cpu_in_force.background and not self._giving_way:
            self._giving_way = asyncio.get_running_loop().call_later(GIVE_WAY_S, self._gave_way)
            with suppress(OSError):  # It is no reason for another's start to fail.
                self._cgroup.limit(replace(self._cpu_in_force, idle=True))

    def _gave_way(self) -> None:
        with suppress(OSError):
            self._stop_giving_way()

    def _stop_giving_way(self) -> None:
        if self._giving_way:
            self._giving_way.cancel()
        self._giving_way = None
        self._cgroup.limit(self._cpu_in_force)
