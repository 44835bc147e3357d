"""What decides a sandbox's contents, and the paths at which it finds its identity."""

from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.fingerprint.capacity import physical_memory_bytes
from berth.agent.names.addresses import member_address
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.programs import Program, Role
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.images.host_files import Substitutes
from berth.agent.runtimes.gvisor.images.store import Image
from berth.agent.runtimes.gvisor.network.namespace import HOST_FROM_INSIDE, INSIDE
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.model.attempts import Launch
from berth.model.directory import Caller, Member
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import DEFAULT_DISK, Outbound, Task

ACTOR_FILE = PurePosixPath("/run/berth/actor")
API_FILES = {"BERTH_SERVER": ACTOR_FILE.with_name("server"), "BERTH_TOKEN": ACTOR_FILE.with_name("token")}
ALARMS_FILE = ACTOR_FILE.with_name(tasks.ALARMS_FILE)
VIRTUALENV = PurePosixPath("/home/.venv")
DEFAULT_PORT = 8080
MAIN_KEY = "task"
"""In a pod, the key of the container that runs the task's own program."""
TASK_CONFIG = "task.json"
"""Beside a container's `config.json`: the same without a prelude, and so with the task's own user."""
LAYERS = "layers"
"""In the sandbox's folder. It has the files behind the writable layers."""
CAPABILITIES = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_KILL": 5,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_SETPCAP": 8,
    "CAP_NET_BIND_SERVICE": 10,
    "CAP_SYS_CHROOT": 18,
    "CAP_AUDIT_WRITE": 29,
    "CAP_SETFCAP": 31,
}
"""Root's, with their numbers: those that Docker gives, but for making devices and raw sockets."""

_ANY_HOSTNAME = "sandbox"


class SandboxSpec(Struct, frozen=True, kw_only=True):
    """All that decides what a sandbox is like before it starts. Equal specs give equal sandboxes."""

    task: Task
    image: Image
    runsc: Runsc
    for_actor: bool
    namespace: str
    hostname: str = _ANY_HOSTNAME
    secrets: frozenset[str] = frozenset()
    """The names of the variables that must stay off command lines."""
    forwarded_ports: tuple[int, ...] = ()
    alarm_port: int | None = None
    caller: Caller | None = None
    substitutes: Substitutes = Substitutes()
    layer_in_memory: bool = False
    """As in a snapshot of release 0.1.0, which can be restored in no other way."""
    disk_bytes: int = amount(MEMORY, DEFAULT_DISK)
    """The size of its writable layer."""
    key: str = MAIN_KEY
    role: Role = Role.MAIN
    is_pod: bool = False
    """It has several containers. That stays true at a restore, although the init programs are then left out."""
    others: tuple["SandboxSpec", ...] = ()
    """Those of its init programs and companions, in the order in which they start."""

    @classmethod
    def of(cls, launch: Launch, image: Image, runsc: Runsc) -> Self:
        for_actor, secrets = launch.actor is not None, tasks.secret_names(launch)
        task = replace(launch.task, init=(), companions=())
        task = replace(task, outbound=Outbound())  # That is applied from outside, so a spare suits any.
        read_only = {each.name for each in launch.volumes if each.read_only}
        volumes = (replace(each, read_only=True) if each.key in read_only else each for each in task.volumes)
        task = replace(task, volumes=tuple(volumes))
        if ports := launch.forwarded_ports:
            task = replace(task, env=task.env | tasks.addresses_through(HOST_FROM_INSIDE, launch))
        if for_actor and task.api:  # They would outlive the attempt that they are for. See `write_identity`.
            task = replace(task, env={name: value for name, value in task.env.items() if name not in API_FILES})
        return cls(
            task=task,
            image=image,
            runsc=runsc,
            for_actor=for_actor,
            namespace=launch.workload.namespace,
            hostname=_hostname_of(launch),
            secrets=secrets,
            forwarded_ports=ports,
            caller=launch.caller,
            alarm_port=urlsplit(launch.alarm_url).port,
            disk_bytes=amount(MEMORY, task.limits.disk or DEFAULT_DISK),
        )

    def with_others(self, others: Iterable[tuple[Program, Image]]) -> "SandboxSpec":
        specs = []
        for program, image in others:
            its = self.of(program.launch, image, self.runsc)
            task = replace(its.task, env={"PORT": str(self.port)} | its.task.env)
            specs.append(replace(its, task=task, key=key_of(program), role=program.role, disk_bytes=self.disk_bytes))
        return replace(self, is_pod=True, others=tuple(specs))

    def with_layer_in_memory(self) -> "SandboxSpec":
        return replace(self, layer_in_memory=True, others=tuple(each.with_layer_in_memory() for each in self.others))

    @property
    def at_restore(self) -> "SandboxSpec":
        return replace(self, others=tuple(each for each in self.others if each.role is not Role.INIT))

    @property
    def may_restore_in_background(self) -> bool:
        """A program then runs before its checksum is known, and so perhaps on damaged memory. It must be unable to
        change anything outside. One that has volumes, or may make any call, waits for the checksum."""
        mounts = (mount for each in self.at_restore.containers for mount in each.task.mounts)
        confined = not self.forwarded_ports and all(mount.read_only for mount in mounts)
        return confined and self.runsc.restores_in_background

    @property
    def containers(self) -> tuple["SandboxSpec", ...]:
        return (self, *self.others)

    @property
    def memory_bytes(self) -> int | None:
        """The memory that the sandbox reports. Its file systems in memory have that size too."""
        limit = tasks.limits_of(replace(self.task, ceilings={})).memory_bytes  # Those may differ at a restore.
        return limit and min(limit, physical_memory_bytes())

    @property
    def runsc_command(self) -> tuple[str, ...]:
        if self.layer_in_memory:
            return self.runsc.command
        # The folder's own path could hold the commas and colons that separate the options.
        on_disk = f"root:dir=/proc/self/cwd/{LAYERS},size={self.disk_bytes}"
        return (*self.runsc.command, f"--overlay2={on_disk if self.runsc.can_size_root else 'none'}")

    @property
    def address(self) -> str:
        return member_address(self.caller.gang.index) if self.caller and self.caller.gang else INSIDE

    @property
    def port(self) -> int:
        return tasks.chosen_port(self.task) or DEFAULT_PORT

    @property
    def is_provisioned(self) -> bool:
        """Its guest gives it the account `user`, with `sudo`."""
        return self.task.passive and not (self.image.digest or self.image.uid)

    @property
    def has_virtualenv(self) -> bool:
        """A built image keeps the one that its build has installed into, whoever its user is."""
        is_wanted = self.task.command_user == "user" or layered.in_layer(self.image, VIRTUALENV / "lib") is not None
        return self.is_provisioned and is_wanted

    @property
    def environment(self) -> dict[str, str]:
        own = {tasks.ACTOR_FILE_VARIABLE: str(ACTOR_FILE)} if self.for_actor else {}
        path = {"PATH": f"{VIRTUALENV}/bin:{self.image.environment['PATH']}"} if self.has_virtualenv else {}
        return {**self.image.environment, **path, **self.task.env, "PORT": str(self.port), **own}


def _hostname_of(launch: Launch) -> str:
    """A sandbox that is saved, or started ahead, may come to be another's, and so has no name of its own."""
    if launch.caller and launch.caller.member:
        return launch.caller.member.name
    index = launch.task.env.get("BERTH_INDEX", "")
    if launch.can_checkpoint or not index.isdecimal():
        return _ANY_HOSTNAME
    stem = "-".join(filter(None, (launch.workload.name, launch.stage)))
    return Member(workload=launch.workload._replace(name=stem), index=int(index[:4])).name


def key_of(program: Program) -> str:
    """Names its container, the same in every sandbox that its snapshot is restored in."""
    return MAIN_KEY if program.role is Role.MAIN else f"other-{program.name}"
