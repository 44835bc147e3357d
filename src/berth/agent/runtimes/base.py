"""The contract between the agent and a runtime. `tests/contract` holds every runtime to it.

The agent calls one of `start`, `checkpoint`, `stop` and `destroy` at a time for an attempt. Any coroutine may
be cancelled, and once the cancellation has been awaited, nothing that it began may create anything more.
The agent itself may be killed between any two instructions: what a runtime needs afterwards is on disk before
the thing that it describes exists.
"""

import socket
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from berth.model.api.status import Reason
from berth.model.attempts import Address, Launch, Snapshot


@dataclass(frozen=True)
class Site:
    """Where one installation keeps its things on a host."""

    installation: str
    """Eight hex digits that mark each cgroup, link and namespace as this installation's."""
    folder: Path
    """Holds `logs` and `snapshots`. A runtime keeps the rest in a folder named after itself."""

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def snapshots(self) -> Path:
        return self.folder / "snapshots"

    def log(self, attempt: str) -> Path:
        """The task's stdout and stderr, opened for appending. It outlives `destroy`."""
        return self.logs / f"{attempt}.log"


class HostError(Exception):
    """A host action failed. The reason says whose fault it was, and the message is for the user."""

    def __init__(self, message: str, reason: Reason = Reason.HOST_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


class NotStarted(HostError):
    """A start failed, and the log says why. That is for the agent to add, which knows whether it is fit to show."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Reason.START_FAILED)


@dataclass(frozen=True)
class Exit:
    code: int | None
    """128 plus the signal for a killed task. None if it vanished and left no word, as after a reboot."""
    exceeded: Reason | None = None
    """The limit that it was killed for passing: OUT_OF_MEMORY, TOO_MANY_PROCESSES or OUT_OF_DISK."""


class Runtime(Protocol):
    async def start(self, launch: Launch) -> Address:
        """Start the task, or restore `launch.restore`, which is left as it was. It need not be ready.

        Its init programs have ended by then, however long that takes: the agent cancels a start that is late.

        Fails with START_FAILED (the task's own fault), RESTORE_FAILED, SNAPSHOT_UNFIT or HOST_ERROR.
        """

    async def adopt(self, launch: Launch) -> Address | None:
        """Take over from an earlier agent, leaving the task thawed. None if `start` never finished.

        A task that has since exited is adopted too, and `wait` then returns at once.
        """

    async def wait(self, attempt: str) -> Exit:
        """Return when the task has exited, without polling."""

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        """Whether a command succeeds beside the task, with its files and environment. Cancelling kills it."""

    def pids(self, attempt: str) -> set[int]:
        """The host's processes that are the task, or stand beside it for its sake."""

    async def call_guest(self, attempt: str) -> socket.socket:
        """A non-blocking connection to an actor's guest, which is started if need be, and has been given its key."""

    def forbid(self, hosts: Set[str]) -> None:
        """Keep every sandbox from calling these, from now on."""

    def freeze(self, attempt: str) -> None:
        """Take the CPU from the task, without blocking."""

    def thaw(self, attempt: str) -> None: ...

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        """Write and sync a snapshot of a thawed task, which afterwards is fit only to be destroyed.

        A sandbox takes no further step, and gets no signal from `stop`: what it did outside would be done twice.
        On failure no part of the snapshot remains, and the task runs on if it can.
        """

    async def stop(self, attempt: str, grace_s: float) -> None:
        """Send SIGTERM to the task, and return when it has exited or the grace is over."""

    async def destroy(self, attempt: str) -> None:
        """Remove all that the attempt has on the host but its log and snapshots, frozen or not.

        Idempotent; accepts an attempt that is half built, or that this runtime has never heard of. Afterwards a job
        or a service may be started again under the same attempt, and appends to its log.
        """

    async def recover(self) -> set[str]:
        """Called once, first: clear what belongs to no attempt, and name the attempts found on the host."""

    async def census(self) -> dict[str, list[str]]:
        """What the host really holds, by attempt; under "", whatever has no owner and so has leaked."""

    async def retain(self, wanted: Set[str]) -> None:
        """Drop the spare sandboxes, images and programs that neither a live attempt nor `wanted` needs.

        `wanted` holds template revisions, and the `image` and `runtime_version` of their snapshots' `Needs`.
        """

    async def close(self) -> None:
        """Give up spares and whatever else no task needs. Tasks run on."""
