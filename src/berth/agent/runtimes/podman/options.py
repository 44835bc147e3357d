"""What a launch means to `podman run`: the container's mounts and limits."""

import csv
import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from berth.agent.host import TaskFault
from berth.agent.linux.cgroups import Limits
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.pause_container import write_pause_program
from berth.agent.runtimes.common.volumes import View
from berth.model.attempts import Launch
from berth.model.spec.tasks import SHARED_MEMORY, Task

_PAUSE_PROGRAM = PurePosixPath("/.berth-idler")


_SYSTEM_TREES = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"),
    *("/var/cache", "/var/lib", "/var/log", "/var/spool", "/var/www"),
)
_SHARED_FOLDERS = ("/", "/home", "/media", "/mnt", "/opt", "/root", "/srv", "/tmp", "/var", "/var/home", "/var/tmp")
_HOMES = ("/home", "/var/home")


def may_relabel(host_path: str) -> bool:
    """For SELinux. Not a system's files, a home, a folder such as `.ssh`, or one that many programs share.

    A folder of data is labelled for all containers, as by `:z`. The host's own files keep their labels, on which its
    services depend, and a container that mounts one runs without SELinux's separation, as Podman's manual advises.
    Where SELinux is off, Podman labels nothing.
    """
    path = PurePosixPath(os.path.realpath(host_path))
    return not (
        str(path) in _SHARED_FOLDERS
        or str(path.parent) in _HOMES
        or any(path.is_relative_to(tree) for tree in _SYSTEM_TREES)
        or any(part.startswith(".") for part in path.parts)
    )


def values_of(options: Sequence[str], *names: str) -> list[str]:
    """What the user's options give to a flag, as `--name=value` or as `--name value`."""
    values = []
    for option, following in zip(options, (*options[1:], ""), strict=False):
        name, equals, value = option.partition("=")
        if name in names:
            values.append(value if equals else following)
    return values


def limit_options(limits: Limits) -> list[str]:
    options = []
    if limits.memory_bytes:
        options += [f"--memory={limits.memory_bytes}", f"--memory-swap={limits.memory_bytes}"]
    if limits.cpu_share:
        options.append(f"--cpus={limits.cpu_share:.3f}")
    return options


def working_folder(task: Task, image_folder: str) -> PurePosixPath:
    folders = [task.working_folder or image_folder, *values_of(task.podman_options, "--workdir", "-w")]
    return PurePosixPath("/", folders[-1])


def place(folder: PurePosixPath, path: str) -> PurePosixPath:
    return PurePosixPath(os.path.normpath(folder / path))


def volume_options(views: Sequence[View], image_folder: str, store: Path) -> list[str]:
    """Podman would follow a link that a task had left at a `subPath`, so each is mounted in `store` first."""
    options = []
    for index, view in enumerate(views):
        (source := store / str(index)).mkdir(parents=True)
        view.bind(source)
        target = place(working_folder(view.program.launch.task, image_folder), view.entry.path)
        options.append(_bind(source, target, "ro=true" if view.read_only else "relabel=shared"))
    return options


def mount_options(launch: Launch, views: Sequence[View], image_folder: str, store: Path) -> list[str]:
    """Bind the task's mounts, and its files, which this writes in `store`.

    The files within a volume that it seeds were that volume's first contents, unless they are secrets.
    """
    task, files = launch.task, tasks.files_of(launch.task)
    folder = working_folder(task, image_folder)
    seeded = {place(folder, view.entry.path) for view in views if view.seeds}
    shown = (name for name in files if name in launch.secrets.files or seeded.isdisjoint(place(folder, name).parents))
    options, paths = [], {folder / name: name for name in shown}
    for mount in task.mounts:
        tasks.check_mount(mount)
        settings = {"ro=true": mount.read_only, "relabel=shared": may_relabel(mount.host)}
        options.append(_bind(mount.host, folder / mount.path, *(each for each in settings if settings[each])))
    labels = [value for value in values_of(task.podman_options, "--security-opt") if value.startswith("label")]
    if not (labels or all(may_relabel(mount.host) for mount in task.mounts)):
        options.append("--security-opt=label=disable")
    store.mkdir()
    for index, (path, name) in enumerate(paths.items()):
        if not paths.keys().isdisjoint(path.parents):
            raise TaskFault(f'"{name}" cannot be created within a file. Choose another path.')
        tasks.write_task_file(store / str(index), files[name])
        options.append(_bind(store / str(index), path, "chown=true", "relabel=private"))
    return options


def scratch_options(task: Task, store: Path, *, several: bool) -> list[str]:
    """`several` containers also share memory. A folder, unlike a namespace, is there even if the first has exited."""
    folders = {SHARED_MEMORY: store / "shm"} if several else {}
    folders |= {path: store / f"scratch-{name}" for name, path in task.scratch.items()}
    for folder in folders.values():
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o1777 if folder.name == "shm" else 0o777)
    return [_bind(folder, PurePosixPath(path), "relabel=shared") for path, folder in folders.items()]


def pause_options(store: Path) -> list[str]:
    """For a container, of any image, that does nothing but hold a network."""
    write_pause_program(store / "idler")
    program = _bind(store / "idler", _PAUSE_PROGRAM, "ro=true", "relabel=private")
    unprivileged = ("--user=65534:65534", "--workdir=/", "--cap-drop=all")
    return [program, f"--entrypoint={_PAUSE_PROGRAM}", *unprivileged, "--no-healthcheck"]


def _bind(source: str | Path, target: PurePosixPath, *more: str) -> str:
    fields = io.StringIO()  # As CSV, so that a comma in a path stays in the path.
    csv.writer(fields).writerow(["type=bind", f"source={source}", f"target={target}", *more])
    return "--mount=" + fields.getvalue().removesuffix("\r\n")
