"""What the server stores. These types are the database's format.

A field may be added only with a default. Tags and the stored names of fields never change, so a field that is renamed
keeps its stored name with `field(name=...)`.
"""

from enum import StrEnum

from msgspec import Struct, field

from berth.model.api.streams import Counters
from berth.model.attempts import Ending, Launch, Phase, Progress, Secrets, Silence, Snapshot
from berth.model.link.messages import Leftover, NodeInfo, Want
from berth.model.names import Key
from berth.model.spec.manifests import (
    Actor,
    ActorTemplate,
    Config,
    CpuPools,
    CronJob,
    Document,
    Flavor,
    Job,
    PriorityClass,
    Queue,
    QueueAlias,
    Secret,
    Service,
    Stream,
    Topology,
    WorkerPool,
)
from berth.model.spec.specs import ActorTemplateSpec, Recovery, ServiceSpec, StreamSpec
from berth.model.spec.tasks import Task

HISTORY_PER_SLOT = 5
SLOTS_PER_STAGE = 10_000
"""A slot's number, modulo this, is the index that users know it by. Only a stream has more than one stage."""
MAX_ERAS = 32
SERVER = ""
"""In place of a node's name: the server's own snapshot folder."""


class Row(Struct, kw_only=True, omit_defaults=True):
    """One row in the store. Each type that is stored names its own `tag`."""


class Past(Struct, frozen=True, kw_only=True):
    """A settled attempt. Its log is kept for as long as this is."""

    attempt: str
    generation: int
    node: str
    began_at: float
    ended_at: float
    ending: Ending
    stage: str | None = None


class Saved(Struct, kw_only=True):
    """A committed snapshot."""

    snapshot: Snapshot
    revision: str
    """The template revision that it was taken under. A job's has none."""
    nodes: list[str]
    """The node that took it, and then each that may have fetched a copy."""
    stored: bool
    """Whether the server has a copy."""
    taken_at: float
    suspect: bool = False
    """Its program owed an answer when it was taken, and has given none since."""


class Slot(Struct, kw_only=True, omit_defaults=True):
    """A stable place in a workload, which attempts fill one after another."""

    failures: int = 0
    """The workload's own failures in a row, which `maxFailures` bounds."""
    setbacks: int = 0
    """Failures of any sort in a row, which set the back-off."""
    retry_at: float = 0
    fenced_at: float = 0
    """When an actor on a deleted node is sure to have stopped serving. Unlike `retry_at`, nothing shortens it."""
    avoid: str | None = None
    done: bool = False
    saved: Saved | None = None
    """A job member's checkpoint."""
    history: list[Past] = []

    def start_over(self) -> None:
        self.failures = self.setbacks = 0
        self.retry_at, self.avoid, self.done = 0, None, False


class Stored(Row, kw_only=True):
    """An object that a user applied."""

    manifest: Document
    uid: str
    created_at: float
    generation: int = 1

    @property
    def key(self) -> Key:
        return self.manifest.key

    @property
    def due_at(self) -> float | None:
        """When it must be looked at again, even if it is dormant."""
        return None


class PoolRecord(Stored, kw_only=True, tag="PoolRecord"):
    manifest: WorkerPool


class SchedulingRecord(Stored, kw_only=True, tag="SchedulingRecord"):
    manifest: Queue | QueueAlias | PriorityClass | Flavor | Topology | CpuPools


class DataRecord(Stored, kw_only=True, tag="DataRecord"):
    manifest: Config | Secret


class Resolved(Struct, frozen=True):
    """A task with the values that its references had at one moment."""

    task: Task
    secrets: Secrets = Secrets()


class Workload(Stored, kw_only=True):
    version: int = 1
    """The generation that its attempts should be of. A change that needs no restart, such as scaling, keeps it."""
    deleting: bool = False
    failure: Ending | None = None
    """Set once Berth has stopped trying."""
    slots: dict[int, Slot] = {}

    def slot(self, index: int) -> Slot:
        if index not in self.slots:
            self.slots[index] = Slot()
        return self.slots[index]

    def unfinished(self, count: int) -> list[int]:
        done = {index for index, slot in self.slots.items() if slot.done}
        return [index for index in range(count) if index not in done]

    def start_over(self) -> None:
        self.failure = None
        for slot in self.slots.values():
            slot.start_over()


class Source(StrEnum):
    """What an actor's next attempt starts from."""

    LATEST = "latest"
    PREVIOUS = "previous"
    FRESH = "fresh"


class Wish(Struct, frozen=True, omit_defaults=True):
    """Someone is waiting for an actor to run. Once it does, it needs no further reason to go on."""

    source: Source = Source.LATEST
    until: float | None = None


class ActorRecord(Workload, kw_only=True, tag="ActorRecord"):
    manifest: Actor
    revision: str = ""
    """The one that it last ran, or was made from."""
    held: list[str] = []
    """The revisions that count it among their holders, its own first."""
    latest: Saved | None = None
    previous: Saved | None = None
    fallback: Saved | None = None
    """The one that a suspect snapshot would have pushed out. It is kept until there is a sound one."""
    failed_wakes: int = 0
    """Those in a row that exited soon or hung, which `maxFailures` bounds."""
    wish: Wish | None = None
    suspend_asked: bool = False
    rollbacks: int = 0
    note: Ending | None = None
    """A rollback, a hang or a failed suspend, shown until the next suspend succeeds."""
    named: dict[str, Saved] = {}
    roll_to: str | None = None
    """The named snapshot that it goes back to once it is suspended."""
    forked_from: str | None = None
    awake_until: float | None = None
    rested_at: float | None = None
    lifetime_s: float | None = None
    idle_life_s: float | None = None

    @property
    def due_at(self) -> float | None:
        """When it is deleted unasked."""
        resting_since = None if self.wish else self.rested_at
        spans = ((self.created_at, self.lifetime_s), (resting_since, self.idle_life_s))
        return min((since + span for since, span in spans if since is not None and span), default=None)

    @property
    def source(self) -> Source:
        return self.wish.source if self.wish else Source.LATEST

    @property
    def chosen(self) -> Saved | None:
        """The snapshot of its own that its next attempt is to restore."""
        return {Source.LATEST: self.latest, Source.PREVIOUS: self.previous, Source.FRESH: None}[self.source]

    @property
    def snapshots(self) -> list[Saved]:
        return [saved for saved in (self.latest, self.previous, self.fallback, *self.named.values()) if saved]


class TemplateRecord(Workload, kw_only=True, tag="TemplateRecord"):
    manifest: ActorTemplate
    revision: str = ""


class Admission(Struct, kw_only=True, omit_defaults=True):
    """What was settled when a job's members last started together."""

    at: float
    seats: dict[int, tuple[str, tuple[tuple[str, str], ...]]]
    """For each member, the flavor and the node labels that its replacement must have."""
    leader_node: str
    leader_host: str
    leader_port: int
    ready: bool = False
    broken_at: float | None = None
    """Since when a member has been due, and missing."""


class JobRecord(Workload, kw_only=True, tag="JobRecord"):
    manifest: Job
    size: int | None = None
    """With `minCount`: how many members it was admitted with."""
    admission: Admission | None = None
    interruption: Ending | None = None
    """Why all of it is stopping, to go back in line."""
    requeues: int = 0
    retry_at: float = 0
    evictions: int = 0
    last_eviction: str | None = None
    ran_s: float = 0
    running_since: float | None = None
    finished_at: float | None = None
    schedule: str | None = None
    """The uid of the CronJob that made it."""

    @property
    def snapshots(self) -> list[Saved]:
        return [slot.saved for slot in self.slots.values() if slot.saved]


class CronRecord(Workload, kw_only=True, tag="CronRecord"):
    manifest: CronJob
    next_at: float | None = None
    last_at: float | None = None
    jobs: list[str] = []


class Version(Struct, kw_only=True):
    """A service as one generation would run it."""

    generation: int
    created_at: float
    spec: ServiceSpec
    resolved: Resolved | None
    """Dropped once no attempt can be made from it."""
    proven: bool = False
    """A replica of it has been ready."""


class ServiceRecord(Workload, kw_only=True, tag="ServiceRecord"):
    manifest: Service
    versions: list[Version] = []
    """Oldest first. The last is current."""
    fallback: int | None = None
    """During a rolling update, the version that keeps serving meanwhile."""
    stalled: Ending | None = None
    """Why the current version was given up on, while the fallback goes on."""
    restarts: int = 0
    exit_code: int | None = None


class Run(Struct, kw_only=True, omit_defaults=True):
    """One version of a stream, with its workers."""

    generation: int
    lane: int
    """0 or 1. Two runs side by side have different slots, so that neither's failures count against the other."""
    spec: StreamSpec
    resolved: list[Resolved]
    sizes: dict[str, int]
    admitted: bool = False
    """Its workers have been placed together. From then on each is replaced alone."""
    serving_since: float = 0
    scaled_at: dict[str, float] = {}
    counters: dict[str, Counters] = {}
    """For each stage, those of the workers that have ended."""


class Edition(Struct, kw_only=True):
    """A spec that a stream can go back to."""

    generation: int
    created_at: float
    spec: StreamSpec
    proven: bool = False


class StreamRecord(Workload, kw_only=True, tag="StreamRecord"):
    manifest: Stream
    serving: Run | None = None
    coming: Run | None = None
    """It takes over when all its workers have started. A newer one takes its place, so there is never a backlog."""
    last: Run | None = None
    """The newest, if that has failed or ended: kept for its logs and its counters."""
    versions: list[Edition] = []
    stalled: Ending | None = None
    """Why the newest was given up on, while an older one serves."""
    ended: Ending | None = None
    next_at: float | None = None
    last_at: float | None = None
    """The ticks of its schedule, as times of day."""
    resubmits: int = 0
    moved_at: float = 0
    moved: int = 0
    """When the latest round of a drain began, and how many workers it has moved."""

    @property
    def runs(self) -> list[Run]:
        return [run for run in (self.serving, self.coming) if run]


class Revision(Row, kw_only=True, tag="Revision"):
    """One generation of a template. It lives for as long as it is current or an actor was made from it."""

    id: str
    template: Key
    generation: int
    spec: ActorTemplateSpec
    resolved: Resolved
    actors: int = 0
    holders: int = 0
    """Its actors, and those that have moved on but keep a snapshot of it. Counted, as most are not in memory."""
    proven: bool = False
    """It has once become ready. From then on its actors can start with or without the golden snapshot."""
    golden: Saved | None = None
    image: str = ""
    assets: set[str] = field(default_factory=set)
    """The images and runtime versions that its actors' snapshots need."""

    @property
    def snapshots(self) -> list[Saved]:
        return [self.golden] if self.golden else []


class Attempt(Row, kw_only=True, tag="Attempt"):
    launch: Launch
    owner: str
    """The workload's uid: a lost attempt may outlive its workload, and the name be used again."""
    slot: int
    generation: int
    node: str
    recovery: Recovery
    claims: dict[str, int]
    pool: str | None = None
    worker: int = 0
    gpus: tuple[str, ...] = ()
    queue: str | None = None
    priority: int = 0
    queued_at: float = 0
    flavor: str = ""
    flavors: dict[str, str] = {}
    """For each resource that is charged to its queue, the flavor that it is charged to."""
    unsavable: bool = False
    """A checkpoint of it has failed, so preempting it would gain nothing."""
    began_at: float
    phase: Phase = Phase.ASSIGNED
    since: float
    deadline: float | None = None
    want: Want = Want.RUN
    ticket: int = 0
    started_at: float | None = None
    ending: Ending | None = None
    progress: Progress | None = None
    progressed_at: float = 0
    unready: bool = False
    answered: bool = False
    silence: Silence = Silence.NONE
    restarts: int = 0
    withheld: bool = False
    awake_until: float = 0
    vacate: bool = False
    """Its node is being drained."""
    fenced_at: float = 0
    """When a lost actor is sure to have stopped serving, so that a successor may start."""

    @property
    def id(self) -> str:
        return self.launch.attempt

    @property
    def index(self) -> int:
        return self.slot % SLOTS_PER_STAGE

    @property
    def stage(self) -> str | None:
        return self.launch.worker.stage if self.launch.worker else None

    @property
    def ready(self) -> bool:
        return self.phase is Phase.RUNNING and not self.unready

    @property
    def unresponsive(self) -> bool:
        return self.silence >= Silence.UNRESPONSIVE

    @property
    def takes_requests(self) -> bool:
        return self.ready and self.launch.routed and not self.withheld

    @property
    def recoverable(self) -> bool:
        """Lost, but to go on if its node returns."""
        return self.phase is Phase.LOST and self.want is not Want.STOP


class NodeRecord(Row, kw_only=True, tag="NodeRecord"):
    info: NodeInfo
    uid: str
    created_at: float
    heard_at: float
    """Stored only when something else changes: a heartbeat costs no write."""
    absence: Ending | None = None
    """Why the node cannot take work: it is past its lease, or has left."""
    cordoned: bool = False
    lease_s: float = 0
    """The longest lease that it may be acting on. A server restarted with a shorter one must still wait that out."""


class Garbage(Row, kw_only=True, tag="Garbage"):
    """A leftover that its node has yet to confirm gone."""

    node: str
    leftover: Leftover
    since: float


class Share(Row, kw_only=True, tag="Share"):
    """A snapshot that has had more than one holder. They are counted, as most are not in memory."""

    id: str
    holders: int
    nodes: list[str] = []
    """Those to which holders that have let go had brought a copy."""


class Restoration(Struct, kw_only=True, omit_defaults=True):
    """This database came out of a backup. Its ids sort by age, with those of eras and attempts."""

    incarnation: str
    backup_at: float
    confirmed: str | None = None
    """An id made when an admin confirmed it."""
    eras: list[str] = []
    """Those of the nodes that were waiting then, whatever the clocks said."""


class Identity(Row, kw_only=True, tag="Identity"):
    """Lets a node tell this database from another, and from an older copy of this one that has since moved on."""

    cluster: str
    revision: int = 0
    """Rises with every commit."""
    eras: dict[str, int] = {}
    """Each of the latest runs of a server that wrote anything, oldest first, and the last revision that it wrote."""
    restored: Restoration | None = None

    def advance(self, era: str) -> None:
        self.revision = self.eras[era] = self.revision + 1
        if len(self.eras) > MAX_ERAS:
            del self.eras[next(iter(self.eras))]

    def has_seen(self, era: str, revision: int) -> bool:
        forgotten_up_to = next(iter(self.eras.values())) if len(self.eras) == MAX_ERAS else 0
        return revision <= self.eras.get(era, forgotten_up_to)


AnyStored = (
    PoolRecord
    | SchedulingRecord
    | DataRecord
    | CronRecord
    | ActorRecord
    | TemplateRecord
    | JobRecord
    | ServiceRecord
    | StreamRecord
)
AnyRow = AnyStored | Revision | Share | Attempt | NodeRecord | Garbage | Identity

RowId = Key | str
"""Objects are found by key. Every other row is read only when the server starts."""


def row_id(row: Row) -> RowId:
    match row:
        case Stored():
            return row.key
        case Attempt() | Revision() | Share():
            return f"{row.__struct_config__.tag}/{row.id}"
        case NodeRecord():
            return f"Node/{row.info.name.lower()}"
        case Garbage():
            return f"Garbage/{row.node}/{row.leftover.sort}/{row.leftover.id}"
        case _:
            return str(row.__struct_config__.tag)
