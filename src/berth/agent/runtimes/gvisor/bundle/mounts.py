"""A container's volumes and host folders, and their sources in the sandbox's folder.

gVisor checks what it has cached of either against the host at each use, so it sees what others write there.

Release 20240729 empties a file that is opened with O_TRUNC before it finds that the mount is read-only. So whatever
is read-only inside has a source that is read-only on the host.
"""

import hashlib
import os
from pathlib import Path, PurePosixPath
from typing import Any

from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.bundle import prelude
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.bundle.syscalls import Call
from berth.model.spec.tasks import Mount, VolumeMount

NESTED = "nested"
"""In the sandbox's folder, if it has a mount within a volume. See bootstrap.sh."""

_VOLUMES, _READ_ONLY = "volumes", "read-only"
_ASIDE = PurePosixPath("/dev")
"""The gofer shows a volume in the root too, below its mount point. Here gVisor's own /dev covers that."""


def volume_source(entry: VolumeMount) -> str:
    """Where in the sandbox's folder its disk is to be mounted."""
    return f"{_VOLUMES}/{_digest(entry.key, entry.sub_path, entry.read_only)}"


def is_volume_source(source: str) -> bool:
    return source.startswith(f"{_VOLUMES}/")


def of_container(sandbox: Path, root: Root, spec: SandboxSpec) -> list[dict[str, Any]]:
    """Make their mount points, which runsc could not where the image is read-only, and describe them."""
    folder = PurePosixPath(spec.image.working_folder)
    volumes = [_volume(sandbox, root, folder / entry.path, entry) for entry in spec.task.volumes]
    mounts = [*(_host(root, folder / mount.path, mount) for mount in spec.task.mounts), *volumes]
    points = {PurePosixPath(each["destination"]) for each in volumes}
    if any(points.intersection(root.resolve(PurePosixPath(each["destination"])).parents) for each in mounts):
        (sandbox / NESTED).touch()
    return mounts


def fstab(sandbox: Path, spec: SandboxSpec) -> list[tuple[str, str, str, str]]:
    """The lines that complete the sources of all its containers."""
    lines = []
    for host in sorted({mount.host for each in spec.containers for mount in each.task.mounts if mount.read_only}):
        (point := sandbox / _READ_ONLY / _digest(host)).parent.mkdir(exist_ok=True)
        if Path(host).is_dir():
            point.mkdir()
        else:
            point.touch()
        lines.append((host, str(point), "none", "bind,ro"))
    if (volumes := sandbox / _VOLUMES).exists():
        lines.append((str(volumes), str(volumes), "none", "bind,shared"))
    return lines


def showing_through(spec: SandboxSpec, entry: VolumeMount) -> list[PurePosixPath]:
    """The folders of `image: host` within a volume, relative to it. Berth's Python is often in a home folder."""
    point = PurePosixPath(spec.image.working_folder, entry.path)
    paths = (PurePosixPath(path) for path in spec.image.host_paths)
    within = [path.relative_to(point) for path in paths if point in path.parents and Path(path).is_dir()]
    return [] if entry.read_only else within


def set_aside(mounts: list[dict[str, Any]], root: Root, spec: SandboxSpec) -> list[Call]:
    """On `image: host`, have runsc mount the volumes where they hide nothing, and a prelude put them in place.

    That is so for all of them, since a snapshot knows each by where runsc mounted it, and the host's folders can move.
    """
    folder = PurePosixPath(spec.image.working_folder)
    entries = {root.resolve(folder / entry.path): entry for entry in spec.task.volumes if not spec.image.digest}
    calls = []
    for index, point in enumerate(sorted(point for point in entries if entries.keys().isdisjoint(point.parents))):
        root.add_folder(aside := _ASIDE / f".volume{index}")
        for mount in mounts:
            if (destination := PurePosixPath(mount["destination"])).is_relative_to(point):
                mount["destination"] = str(aside / destination.relative_to(point))
        calls += [prelude.bind(point / each, aside / each) for each in showing_through(spec, entries[point])]
        calls += [prelude.bind(aside, point), *prelude.remove_mount(aside)]
    return calls


def _host(root: Root, path: PurePosixPath, mount: Mount) -> dict[str, Any]:
    tasks.check_mount(mount)
    with tasks.placing(mount.path):
        if Path(mount.host).is_dir():
            root.add_folder(path)
        else:
            root.add_file(path, "")
    source = f"{_READ_ONLY}/{_digest(mount.host)}" if mount.read_only else mount.host
    return _bind(os.path.normpath(path), source, read_only=mount.read_only)


def _volume(sandbox: Path, root: Root, path: PurePosixPath, entry: VolumeMount) -> dict[str, Any]:
    with tasks.placing(entry.path):
        root.add_folder(path)
    (sandbox / (source := volume_source(entry))).mkdir(parents=True, exist_ok=True)
    return _bind(str(root.resolve(path)), source, read_only=entry.read_only)


def _bind(destination: str, source: str, *, read_only: bool) -> dict[str, Any]:
    options = ["bind", "ro" if read_only else "rw"]
    return {"destination": destination, "type": "bind", "source": source, "options": options}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
