"""Writes a sandbox's snapshot: all of its memory and files, or else just its durable folder.

The task is paused first, so that it does nothing that its snapshot would not know of. A checkpoint without
`--leave-running` would stop it too, but one that failed would then end it. The link `held` is made before the pause.
"""

import asyncio
import os
from contextlib import suppress

from berth.agent.host import HostError
from berth.agent.linux.disk import read_link
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable, memory_image
from berth.agent.runtimes.gvisor.checkpoint.open_files import OpenFiles
from berth.agent.runtimes.gvisor.images.host_files import HostFilePool
from berth.agent.runtimes.gvisor.sandbox.containers import Pod
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch, RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.model.timeouts import stretched
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted

_RESUME_TIMEOUT_S = stretched(30)


class Saver:
    def __init__(self, snapshots: SnapshotFolder, host_files: HostFilePool) -> None:
        self._snapshots, self._host_files = snapshots, host_files

    async def save(self, sandbox: Sandbox, launch: Launch, snapshot: str) -> Snapshot:
        """Afterwards the task takes no step. If this fails, it runs on, and nothing of the snapshot is left."""
        try:
            sandbox.resources.throttle(False)
            if launch.task.durable:
                return await self._save_folder(sandbox, snapshot)
            return await self._save_memory(sandbox, launch, snapshot)
        except BaseException:
            await uninterrupted(self._abandon(sandbox, snapshot))
            raise

    async def _abandon(self, sandbox: Sandbox, snapshot: str) -> None:
        try:
            await in_thread(lambda: self._snapshots.remove(snapshot))
        finally:
            if paused_for(sandbox):
                await resume(sandbox)
            sandbox.resources.throttle(True)

    async def _save_folder(self, sandbox: Sandbox, snapshot: str) -> Snapshot:
        try:
            await durable.pack(sandbox, self._snapshots.begin(snapshot))
            return await in_thread(lambda: self._snapshots.commit(snapshot, RestoreNeeds(runtime=RuntimeName.GVISOR)))
        except BaseException:
            sandbox.thaw()
            raise

    async def _save_memory(self, sandbox: Sandbox, launch: Launch, snapshot: str) -> Snapshot:
        _refuse_probe_output(sandbox)
        folder, mounts = self._snapshots.begin(snapshot), launch.task.lasting_mounts
        await _pause(sandbox, snapshot)
        sandbox.monitor.pause()
        try:
            await memory_image.write(sandbox.control, folder)
            if isinstance(sandbox.containers, Pod) and sandbox.containers.has_exits:
                raise HostError("Could not write the snapshot: one of the task's programs has exited.")
        except HostError:
            with suppress(OSError):  # runsc's own account of this cause is a stack trace.
                if mounts and sandbox.kernel.pid:
                    OpenFiles.of(sandbox, mounts).refuse_deleted()
            raise
        finally:
            sandbox.monitor.resume()

        def commit() -> Snapshot:
            files = OpenFiles.of(sandbox, mounts)
            files.refuse_deleted()  # runsc has not noticed one that was deleted from outside.
            files.record_mounted(folder)
            copies = self._host_files.save(folder, *files.of_the_host(sandbox))
            return self._snapshots.commit(snapshot, compatibility.needs_of(sandbox.record), copies)

        return await in_thread(commit)


def paused_for(sandbox: Sandbox) -> str | None:
    """The snapshot for which its task is, or may be, paused."""
    return read_link(sandbox.folder / "held")


async def _pause(sandbox: Sandbox, snapshot: str) -> None:
    (sandbox.folder / "held").symlink_to(snapshot)
    if (outcome := await sandbox.control.run_to_completion("pause", sandbox.name)).code != 0:
        raise HostError(f"Could not pause the task for its snapshot. runsc says: {outcome.summary}")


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
