"""A container's writable layer, which holds all that it writes outside its mounts, /tmp included.

gVisor keeps the layer's names in memory and its contents in one file of the host's, and refuses a write past its size.
A current release needs only a flag for that. An older one can give a size to a tmpfs, but not to its own overlay. There
the root is read-only, and a prelude lays such a tmpfs over it before the task's program starts.

A file system of the host's with that size would not do: gVisor clears reused pages through a mapping, and so dies
if a program writes again just after it has met a full disk.
"""

from array import array
from pathlib import Path, PurePosixPath
from typing import Any

from berth.agent.runtimes.gvisor.bundle import prelude
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import CAPABILITIES, LAYERS, SandboxSpec
from berth.agent.runtimes.gvisor.images.store import Image

# runsc covers an empty /tmp with a tmpfs unless a mount is listed there, and it skips one of an unknown type.
_TMP_IN_LAYER = {"destination": "/tmp", "type": "layer", "source": "layer"}

_SETUP = PurePosixPath("/.berth")
_PRELUDE, _NEW_ROOT = _SETUP / "prelude", _SETUP / "root"
_IMPLIED_MOUNTS = ("/dev", "/sys")
_SETUP_CAPABILITIES = CAPABILITIES | {"CAP_SYS_ADMIN": 21, "CAP_MKNOD": 27}
"""The overlay keeps them, to mark what has been deleted."""
_BIND_WITH_SUBMOUNTS, _DETACH, _DROP_BOUND, _CWD, _FOLDER = 0x5000, 2, 24, -100, 0x200


def add_to(config: dict[str, Any], sandbox: Path, root: Root, spec: SandboxSpec) -> None:
    """Complete a container's configuration, which has all of its other mounts."""
    (sandbox / LAYERS / spec.key).mkdir(parents=True)
    if not spec.runsc.can_size_root:
        _add_prelude(config, root, spec)
        config["root"] |= {"readonly": True}
        options = ["mode=755", f"size={spec.disk_bytes}"]
        source = str(sandbox / LAYERS / spec.key)
        config["mounts"].append({"destination": str(_NEW_ROOT), "type": "bind", "source": source, "options": options})
    if all(mount["destination"] != _TMP_IN_LAYER["destination"] for mount in config["mounts"]):
        config["mounts"].append(_TMP_IN_LAYER)


def hints(sandbox: Path, spec: SandboxSpec) -> dict[str, str]:
    """Annotations for the first container, which turn each of those bind mounts into a tmpfs with a file behind it."""
    if spec.layer_in_memory or spec.runsc.can_size_root:
        return {}
    # With any other `share` it would outlast an init program's container, and no snapshot could be restored.
    return {
        f"dev.gvisor.spec.mount.layer{index}.{field}": value
        for index, each in enumerate(spec.containers)
        for field, value in {"source": str(sandbox / LAYERS / each.key), "type": "tmpfs", "share": "shared"}.items()
    }


def _add_prelude(config: dict[str, Any], root: Root, spec: SandboxSpec) -> None:
    process = config["process"]
    command, folder, search_path = process["args"], PurePosixPath(process["cwd"]), spec.environment.get("PATH", "")
    for path in (_NEW_ROOT, *map(PurePosixPath, (*_IMPLIED_MOUNTS, "/proc"))):
        root.add_folder(path)
    listed = (*_IMPLIED_MOUNTS, *(mount["destination"] for mount in config["mounts"]))
    points = {root.resolve(PurePosixPath(each)) for each in listed}
    paths = root.candidates(command[0], search_path, folder) if command else []
    if not any(root.is_program(path) or points & {path, *path.parents} for path in paths):
        return  # It is left for runsc to report.
    outermost = sorted(point for point in points if points.isdisjoint(point.parents))
    calls = [*_change_root(outermost), *_become_user(spec.image), ("chdir", folder)]
    root.add_file(_PRELUDE, prelude.program(calls, command, paths))
    capabilities = {kind: list(_SETUP_CAPABILITIES) for kind in process["capabilities"]}
    process |= {"args": [str(_PRELUDE), *command], "user": {"uid": 0, "gid": 0}, "capabilities": capabilities}


def _change_root(mount_points: list[PurePosixPath]) -> list[prelude.Call]:
    return [
        ("mount", "overlay", _NEW_ROOT, "overlay", 0, f"lowerdir=/,upperdir={_NEW_ROOT}"),
        *(("mount", point, f"{_NEW_ROOT}{point}", 0, _BIND_WITH_SUBMOUNTS) for point in mount_points),
        ("pivot_root", _NEW_ROOT, f"{_NEW_ROOT}{_NEW_ROOT}"),
        ("umount2", _NEW_ROOT, _DETACH),
        ("unlinkat", _CWD, _PRELUDE),
        ("unlinkat", _CWD, _NEW_ROOT, _FOLDER),
        ("unlinkat", _CWD, _SETUP, _FOLDER),
    ]


def _become_user(image: Image) -> list[prelude.Call]:
    """What leaves the bounding set here, execve takes from the other sets."""
    dropped = [number for name, number in _SETUP_CAPABILITIES.items() if image.uid or name not in CAPABILITIES]
    return [
        *(("fchown", descriptor, image.uid, image.gid) for descriptor in (1, 2)),  # So that /dev/stdout opens.
        *(("prctl", _DROP_BOUND, number) for number in dropped),
        ("setgroups", len(image.groups), array("I", image.groups).tobytes()),
        ("setgid", image.gid),
        ("setuid", image.uid),
    ]
