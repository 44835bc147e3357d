"""Keeps every process of the node on its CPUs: each task's in its pen, and the agent's own on the default pool.

A runtime puts a *pen* around processes before they run anything of the user's. A pen is a cpuset where the agent may
make one, and otherwise only the affinity of its threads. Affinity is set in either case: a child inherits the
agent's, and newer kernels keep it within whatever cpuset the child joins.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass

from berth.agent.linux.affinity import masks_of, own_numa_nodes, set_mask
from berth.agent.linux.cgroups import CPUSET, Cgroup
from berth.agent.runtimes.base import HostError
from berth.model.attempts import Launch
from berth.model.cpus import VARIABLES, CpuLayout, Cpus, Pin, show_cpus
from berth.model.link.messages import Trouble
from berth.model.spec.tasks import RuntimeName

log = logging.getLogger(__name__)

UNPINNED = Pin()
"""On the default pool."""

_MAX_PASSES = 5
_ROUND_CPU_S = 0.02
"""What one round of inspection may take from the event loop."""


@dataclass(eq=False)
class Pen:
    attempt: str | None
    """None for Berth's own processes, whose drift is mended without a word."""
    pin: Pin
    pids: Callable[[], Set[int]]
    cpuset: Cgroup | None
    cpus: frozenset[int] = frozenset()
    """As last applied."""
    moved: bool = False


class Pinner:
    def __init__(self) -> None:
        self.allowed = frozenset(os.sched_getaffinity(0))
        self.has_cpusets = False
        self._numa_nodes = own_numa_nodes()
        self._layout: CpuLayout | None = CpuLayout()
        self._held: dict[str, Cpus] = {}
        self._shared = self._default = self.allowed
        self._own = Pen(None, UNPINNED, lambda: {os.getpid()}, None, self.allowed)
        self._pens: dict[str, list[Pen]] = {}
        self._uninspected: list[str] = []
        self._troubles: dict[Pen, Trouble] = {}

    @property
    def troubles(self) -> list[Trouble]:
        return list(self._troubles.values())

    def cpus_of(self, pin: Pin) -> frozenset[int]:
        if pin.shared_millis:
            return self._shared.union(pin.exclusive)
        return frozenset(pin.exclusive) or self._default

    def variables(self, launch: Launch, part: int | None = None) -> dict[str, str]:
        if launch.pinning is None or (launch.actor and launch.runtime is RuntimeName.GVISOR):
            return {}
        pin = launch.pinning.whole if part is None else launch.pinning.parts[part]
        parts = {"exclusive": show_cpus(pin.exclusive), "shared": show_cpus(self._shared if pin.shared_millis else ())}
        values = (*parts.values(), "&".join(name for name, cpus in parts.items() if cpus))
        return {name: value for name, value in zip(VARIABLES, values, strict=True) if value}

    # Who has which CPUs.

    def arrange(self, layout: CpuLayout | None) -> None:
        """With None the layout is not known, and what is running stays where it is."""
        was_unknown, self._layout = self._layout is None, layout
        self._move_all()
        for owner in self._pens if was_unknown else ():
            self.settle(owner)

    def hold(self, attempt: str, cpus: Cpus) -> None:
        """The server gives no core twice. But a node that is cut off may restart a replica on one that it has lost."""
        for other, its in self._held.items():
            if other != attempt and (both := set(its) & set(cpus)):
                raise HostError(f"CPU {show_cpus(both)} is still held by attempt {other}.")
        self._held[attempt] = cpus
        self._move_all()

    def let_go(self, attempt: str) -> None:
        if self._held.pop(attempt, None):
            self._move_all()

    def _move_all(self) -> None:
        if self._layout is None:
            return
        held = frozenset().union(*self._held.values())
        default, shared = (
            self.allowed & set(each) or self.allowed for each in (self._layout.default, self._layout.shared)
        )
        self._default = default - held or self.allowed - held or self.allowed
        self._shared = shared - held or self._default
        for pen in self._all():
            if pen.cpus != self.cpus_of(pen.pin):
                pen.moved = True
                self._try(pen)

    # Pens.

    def enclose(
        self, owner: str, attempt: str | None, pin: Pin, pids: Callable[[], Set[int]], cgroup: Cgroup | None
    ) -> Pen:
        """Until `release` of its owner. This readies the cpuset, and moves no thread."""
        pen = Pen(attempt, pin, pids, cgroup if cgroup and CPUSET in cgroup.paths else None, self.cpus_of(pin))
        self._pens.setdefault(owner, []).append(pen)
        try:
            if self._layout is not None:
                self._confine(pen)
        except OSError:
            # The host may have lost CPUs since the agent started. That must not stop a node that has no pools.
            if self._is_binding(pen):
                raise
        return pen

    def release(self, owner: str) -> None:
        for pen in self._pens.pop(owner, ()):
            self._troubles.pop(pen, None)
            pen.pids, pen.cpuset = set, None

    def _confine(self, pen: Pen) -> None:
        if pen.cpuset and pen.cpuset.confinement() != (wanted := self._confinement(pen.pin)):
            pen.cpuset.confine(*wanted)

    def admit(self, pen: Pen) -> None:
        """Give the processes that wait in a pen all of its CPUs, and read back what the kernel has made of it."""
        self._confine(pen)
        pen.cpus = self.cpus_of(pen.pin)
        for thread in masks_of(pen.pids()):
            set_mask(thread, pen.cpus)
        self._read_back(pen, [show_cpus(mask) for mask in masks_of(pen.pids()).values()] or ["none"])

    def mask_to_enter(self, pen: Pen) -> frozenset[int]:
        """The affinity for a tool that puts a process into a pen and starts it in one go. `settle` must follow."""
        if self._is_binding(pen):
            self._read_back(pen, [])
        return pen.cpus | self._default if pen.cpuset else pen.cpus

    def _read_back(self, pen: Pen, masks: list[str]) -> None:
        if wrong := {*masks, *([pen.cpuset.granted()] if pen.cpuset else ())} - {show_cpus(pen.cpus)}:
            raise HostError(f"It was to run on CPU {show_cpus(pen.cpus)}, but the kernel gave it {min(wrong)}.")

    def settle(self, owner: str, *, if_moved: bool = False) -> None:
        """Catch up with processes that have been adopted, or were starting while the layout changed."""
        for pen in self._pens.get(owner, ()) if self._confines else ():
            if pen.moved or not if_moved:
                self._try(pen)

    def inspect(self, running: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
        """Mend the pens of the next few owners, and give the attempt and the story of each that had drifted."""
        if not (self._confines or self._troubles):
            return
        self._uninspected = self._uninspected or list(self._pens)
        self._try(self._own)
        deadline = time.thread_time() + _ROUND_CPU_S
        while self._uninspected and time.thread_time() < deadline:
            pens = self._pens.get(self._uninspected.pop(), [])
            # One that is still starting has processes on their way in.
            if all(running(pen.attempt) for pen in pens if pen.attempt):
                for pen in pens:
                    if (found := self._try(pen)) and pen.attempt:
                        yield pen.attempt, f"{found}. It is back on CPU {show_cpus(pen.cpus)}."

    @property
    def _confines(self) -> bool:
        return self._layout is not None and bool(self._layout.default or self._held)

    def _is_binding(self, pen: Pen) -> bool:
        return self._confines or pen.pin != UNPINNED

    def _all(self) -> Iterator[Pen]:
        yield self._own
        for pens in self._pens.values():
            yield from pens

    def _confinement(self, pin: Pin) -> tuple[str, str]:
        return show_cpus(self.cpus_of(pin)), show_cpus(self._numa_nodes & set(pin.numa) or self._numa_nodes)

    def _try(self, pen: Pen) -> str | None:
        try:
            found = self._mend(pen)
        except OSError as error:
            whose = f"attempt {pen.attempt}" if pen.attempt else "one of Berth's own processes"
            message = f"Could not keep {whose} on CPU {show_cpus(self.cpus_of(pen.pin))}: {error.strerror}."
            if pen not in self._troubles:
                log.warning("%s", message)
            self._troubles[pen] = Trouble(pen.attempt or "", message)
            return None
        self._troubles.pop(pen, None)
        return found

    def _mend(self, pen: Pen) -> str | None:
        """Says what was wrong. A thread that has chosen some of the pen's CPUs for itself keeps those that remain."""
        before, wanted, found = pen.cpus, self.cpus_of(pen.pin), None
        masks = _masks_in(pen)  # First, since writing a cpuset may reset them.
        if pen.cpuset and (actual := pen.cpuset.confinement()) != self._confinement(pen.pin) and any(actual):
            pen.cpuset.confine(*self._confinement(pen.pin))
            found = f"Its cpuset had been changed to CPU {actual[0]}, NUMA node {actual[1]}"
            masks = masks if before != wanted else {thread: set(wanted) for thread in masks}
        if pen.cpuset and pen.pin != UNPINNED and (strays := pen.cpuset.gather()):
            found = f"Its process {min(strays)} had been moved out of its cpuset"
        floating_before, floating = before.difference(pen.pin.exclusive), wanted.difference(pen.pin.exclusive)
        for _ in range(_MAX_PASSES):  # A thread may start another before it is moved.
            for thread, mask in masks.items():
                kept = (mask & wanted).union(floating if mask >= floating_before else ()) or floating or wanted
                if kept != mask or found:
                    set_mask(thread, kept)
                if not mask <= before:
                    found = found or f"Its thread {thread} had been let run on CPU {show_cpus(mask)}"
            if not (found or before != wanted):
                break
            if not (masks := {thread: mask for thread, mask in _masks_in(pen).items() if not mask <= wanted}):
                break
        pen.cpus = wanted
        return found


def _masks_in(pen: Pen) -> dict[int, set[int]]:
    """By thread. A mask that looks wrong may be that of a process which has just gone on to another pen."""
    found = {pid: masks_of([pid]) for pid in pen.pids()}
    suspect = any(not mask <= pen.cpus for masks in found.values() for mask in masks.values())
    staying = found.keys() & pen.pids() if suspect else found
    return {thread: mask for pid in staying for thread, mask in found[pid].items()}
