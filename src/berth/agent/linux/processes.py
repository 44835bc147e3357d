"""Handles on processes, safe from the reuse of pids; their affinity; and the reaping of orphans.

The agent is a child subreaper: what its tasks orphan becomes its own child, so it learns how a detached
sandbox exited and no zombie waits for a slow init. But `waitpid(-1)` would also take the exit statuses that
other code in this process is waiting for. So all that Berth spawns is marked, with a resource limit that
Linux does not enforce, descendants inherit and a zombie still shows; and only what is marked is reaped.
"""

import asyncio
import ctypes
import errno
import os
import platform
import re
import resource
import signal
import threading
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from msgspec import Struct

from berth.agent.linux.disk import names_in
from berth.model.cpus import read_cpus
from berth.system import pidfds

_PR_SET_CHILD_SUBREAPER = 36
_PF_EXITING, _PF_SIGNALED = 0x4, 0x400
NAMESPACE_CAPABILITIES = (12, 21)  # CAP_NET_ADMIN and CAP_SYS_ADMIN.
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT

_HARD_RSS = resource.getrlimit(resource.RLIMIT_RSS)[1]
_MARK = (2**62 if _HARD_RSS == resource.RLIM_INFINITY else _HARD_RSS) - 7400

_watched: WeakValueDictionary[int, "Process"] = WeakValueDictionary()
_PROPORTIONAL_KB = re.compile(rb"^Pss: +([0-9]+)", re.MULTILINE)


class Identity(Struct, frozen=True, array_like=True):
    """Identifies one process for all time, which a pid alone does not."""

    pid: int
    started_ticks: int
    boot: str

    @classmethod
    def of(cls, pid: int) -> Self | None:
        fields = stat_fields(pid)
        return cls(pid, int(fields[19]), boot_id()) if fields else None


class Process:
    """A process that is watched through a pidfd. It need not be a child of this one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._pidfd: int | None = pidfds.open_pidfd(pid)
        self._loop = asyncio.get_running_loop()
        self._exited = asyncio.Event()
        self._code: int | None = None
        self._loop.add_reader(self._pidfd, self._collect)
        _watched.setdefault(pid, self)

    @classmethod
    def find(cls, identity: Identity | None) -> Self | None:
        if identity is None:
            return None
        try:
            process = cls(identity.pid)
        except OSError as error:
            # The last two say that the pid now belongs to a thread.
            if error.errno in (errno.ESRCH, errno.EINVAL, errno.ENOENT):
                return None
            raise
        if Identity.of(identity.pid) == identity:
            return process
        process.close()
        return None

    @property
    def alive(self) -> bool:
        return self._pidfd is not None and is_alive(self.pid)

    def signal(self, number: int) -> None:
        if self._pidfd is not None:
            with suppress(ProcessLookupError):
                pidfds.send_signal(self._pidfd, number)

    def duplicate(self, descriptor: int) -> int:
        """One of its descriptors, for the caller to close."""
        if self._pidfd is None:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        return pidfds.duplicate(self._pidfd, descriptor)

    async def wait(self) -> int | None:
        """The exit code as a shell gives it, or None for a process that was another's to reap."""
        await self._exited.wait()
        return self._code

    def close(self) -> None:
        """Stop watching. If it is a child, it will be reaped as an orphan."""
        if self._pidfd is not None:
            self._loop.remove_reader(self._pidfd)
            os.close(self._pidfd)
            self._pidfd = None
            if _watched.get(self.pid) is self:
                del _watched[self.pid]

    def _collect(self) -> None:
        assert self._pidfd is not None
        with suppress(ChildProcessError):
            if status := os.waitid(pidfds.P_PIDFD, self._pidfd, os.WEXITED | os.WNOHANG):
                self._code = status.si_status + (0 if status.si_code == os.CLD_EXITED else 128)
        self.close()
        self._exited.set()
        reap_orphans()


def is_linux(*at_least: int) -> bool:
    return tuple(map(int, re.findall(r"[0-9]+", platform.release())[:2])) >= at_least


def become_reaper() -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")
    # Off the main thread there are no handlers, and orphans are reaped when a watched process next exits.
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, lambda _number, _frame: reap_orphans())
        signal.siginterrupt(signal.SIGCHLD, False)


def reap_orphans() -> None:
    """Reap the marked zombies that no `Process` is about to collect."""
    # This runs in a signal handler too, from where an error would land in whatever code was interrupted.
    with suppress(OSError):
        while zombie := os.waitid(os.P_ALL, 0, _PEEK):
            if zombie.si_pid in _watched:
                return  # Its `Process` calls again.
            if not _reap(zombie.si_pid):
                # A zombie that is not Berth's hides those queued behind it.
                for pid in children_of(os.getpid()):
                    _reap(pid)
                return


def _reap(pid: int) -> bool:
    with suppress(ChildProcessError):
        if os.waitid(os.P_PID, pid, _PEEK) and is_marked(pid) and pid not in _watched:
            return bool(os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG))
    return False


def children_of(parent: int) -> list[int]:
    """Those of its main thread, to which orphans are handed too."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return [int(pid) for pid in Path(f"/proc/{parent}/task/{parent}/children").read_bytes().split()]
    return [pid for pid in all_pids() if stat_fields(pid)[1:2] == [b"%d" % parent]]


def mark(pid: int) -> None:
    resource.prlimit(pid, resource.RLIMIT_RSS, (_MARK, _HARD_RSS))


def is_marked(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return b" %d " % _MARK in Path(f"/proc/{pid}/limits").read_bytes()
    return False


def has_capabilities(*numbers: int) -> bool:
    """Whether this process has them all."""
    held = int(own_status()["CapEff"], 16)
    return all(held >> number & 1 for number in numbers)


def own_status() -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in Path("/proc/self/status").read_text().splitlines())


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]  # noqa: PTH208 - several times quicker


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state onwards, or none if there is no such process."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return []


def is_alive(pid: int) -> bool:
    """False from the moment that it is killed, although on a busy host it may take a while to die."""
    if not (fields := stat_fields(pid)):
        return False
    flags, pending_signals = int(fields[6]), int(fields[28])
    return not (flags & (_PF_EXITING | _PF_SIGNALED) or pending_signals >> (signal.SIGKILL - 1) & 1)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def masks_of(pids: Iterable[int]) -> dict[int, set[int]]:
    """The CPUs on which each of their threads may run, whatever has set them."""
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


def cpu_seconds(pids: Iterable[int]) -> float:
    """With those of the children that they have reaped."""
    return sum(int(ticks) for pid in pids for ticks in stat_fields(pid)[11:15]) / os.sysconf("SC_CLK_TCK")


def usage_of(pids: Set[int]) -> tuple[float, int]:
    """CPU seconds, and bytes of memory, with shared pages counted once.

    It reads /proc, so it is the same with or without cgroups. That walks their page tables, and so blocks.
    """
    kilobytes = 0
    for pid in pids:
        with suppress(OSError):
            kilobytes += sum(map(int, _PROPORTIONAL_KB.findall(Path(f"/proc/{pid}/smaps_rollup").read_bytes())))
    return cpu_seconds(pids), kilobytes * 1024
