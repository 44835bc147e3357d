"""A container's writable layer, which holds all that it writes outside its mounts, /tmp included.

gVisor keeps the layer's names in memory and its contents in one file of the host's, and refuses a write past its size.
A current release needs only a flag for that. An older one can give a size to a tmpfs, but not to its own overlay. There
the root is read-only, and a prelude lays such a tmpfs over it before the task's program starts.

A file system of the host's with that size would not do: gVisor clears reused pages through a mapping, and so dies
if a program writes again just after it has met a full disk.
"""

from pathlib import Path, PurePosixPath
from typing import Any

from berth.agent.runtimes.gvisor.bundle import prelude
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import LAYERS, SandboxSpec
from berth.agent.runtimes.gvisor.bundle.syscalls import Call

# runsc covers an empty /tmp with a tmpfs unless a mount is listed there, and it skips one of an unknown type.
_TMP_IN_LAYER = {"destination": "/tmp", "type": "layer", "source": "layer"}
_NEW_ROOT = prelude.FOLDER / "root"
_IMPLIED_MOUNTS = ("/dev", "/proc", "/sys")


def add_to(config: dict[str, Any], sandbox: Path, root: Root, spec: SandboxSpec) -> list[Call]:
    """Complete a container's configuration, which has all of its other mounts. Returns what is left for a prelude."""
    (source := sandbox / LAYERS / spec.key).mkdir(parents=True)
    points = [mount["destination"] for mount in config["mounts"]]
    if _TMP_IN_LAYER["destination"] not in points:
        config["mounts"].append(_TMP_IN_LAYER)
    if spec.runsc.can_size_root:
        return []
    options = ["mode=755", f"size={spec.disk_bytes}"]
    config["mounts"].append({"destination": str(_NEW_ROOT), "type": "bind", "source": str(source), "options": options})
    config["root"] |= {"readonly": True}
    for path in (_NEW_ROOT, *map(PurePosixPath, _IMPLIED_MOUNTS)):
        root.add_folder(path)
    return _change_root({root.resolve(PurePosixPath(each)) for each in (*_IMPLIED_MOUNTS, *points)})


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


def _change_root(mount_points: set[PurePosixPath]) -> list[Call]:
    outermost = sorted(point for point in mount_points if mount_points.isdisjoint(point.parents))
    return [
        ("mount", "overlay", _NEW_ROOT, "overlay", 0, f"lowerdir=/,upperdir={_NEW_ROOT}"),
        *(prelude.bind(point, f"{_NEW_ROOT}{point}") for point in outermost),
        ("pivot_root", _NEW_ROOT, f"{_NEW_ROOT}{_NEW_ROOT}"),
        *prelude.remove_mount(_NEW_ROOT),
    ]
