"""What a launch means to `podman run`: the container's network, environment, mounts and limits."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from berth.addresses import LOOPBACK
from berth.agent.linux.cgroups import Limits
from berth.agent.runtimes import tasks
from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.idler import write_idler
from berth.agent.runtimes.ports import Ports
from berth.model.attempts import Launch
from berth.model.status import Reason
from berth.model.tasks import SHARED_MEMORY, Task

_SLIRP = "slirp4netns"
_HOST_FROM_SLIRP = "10.0.2.2"
_IDLER = PurePosixPath("/.berth-idler")
_NETWORK_OPTIONS = (
    *("--network", "--net", "--network-alias", "-p", "--publish", "--expose", "--ip", "--ip6", "--mac-address"),
    *("--add-host", "--dns", "--dns-option", "--dns-search"),
)


@dataclass(frozen=True)
class Network:
    options: list[str]
    port: int
    """Where the node reaches the task."""
    environment: dict[str, str]
    """`PORT`, and the variables that must read otherwise from inside."""


def values_of(options: Sequence[str], *names: str) -> list[str]:
    """What the user's options give to a flag, as `--name=value` or as `--name value`."""
    values = []
    for option, following in zip(options, (*options[1:], ""), strict=False):
        name, equals, value = option.partition("=")
        if name in names:
            values.append(value if equals else following)
    return values


def network_for(launch: Launch, ports: Ports) -> Network:
    task, mode = launch.task, _mode(launch.task)
    inside = task.ports[0].container if task.ports else tasks.chosen_port(task) or ports.find_free()
    options, outside, environment = [], inside, {}
    if mode not in ("host", "none", "container", "ns", "pod"):
        options = [f"--publish={each.host}:{each.container}" for each in task.ports]
        if task.ports:
            outside = task.ports[0].host
        else:
            outside = ports.find_free() if tasks.chosen_port(task) else inside
            options = [f"--publish={LOOPBACK}:{outside}:{inside}"]
    if mode == _SLIRP:
        environment = addresses_from_inside(launch)
    if not values_of(task.podman_options, "--network", "--net", "--pod"):
        options.append(f"--network={mode}{':allow_host_loopback=true' if environment else ''}")
    return Network(options, outside, environment | {"PORT": str(inside)})


def needs_holder(task: Task) -> bool:
    """Whether it has several containers, and a network that Podman makes for one of them and the others must join."""
    return bool(task.others) and _mode(task) not in ("host", "container", "ns", "pod")


def _mode(task: Task) -> str:
    chosen = values_of(task.podman_options, "--network", "--net")
    in_pod = bool(values_of(task.podman_options, "--pod"))
    publishes = task.ports or any(word.startswith(("-p", "-P", "--publish")) for word in task.podman_options)
    return chosen[-1].partition(":")[0] if chosen else "pod" if in_pod else _SLIRP if publishes else "host"


def split_off_network(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """The user's options that are for the container that owns a network, and the rest."""
    owners: list[str] = []
    rest: list[str] = []
    words = iter(options)
    for word in words:
        if word in _NETWORK_OPTIONS:
            owners += [word, *islice(words, 1)]
        elif word.partition("=")[0] in _NETWORK_OPTIONS or word.startswith(("-p", "-P", "--publish-all")):
            owners.append(word)
        else:
            rest.append(word)
    return owners, rest


def addresses_from_inside(launch: Launch) -> dict[str, str]:
    return tasks.addresses_through(_HOST_FROM_SLIRP, launch)


def limit_options(limits: Limits) -> list[str]:
    options = []
    if limits.memory_bytes:
        options += [f"--memory={limits.memory_bytes}", f"--memory-swap={limits.memory_bytes}"]
    if limits.cpu_share:
        options.append(f"--cpus={limits.cpu_share:.3f}")
    return options


def mount_options(task: Task, image_folder: str, store: Path) -> list[str]:
    """Bind the task's mounts, and its files, which this writes in `store`."""
    folders = [task.working_folder or image_folder, *values_of(task.podman_options, "--workdir", "-w")]
    working_folder, files = PurePosixPath("/", folders[-1]), tasks.files_of(task)
    options, paths = [], {working_folder / name: name for name in files}
    for mount in task.mounts:
        tasks.check_mount(mount)
        options.append(_bind(mount.host, working_folder / mount.path, *(["ro=true"] if mount.read_only else [])))
    store.mkdir()
    for index, (path, name) in enumerate(paths.items()):
        if not paths.keys().isdisjoint(path.parents):
            raise HostError(f'"{name}" cannot be created within a file. Choose another path.', Reason.START_FAILED)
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


def idler_options(store: Path) -> list[str]:
    """For a container, of any image, that does nothing but hold a network."""
    write_idler(store / "idler")
    idler = _bind(store / "idler", _IDLER, "ro=true", "relabel=private")
    return [idler, f"--entrypoint={_IDLER}", "--user=65534:65534", "--workdir=/", "--cap-drop=all", "--no-healthcheck"]


def _bind(source: str | Path, target: PurePosixPath, *more: str) -> str:
    fields = io.StringIO()  # As CSV, so that a comma in a path stays in the path.
    csv.writer(fields).writerow(["type=bind", f"source={source}", f"target={target}", *more])
    return "--mount=" + fields.getvalue().removesuffix("\r\n")
