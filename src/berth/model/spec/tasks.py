"""The task, which every workload runs: as a user writes it, and as a node is given it."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from berth.model.images import BuiltImage, ImageReference
from berth.model.quantities import MEMORY, amount
from berth.model.runtimes import CAPABILITIES, Capabilities, RuntimeName
from berth.model.spec.fields import Duration, Name, Port, Resources, Spec

HOST_IMAGE = "host"
OWN_NETWORK = "--network=slirp4netns"
SHARED_MEMORY = "/dev/shm"
SCRATCH_STORE = ".berth-scratch"
"""In a plain process's working folder."""


class Probe(Spec, frozen=True, kw_only=True):
    """A health check. Set exactly one of `http`, `tcp` and `exec`."""

    http: str | None = None
    """A path to request at the task's port."""
    tcp: bool = False
    """Whether to connect to the task's port."""
    exec: tuple[str, ...] = ()
    """A command that must exit with 0."""
    every: Duration = "5s"
    """The period once a service is running. Until then, it is probed more often."""
    timeout: Duration = "2s"
    failures: Annotated[int, Meta(ge=1, le=1000)] = 3
    """This many in a row make a service unready or an actor `Unresponsive`. For `live`, they end the task."""


class PortMapping(Spec, frozen=True, kw_only=True):
    host: Port
    container: Port


DEFAULT_DISK = "10Gi"
"""A sandbox's `limits.disk`."""


class Mount(Spec, frozen=True, kw_only=True):
    """Shows the node's absolute path `host` at `path` in the task. None of `files` may be below it."""

    host: str
    path: str
    read_only: bool = False
    shared: bool = False
    """The folder is the same on every node, so the work may move. Otherwise a service that may write stays put."""


def _any_written(*lists: tuple[Mount, ...]) -> bool:
    return any(not (mount.read_only or mount.shared) for mounts in lists for mount in mounts)


class VolumeMount(Spec, frozen=True, kw_only=True):
    """A folder whose files outlive the task: with `size`, the slot's own volume, and with `volume`, a Volume."""

    path: str
    """Where the task finds it. For a process it is relative."""
    size: str | None = None
    """A quantity of bytes. It can be raised, but not lowered."""
    name: Name | None = None
    """Of the slot's own volume, which a companion names to share it. The default is made from `path`."""
    volume: Name | None = None
    """A Volume in the same namespace."""
    sub_path: Name | None = None
    """A folder at the top of the volume, to show in place of all of it."""
    read_only: bool = False
    sparse: bool = False
    """It takes room on its node only as it fills, so a full node can fail a write. It needs no `size`."""

    @property
    def key(self) -> str:
        """The same for all of a task's entries that show one volume."""
        if self.volume:
            return f"volume/{self.volume.lower()}"
        return (self.name or "-".join(re.findall("[A-Za-z0-9_]+", self.path)) or "data").lower()


class ApiAccess(Spec, frozen=True, kw_only=True):
    """Gives the task `BERTH_SERVER` and a `BERTH_TOKEN` for its namespace. An actor finds them in `/run/berth`."""

    role: Literal["viewer", "editor"] = "viewer"


class Reference(Spec, frozen=True, kw_only=True):
    """The value of `key` in a Config or a Secret in the workload's namespace. Set `config` or `secret`."""

    config: Name | None = None
    secret: Name | None = None
    key: str


PUBLIC = "0.0.0.0/0"
"""In `Outbound.allow`, the public internet."""


class Outbound(Spec, frozen=True, kw_only=True):
    """What a sandbox may connect to. It can also be written as `deny`, the default, as a list, or as `allow`, which is
    the public internet."""

    allow: tuple[str, ...] = ()
    """CIDRs, and host names such as `pypi.org` or `*.example.com`. A private range opens only by a CIDR, within
    a Quota's `privateNetworks`. Other sandboxes, nodes, the server and link-local addresses are always blocked."""
    deny: tuple[str, ...] = ()
    """CIDRs that are taken out of `0.0.0.0/0`. The other entries of `allow` outrank them."""
    dns: bool = True
    """Whether the sandbox may resolve names, if anything is allowed. Unless `allow` has `0.0.0.0/0`, only the names
    that it lists resolve."""


class Bounds(Spec, frozen=True, kw_only=True):
    """What a sandbox may use."""

    memory: str | None = None
    """The default is `resources.memory`, which is what is reserved. A higher limit overcommits the node."""
    processes: Annotated[int, Meta(ge=4, le=1_000_000)] | None = None
    """The number of processes, not counting threads."""
    disk: str | None = None
    """A quantity of bytes, for the files that it writes outside its volumes and mounts. The default is 10Gi."""


class Process(Spec, frozen=True, kw_only=True):
    """A `command` that is pinned to a part of what its task has of the CPU pool `pool`."""

    command: tuple[str, ...]
    pool: Name
    cpus: str | None = None
    """A quantity. The default is all that the task has of the pool."""


class Program(Spec, frozen=True, kw_only=True):
    """What a task's spec and its launch share. The manifest reader fills in `runtime`, and gVisor's `image`."""

    runtime: RuntimeName | None = None
    """The default is `gvisor` in a template or with `image: host` or a built image, `podman` with any other image, and
    otherwise `process`. A template cannot use `podman`."""
    image: str | None = None
    """An OCI reference, `oci:/folder`, or on gVisor `built:NAME` or the default, `host`. A process has none."""
    command: tuple[str, ...] = ()
    """It replaces the image's entrypoint and arguments. No shell runs it, but `$(VAR)` is expanded."""
    args: tuple[str, ...] = ()
    """Arguments that follow `command` or, without one, the image's entrypoint."""
    working_folder: str | None = None
    """Where the program starts. On gVisor and Podman it must be absolute."""
    binary_files: dict[str, str] = {}
    """The same as `files`, but in Base64."""
    scratch: dict[str, str] = {}
    """Names and paths of folders that start empty. Programs that use the same name share the folder."""
    actor_file: str | None = None
    """In a template, a link to `$BERTH_ACTOR_FILE`, which holds the actor's name. For a process it is relative."""
    resources: Resources = {}
    """Quantities of `cpu` and `memory`, and counts of anything else. `tasks` and `cpupool/...` are reserved."""
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """By pool name: whole cores of an exclusive pool, or a share of the shared one. It replaces `resources.cpu`."""
    numa: Literal["preferred", "strict"] = "preferred"
    """With `strict`, the task waits until its exclusive cores fit in one NUMA node. It needs `cpuPools`."""
    processes: tuple[Process, ...] = ()
    """Up to 32 pinned commands, in place of `command`. Not on gVisor."""
    ready: Probe | None = None
    """The task is `Running`, and takes traffic, once this passes."""
    live: Probe | None = None
    """The task is stopped when this fails. Only for services and streams."""
    stop_grace: Duration = "10s"
    """The time from SIGTERM to SIGKILL."""
    user: str | None = None
    """A name or a number, with an optional group: `www-data`, `1000` or `1000:1000`."""
    command_user: str | None = None
    """In a template: the account for commands and file calls that name none. The task itself must run as root."""
    ports: tuple[PortMapping, ...] = ()
    """Ports to publish, each host port once. The router and probes use the first. Only on Podman."""
    mounts: tuple[Mount, ...] = ()
    """Folders of the node. Not in a template."""
    volumes: tuple[VolumeMount, ...] = ()
    """Up to 16 folders whose files outlive the task."""
    podman_options: tuple[str, ...] = ()
    """Further options for `podman run`."""
    api: ApiAccess | None = None
    passive: bool = False
    """The actor has no program of its own, and only runs the commands that it is given."""
    kernels: tuple[str, ...] = ()
    """Up to 8 languages, such as `python`, whose kernels a passive actor starts ahead of its first code."""
    startup: tuple[str, ...] = ()
    """A command that must succeed before a passive actor has started. What it leaves running goes on."""
    outbound: Outbound = Outbound()
    calls: Annotated[tuple[str, ...], Meta(title="calls")] = ()
    """Up to 256 services, aliases and actors that it calls by name, each as `NAME` or `NAME.NAMESPACE`. An actor can
    call nothing else. Any other task can call services and aliases without listing them."""
    limits: Bounds = Bounds()
    durable: str | None = None
    """The one folder that an actor keeps when it is suspended. Its program then starts again at each wake."""

    @property
    def runtime_can(self) -> Capabilities:
        """Until the manifest reader has named a runtime, only what a plain process can."""
        return CAPABILITIES[self.runtime or RuntimeName.PROCESS]

    @property
    def memory_limit(self) -> str | None:
        return self.limits.memory or self.resources.get("memory")

    @property
    def has_own_network(self) -> bool:
        """If so, its `PORT` is none of the node's."""
        return self.runtime_can.own_network or OWN_NETWORK in self.podman_options

    @property
    def is_off_host_network(self) -> bool:
        """Its network is one that Berth has made, so it reaches other tasks only by name."""
        options = " ".join(self.podman_options)
        if chosen := re.findall(r"(?:^| )(--net(?:work)?[= ]\w+)", options):
            return bool(chosen[-1].endswith("slirp4netns"))
        return self.runtime_can.own_network or bool(self.ports or re.search(r"(^| )(-[pP]|--publish)", options))

    @property
    def commands(self) -> tuple[tuple[str, ...], ...]:
        return tuple(process.command for process in self.processes) or ((*self.command, *self.args),)


class TaskSpec(Program, frozen=True, kw_only=True):
    """The program to run."""

    env: dict[str, str | Reference] = {}
    """The task listens on `$PORT`. This may set it as text, except for an actor on the process runtime."""
    files: dict[str, str | Reference] = {}
    """Paths, without `..`, and contents. Relative paths, the only sort for a process, are in the working folder."""
    registry_secret: Name | None = None
    """A Secret with the keys `username` and `password`, for the image's registry."""
    init: tuple["CompanionSpec", ...] = ()
    """Up to 16 programs that run to completion, in order, before the task's own."""
    companions: tuple["CompanionSpec", ...] = ()
    """Up to 16 programs that run beside the task's own, and share its network and lifetime."""

    @property
    def others(self) -> dict[tuple[str | int, ...], "CompanionSpec"]:
        """Its init programs and companions, by their paths in this spec."""
        lists = {"init": self.init, "companions": self.companions}
        return {(field, index): each for field, listed in lists.items() for index, each in enumerate(listed)}

    @property
    def writes_host_folder(self) -> bool:
        return _any_written(self.mounts, *(each.mounts for each in self.others.values()))

    @property
    def all_volumes(self) -> dict[tuple[str | int, ...], VolumeMount]:
        """Those of all its programs, by their paths in this spec."""
        lists = {(): self.volumes} | {path: each.volumes for path, each in self.others.items()}
        return {(*path, "volumes", index): each for path, its in lists.items() for index, each in enumerate(its)}


class CompanionProgram(Spec, frozen=True, kw_only=True):
    """Its runtime, resources, limits, ports, probes and network rules are its task's, which hold for all together."""

    name: Name
    image: str | None = None
    """The default is the task's image."""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    working_folder: str | None = None
    user: str | None = None
    binary_files: dict[str, str] = {}
    scratch: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    volumes: tuple[VolumeMount, ...] = ()
    sidecar: bool = False
    """It starts before the task's own program, and a job does not wait for it to end."""
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """On Podman, the part of the task's CPUs that it has to itself."""
    on_default_pool: bool = False
    """On Podman, it stays off the task's CPU pools."""

    @property
    def pinned_apart(self) -> bool:
        return bool(self.cpu_pools) or self.on_default_pool


class CompanionSpec(CompanionProgram, frozen=True, kw_only=True):
    """An init program or a companion. Its `name` is unique in the task. `command`, `args`, `workingFolder`, `user`,
    `binaryFiles` and `scratch` are as in a task."""

    env: dict[str, str | Reference] = {}
    """Its own variables. It does not get the task's."""
    files: dict[str, str | Reference] = {}
    """Its own files, written as in a task."""


class Companion(CompanionProgram, frozen=True, kw_only=True):
    """As a node runs it."""

    env: dict[str, str] = {}
    files: dict[str, str] = {}


_OF_ITS_ROLE = ("name", "sidecar", "cpu_pools", "on_default_pool")
OWN_FIELDS = tuple(name for name in CompanionSpec.__struct_fields__ if name not in _OF_ITS_ROLE)
"""Those of a task's fields that each companion has for itself."""


class Task(Program, frozen=True, kw_only=True):
    """A task as a node runs it: every reference has been followed."""

    env: dict[str, str] = {}
    files: dict[str, str] = {}
    init: tuple[Companion, ...] = ()
    companions: tuple[Companion, ...] = ()
    private_env: tuple[str, ...] = ()
    """The variables that its manifest names, if it has companions. Any others are Berth's, and are for them all."""
    built: dict[str, BuiltImage] = {}
    """By version, the built images that its programs name."""
    ceilings: dict[str, int] = {}
    """Limits that its namespace's Quota has put on the resources of which its user has stated none."""

    @property
    def memory_limit_bytes(self) -> int | None:
        """The one in force."""
        return self.ceilings.get(MEMORY) or (amount(MEMORY, self.memory_limit) if self.memory_limit else None)

    @property
    def built_image(self) -> BuiltImage | None:
        return self.built[reference.version] if (reference := ImageReference.parse(self.image)) else None

    @property
    def layers(self) -> set[str]:
        return {each.layer for each in self.built.values() if each.layer}

    @property
    def others(self) -> tuple[Companion, ...]:
        return (*self.init, *self.companions)

    @property
    def runs_only_commands(self) -> bool:
        """It has no program of any sort, so it can go on when all its processes have been killed."""
        return self.passive and not (self.others or self.startup)

    @property
    def writes_host_folder(self) -> bool:
        """To one that is its node's alone."""
        return _any_written(self.mounts, *(each.mounts for each in self.others))

    @property
    def lasting_mounts(self) -> tuple[Mount, ...]:
        """Its own and its companions'. Those of an init program end with it."""
        return (*self.mounts, *(mount for each in self.companions for mount in each.mounts))
