"""The row of an attempt, from its placement until it has ended."""

from msgspec import field

from berth.core.records.objects import SLOTS_PER_STAGE, Row, position
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Launch, OutboundChange, OutboundReport, Phase, Progress, SaveProblem, Silence
from berth.model.link.messages import Want
from berth.model.spec.tasks import Outbound
from berth.model.spec.workloads import Recovery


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
    queue_named: str | None = None
    """The one that it named, if it is charged to another. Empty if it named none."""
    charged: dict[str, int] = {}
    """What its queue is charged in place of its claim, of each resource of which it could use more."""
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
    work: str = ""
    """What keeps it awake with no request. Only that work begins or ends costs a commit."""
    restarts: int = 0
    withheld: bool = False
    awake_until: float = 0
    draining: bool = field(default=False, name="vacate")
    """Its node is being drained."""
    fenced_at: float = 0
    """When a lost single writer is sure to have stopped serving, so that a successor may start."""
    evicted: bool = False
    """It was suspended to make room."""
    giving_way: bool = False
    """It is being suspended, idle or not, since its namespace holds more than its share."""
    idle_since: float = 0
    saves: int = 0
    """How many of its saves are on record."""
    reconnected: bool = False
    """Its agent may have been restarted, and so have forgotten a save that it had yet to report."""
    clean: bool = False
    """It has not run since its last save. Like the next two, this is as last reported, and costs no commit."""
    dirty_since: float = 0
    """When it last ceased to be clean."""
    save_problem: SaveProblem | None = None
    volumes: tuple[str, ...] = ()
    """The Volumes that it has, by name."""
    throwaway_volumes: bool = False
    disk_bytes: int = 0
    """What its start sets aside on its node's disk."""
    outdated: str | None = None
    """A Volume that has changed since the copy that it reads."""
    volume_given_up: bool = False
    """A volume that it writes has gone on from its copy."""
    folder_given_up: bool = False
    """It is lost, and a user has let its successor start without its host folder."""
    outbound_asked: Outbound | None = None
    """Its task's rule, if its launch was given less."""
    outbound_change: OutboundChange | None = None
    outbound_report: OutboundReport | None = None

    @property
    def outbound(self) -> Outbound:
        """The rule that it was last ordered to have."""
        return self.outbound_change.rule if self.outbound_change else self.launch.task.outbound

    @property
    def id(self) -> str:
        return self.launch.attempt

    @property
    def row_id(self) -> str:
        return f"Attempt/{self.id}"

    @property
    def namespace(self) -> str:
        return self.launch.workload.namespace

    @property
    def charges(self) -> dict[str, int]:
        return self.claims | self.charged if self.charged else self.claims

    @property
    def index(self) -> int:
        return self.slot % SLOTS_PER_STAGE

    @property
    def stage(self) -> str | None:
        return self.launch.stage

    @property
    def position(self) -> str:
        return position(self.slot, self.stage)

    @property
    def shown_since(self) -> float:
        """A suspend that fails, or is declined, leaves it running as it was."""
        ran_on = self.phase is Phase.RUNNING and not self.launch.replicated
        return self.started_at if ran_on and self.started_at is not None else self.since

    @property
    def ready(self) -> bool:
        return self.phase is Phase.RUNNING and not self.unready

    @property
    def held_pool(self) -> str | None:
        """The pool of which it takes a worker. Once it is suspended it never runs again, so no wake need wait for
        its sandbox to be removed. What it claims of its node stays held until then."""
        suspended = self.phase is Phase.STOPPING and self.ending and self.ending.reason is Reason.SUSPENDED
        return None if suspended or self.phase in (Phase.LOST, Phase.ENDED) else self.pool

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
