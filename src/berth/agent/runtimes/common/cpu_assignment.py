"""Keeps every process of the node on its CPUs: each task's on its assignment, and the agent's on the default pool.

A runtime assigns CPUs to processes before they run anything of the user's. An assignment is a cpuset where the agent
may make one, and otherwise only the affinity of its threads. Affinity is set in either case: a child inherits the
agent's, and newer kernels keep it within whatever cpuset the child joins.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Set
from itertools import chain
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.linux.cgroups import CPUSET, Cgroup
from berth.agent.linux.processes import masks_of, own_numa_nodes, set_mask
from berth.model.attempts import Launch
from berth.model.cpus import VARIABLES, CpuLayout, Cpus, Pin, show_cpus
from berth.model.link.messages import NodeProblem

log = logging.getLogger(__name__)

UNPINNED = Pin()
"""On the default pool."""

_MAX_PASSES = 5
_PASS_CPU_S = 0.02
"""What one call of `correct_drift` may take from the event loop."""


class Assignment(Struct, eq=False):
    attempt: str | None
    """None for Berth's own processes, whose drift is corrected but not reported."""
    pin: Pin
    pids: Callable[[], Set[int]]
    cpuset: Cgroup | None
    cpus: frozenset[int] = frozenset()
    """As last applied."""
    moved: bool = False


class CpuAssigner:
    def __init__(self) -> None:
        self.allowed = frozenset(os.sched_getaffinity(0))
        self.has_cpusets = False
        self._numa_nodes = own_numa_nodes()
        self._layout: CpuLayout | None = CpuLayout()
        self._reserved: dict[str, Cpus] = {}
        self._shared = self._default = self.allowed
        self._own = Assignment(None, UNPINNED, lambda: {os.getpid()}, None, self.allowed)
        self._assignments: dict[str, list[Assignment]] = {}
        self._unchecked: list[str] = []
        self.problems: dict[Assignment, NodeProblem] = {}

    def cpus_of(self, pin: Pin) -> frozenset[int]:
        if pin.shared_millis:
            return self._shared.union(pin.exclusive)
        return frozenset(pin.exclusive) or self._default

    def variables(self, launch: Launch, part: int | None = None) -> dict[str, str]:
        if launch.pinning is None or (launch.evictable and launch.task.runtime_can.saves_memory):
            return {}
        pin = launch.pinning.whole if part is None else launch.pinning.parts[part]
        parts = {"exclusive": show_cpus(pin.exclusive), "shared": show_cpus(self._shared if pin.shared_millis else ())}
        values = (*parts.values(), "&".join(name for name, cpus in parts.items() if cpus))
        return {name: value for name, value in zip(VARIABLES, values, strict=True) if value}

    # Pools and reserved cores.

    def set_layout(self, layout: CpuLayout | None) -> None:
        """With None the layout is not known, and what is running stays where it is."""
        was_unknown, self._layout = self._layout is None, layout
        self._move_all()
        for owner in self._assignments if was_unknown else ():
            self.resync(owner)

    def reserve(self, attempt: str, cpus: Cpus) -> None:
        """The server gives no core twice. But a node that is cut off may restart a replica on one that it has lost."""
        for other, its in self._reserved.items():
            if other != attempt and (both := set(its) & set(cpus)):
                raise HostError(f"CPU {show_cpus(both)} is still held by another task.")
        self._reserved[attempt] = cpus
        self._move_all()

    def unreserve(self, attempt: str) -> None:
        if self._reserved.pop(attempt, None):
            self._move_all()

    def _move_all(self) -> None:
        if self._layout is None:
            return
        reserved = frozenset().union(*self._reserved.values())
        default = self.allowed & set(self._layout.default) or self.allowed
        shared = self.allowed & set(self._layout.shared) or self.allowed
        self._default = default - reserved or self.allowed - reserved or self.allowed
        self._shared = shared - reserved or self._default
        for assignment in chain([self._own], *self._assignments.values()):
            if assignment.cpus != self.cpus_of(assignment.pin):
                assignment.moved = True
                self._try_to_correct(assignment)

    # Assignments.

    def assign(
        self, owner: str, attempt: str | None, pin: Pin, pids: Callable[[], Set[int]], cgroup: Cgroup | None
    ) -> Assignment:
        """It lasts until its owner is released. This prepares the cpuset, and moves no thread."""
        cpuset = cgroup if cgroup and CPUSET in cgroup.paths else None
        assignment = Assignment(attempt, pin, pids, cpuset, self.cpus_of(pin))
        self._assignments.setdefault(owner, []).append(assignment)
        try:
            if self._layout is not None:
                self._confine(assignment)
        except OSError:
            # The host may have lost CPUs since the agent started. That must not stop a node that has no pools.
            if self._is_binding(assignment):
                raise
        return assignment

    def release(self, owner: str) -> None:
        for assignment in self._assignments.pop(owner, ()):
            self.problems.pop(assignment, None)
            assignment.pids, assignment.cpuset = set, None

    def _confine(self, assignment: Assignment) -> None:
        if assignment.cpuset and assignment.cpuset.confinement() != (wanted := self._confinement(assignment.pin)):
            assignment.cpuset.confine(*wanted)

    def enforce(self, assignment: Assignment) -> None:
        """Put processes that have yet to run the task on all of their CPUs, and verify what the kernel granted."""
        self._confine(assignment)
        assignment.cpus = self.cpus_of(assignment.pin)
        for thread in masks_of(assignment.pids()):
            set_mask(thread, assignment.cpus)
        self._verify(assignment, [show_cpus(mask) for mask in masks_of(assignment.pids()).values()] or ["none"])

    def launch_mask(self, assignment: Assignment) -> frozenset[int]:
        """The affinity for a tool that moves a process into its cpuset and starts it at once. `resync` must follow."""
        if self._is_binding(assignment):
            self._verify(assignment, [])
        return assignment.cpus | self._default if assignment.cpuset else assignment.cpus

    def _verify(self, assignment: Assignment, masks: list[str]) -> None:
        granted = [assignment.cpuset.granted()] if assignment.cpuset else []
        if wrong := {*masks, *granted} - {show_cpus(assignment.cpus)}:
            raise HostError(f"It was to run on CPU {show_cpus(assignment.cpus)}, but the kernel gave it {min(wrong)}.")

    def resync(self, owner: str, *, if_moved: bool = False) -> None:
        """Catch up with processes that have been adopted, or were starting while the layout changed."""
        for assignment in self._assignments.get(owner, ()) if self._confines else ():
            if assignment.moved or not if_moved:
                self._try_to_correct(assignment)

    def correct_drift(self, running: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
        """Check the next few owners, and yield the attempt and a message for each assignment that had drifted."""
        if not (self._confines or self.problems):
            return
        self._unchecked = self._unchecked or list(self._assignments)
        self._try_to_correct(self._own)
        deadline = time.thread_time() + _PASS_CPU_S
        while self._unchecked and time.thread_time() < deadline:
            assignments = self._assignments.get(self._unchecked.pop(), [])
            # One that is still starting has processes on their way in.
            if all(running(assignment.attempt) for assignment in assignments if assignment.attempt):
                for assignment in assignments:
                    if (found := self._try_to_correct(assignment)) and assignment.attempt:
                        yield assignment.attempt, f"{found}. It is back on CPU {show_cpus(assignment.cpus)}."

    @property
    def _confines(self) -> bool:
        return self._layout is not None and bool(self._layout.default or self._reserved)

    def _is_binding(self, assignment: Assignment) -> bool:
        return self._confines or assignment.pin != UNPINNED

    def _confinement(self, pin: Pin) -> tuple[str, str]:
        return show_cpus(self.cpus_of(pin)), show_cpus(self._numa_nodes & set(pin.numa) or self._numa_nodes)

    def _try_to_correct(self, assignment: Assignment) -> str | None:
        try:
            found = self._correct(assignment)
        except OSError as error:
            whose = f"attempt {assignment.attempt}" if assignment.attempt else "one of Berth's own processes"
            message = f"Could not keep {whose} on CPU {show_cpus(self.cpus_of(assignment.pin))}: {error.strerror}."
            if assignment not in self.problems:
                log.warning("%s", message)
            self.problems[assignment] = NodeProblem(assignment.attempt or "", message)
            return None
        self.problems.pop(assignment, None)
        return found

    def _correct(self, assignment: Assignment) -> str | None:
        """Returns what was wrong. A thread that has narrowed its own affinity keeps those CPUs that remain."""
        pin, cpuset, found = assignment.pin, assignment.cpuset, None
        before, wanted = assignment.cpus, self.cpus_of(pin)
        masks = _masks_in(assignment)  # First, since writing a cpuset may reset them.
        if cpuset and (actual := cpuset.confinement()) != self._confinement(pin) and any(actual):
            cpuset.confine(*self._confinement(pin))
            found = f"Its cpuset had been changed to CPU {actual[0]}, NUMA node {actual[1]}"
            masks = masks if before != wanted else {thread: set(wanted) for thread in masks}
        if cpuset and pin != UNPINNED and (strays := cpuset.gather()):
            found = f"Its process {min(strays)} had been moved out of its cpuset"
        floating_before, floating = before.difference(pin.exclusive), wanted.difference(pin.exclusive)
        for _ in range(_MAX_PASSES):  # A thread may start another before it is moved.
            for thread, mask in masks.items():
                kept = (mask & wanted).union(floating if mask >= floating_before else ()) or floating or wanted
                if kept != mask or found:
                    set_mask(thread, kept)
                if not mask <= before:
                    found = found or f"Its thread {thread} had been let run on CPU {show_cpus(mask)}"
            if not (found or before != wanted):
                break
            if not (masks := {thread: mask for thread, mask in _masks_in(assignment).items() if not mask <= wanted}):
                break
        assignment.cpus = wanted
        return found


def _masks_in(assignment: Assignment) -> dict[int, set[int]]:
    """By thread. A mask that looks wrong may be that of a process which is just moving in, or has just moved out."""
    found = {pid: masks_of([pid]) for pid in assignment.pids()}
    if suspects := [pid for pid, masks in found.items() if not all(mask <= assignment.cpus for mask in masks.values())]:
        # Linux lists a process in its new cpuset before it sets its mask. This read waits for any move to finish.
        Path("/proc/self/cgroup").read_bytes()
        found |= {pid: masks_of([pid]) for pid in suspects}
    staying = found.keys() & assignment.pids() if suspects else found
    return {thread: mask for pid in staying for thread, mask in found[pid].items()}
