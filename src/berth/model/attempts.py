"""What server and agent both know of an attempt: its launch spec, its phase, its snapshot and its ending."""

from collections.abc import Callable
from enum import IntEnum, StrEnum

from msgspec import Struct, field
from msgspec.structs import replace

from berth.model.api.status import Reason
from berth.model.cpus import Pinning
from berth.model.directory import Caller, Member
from berth.model.guards import Guard
from berth.model.names import Key
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import OWN_FIELDS, Companion, Outbound, Probe, Task
from berth.model.spec.workloads import Heartbeat, Restart

MAX_MESSAGE_CHARS = 2000
DRAIN_S = 5.0
WORKER_DRAIN_S = 1.0
"""A stream worker's subscribers never finish, and the stages before wait for it to be told."""

_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_USUAL_PROBE = Probe(tcp=True)


class Phase(StrEnum):
    ASSIGNED = "assigned"
    STARTING = "starting"
    RUNNING = "running"
    CHECKPOINTING = "checkpointing"
    STOPPING = "stopping"
    LOST = "lost"
    ENDED = "ended"


class RestoreNeeds(Struct, frozen=True, kw_only=True):
    """What must be as it was for a snapshot to restore. An empty field asks for nothing."""

    runtime: RuntimeName
    runtime_version: str = ""
    image: str = ""
    """An OCI image's digest, or a fingerprint of the host's files for `image: host`.

    The digests of its companions' images follow, each as ` KEY=DIGEST`.
    """
    cpu: str = ""


class Snapshot(Struct, frozen=True, kw_only=True):
    id: str
    size_bytes: int
    needs: RestoreNeeds


class Save(Struct, frozen=True, kw_only=True):
    """A snapshot that was taken unasked, of an attempt that ran on."""

    snapshot: Snapshot
    taken_at: float
    """By the server's clock, and never late: all that the program had done by then is in it."""
    suspect: bool = False
    """The program owed an answer."""


class SaveProblem(Struct, frozen=True):
    """Why an attempt's last save was not made."""

    message: str
    failed: bool
    """If not, it was put off."""
    paced: bool = False
    """Nothing is wrong: saves are made, but less often than `saveEvery`."""


def save_id(attempt: str, number: int) -> str:
    """An attempt's saves count from 1. The snapshot of its checkpoint has its id alone."""
    return f"{attempt}-{number}"


def attempt_of(snapshot: str) -> str:
    return snapshot.partition("-")[0]


def save_number(snapshot: str) -> int:
    """0 for a snapshot that is no save."""
    return int(number) if (number := snapshot.partition("-")[2]).isdecimal() else 0


class ActorLaunch(Struct, frozen=True, kw_only=True):
    """The part of a launch spec that only something that can be checkpointed has."""

    name: str
    revision: str
    """The template revision. Launches of one revision differ only in `name`, `overrides` and the snapshot restored."""
    overrides: str = ""
    """Set if the actor has `env` or `resources` of its own, so that nothing made ahead for its revision suits it."""
    image: str = ""
    """What the revision's image resolved to when it first ran, as in `RestoreNeeds.image`; empty until then."""
    restore: Snapshot | None = None
    golden: bool = False
    """What it restores, or what it leaves if it is a template's trial run, is the golden snapshot."""
    salvage: bool = False
    """Its volumes have changed since what it restores, of which it is to keep only the files."""
    warm: int = 0
    """If it begins as any new actor of its revision would: how many instances to keep started for the next."""
    warm_outbound: Outbound | None = None
    """The rule under which their programs start, if the launch has one of the actor's own."""
    freeze_after_s: float | None = None
    suspend_after_s: float | None = None
    awake_while_at_work: bool = False
    save_every_s: float | None = 60.0
    awaited: bool = False
    """A request is on its way, so the actor is not idle merely because none has come yet."""
    guard: Guard = Guard()
    built_in_limit: bool = False
    """No user chose its limit of memory, so a Quota may lower that."""


def current_mark(revision: str) -> str:
    """Among what nodes are told to retain, this says that new actors are still made from a revision."""
    return f"current:{revision}"


class OutboundChange(Struct, frozen=True):
    """The rule that an attempt is to have in place of its launch's. Its changes count from 1."""

    number: int
    rule: Outbound


class OutboundReport(Struct, frozen=True):
    """What has come of an `OutboundChange`."""

    number: int
    problem: str | None = None
    """Why it is not in force. Its node keeps trying."""


class ServiceLaunch(Struct, frozen=True, kw_only=True):
    """What a node needs in order to keep a replica going while the server is out of reach."""

    restart: Restart
    pinned: bool = False


class WorkerLaunch(Struct, frozen=True, kw_only=True):
    """The part of a launch spec that a stream's worker has."""

    stage: str
    heartbeat: Heartbeat | None = None


class Resumable(Struct, frozen=True, kw_only=True):
    """The part of a launch spec that a job has if it may be checkpointed. In all else it stays a job."""

    restore: Snapshot | None = None


class Secrets(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The values that come from Secrets. They are sealed in the core and the store, and opened as they are sent."""

    env: dict[str, str] = {}
    files: dict[str, str] = {}
    registry: dict[str, str] = {}
    """`username` and `password`, or nothing."""
    companions: dict[str, "Secrets"] = {}
    """By name, those of each init program and companion."""

    @property
    def texts(self) -> list[str]:
        own = [*self.env.values(), *self.files.values(), *self.registry.values()]
        return own + [text for each in self.companions.values() for text in each.texts]


class Attachment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A volume, as an attempt is to have it."""

    name: str
    """The `key` of the entries in its task's `volumes` that show it."""
    disk: str
    size_bytes: int | None
    """None is as much as the node has."""
    read_only: bool = False
    origin: Snapshot | None = None
    """The copy from which a node that lacks the disk makes it. With none, it starts empty."""
    required: bool = False
    """The disk may hold writes that no copy has, so a node that lacks it must not make it."""
    implied: bool = False
    """Nobody stated its size. So it takes room only as it fills, and a node with no disks of a size uses a folder."""


class Profile(Struct, frozen=True, kw_only=True):
    """What an attempt needs of the server and of its node.

    A kind sets the fields, whose names are stored. All else reads the properties, and never asks which part is there.
    """

    routed: bool = False
    """Whether the router sends it the requests for its workload's host."""
    actor: ActorLaunch | None = None
    service: ServiceLaunch | None = None
    worker: WorkerLaunch | None = None
    resumable: Resumable | None = None

    @property
    def single_writer(self) -> bool:
        """It is frozen when its node's lease ends, and no successor starts before then."""
        return self.actor is not None

    @property
    def evictable(self) -> bool:
        """It gives way when it is idle, and others like it give way to it. Always by a checkpoint, never by a stop."""
        return self.actor is not None

    @property
    def wakes_on_request(self) -> bool:
        return self.routed and self.actor is not None

    @property
    def is_saved_unasked(self) -> bool:
        """Its node saves it in the background, and it runs on."""
        return self.wakes_on_request

    @property
    def is_saved_while_busy(self) -> bool:
        return bool(self.actor and self.actor.save_every_s is not None)

    @property
    def has_built_in_limit(self) -> bool:
        return bool(self.actor and self.actor.built_in_limit)

    @property
    def can_checkpoint(self) -> bool:
        return bool(self.actor or self.resumable)

    @property
    def long_running(self) -> bool:
        """Whether it is meant to run until it is stopped."""
        return bool(self.actor or self.service)

    @property
    def replicated(self) -> bool:
        """One of several like it, which listen on `PORT`, are probed while they run, and are spread over nodes."""
        return bool(self.service or self.worker)

    @property
    def restarts_on_node(self) -> bool:
        """Its node keeps it going while the server is out of reach."""
        return self.service is not None

    @property
    def fixed_to_node(self) -> bool:
        """It can run on this node alone, so nothing has replaced it when the node comes back from a reboot."""
        return bool(self.service and self.service.pinned)

    @property
    def sampled(self) -> bool:
        """Its node keeps reporting what it uses, and the figures that its heartbeats carry."""
        return self.worker is not None

    @property
    def drain_s(self) -> float:
        """How long a suspend or a stop waits for requests in flight."""
        return WORKER_DRAIN_S if self.worker else DRAIN_S

    @property
    def stage(self) -> str | None:
        return self.worker.stage if self.worker else None

    @property
    def heartbeat(self) -> Heartbeat | None:
        return self.worker.heartbeat if self.worker else None

    @property
    def guard(self) -> Guard:
        return self.actor.guard if self.actor else Guard()

    @property
    def restore(self) -> Snapshot | None:
        part = self.actor or self.resumable
        return part.restore if part else None

    @property
    def salvages(self) -> bool:
        return bool(self.actor and self.actor.salvage)

    @property
    def cold_start(self) -> "Profile | None":
        """The same with nothing restored, if its snapshot is a golden one and so only saves time."""
        if not (self.actor and self.actor.golden and self.actor.restore):
            return None
        return replace(self, actor=replace(self.actor, restore=None, golden=False))


class Launch(Profile, frozen=True, kw_only=True):
    """Everything that a node needs to run one attempt. It never changes."""

    attempt: str
    workload: Key
    owner: str = ""
    """The workload's uid, since its name may be used again."""
    task: Task
    start_timeout_s: float
    pinning: Pinning | None = None
    secrets: Secrets = Secrets()
    after: tuple[Key, ...] = ()
    """What it depends on. It is told a TCP address for each service among them."""
    forwarded_ports: tuple[int, ...] = field(default=(), name="doors")
    """The ports on its node's loopback that it may call. Only `completed` sets them: a task's `env` opens none."""
    member: Member | None = None
    caller: Caller | None = None
    """Set by its node, if it is to call other workloads by name."""
    volumes: tuple[Attachment, ...] = ()
    folder_lock: str = ""
    """Set if it writes to a folder of its node. No two attempts with the same word here run at once."""

    @property
    def locks(self) -> list[str]:
        """What it must have to itself: the disks that it writes to, and its host folders."""
        return [each.disk for each in self.volumes if not each.read_only] + [self.folder_lock] * bool(self.folder_lock)

    alarm_url: str = ""
    """Where on its node's loopback an actor sets its own alarms. Only that node knows it."""

    @property
    def saves_memory(self) -> bool:
        return self.task.runtime_can.saves_memory and self.task.durable is None

    @property
    def restores_memory(self) -> bool:
        return self.restore is not None and self.saves_memory

    @property
    def actor_probe(self) -> Probe:
        """What times the checks of an actor that runs."""
        return self.task.ready or _USUAL_PROBE

    @property
    def services_needed(self) -> list[Key]:
        return [key for key in self.after if key.kind.routed]

    @property
    def size_chars(self) -> int:
        """Roughly: the parts of it that a user can make large."""
        programs: tuple[Task | Companion, ...] = (self.task, *self.task.others)
        maps = (part for each in programs for part in (each.env, each.files, each.binary_files))
        texts = [text for part in maps for text in part.values()]
        words = [word for command in self.task.commands for word in command]
        words += [word for each in self.task.others for word in (*each.command, *each.args)]
        for image in (each.settings for each in self.task.built.values()):
            words += [*image.env.values(), *image.entrypoint, *image.command]
        return sum(map(len, (*texts, *words, *self.secrets.texts)))

    def completed(self, env: dict[str, str], forwarded_ports: tuple[int, ...] = ()) -> "Launch":
        """As a runtime takes it: with its secrets, and with variables that only its node knows, in the task."""
        files = self.task.files | self.secrets.files
        task = replace(self.task, env=env | self.task.env | self.secrets.env, files=files)
        if task.others:
            gpus = {name: value for name, value in self.task.env.items() if name == _GPUS_VARIABLE}
            told = env | self._for_all(task.env)

            def complete(each: Companion) -> Companion:
                own = self.secrets.companions.get(each.name, Secrets())
                return replace(each, env=told | each.env | own.env | gpus, files=each.files | own.files)

            task = replace(task, init=tuple(map(complete, task.init)), companions=tuple(map(complete, task.companions)))
        return replace(self, task=task, forwarded_ports=forwarded_ports)

    def with_outbound(self, rule: Outbound) -> "Launch":
        return replace(self, task=replace(self.task, outbound=rule))

    def narrowed(self, narrow: Callable[[Outbound], Outbound]) -> "Launch":
        """With less of an outbound rule, for it and for the warm instances that follow it. Itself if none is lost."""
        rule, actor = narrow(self.task.outbound), self.actor
        if actor and actor.warm_outbound and (warm := narrow(actor.warm_outbound)) != actor.warm_outbound:
            actor = replace(actor, warm_outbound=warm)
        return (
            self
            if (rule, actor) == (self.task.outbound, self.actor)
            else replace(self.with_outbound(rule), actor=actor)
        )

    def confined(self, ceilings: dict[str, int]) -> "Launch":
        """With these limits, and with no warm instances to follow it."""
        return replace(
            self, task=replace(self.task, ceilings=ceilings), actor=self.actor and replace(self.actor, warm=0)
        )

    def of_companion(self, companion: Companion) -> "Launch":
        """What a completed launch would be if this program were all of its task."""
        own = self.secrets.companions.get(companion.name, Secrets())
        fields = {name: getattr(companion, name) for name in OWN_FIELDS}
        task = replace(self.task, init=(), companions=(), processes=(), **fields)
        return replace(self, task=task, secrets=replace(own, env=self._for_all(self.secrets.env) | own.env))

    def _for_all(self, env: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in env.items() if name not in self.task.private_env}

    @property
    def runtime(self) -> RuntimeName:
        assert self.task.runtime, "the manifest reader names every task's runtime"
        return self.task.runtime


class Address(Struct, frozen=True, array_like=True):
    """Where a task listens, as seen from its node."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Progress(Struct, frozen=True, omit_defaults=True):
    """How far a slow step of a start has got."""

    activity: str
    done_bytes: int
    total_bytes: int | None = None
    if_stalled: Reason = Reason.HOST_ERROR

    @property
    def amount(self) -> str:
        of_total = "" if self.total_bytes is None else f" of {self.total_bytes / 2**20:,.1f}"
        return f"{self.done_bytes / 2**20:,.1f}{of_total} MiB"

    def __str__(self) -> str:
        return f"{self.activity}: {self.amount} so far."


class Silence(IntEnum):
    """How long an actor's program has gone without answering."""

    NONE = 0
    UNANSWERED = 1
    """It owes an answer, and has not been found well since."""
    UNRESPONSIVE = 2
    """Its readiness check keeps failing too. It may be hung, or busy with one long request."""
    HUNG = 3
    """That has lasted so long that its node suspends it."""


class Ending(Struct, frozen=True, omit_defaults=True):
    """Why an attempt is over, or is being stopped."""

    reason: Reason
    message: str
    exit_code: int | None = None
