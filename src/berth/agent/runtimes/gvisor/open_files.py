"""The host's files that a saved task has open. A snapshot holds only their paths, by which they are opened again.

Those in a mount are the user's, and may go at any time. runsc would not say which one it misses.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from berth.agent.linux.disk import read_record, write_record
from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.gvisor import host_image
from berth.agent.runtimes.gvisor.bundle import ACTOR_FILE
from berth.agent.runtimes.gvisor.images import RuntimeConfig
from berth.agent.runtimes.gvisor.sandbox import Sandbox
from berth.model.attempts import Snapshot
from berth.model.status import Reason
from berth.model.tasks import Mount

_MOUNTED_FILES = "mounted-files.json"


@dataclass(frozen=True)
class OpenFiles:
    in_root: dict[str, os.stat_result]
    """By their paths in the sandbox."""
    mounted: dict[bytes, os.stat_result]
    """By their paths on the host, which need not be text."""

    @classmethod
    def of(cls, sandbox: Sandbox, mounts: Sequence[Mount]) -> Self:
        """To be called straight after a checkpoint, for which gVisor closes the files that it merely cached."""
        held, landmark = sandbox.open_files(), (sandbox.folder / "shared").stat()
        # The paths are as gVisor's file server sees them, which has the root somewhere below its own.
        found = next((path for path, status in held if os.path.samestat(status, landmark)), None)
        config = read_record(sandbox.folder / "config.json", RuntimeConfig)
        if found is None or config is None:
            raise HostError("Could not write the snapshot: the sandbox does not show which files it depends on.")
        sources = {Path(os.path.normpath(Path(config.process.cwd, mount.path))): mount.host for mount in mounts}
        base, files = found.removesuffix(str(ACTOR_FILE.parent)), cls({}, {})
        for seen, status in held:
            path = Path(seen.removeprefix(base))
            if point := max(filter(path.is_relative_to, sources), default=None):
                files.mounted[bytes(sources[point] / path.relative_to(point))] = status
            elif str(path) not in files.in_root or host_image.is_the_hosts(str(path), status):
                files.in_root[str(path)] = status
        return files

    def refuse_deleted(self) -> None:
        for path, status in self.mounted.items():
            if status.st_nlink == 0:
                raise HostError(
                    f"Could not write the snapshot: the task has {_shown(path)} open, which has been deleted or "
                    "replaced, and so could not be opened again. Keep temporary files out of mounted folders."
                )

    def record_mounted(self, snapshot_folder: Path) -> None:
        if self.mounted:
            write_record(snapshot_folder / _MOUNTED_FILES, sorted(self.mounted))


def check_mounted(snapshot: Snapshot, snapshot_folder: Path) -> None:
    for path in read_record(snapshot_folder / _MOUNTED_FILES, list[bytes]) or ():
        if not os.path.lexists(path):
            raise HostError(
                f"Snapshot {snapshot.id} cannot be restored: the task had {_shown(path)} open, which this node "
                "does not have. Leave its files in place, and mount a folder that its nodes share.",
                Reason.RESTORE_FAILED,
            )


def _shown(path: bytes) -> str:
    return f'"{path.decode(errors="replace")}"'
