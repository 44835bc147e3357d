"""The host's files that a saved task has open. gVisor saves only their paths, by which it opens them again.

Those in a mount are the user's, and may go at any time. runsc would not say which one it misses.
"""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from msgspec import Struct

from berth.agent.host import HostError
from berth.agent.linux.disk import read_record, write_record
from berth.agent.runtimes.gvisor.bundle.mounts import is_volume_source
from berth.agent.runtimes.gvisor.bundle.root import is_placed
from berth.agent.runtimes.gvisor.bundle.spec import ACTOR_FILE, MAIN_KEY, TASK_CONFIG
from berth.agent.runtimes.gvisor.bundle.writer import root_folder
from berth.agent.runtimes.gvisor.images.host_files import Dependencies, HostFile, listing_digest
from berth.agent.runtimes.gvisor.images.host_image import host_image
from berth.agent.runtimes.gvisor.images.store import RuntimeConfig
from berth.agent.runtimes.gvisor.sandbox.control import OpenFile
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.model.api.status import Reason
from berth.model.attempts import Snapshot
from berth.model.spec.tasks import Mount

_MOUNTED_FILES, _VOLUME_FILES = "mounted-files.json", "volume-files.json"


class Name(Struct, frozen=True, array_like=True):
    """Something that was open in a volume."""

    path: bytes
    mode: int
    size_bytes: int


class OpenFiles(Struct, frozen=True):
    in_root: list[OpenFile]
    """With their paths in the sandbox."""
    mounted: dict[bytes, os.stat_result]
    """By their paths on the host, which need not be text."""

    @classmethod
    def of(cls, sandbox: Sandbox, mounts: Sequence[Mount]) -> Self:
        """To be called straight after a checkpoint, for which gVisor closes the files that it merely cached."""
        held, landmark = sandbox.kernel.open_files(), (sandbox.folder / "shared").stat()
        # The paths are as the gofer sees them, which has the root somewhere below its own.
        found = next((each.path for each in held if os.path.samestat(each.status, landmark)), None)
        config = sandbox.control.config()
        if found is None or config is None:
            raise HostError("Could not write the snapshot: the sandbox does not show which files it depends on.")
        sources = {Path(os.path.normpath(Path(config.process.cwd, mount.path))): mount.host for mount in mounts}
        base, files = found.removesuffix(str(ACTOR_FILE.parent)), cls([], {})
        for each in held:
            path = Path(each.path.removeprefix(base))
            if point := max(filter(path.is_relative_to, sources), default=None):
                files.mounted[bytes(sources[point] / path.relative_to(point))] = each.status
            elif not path.is_relative_to(ACTOR_FILE.parent):
                files.in_root.append(each._replace(path=str(path)))
        return files

    def of_the_host(self, sandbox: Sandbox) -> tuple[dict[str, Dependencies], dict[HostFile, Path]]:
        """What each container on `image: host` holds that is not its task's own, and where to read each file."""
        digests = {MAIN_KEY: sandbox.record.image_digest} | sandbox.record.other_images
        if not (containers := {key: its_id for key, its_id in sandbox.containers.ids.items() if not digests.get(key)}):
            return {}, {}
        dependencies: dict[str, Dependencies] = {}
        contents: dict[HostFile, Path] = {}
        shown = tuple(f"{folder}/" for folder in host_image().host_paths)
        built_at_ns = (sandbox.folder / "record.json").stat().st_mtime_ns
        by_mount = [(_mount_of(each), each) for each in self.in_root]
        for key, container in containers.items():
            gofer = sandbox.control.state_of(container).gofer_pid
            its_mounts, root = _mounts_seen_by(gofer), root_folder(sandbox.folder, key)
            volumes = tuple(f"{point}/" for point in volume_points(sandbox, key))
            held = [each for mount, each in by_mount if mount in its_mounts and not f"{each.path}/".startswith(volumes)]
            if layer := sandbox.record.layers.get(key):
                held = [each for each in held if not _is_of_layer(layer, each)]
            files = {
                HostFile.of(each.path, each.status): each.descriptor
                for each in held
                if stat.S_ISREG(each.status.st_mode) and not is_placed(root, each.path, each.status)
            }
            open_folders = (each.path for each in held if stat.S_ISDIR(each.status.st_mode))
            folders = {path for path in open_folders if f"{path}/".startswith(shown)}
            listings = {path: listing_digest(path, built_at_ns) for path in sorted(folders)}
            dependencies[key] = Dependencies(tuple(sorted(files, key=lambda file: file.path)), listings)
            contents |= files
        return dependencies, contents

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

    def record_in_volumes(self, sandbox: Sandbox, snapshot_folder: Path) -> None:
        """Of a sandbox with one container."""
        config, names = sandbox.control.config(), dict[str, list[Name]]()
        sources = {Path(each.destination): each.source for each in config.mounts} if config else {}
        for path, status in {Path(each.path): each.status for each in self.in_root if each.status.st_nlink}.items():
            point = next((each for each in path.parents if each in sources), None)
            if point and is_volume_source(sources[point]):
                name = Name(bytes(path.relative_to(point)), status.st_mode, status.st_size)
                names.setdefault(sources[point], []).append(name)
        write_record(snapshot_folder / _VOLUME_FILES, names)


def names_in_volumes(snapshot_folder: Path) -> dict[str, list[Name]]:
    """By the source of each volume's mount."""
    return read_record(snapshot_folder / _VOLUME_FILES, dict[str, list[Name]]) or {}


def volume_points(sandbox: Sandbox, key: str) -> list[str]:
    """Where runsc has mounted the volumes of one of its containers."""
    config = read_record(root_folder(sandbox.folder, key).with_name(TASK_CONFIG), RuntimeConfig)
    return [each.destination for each in config.mounts if is_volume_source(each.source)] if config else []


def _is_of_layer(layer: str, file: OpenFile) -> bool:
    """A built image's own files never change. A folder that the host has too is the host's."""
    is_shared = stat.S_ISDIR(file.status.st_mode) and Path(file.path).is_dir()
    return os.path.lexists(f"{layer}{file.path}") and not is_shared


def _mount_of(file: OpenFile) -> str | None:
    """None for one that has been closed meanwhile, as those of the checkpoint's own request are."""
    try:
        details = (file.descriptor.parent.with_name("fdinfo") / file.descriptor.name).read_text()
    except FileNotFoundError:
        return None
    return details.partition("mnt_id:")[2].split()[0]


def _mounts_seen_by(pid: int) -> set[str]:
    """Each container's gofer has mounts of its own, which tells whose a file is when its path cannot."""
    return {line.split()[0].decode() for line in Path(f"/proc/{pid}/mountinfo").read_bytes().splitlines()}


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
