"""The cgroup below which an agent keeps its tasks.

Under cgroup v2, only a cgroup that holds no process can give limits to its children, and systemd ties a cgroup to the
life of its unit. So tasks get a delegated scope of their own, `berth-INSTALLATION.scope`, which has the same path
however Berth is started, and which a restart or a logout does not touch. systemd removes it with its last process.
To keep it meanwhile, the agent has a `cat` there, which ends when the agent does.

With cgroup v1, or with no systemd to ask, tasks are below the agent's own cgroup.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from berth.agent.linux import cgroups
from berth.agent.linux.cgroups import AGENT_LEAF, Cgroup, CgroupV2, Limits
from berth.agent.linux.spawn import Child, spawn
from berth.agent.linux.systemd import ANSWER_TIMEOUT_S, CGROUPS, Systemd, SystemdError, own_place
from berth.system.cancellation import in_thread

_HOLDER = ("sh", "-c", "echo holding; exec cat")
_RETRY_S = 1.0

Unreferenced = Callable[[], AbstractAsyncContextManager[None]]
"""While this context lasts no unit refers to the scope, so that a new one can be made."""

logger = logging.getLogger(__name__)


def scope_name(installation: str) -> str:
    return f"berth-{installation}.scope"


def expected_cgroup() -> Cgroup | None:
    """One that is, or would be, above the tasks of an agent started from here, with the controllers that they get."""
    if systemd := _delegator():
        with suppress(SystemdError):
            return cgroups.offered_by(systemd.cgroup())
    return cgroups.own_cgroup()


def mend(controller: str) -> str:
    """What the user can do about a controller that tasks lack."""
    root, has_systemd = os.geteuid() == 0, Systemd.system() is not None
    if not _is_unified():
        return f"Mount cgroup v1's {controller} controller, writable." if root else "Run Berth as root, as with sudo."
    if controller not in cgroups.offered_by(CGROUPS).paths:
        return f"Boot with cgroup_enable={controller} or, in a container, have its engine delegate that controller."
    if has_systemd and not root:
        if Systemd.own():
            return f"Run Berth as root, or add {controller} to Delegate= with `sudo systemctl edit user@.service`."
        return "Run Berth as root, from a login session of this user's own, or in a unit that has Delegate=yes."
    if has_systemd:
        return "See Berth's log for why systemd gave it no scope, or run it in a unit that has Delegate=yes."
    if not root:
        return "Run Berth as root, as with sudo."
    return (
        "Start Berth in a writable cgroup v2 that holds no other process. "
        "In a container, that takes --privileged and the entry point of deploy/Containerfile, without --init."
    )


def own_cgroup_for_tasks() -> Cgroup | None:
    own = cgroups.own_cgroup()
    return cgroups.prepare(own) if own else None


@asynccontextmanager
async def cgroup_for_tasks(
    installation: str, limits: Limits, unreferenced: Unreferenced
) -> AsyncIterator[Cgroup | None]:
    """`limits` are the agent's own. They hold for the sum of its tasks too, wherever those are."""
    with ExitStack() as stack:
        cgroup: Cgroup | None = None
        if systemd := _delegator():
            scope = Scope(systemd, scope_name(installation), limits, unreferenced)
            stack.callback(scope.close)
            try:
                cgroup = await scope.open()
                stack.callback(asyncio.create_task(scope.keep()).cancel)
            except (SystemdError, OSError) as error:
                logger.warning("Tasks stay below Berth's own cgroup, since %s is not available: %s", scope.name, error)
        yield cgroup or own_cgroup_for_tasks()


class Scope:
    def __init__(self, systemd: Systemd, name: str, limits: Limits, unreferenced: Unreferenced) -> None:
        self._unreferenced = unreferenced
        self.name = name
        self._systemd = systemd
        self._limits = (
            f"MemoryMax={limits.memory_bytes or 'infinity'}",
            f"CPUQuota={limits.cpu_millis / 10:.1f}%" if limits.cpu_millis else "CPUQuota=",
        )
        self._holder: Child | None = None
        self._in_session: Child | None = None

    async def open(self) -> CgroupV2:
        """Hold the scope that an earlier agent's tasks are in, or else a new one."""
        if await in_thread(lambda: self._systemd.show("ActiveState", self.name)) == "active":
            with suppress(SystemdError, FileNotFoundError):  # Its last task has just ended.
                command = ("systemctl", "set-property", "--runtime", self.name, *self._limits)
                await in_thread(lambda: self._systemd.call(*command))
                return await self._hold(_HOLDER)
        properties = [f"--property={each}" for each in ("Delegate=yes", "TasksMax=infinity", *self._limits)]
        options = ("--scope", "--quiet", "--collect", f"--unit={self.name}", "--description=Berth's tasks")
        async with self._unreferenced():
            return await self._hold(self._systemd.command("systemd-run", *options, *properties, "--", *_HOLDER))

    async def keep(self) -> None:
        """Somebody may kill every `cat`, and an idle node's scope would go with it."""
        while self._holder:
            await self._holder.wait()
            await asyncio.sleep(_RETRY_S)
            try:
                await self.open()
            except (SystemdError, OSError) as error:
                logger.warning("No task can start until %s is back: %s", self.name, error)

    def close(self) -> None:
        for process in filter(None, (self._holder, self._in_session)):
            process.close()

    async def _hold(self, command: tuple[str, ...]) -> CgroupV2:
        holder = spawn(command, environment=self._systemd.environment)
        try:
            holder.release()
            if not await asyncio.wait_for(holder.expect("holding"), ANSWER_TIMEOUT_S):
                raise SystemdError(f"systemd-run says: {(await holder.outcome()).summary}")
            folder = await in_thread(lambda: self._systemd.cgroup(self.name))
            if folder.name != self.name:
                raise SystemdError("it ended at once.")
            (folder / AGENT_LEAF).mkdir(exist_ok=True)
            await self._enter(folder / AGENT_LEAF, holder.pid)
            cgroup = cgroups.offered_by(folder)
            cgroup.enable_controllers()
        except BaseException:
            holder.close()
            raise
        self._holder = holder
        return cgroup

    async def _enter(self, leaf: Path, holder: int) -> None:
        if not self._systemd.is_users or f"user@{os.geteuid()}.service" in own_place().parts:
            (leaf / "cgroup.procs").write_text(str(holder))
            return
        # From a login session a user's agent could not put its children in the scope, so it goes there itself.
        # What it leaves behind keeps the session, and so the user's manager, from ending at a logout.
        self._in_session = spawn(_HOLDER)
        self._in_session.release()
        for pid in (holder, os.getpid()):
            await in_thread(partial(self._systemd.attach, self.name, AGENT_LEAF, pid))


def _delegator() -> Systemd | None:
    return Systemd.own() if _is_unified() else None


def _is_unified() -> bool:
    return (CGROUPS / "cgroup.controllers").exists()
