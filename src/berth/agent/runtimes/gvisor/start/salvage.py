"""Gets a passive sandbox's writable layer back from a snapshot whose memory no longer suits its volumes.

The layer can only be restored with the memory. So the snapshot is restored in a sandbox of no attempt's, with its
commands killed, with no network, and over **stand-ins** for its volumes, which have only the names that it had open.
That sandbox is saved once it has let go of them. Like a golden snapshot, what results suits any volumes.
"""

import os
import secrets
import stat
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.bundle.mounts import volume_source
from berth.agent.runtimes.gvisor.bundle.spec import MAIN_KEY, SandboxSpec
from berth.agent.runtimes.gvisor.checkpoint import killing, open_files, save
from berth.agent.runtimes.gvisor.checkpoint.open_files import Name
from berth.agent.runtimes.gvisor.checkpoint.staging import run_inside
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.sandbox.volumes import Volumes
from berth.agent.volumes.disks import Disks
from berth.model.api.status import Reason
from berth.model.attempts import Launch
from berth.model.spec.tasks import Outbound, VolumeMount
from berth.system.cancellation import in_thread, uninterrupted


class Salvage:
    def __init__(self, sandboxes: Sandboxes, disks: Disks) -> None:
        self._sandboxes, self._disks = sandboxes, disks

    @asynccontextmanager
    async def sandbox(self, launch: Launch, spec: SandboxSpec, snapshot: Path) -> AsyncIterator[tuple[Sandbox, Path]]:
        """One that is ready for a restore, and the folder to restore. `finish` comes after that."""
        sandbox = await self._sandboxes.build_unclaimed(spec)
        try:
            sandbox.resources.assign_to(launch)
            sandbox.resources.throttle(False)
            await in_thread(partial(killing.write_checkpoint, snapshot, killed := sandbox.folder / "killed"))
            names = open_files.names_in_volumes(snapshot)
            for each in (each for each in launch.volumes if not each.read_only):
                sandbox.blanks[each.name] = disk = await self._disks.store.make_blank(
                    replace(each, origin=None, implied=True)
                )
                entries = [entry for entry in spec.task.volumes if entry.key == each.name]
                await in_thread(partial(disk.seed, partial(_fill, entries, names, _mark(sandbox)), None))
            await sandbox.created(Volumes(launch, spec, await self._disks.provide(launch) | sandbox.blanks, None))
            sandbox.configure(replace(launch.with_outbound(Outbound()), caller=None))
            sandbox.resources.move_to_cpus()
            yield sandbox, killed
        finally:
            await uninterrupted(sandbox.halt())
            self._sandboxes.discard(sandbox)

    async def finish(self, sandbox: Sandbox, spec: SandboxSpec) -> Path:
        """The checkpoint that suits any volumes. It lasts as long as the sandbox."""
        paths = [str(PurePosixPath(spec.image.working_folder, entry.path)) for entry in spec.task.volumes]
        sandbox.resources.throttle(False)
        if (outcome := await run_inside(sandbox, MAIN_KEY, "leaving", [_mark(sandbox), *paths])).code != 0:
            raise HostError(f"Could not end the commands in its snapshot: {outcome.summary}", Reason.RESTORE_FAILED)
        await save.write_scratch(sandbox, folder := sandbox.folder / "salvaged")
        await sandbox.halt()
        return folder


def _mark(sandbox: Sandbox) -> str:
    return f".stand-in-{sandbox.number}"


def _fill(entries: Sequence[VolumeMount], names: Mapping[str, list[Name]], mark: str, files: Path) -> None:
    for entry in entries:
        (top := files / (entry.sub_path or "")).mkdir(exist_ok=True)
        (top / mark).touch()
        for name in names.get(volume_source(entry), ()):
            with suppress(FileExistsError, NotADirectoryError):  # A deleted file had the same name.
                _make(top / os.fsdecode(name.path), name)


def _make(path: Path, name: Name) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(name.mode):
        path.mkdir()
    elif stat.S_ISLNK(name.mode):
        path.symlink_to(secrets.token_hex(8))
    else:
        with path.open("xb") as file:
            file.truncate(name.size_bytes)
