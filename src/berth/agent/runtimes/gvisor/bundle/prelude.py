"""A container's first program, where its mounts must be rearranged in ways that runsc has no setting for.

It starts as root with the right to mount, makes its calls, removes itself, and becomes the task's user and program.
"""

from array import array
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from berth.agent.runtimes.gvisor.bundle import syscalls
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import CAPABILITIES, SandboxSpec
from berth.agent.runtimes.gvisor.bundle.syscalls import Call
from berth.agent.runtimes.gvisor.images.store import Image

FOLDER = PurePosixPath("/.berth")
"""It is gone when the task starts."""

_PROGRAM = FOLDER / "prelude"
_CAPABILITIES = CAPABILITIES | {"CAP_SYS_ADMIN": 21, "CAP_MKNOD": 27}
"""An overlay keeps those of its maker, and needs these to mark what has been deleted."""
_BIND_WITH_SUBMOUNTS, _DETACH, _DROP_BOUND, _CWD, _REMOVE_FOLDER = 0x5000, 2, 24, -100, 0x200


def bind(source: PurePosixPath | str, target: PurePosixPath | str) -> Call:
    return ("mount", source, target, 0, _BIND_WITH_SUBMOUNTS)


def remove_mount(point: PurePosixPath) -> list[Call]:
    return [("umount2", point, _DETACH), ("unlinkat", _CWD, point, _REMOVE_FOLDER)]


def add_to(config: dict[str, Any], root: Root, spec: SandboxSpec, calls: Sequence[Call]) -> None:
    process = config["process"]
    command, folder = process["args"], PurePosixPath(process["cwd"])
    paths = root.candidates(command[0], spec.environment.get("PATH", ""), folder) if command else []
    mounted = {PurePosixPath(mount["destination"]) for mount in config["mounts"] if mount["type"] == "bind"}
    mounted |= {folder / entry.path for entry in spec.task.volumes}
    if not any(root.is_program(path) or mounted & {path, *path.parents} for path in paths):
        return  # It is left for runsc to report.
    removal: list[Call] = [("unlinkat", _CWD, _PROGRAM), ("unlinkat", _CWD, FOLDER, _REMOVE_FOLDER)]
    calls = [*calls, *removal, ("chdir", folder), *_become_user(spec.image)]
    root.add_file(_PROGRAM, syscalls.program(calls, command, paths))
    capabilities = {kind: list(_CAPABILITIES) for kind in process["capabilities"]}
    process |= {"args": [str(_PROGRAM), *command], "user": {"uid": 0, "gid": 0}, "capabilities": capabilities}


def _become_user(image: Image) -> list[Call]:
    """What leaves the bounding set here, execve takes from the other sets."""
    dropped = [number for name, number in _CAPABILITIES.items() if image.uid or name not in CAPABILITIES]
    return [
        *(("fchown", descriptor, image.uid, image.gid) for descriptor in (1, 2)),  # So that /dev/stdout opens.
        *(("prctl", _DROP_BOUND, number) for number in dropped),
        ("setgroups", len(image.groups), array("I", image.groups).tobytes()),
        ("setgid", image.gid),
        ("setuid", image.uid),
    ]
