"""Writes a sandbox's snapshot: its memory and its writable layer, or nothing if it has a durable folder.

The task is paused first, so that it does nothing that its snapshot would not know of. A checkpoint without
`--leave-running` would stop it too, but one that failed would then end it. The pause of a checkpoint outlasts the
agent, and the link `held` is made before it. That of a save ends with the agent.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.linux.disk import read_link
from berth.agent.linux.groups import finish_freezing, poll_until
from berth.agent.runtimes.base import Written
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.checkpoint import compatibility, connections, rpc, writeback
from berth.agent.runtimes.gvisor.checkpoint.deleted_epoll import silence_deleted_entries
from berth.agent.runtimes.gvisor.checkpoint.open_files import OpenFiles
from berth.agent.runtimes.gvisor.images.host_files import HostFilePool
from berth.agent.runtimes.gvisor.releases.runsc import OLDEST_RELEASE
from berth.agent.runtimes.gvisor.sandbox import durable
from berth.agent.runtimes.gvisor.sandbox.containers import Pod
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch, RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.model.timeouts import stretched
from berth.snapshots.local import File, SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted

_RESUME_TIMEOUT_S = stretched(30)
_FREEZE_TIMEOUT_S = stretched(5)
_MAX_CAUSE_CHARS = 1000
_PAGES = "pages.img"
_FILES = ("checkpoint.img", "pages_meta.img", _PAGES)

_Commit = Callable[[], Snapshot]
"""The rest of a snapshot's work, for which the task need not hold still. It blocks."""


class Saver:
    """If either method fails, the task runs on, and nothing of the snapshot is left."""

    def __init__(self, snapshots: SnapshotFolder, host_files: HostFilePool) -> None:
        self._snapshots, self._host_files = snapshots, host_files

    async def checkpoint(self, sandbox: Sandbox, launch: Launch, snapshot: str) -> Snapshot:
        """Afterwards the task takes no step."""
        async with self._undone_on_failure(sandbox, snapshot):
            sandbox.resources.throttle(False)
            if launch.task.durable:
                return await in_thread(await self._write_folder(sandbox, snapshot))
            _refuse_probe_output(sandbox)
            await _pause(sandbox, snapshot)
            async with writeback.following(self._snapshots.draft(snapshot) / _PAGES):
                commit = await self._write_image(sandbox, launch, snapshot)
            return await in_thread(commit)  # Only now, since it is visible at once, and an early sync may have failed.

    async def save(self, sandbox: Sandbox, launch: Launch, snapshot: str, written: Written) -> Snapshot:
        """See `Runtime.save`."""
        async with self._undone_on_failure(sandbox, snapshot):
            if not launch.task.durable:
                return await in_thread(await self._write_and_go_on(sandbox, launch, snapshot, written))
            commit = await self._write_folder(sandbox, snapshot)
            if not await written():
                sandbox.thaw()
            return await in_thread(commit)

    @asynccontextmanager
    async def _undone_on_failure(self, sandbox: Sandbox, snapshot: str) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await uninterrupted(self._abandon(sandbox, snapshot))
            raise

    async def _abandon(self, sandbox: Sandbox, snapshot: str) -> None:
        try:
            await in_thread(lambda: self._snapshots.remove(snapshot))
        finally:
            sandbox.thaw()
            if paused_for(sandbox):
                await resume(sandbox)
            sandbox.resources.throttle(True)

    async def _write_folder(self, sandbox: Sandbox, snapshot: str) -> _Commit:
        """Leaves the sandbox frozen."""
        sandbox.freeze()
        await tasks.await_frozen(sandbox.cgroup, "sandbox")
        folder = self._snapshots.begin(snapshot)
        if (sandbox.folder / durable.FOLDER).exists():
            await durable.pack(sandbox.folder / durable.FOLDER, folder / durable.ARCHIVE)
        else:
            (folder / compatibility.NO_MEMORY).touch()
        return lambda: self._snapshots.commit(snapshot, RestoreNeeds(runtime=RuntimeName.GVISOR))

    async def _write_and_go_on(self, sandbox: Sandbox, launch: Launch, snapshot: str, written: Written) -> _Commit:
        _refuse_probe_output(sandbox)
        cuts_connections = not sandbox.control.runsc.saves_open_connections
        if cuts_connections:
            await connections.refuse_if_open(sandbox, await_hang_ups=True)
        async with rpc.paused(sandbox.control):
            if cuts_connections and (sandbox.egress.relay.pid or launch.forwarded_ports):
                await connections.refuse_if_open(sandbox, await_hang_ups=False)  # It may have called out meanwhile.
            sandbox.resources.throttle(False)
            commit = await self._write_image(sandbox, launch, snapshot)
            sandbox.resources.throttle(True)
            if await written():
                await _await_frozen(sandbox)
        return commit

    async def _write_image(self, sandbox: Sandbox, launch: Launch, snapshot: str) -> _Commit:
        """Of a paused sandbox."""
        folder, mounts, runsc = self._snapshots.begin(snapshot), launch.task.lasting_mounts, sandbox.control.runsc
        if not sandbox.record.layer_in_memory:
            (folder / compatibility.LAYER_ON_DISK).touch()
        sandbox.egress.write_answers(folder)
        sandbox.monitor.pause()
        try:
            await _write_memory(sandbox.control, folder)
            if isinstance(sandbox.containers, Pod) and sandbox.containers.has_exits:
                raise HostError("Could not write the snapshot: one of the task's programs has exited.")
        except HostError:
            with suppress(OSError):  # runsc's own account of this cause is a stack trace.
                if mounts and sandbox.kernel.pid:
                    OpenFiles.of(sandbox, mounts).refuse_deleted()
            raise
        finally:
            sandbox.monitor.resume()

        def copy_open_files() -> Mapping[str, File]:
            files = OpenFiles.of(sandbox, mounts)
            files.refuse_deleted()  # runsc has not noticed one that was deleted from outside.
            files.record_mounted(folder)
            if launch.volumes and launch.task.runs_only_commands:
                files.record_in_volumes(sandbox, folder)
            return self._host_files.save(folder, *files.of_the_host(sandbox))

        def commit() -> Snapshot:
            if not runsc.restores_epoll_soundly:
                silence_deleted_entries(folder)
            return self._snapshots.commit(snapshot, compatibility.needs_of(sandbox.record), copies)

        copies = await in_thread(copy_open_files)
        return commit


async def write_scratch(sandbox: Sandbox, folder: Path) -> None:
    """A checkpoint that is not synced, and is good only for a restore on this host straight away."""
    await in_thread(folder.mkdir)
    await _pause(sandbox, folder.name)
    await _write_memory(sandbox.control, folder)


async def _await_frozen(sandbox: Sandbox) -> None:
    """Until the freezer holds it, only the pause does. A request may thaw it first."""
    if not await poll_until(lambda: not sandbox.frozen or finish_freezing(sandbox.cgroup), _FREEZE_TIMEOUT_S):
        raise HostError("Could not write the snapshot: the sandbox would not hold still.")


def paused_for(sandbox: Sandbox) -> str | None:
    """The snapshot for which its task is, or may be, paused."""
    return read_link(sandbox.folder / "held")


async def _pause(sandbox: Sandbox, snapshot: str) -> None:
    (sandbox.folder / "held").symlink_to(snapshot)
    outcome = await sandbox.control.run_to_completion("pause", sandbox.name)
    outcome.require("Could not pause the task for its snapshot. runsc says:")


async def resume(sandbox: Sandbox) -> None:
    """Undo the pause, however far that got. A task that cannot go on is killed, or it would never end."""
    with suppress(TimeoutError, OSError, HostError):
        await asyncio.wait_for(sandbox.control.run("resume", sandbox.name), _RESUME_TIMEOUT_S)
    if sandbox.control.state_of(sandbox.name).status == "paused":
        sandbox.kernel.kill()
    (sandbox.folder / "held").unlink()


def _refuse_probe_output(sandbox: Sandbox) -> None:
    probe = sandbox.folder / "probe"
    if probe.exists() and any(os.path.samestat(probe.stat(), each.status) for each in sandbox.kernel.open_files()):
        raise HostError(
            "Could not write the snapshot: a process left behind by the readiness probe holds the probe's "
            "input or output, which cannot be restored. Have the probe redirect them, or wait for it."
        )


async def _write_memory(control: Control, folder: Path) -> None:
    """Have gVisor write a paused sandbox's memory and kernel state.

    A release that cannot save an open connection resets each as it comes to it while it writes the kernel's state.
    That wakes epoll, whose ready list is then saved half changed, and Node or uvicorn spins for ever after the restore.
    Only gVisor knows all the connections, and nothing but a save makes it reset them. So it first saves to /dev/null:
    that walks the kernel's state and writes no memory to disk.
    """
    runsc = control.runsc
    if not runsc.saves_open_connections:
        await rpc.checkpoint(control, [Path(os.devnull)] * len(_FILES))
    if runsc.date == OLDEST_RELEASE:  # The request is known to be all that this one needs, and spares runsc's start.
        await rpc.checkpoint(control, [folder / file for file in _FILES])
    else:
        options = ("--leave-running", "--compression=none", f"--image-path={folder}")
        outcome = await control.run_to_completion("checkpoint", *options, control.name)
        cause = outcome.output.partition("\ngoroutine ")[0][:_MAX_CAUSE_CHARS]  # A stack trace may follow it.
        replace(outcome, output=cause).require("Could not write the snapshot. runsc says:")
