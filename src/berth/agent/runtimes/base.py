"""The contract between the agent and a runtime. `tests/contract` holds every runtime to it.

The agent calls one of `start`, `checkpoint`, `save`, `stop` and `destroy` at a time for an attempt. Any coroutine
may be cancelled, and once the cancellation has been awaited, nothing that it began may create anything more.
The agent itself may be killed between any two instructions: what a runtime needs afterwards is on disk before
the thing that it describes exists.
"""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from berth.agent.host import HostError, host_action
from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.groups import Freezable
from berth.agent.linux.processes import usage_of
from berth.agent.names.callees import Entrance
from berth.model.api.status import Reason
from berth.model.attempts import Address, Launch, Snapshot
from berth.model.link.calls import ImageDescription, TaskUsage
from berth.model.link.metrics import PoolUsage
from berth.model.quantities import Amounts
from berth.model.releases import RuntimeReleases
from berth.model.spec.tasks import Outbound
from berth.system.disks import archive_bytes


class Exit(Struct, frozen=True):
    code: int | None
    """128 plus the signal for a killed task. None if it vanished and left no exit code, as after a reboot."""
    exceeded: Reason | None = None
    """The limit that it was killed for exceeding: OUT_OF_MEMORY, TOO_MANY_PROCESSES or OUT_OF_DISK."""


Written = Callable[[], Awaitable[bool]]
"""Awaited when a save needs no more of its task, which has not moved yet. True if the caller has now frozen it."""


class WouldCutConnection(HostError):
    """A save was not made, since it would have cost the task a connection."""


class Redirect(Protocol):
    """Firewall rules by which tasks in a network of their own reach the node's port forwards."""

    async def ensure(self) -> None: ...

    def close(self) -> None: ...


class Prestarted(Protocol):
    """What a runtime makes ahead of need, out of what its node offers and no work has."""

    def offer(self, capacity: Amounts, launches: Mapping[str, Launch]) -> None:
        """`launches` are those of every runtime, and stay up to date."""

    def make_room(self) -> None:
        """Give up whatever no longer fits beside them. It does not wait for that to be gone."""

    def vacate(self, namespace: str) -> int:
        """Make way for a while, for a namespace that has overrun. Returns about how much memory is on its way back."""

    def usage(self) -> PoolUsage: ...

    def snapshots(self) -> set[str]:
        """Those that it restores by itself, and so needs on the node."""


class Runtime(ABC):
    noun: str
    """What it runs a task as, for messages: "sandbox"."""
    redirect: Redirect | None = None
    pools: Prestarted | None = None

    @abstractmethod
    async def start(self, launch: Launch) -> Address:
        """Start the task, or restore `launch.restore`, which is left as it was. It need not be ready.

        Its init programs have ended by then, however long that takes: the agent cancels a start that is late.
        Its volumes have been attached. The runtime gets them from `Disks.provide`, and seeds those that are new.

        Fails with START_FAILED (the task's own fault), RESTORE_FAILED, SNAPSHOT_UNFIT or HOST_ERROR.
        """

    @abstractmethod
    async def adopt(self, launch: Launch) -> Address | None:
        """Take over from an earlier agent, leaving the task thawed. None if `start` never finished.

        A task that has since exited is adopted too, and `wait` then returns at once.
        """

    @abstractmethod
    async def wait(self, attempt: str) -> Exit:
        """Return when the task has exited, without polling."""

    @abstractmethod
    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        """Whether a command succeeds beside the task, with its files and environment. Cancelling kills it."""

    @abstractmethod
    async def _terminate(self, attempt: str) -> None:
        """Thaw the task, send it SIGTERM, and return when it has exited."""

    @abstractmethod
    async def destroy(self, attempt: str) -> None:
        """Remove all that the attempt has on the host but its log and snapshots, frozen or not.

        Idempotent; accepts an attempt that is half built, or that this runtime has never heard of. Afterwards a job
        or a service may be started again under the same attempt, and appends to its log.
        """

    @abstractmethod
    async def recover(self) -> set[str]:
        """Called once, first: clear what belongs to no attempt, and name the attempts found on the host."""

    @abstractmethod
    async def inventory(self) -> dict[str, list[str]]:
        """What the host really holds, by attempt; under "", whatever has no owner and so has leaked."""

    @abstractmethod
    async def close(self) -> None:
        """Give up spares and whatever else no task needs. Tasks run on."""

    @abstractmethod
    def _processes(self, attempt: str) -> Freezable | None:
        """The host's processes that are the task, or stand beside it for its sake."""

    @abstractmethod
    def cgroup_of(self, attempt: str) -> Cgroup | None: ...

    async def stop(self, attempt: str, grace_s: float) -> None:
        with host_action(f"stop the {self.noun}"), suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self._terminate(attempt)

    def pids(self, attempt: str) -> set[int]:
        return processes.pids() if (processes := self._processes(attempt)) else set()

    def usage(self, attempt: str) -> TaskUsage:
        """What the task uses now, without its volumes. It works on a frozen one too. For another thread."""
        contents = self.snapshot_contents(attempt)
        disk_bytes = archive_bytes(contents) if isinstance(contents, Path) else 0
        return TaskUsage(*usage_of(self.pids(attempt)), disk_bytes=disk_bytes)

    def freeze(self, attempt: str) -> None:
        """Take the CPU from the task, without blocking."""
        if processes := self._processes(attempt):
            with host_action(f"freeze the {self.noun}"):
                processes.freeze()

    def thaw(self, attempt: str) -> None:
        if processes := self._processes(attempt):
            with host_action(f"thaw the {self.noun}"):
                processes.thaw()

    # What only some runtimes have.

    def entrance(self, attempt: str) -> Entrance | None:
        """Of a task that has been started or adopted. None if it is on the host's network."""
        return None

    async def call_guest(self, attempt: str) -> socket.socket:
        """A non-blocking connection to an actor's guest, which is started if need be, and has been given its key."""
        raise HostError(f"A {self.noun} has no guest.")

    async def work(self, attempt: str) -> str:
        """What an actor's commands have at work, in words, or nothing. It starts no guest."""
        raise HostError(f"A {self.noun} cannot tell what is at work in it.")

    async def kill_largest_command(self, attempt: str, at_least_bytes: int) -> bool:
        """False if it has none of that size, or its own program is larger. It starts no guest."""
        return False

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        """Write and sync a snapshot of a thawed task, which afterwards is fit only to be destroyed.

        A sandbox takes no further step, and gets no signal from `stop`: what it did outside would be done twice.
        On failure no part of the snapshot remains, and the task runs on if it can.
        """
        raise HostError(f"A {self.noun} has no snapshots.")

    def snapshot_contents(self, attempt: str) -> int | Path | None:
        """What a checkpoint would write now, if known: so many bytes of memory, or a folder. For another thread."""
        return None

    async def save(self, attempt: str, snapshot: str, written: Written) -> Snapshot:
        """Write and sync a snapshot of a thawed task, which is paused only until `written`, and keeps its connections.

        If `written` freezes it, it takes no step beyond the snapshot until it is thawed. On failure no part of the
        snapshot remains, and the task is thawed. It runs on even if the agent is killed meanwhile.
        """
        raise HostError(f"A {self.noun} has no snapshots.")

    async def describe_image(self, attempt: str) -> ImageDescription:
        raise HostError(f"No image can be made of a {self.noun}.")

    async def list_base(self, attempt: str, folder: bytes) -> list[bytes]:
        """See `ListBase`."""
        raise HostError(f"No image can be made of a {self.noun}.")

    def forbid(self, hosts: Set[str]) -> None:  # noqa: B027
        """Keep every task from connecting to these, from now on."""

    def why_no_outbound(self) -> str | None:
        """What this host lacks for a task whose rule allows anything, and the mend."""
        return None

    async def set_outbound(self, attempt: str, rule: Outbound) -> None:
        """Replace a task's rule, and reset the connections that the new one does not allow.

        It may be called beside any other method, and before `start`. If the rule allows anything, it may have to wait
        for a thaw. If it raises, the task can call nothing that the rule does not allow.
        """
        raise HostError(f"A {self.noun} has no outbound rule.")

    async def retain(self, wanted: Set[str]) -> None:  # noqa: B027
        """Drop the spare sandboxes, images and programs that neither a live attempt nor `wanted` needs.

        `wanted` holds template revisions, and the `image` and `runtime_version` of their snapshots' `RestoreNeeds`.
        It also has the `current_mark` of each revision from which new actors are still made, and the
        marks by which `permitted` knows each namespace's network.
        """

    def releases(self) -> RuntimeReleases | None:
        """Those that this node has. It may block."""
        return None
