"""Writes a sandbox's snapshot: all of its memory and files, or else just its durable folder.

The task is paused first, so that it does nothing that its snapshot would not know of. A checkpoint without
`--leave-running` would stop it too, but one that failed would then end it. The link `held` is made before the pause.
"""

import asyncio
import os
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from berth.agent.host import HostError
from berth.agent.linux.disk import read_link
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable
from berth.agent.runtimes.gvisor.checkpoint.deleted_epoll import silence_deleted_entries
from berth.agent.runtimes.gvisor.checkpoint.open_files import OpenFiles
from berth.agent.runtimes.gvisor.images.host_files import HostFilePool
from berth.agent.runtimes.gvisor.releases.runsc import OLDEST_RELEASE
from berth.agent.runtimes.gvisor.sandbox.containers import Pod
from berth.agent.runtimes.gvisor.sandbox.control import Control
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.attempts import Launch, RestoreNeeds, Snapshot
from berth.model.runtimes import RuntimeName
from berth.model.timeouts import stretched
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted

_RESUME_TIMEOUT_S = stretched(30)
_ARGUMENT = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
_REQUEST = msgspec.json.encode({"method": "containerManager.Checkpoint", "arg": _ARGUMENT})
_FILES = ("checkpoint.img", "pages_meta.img", "pages.img")
_MAX_REPLY_BYTES = 1 << 20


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


class _Reply(msgspec.Struct):
    success: bool
    err: str


async def _write_memory(control: Control, folder: Path) -> None:
    """Have gVisor write a paused sandbox's memory and kernel state. Every workaround for an old release is here.

    A release that cannot save an open connection resets each as it comes to it while it writes the kernel's state.
    That wakes epoll, whose ready list is then saved half changed, and Node or uvicorn spins for ever after the restore.
    Only gVisor knows all the connections, and nothing but a save makes it reset them. So it first saves to /dev/null:
    that walks the kernel's state and writes no memory to disk.
    """
    runsc = control.runsc
    if not runsc.saves_open_connections:
        await _save_over_socket(control, [Path(os.devnull)] * len(_FILES))
    if runsc.date == OLDEST_RELEASE:  # The request is known to be all that this one needs, and spares runsc's start.
        await _save_over_socket(control, [folder / file for file in _FILES])
    else:
        options = ("--leave-running", "--compression=none", f"--image-path={folder}")
        outcome = await control.run_to_completion("checkpoint", *options, control.name)
        outcome.require("Could not write the snapshot. runsc says:")
    if not runsc.restores_epoll_soundly:
        await in_thread(lambda: silence_deleted_entries(folder))


async def _save_over_socket(control: Control, files: Sequence[Path]) -> None:
    """runsc insists on creating the files of a checkpoint, so this goes straight to the sandbox's control socket."""
    with socket.socket(socket.AF_UNIX) as connection:
        with ExitStack() as stack:
            # The whole path may be too long for a socket's.
            stack.callback(os.close, folder := os.open(control.folder / "state", os.O_PATH))
            connection.connect(f"/proc/self/fd/{folder}/runsc-{control.name}.sock")
            socket.send_fds(connection, [_REQUEST], [stack.enter_context(file.open("wb")).fileno() for file in files])
        connection.shutdown(socket.SHUT_WR)  # So that the connection ends with the reply.
        connection.setblocking(False)
        reply = b""
        while data := await asyncio.get_running_loop().sock_recv(connection, _MAX_REPLY_BYTES - len(reply)):
            reply += data
    try:
        outcome = msgspec.json.decode(reply, type=_Reply)
    except msgspec.DecodeError:
        raise HostError("Could not write the snapshot: the sandbox has exited.") from None
    if not outcome.success:
        raise HostError(f"Could not write the snapshot. gVisor says: {outcome.err}")
