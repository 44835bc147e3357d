"""What runsc needs in a sandbox's folder: `config.json`, and a root that `fstab` completes.

`root/` holds only what is particular to the task. The image is mounted under or into it, read-only and in the
sandbox's own mount namespace, so nothing is copied and the host's mount table never changes.

With init programs or companions there is a bundle for each in `members/`. A sandbox ends with its first container,
so that is then a pause container, in `idler/`.
"""

import os
import re
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from berth.agent.names.rules import RESOLVER
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.pause_container import write_pause_program
from berth.agent.runtimes.common.programs import Role
from berth.agent.runtimes.gvisor.bundle import launcher, layer, mounts, prelude, virtualenv
from berth.agent.runtimes.gvisor.bundle.root import Root
from berth.agent.runtimes.gvisor.bundle.spec import (
    ACTOR_FILE,
    ALARMS_FILE,
    API_FILES,
    CAPABILITIES,
    MAIN_KEY,
    TASK_CONFIG,
    SandboxSpec,
)
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.network.namespace import HOST_FROM_INSIDE
from berth.guest.provisioning import USER_ID
from berth.model.attempts import Launch
from berth.model.directory import DOMAIN
from berth.model.spec.tasks import SHARED_MEMORY, Task
from berth.net.addresses import LOOPBACK

KEY_FILE = ACTOR_FILE.with_name("key")
USAGE_FILE = ACTOR_FILE.with_name(".memory")

_IDENTITY = (ACTOR_FILE, ALARMS_FILE, *API_FILES.values())

_FOR_OTHERS = "shared-with-others"
"""What companions see in /run/berth. The guest's key and settings would give them the task's secrets."""
_USERS_HOME = PurePosixPath("/home/user")
_TMP = PurePosixPath("/tmp")
_SHM_SOURCE = "/shm"
_CRI = "io.kubernetes.cri"

_RESOLV_CONF = f"nameserver {RESOLVER}\n"
_MAX_OPEN_FILES = 65536


def container_folder(folder: Path, key: str) -> Path:
    return folder / "members" / key


def root_folder(folder: Path, key: str) -> Path:
    return (folder if key == MAIN_KEY else container_folder(folder, key)) / "root"


def write_bundle(folder: Path, spec: SandboxSpec, private: Path, name: str = "", usage: Path | None = None) -> None:
    """`private` is a folder of the host's that stays hidden even if it lies within what the image shows.

    A sandbox of several containers needs its `name`. `usage` is its cgroup's `memory.stat`, for an actor's guest.
    """
    for shared in (shares := [folder / name for name in ("shared", _FOR_OTHERS)[: 1 + spec.is_pod]]):
        shared.mkdir()
        shared.chmod(0o755)
    if spec.for_actor:
        _write_placeholders(folder, spec.task)
    # Release 20240729 takes a file in this folder as the sign of the host's own network namespace, and
    # refuses to run; but recent kernels show that file in every namespace.
    fstab = [("none", "/proc/sys/net/core", "tmpfs", "ro")]
    fstab += [(str(shared), str(shared), "none", "bind,ro") for shared in shares]
    if spec.memory_bytes:  # What runsc reads here is what `free` shows inside.
        (folder / "meminfo").write_text(f"MemTotal: {spec.memory_bytes >> 10} kB\n")
        fstab.append((str(folder / "meminfo"), "/proc/meminfo", "none", "bind,ro"))
        if spec.for_actor and usage:
            fstab.append((str(usage), str(shared_file(folder, USAGE_FILE)), "none", "bind,ro"))
    config = _lay_out(folder, folder, spec, shared="shared")
    _write_config(folder, config | {"annotations": layer.hints(folder, spec)})
    fstab += _image_mounts(folder, folder, spec, private)
    if spec.is_pod:
        _write_pause_bundle(folder / "idler", spec)
        _write_container(folder, MAIN_KEY, name, config)
        for other in spec.others:
            (place := container_folder(folder, other.key)).mkdir()
            _write_container(folder, other.key, name, _lay_out(folder, place, other, shared=_FOR_OTHERS))
            fstab += _image_mounts(folder, place, other, private)
        in_order = sorted(spec.containers, key=lambda each: each.role.value)
        (folder / "init").write_text("".join(f"{each.key}\n" for each in in_order if each.role is Role.INIT))
        (folder / "crew").write_text("".join(f"{each.key}\n" for each in in_order if each.role is not Role.INIT))
    fstab += mounts.fstab(folder, spec)
    (folder / "fstab").write_bytes(os.fsencode("".join(" ".join(map(_escape, mount)) + "\n" for mount in fstab)))


def _write_root(folder: Path, spec: SandboxSpec) -> Root:
    root, task = Root(folder / "root", spec.image), spec.task
    root.create()
    root.make_room_for(spec.substitutes)
    for name, text in {"/etc/hosts": _hosts(spec), "/etc/resolv.conf": _RESOLV_CONF, **spec.image.files}.items():
        root.add_file(PurePosixPath(name), text)
    root.add_folder(_TMP, mode=0o1777)
    root.add_folder(ACTOR_FILE.parent)
    if spec.for_actor:
        root.add_folder(launcher.OWN_PYTHON)
    working_folder = PurePosixPath(spec.image.working_folder)
    with tasks.placing(spec.image.working_folder):
        root.add_folder(working_folder)
    if not spec.image.digest:
        root.add_folder(_TMP).chmod(0o1777)  # It was made earlier if Berth's Python is within it.
        root.add_folder(PurePosixPath(spec.image.environment["HOME"]))
    if spec.is_provisioned:  # Its guest would make this too late for a new volume.
        os.chown(root.add_folder(_USERS_HOME), USER_ID, USER_ID)
    if spec.has_virtualenv:
        virtualenv.add_to(root)
    for name, contents in tasks.files_of(task).items():
        with tasks.placing(name):
            root.add_file(working_folder / name, contents)
    if task.actor_file:
        with tasks.placing(task.actor_file):
            root.add_link(working_folder / task.actor_file, ACTOR_FILE)
    return root


def _hosts(spec: SandboxSpec) -> str:
    if not (member := spec.caller and spec.caller.member):
        return f"127.0.0.1 localhost {spec.hostname}\n::1 localhost\n"
    return f"127.0.0.1 localhost\n::1 localhost\n{spec.address} {member.full_name}.{DOMAIN} {member.name}\n"


def _lay_out(sandbox: Path, folder: Path, spec: SandboxSpec, shared: str) -> dict[str, Any]:
    """Write one container's root, and give its configuration."""
    root = _write_root(folder, spec)
    its_mounts = mounts.of_container(sandbox, root, spec)
    for name, path in spec.task.scratch.items():
        if path != SHARED_MEMORY:
            with tasks.placing(path):
                root.add_folder(PurePosixPath(path))
        its_mounts.append(_tmpfs(path, _scratch_source(name), spec))
    placing_volumes = mounts.set_aside(its_mounts, root, spec)
    config = _config(spec, _command(spec, root), shared, its_mounts)
    _write_config(folder, config, TASK_CONFIG)
    making_layer = [] if spec.layer_in_memory else layer.add_to(config, sandbox, root, spec)
    if calls := making_layer + placing_volumes:
        prelude.add_to(config, root, spec, calls)
    return config


def _write_config(folder: Path, config: dict[str, Any], name: str = "config.json") -> None:
    (folder / name).touch(0o600)
    (folder / name).write_bytes(msgspec.json.encode(config))


def _write_container(folder: Path, key: str, sandbox: str, config: dict[str, Any]) -> None:
    place = container_folder(folder, key)
    place.mkdir(parents=True, exist_ok=True)
    notes = {f"{_CRI}.container-type": "container", f"{_CRI}.sandbox-id": sandbox, f"{_CRI}.container-name": key}
    absolute = [
        each | ({"source": str(folder / each["source"])} if each["type"] == "bind" else {}) for each in config["mounts"]
    ]
    root = config["root"] | {"path": str(root_folder(folder, key))}
    _write_config(place, config | {"root": root, "mounts": absolute, "annotations": notes})


def _write_pause_bundle(folder: Path, spec: SandboxSpec) -> None:
    """Its annotations have gVisor make one tmpfs for all the mounts of each source."""
    (folder / "root").mkdir(parents=True)
    write_pause_program(folder / "root/idler")
    notes = {f"{_CRI}.container-type": "sandbox", f"{_CRI}.container-name": "idler"}
    sources = {_scratch_source(name) for each in spec.containers for name in each.task.scratch}
    for index, source in enumerate((_SHM_SOURCE, *sorted(sources))):
        hint = {"source": source, "type": "tmpfs", "share": "pod", "options": ",".join(_tmpfs_options(spec))}
        notes |= {f"dev.gvisor.spec.mount.m{index}.{field}": value for field, value in hint.items()}
    process = {"args": ["/idler"], "cwd": "/", "user": {"uid": 0, "gid": 0}, "noNewPrivileges": True}
    root = {"path": "root", "readonly": not spec.layer_in_memory}
    notes |= layer.hints(folder.parent, spec)
    _write_config(folder, _frame(spec) | {"root": root, "process": process, "annotations": notes})


def _scratch_source(name: str) -> str:
    return f"/scratch/{name}"


def _tmpfs(path: str, source: str, spec: SandboxSpec) -> dict[str, object]:
    return {"destination": path, "type": "tmpfs", "source": source, "options": _tmpfs_options(spec)}


def _tmpfs_options(spec: SandboxSpec) -> list[str]:
    size_bytes = min(filter(None, (spec.memory_bytes, spec.task.limits.disk and spec.disk_bytes)), default=None)
    return ["mode=1777", *([f"size={size_bytes}"] if size_bytes else [])]


def shared_file(folder: Path, inside: PurePosixPath, key: str = MAIN_KEY) -> Path:
    """Where the host keeps something that the sandbox in `folder` sees, read-only, in /run/berth."""
    return folder / ("shared" if key == MAIN_KEY else _FOR_OTHERS) / inside.relative_to(ACTOR_FILE.parent)


def identity_files(folder: Path) -> list[Path]:
    """Those from which an actor's programs learn which actor they are."""
    shares = (folder / "shared", folder / _FOR_OTHERS)
    return [file for share in shares for inside in _IDENTITY if (file := share / inside.name).exists()]


def write_identity(folder: Path, launch: Launch) -> None:
    """Write an actor's name and, as files, what any other task would find in its environment."""
    assert launch.actor
    _write_shared(folder, ACTOR_FILE, launch.actor.name)
    _write_shared(folder, ALARMS_FILE, launch.alarm_url.replace(LOOPBACK, HOST_FROM_INSIDE))
    if launch.task.api:
        variables = launch.task.env | tasks.addresses_through(HOST_FROM_INSIDE, launch)
        for name in API_FILES.keys() & variables:
            _write_shared(folder, API_FILES[name], variables[name])


def _write_placeholders(folder: Path, task: Task) -> None:
    """These are filled in later. But a snapshot may have one open, and is restored only if it is there."""
    for inside in (KEY_FILE, USAGE_FILE):
        tasks.write_task_file(shared_file(folder, inside), "")
    for inside in _IDENTITY if task.api else (ACTOR_FILE, ALARMS_FILE):
        _write_shared(folder, inside, "unknown")  # Not empty, or reading it would go unnoticed.


def _write_shared(folder: Path, inside: PurePosixPath, text: str) -> None:
    tasks.write_task_file(shared_file(folder, inside), text)
    if (folder / _FOR_OTHERS).exists():
        tasks.write_task_file(folder / _FOR_OTHERS / inside.name, text)


def _command(spec: SandboxSpec, root: Root) -> list[str]:
    image, environment = spec.image, spec.environment
    if spec.task.passive:
        return launcher.guest_command(launcher.images_python(root, environment), "first")
    command = tasks.expand(spec.task.commands[0], tasks.expandable(environment, spec.secrets))
    if not spec.task.command:
        command = [*image.entrypoint, *command] if command else list(image.command)
    if spec.for_actor and spec.role is Role.MAIN and not spec.task.durable:
        return launcher.with_launcher(command, root, environment, PurePosixPath(image.working_folder))
    return command


def _image_mounts(sandbox: Path, folder: Path, spec: SandboxSpec, private: Path) -> list[tuple[str, str, str, str]]:
    """The lines of `fstab` that complete the root in `folder`."""
    lines, image, own, numbers = [], spec.image, folder / "root", count()

    def overlay(point: Path, *layers: Path | None) -> None:
        # Short links replace paths that could hold the commas and colons that separate the options.
        links = {folder / f"layer{next(numbers)}": each for each in layers if each}
        for link, target in links.items():
            link.symlink_to(target)
        lower = ":".join(str(link.relative_to(sandbox)) for link in links)
        lines.append(("overlay", str(point), "overlay", f"ro,lowerdir={lower}"))

    if image.layer:  # An overlay covers the root, so what is the task's own needs another path.
        (own := folder / "own").mkdir()
        lines.append((str(folder / "root"), str(own), "none", "bind,ro"))
        if "/" not in image.host_paths:
            overlay(folder / "root", own, Path(image.layer))
    for target, source in image.host_paths.items():
        point, built = folder / "root" / target.lstrip("/"), layered.in_layer(image, PurePosixPath(target))
        # Through an overlay, a file that is open keeps its path when the host renames it or a folder above it, as pip
        # does in an upgrade. A snapshot must know it by that path. But no layer may lie within another.
        may_be_renamed = not image.digest and not private.is_relative_to(source)
        if point.is_dir() and (may_be_renamed or built or any(point.iterdir())):
            overlay(point, own / target.lstrip("/"), built, Path(source))
        else:
            lines.append((source, str(point), "none", "bind,ro"))
    lines += [(str(copy), f"{folder}/root{path}", "none", "bind,ro") for path, copy in spec.substitutes.files]
    is_shown = any(private.is_relative_to(source) for source in image.host_paths.values())
    if is_shown and not layered.is_hidden(image, PurePosixPath(private)):
        lines.append(("none", f"{folder}/root{private}", "tmpfs", "ro"))
    return lines


def _escape(field: str) -> str:
    return re.sub(r"[ \t\n\r\\]", lambda match: f"\\{ord(match[0]):03o}", field)


def _frame(spec: SandboxSpec) -> dict[str, Any]:
    namespaces = [{"type": kind} for kind in ("pid", "ipc", "uts", "mount")]
    return {
        "ociVersion": "1.0.2",
        "hostname": spec.hostname,
        "root": {"path": "root"},
        "linux": {"namespaces": [*namespaces, {"type": "network", "path": "/proc/self/ns/net"}]},
    }


def _config(spec: SandboxSpec, command: list[str], shared: str, its_mounts: list[dict[str, Any]]) -> dict[str, Any]:
    image, environment = spec.image, spec.environment
    capabilities = [] if image.uid else list(CAPABILITIES)
    return _frame(spec) | {
        "process": {
            "args": command,
            "env": [f"{name}={value}" for name, value in environment.items()],
            "cwd": image.working_folder,
            "user": {"uid": image.uid, "gid": image.gid, "additionalGids": image.groups},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": _MAX_OPEN_FILES, "hard": _MAX_OPEN_FILES}],
            "noNewPrivileges": True,
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            *([] if SHARED_MEMORY in spec.task.scratch.values() else [_tmpfs(SHARED_MEMORY, _SHM_SOURCE, spec)]),
            # runsc caches nothing from a bind mount, so each restored copy reads its own name.
            {"destination": str(ACTOR_FILE.parent), "type": "bind", "source": shared, "options": ["rbind", "ro"]},
            *sorted(its_mounts, key=lambda mount: str(mount["destination"])),  # Parents first.
        ],
    }
