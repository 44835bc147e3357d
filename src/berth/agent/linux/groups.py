"""Acting on all the processes of one task together, through its cgroup or else its process groups."""

import asyncio
import os
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Protocol

from berth.agent.linux.processes import Identity, Process, all_pids, boot_id, is_marked, stat_fields
from berth.model.backoff import delays

_MAX_PIDFDS = 256
_MAX_SESSION_ROUNDS = 10
_MAX_PAUSE_S = 0.05


class Freezable(Protocol):
    def pids(self) -> set[int]: ...

    def freeze(self) -> None:
        """Begin to freeze. A process in the middle of a system call stops a moment later."""

    def thaw(self) -> None: ...


class Group(Freezable, Protocol):
    def is_frozen(self) -> bool: ...

    def ran_out_of_memory(self) -> bool: ...

    async def destroy(self) -> None:
        """Kill every process, frozen or not, and return when they and the group are gone."""


class ProcessGroup:
    """The fallback for a cgroup: the process groups of a task's leaders. It has no limits, and can be escaped."""

    def __init__(self, *leaders: Identity) -> None:
        self._leaders = leaders

    def pids(self) -> set[int]:
        return set(self._states())

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def is_frozen(self) -> bool:
        # A parent in vfork() waits, in state D, for a child that has been stopped.
        return all(state in b"TtD" for state in self._states().values())

    def thaw(self) -> None:
        self._signal(signal.SIGCONT)

    def ran_out_of_memory(self) -> bool:
        return False

    async def destroy(self) -> None:
        self._signal(signal.SIGKILL)
        await kill_all(self)

    def _signal(self, number: int) -> None:
        for leader in self._leaders:
            if Identity.of(leader.pid) == leader or _states_in(leader):
                with suppress(ProcessLookupError):
                    os.killpg(leader.pid, number)

    def _states(self) -> dict[int, bytes]:
        return {pid: state for leader in self._leaders for pid, state in _states_in(leader).items()}


def _states_in(leader: Identity) -> dict[int, bytes]:
    # A pid is not reused while a group bears it, so another process with that pid proves the group gone.
    if leader.boot != boot_id() or Identity.of(leader.pid) not in (leader, None):
        return {}
    try:
        os.killpg(leader.pid, 0)
    except (ProcessLookupError, PermissionError):
        return {}
    return {
        pid: fields[0]
        for pid in all_pids()
        if _group_of(pid) == leader.pid and (fields := stat_fields(pid)) and fields[0] not in b"ZX" and is_marked(pid)
    }


def _group_of(pid: int) -> int | None:
    """Asked of every process of the host, so it opens no file."""
    try:
        return os.getpgid(pid)
    except (ProcessLookupError, PermissionError):
        return None


def identity_in(group: Group, pid: int | None) -> Identity | None:
    """None if that process is not in the group, in which case its pid may have been reused."""
    identity = Identity.of(pid) if pid else None
    return identity if identity and pid in group.pids() else None


def finish_freezing(group: Group) -> bool:
    """Whether it is frozen now. Cgroup v1 misses a process that is just stopping itself, until it is asked again."""
    if group.is_frozen():
        return True
    group.freeze()
    return group.is_frozen()


async def kill_all(group: Group) -> None:
    """Kill a group's processes until it has none."""
    while group.pids():
        group.freeze()  # Or they could fork as fast as they are killed.
        pids = sorted(group.pids())
        with ExitStack() as handles:
            killed: list[Process] = []
            for first in range(0, len(pids), _MAX_PIDFDS):
                handles.close()
                killed = _kill(group, pids[first : first + _MAX_PIDFDS], handles)
            group.thaw()  # Under cgroup v1 a frozen process cannot even die.
            await asyncio.sleep(0)
            for process in killed:
                await process.wait()


def kill_session(group: Group, leader: int) -> None:
    """Kill those of a group's processes that are in one session, and leave the others be."""
    killed: set[int] = set()
    for _ in range(_MAX_SESSION_ROUNDS):  # One may have forked between the look and the signal.
        pids = [pid for pid in group.pids() - killed if stat_fields(pid)[3:4] == [b"%d" % leader]]
        if not pids:
            return
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        killed.update(pids)


def _kill(group: Group, pids: list[int], handles: ExitStack) -> list[Process]:
    opened = []
    for pid in pids:
        with suppress(ProcessLookupError, FileNotFoundError):
            opened.append(handles.enter_context(closing(Process(pid))))
    # Now that each has a pidfd, a second look proves that its pid was not reused.
    members = group.pids()
    killed = [process for process in opened if process.pid in members]
    for process in killed:
        process.signal(signal.SIGKILL)
    return killed


async def poll_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    """Wait for something that the kernel is about to do, and for which it has no notification."""
    clock = asyncio.get_running_loop().time
    deadline, pauses = clock() + timeout_s, delays(0.001, _MAX_PAUSE_S)
    while not condition():
        if clock() > deadline:
            return False
        await asyncio.sleep(next(pauses))
    return True
