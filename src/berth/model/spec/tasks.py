"""The task, which every workload runs: as a user writes it, and as a node is given it."""

from typing import Annotated, Literal

from msgspec import Meta

from berth.model.runtimes import CAPABILITIES, Capabilities, RuntimeName
from berth.model.spec.fields import Duration, Name, Port, Resources, Spec

HOST_IMAGE = "host"
OWN_NETWORK = "--network=slirp4netns"
SHARED_MEMORY = "/dev/shm"
SCRATCH_STORE = ".berth-scratch"
"""In a plain process's working folder."""


class Probe(Spec, frozen=True, kw_only=True):
    """Asks a task whether it is well, in exactly one of three ways."""

    http: str | None = None
    tcp: bool = False
    exec: tuple[str, ...] = ()
    every: Duration = "5s"
    """Once a service runs. Until then it is asked as often as is cheap."""
    timeout: Duration = "2s"
    failures: Annotated[int, Meta(ge=1, le=1000)] = 3
    """So many in a row make a service unready or, for `live`, end it."""


class PortMapping(Spec, frozen=True, kw_only=True):
    host: Port
    container: Port


class Mount(Spec, frozen=True, kw_only=True):
    host: str
    path: str
    read_only: bool = False


class ApiAccess(Spec, frozen=True, kw_only=True):
    """Asks for `BERTH_SERVER`, and a `BERTH_TOKEN` that is good in the workload's namespace while the attempt lives."""

    role: Literal["viewer", "editor"] = "viewer"


class Reference(Spec, frozen=True, kw_only=True):
    """One value of a Config or of a Secret in the workload's namespace."""

    config: Name | None = None
    secret: Name | None = None
    key: str


class Outbound(Spec, frozen=True, kw_only=True):
    """What a sandbox may call. Never another sandbox, a node, the server or a link-local address."""

    allow: tuple[str, ...] = ()
    """CIDRs. A manifest may write the whole as `deny`, `allow` or a list of them."""
    dns: bool = True
    """Whether it may resolve names, if it may call anything."""


class Bounds(Spec, frozen=True, kw_only=True):
    """A task that passes one is stopped."""

    memory: str | None = None
    """By default `resources.memory`, which is what is set aside for it. More lets a node be overcommitted."""
    processes: Annotated[int, Meta(ge=4, le=1_000_000)] | None = None
    disk: str | None = None
    """A quantity of bytes, for all that it has written."""


class Process(Spec, frozen=True, kw_only=True):
    """One of a task's several programs, on a part of what the task has of one CPU pool."""

    command: tuple[str, ...]
    pool: Name
    cpus: str | None = None
    """A quantity. None is all that the task has of the pool."""


class Program(Spec, frozen=True, kw_only=True):
    """What a task's spec and its launch share. The manifest reader fills in `runtime`, and gVisor's `image`."""

    runtime: RuntimeName | None = None
    image: str | None = None
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    """They follow `command` or, without one, the image's entrypoint."""
    working_folder: str | None = None
    binary_files: dict[str, str] = {}
    """As `files`, in base64."""
    scratch: dict[str, str] = {}
    """By name, the paths of folders that begin empty, and that a task shares with those beside it that name them."""
    actor_file: str | None = None
    """A second path at which an actor finds its name."""
    resources: Resources = {}
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """A quantity of each pool, by its name in lower case. They take the place of `resources.cpu`."""
    numa: Literal["preferred", "strict"] = "preferred"
    """`strict` waits rather than have its exclusive cores span NUMA nodes."""
    processes: tuple[Process, ...] = ()
    """In place of `command`."""
    ready: Probe | None = None
    live: Probe | None = None
    stop_grace: Duration = "10s"
    user: str | None = None
    ports: tuple[PortMapping, ...] = ()
    mounts: tuple[Mount, ...] = ()
    podman_options: tuple[str, ...] = ()
    api: ApiAccess | None = None
    passive: bool = False
    """An actor with no program of its own, which only runs the commands that it is given."""
    outbound: Outbound = Outbound()
    limits: Bounds = Bounds()
    durable: str | None = None
    """A folder. An actor that has one keeps just that when it is suspended, and starts anew when it wakes."""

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
    def commands(self) -> tuple[tuple[str, ...], ...]:
        return tuple(process.command for process in self.processes) or ((*self.command, *self.args),)


class TaskSpec(Program, frozen=True, kw_only=True):
    """A task as a user writes it."""

    env: dict[str, str | Reference] = {}
    files: dict[str, str | Reference] = {}
    registry_secret: Name | None = None
    """A Secret with the keys `username` and `password`, for the image's registry."""
    init: tuple["CompanionSpec", ...] = ()
    """Each runs to its end, in order, before the task starts."""
    companions: tuple["CompanionSpec", ...] = ()
    """They run beside the task, and share its slot, its network and its fate."""

    @property
    def others(self) -> dict[tuple[str | int, ...], "CompanionSpec"]:
        """Its init programs and companions, by their paths in this spec."""
        lists = {"init": self.init, "companions": self.companions}
        return {(field, index): each for field, listed in lists.items() for index, each in enumerate(listed)}


class CompanionProgram(Spec, frozen=True, kw_only=True):
    """Its runtime, resources, limits, ports, probes and network rules are its task's, which hold for all together."""

    name: Name
    image: str | None = None
    """By default its task's."""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    working_folder: str | None = None
    user: str | None = None
    binary_files: dict[str, str] = {}
    scratch: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    sidecar: bool = False
    """It starts before the others, and a job does not wait for it to end."""
    cpu_pools: Annotated[dict[str, str], Meta(title="CPU pool requests")] = {}
    """The part of its task's that it has to itself."""
    on_default_pool: bool = False
    """It stays off its task's CPU pools."""

    @property
    def pinned_apart(self) -> bool:
        return bool(self.cpu_pools) or self.on_default_pool


class CompanionSpec(CompanionProgram, frozen=True, kw_only=True):
    """A program that runs before its task or beside it, as a user writes it."""

    env: dict[str, str | Reference] = {}
    files: dict[str, str | Reference] = {}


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

    @property
    def others(self) -> tuple[Companion, ...]:
        return (*self.init, *self.companions)

    @property
    def lasting_mounts(self) -> tuple[Mount, ...]:
        """Its own and its companions'. Those of an init program end with it."""
        return (*self.mounts, *(mount for each in self.companions for mount in each.mounts))
