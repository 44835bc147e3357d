"""Writes a sandbox's snapshot: all of its memory and files, or else just its durable folder."""

from contextlib import suppress
from pathlib import Path

from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable
from berth.agent.runtimes.gvisor.checkpoint.deleted_epoll import silence_deleted_entries
from berth.agent.runtimes.gvisor.checkpoint.open_files import OpenFiles
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.agent.runtimes.gvisor.rootfs.host_files import HostFilePool
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch, Needs, Snapshot
from berth.model.spec.tasks import RuntimeName
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, to_the_end


class Checkpoints:
    def __init__(self, snapshots: SnapshotFolder, host_files: HostFilePool) -> None:
        self._snapshots, self._host_files = snapshots, host_files

    async def take(self, sandbox: Sandbox, runsc: Runsc, launch: Launch, snapshot: str) -> Snapshot:
        """Afterwards the task takes no step. If this fails, it runs on, and nothing of the snapshot is left."""
        try:
            sandbox.throttle(False)
            if launch.task.durable:
                return await self._save_folder(sandbox, snapshot)
            return await self._save_memory(sandbox, runsc, launch, snapshot)
        except BaseException:
            await to_the_end(self._go_on_without(sandbox, runsc, snapshot))
            raise

    async def _go_on_without(self, sandbox: Sandbox, runsc: Runsc, snapshot: str) -> None:
        try:
            await in_thread(lambda: self._snapshots.remove(snapshot))
        finally:
            if sandbox.held_for:
                await sandbox.let_go(runsc)
            sandbox.throttle(True)

    async def _save_folder(self, sandbox: Sandbox, snapshot: str) -> Snapshot:
        try:
            await durable.pack(sandbox, self._snapshots.begin(snapshot))
            return await in_thread(lambda: self._snapshots.commit(snapshot, Needs(runtime=RuntimeName.GVISOR)))
        except BaseException:
            sandbox.thaw()
            raise

    async def _save_memory(self, sandbox: Sandbox, runsc: Runsc, launch: Launch, snapshot: str) -> Snapshot:
        if sandbox.holds_probe_output():
            raise HostError(
                "Could not write the snapshot: a process left behind by the readiness probe holds the probe's "
                "input or output, which cannot be restored. Have the probe redirect them, or wait for it."
            )
        folder, mounts = self._snapshots.begin(snapshot), launch.task.lasting_mounts
        await sandbox.hold(runsc, snapshot)
        try:
            await _write(sandbox, runsc, folder)
        except HostError:
            with suppress(OSError):  # runsc's own account of this cause is a stack trace.
                if mounts and sandbox.pid:
                    OpenFiles.of(sandbox, mounts).refuse_deleted()
            raise

        def commit() -> Snapshot:
            files = OpenFiles.of(sandbox, mounts)
            files.refuse_deleted()  # runsc has not noticed one that was deleted from outside.
            files.record_mounted(folder)
            copies = self._host_files.save(folder, *files.of_the_host(sandbox))
            return self._snapshots.commit(snapshot, compatibility.needs_of(sandbox.record), copies)

        return await in_thread(commit)


async def _write(sandbox: Sandbox, runsc: Runsc, folder: Path) -> None:
    await sandbox.checkpoint(runsc, folder)
    if not runsc.restores_epoll_soundly:
        await in_thread(lambda: silence_deleted_entries(folder))
    if sandbox.crew and sandbox.crew.has_exits:
        raise HostError("Could not write the snapshot: one of the task's programs has exited.")
