"""The node link: what travels on the WebSocket between an agent and the server.

Both sides speak in levels, not edges. The server says what each attempt should be doing, the agent says what
each is doing, and a connection opens with the whole of both, so a broken link needs no repair but a new one.
Within a connection frames are numbered: a repeat is ignored, and a gap ends the connection.
"""

from enum import Enum, StrEnum, auto

from msgspec import Struct, field

from berth.model.api.streams import Sample
from berth.model.attempts import (
    Address,
    Ending,
    Launch,
    OutboundChange,
    OutboundReport,
    Phase,
    Progress,
    Save,
    SaveProblem,
    Silence,
    Snapshot,
)
from berth.model.cpus import Core, CpuLayout
from berth.model.directory import FailedCall, Listing
from berth.model.guards import Guard
from berth.model.link.metrics import NodeMetrics
from berth.model.link.sites import SiteChanges
from berth.model.link.volumes import CopyOrder, CopyReport
from berth.model.releases import RuntimeReleases
from berth.model.runtimes import RuntimeName
from berth.model.timeouts import stretched

PROTOCOL = 3
MAX_FRAME_BYTES = 256 * 2**20
LAUNCH_CHARS_PER_FRAME = 8 * 2**20
MAX_TROUBLES = 100

WAKE_REPEAT_S = 3.0
"""A node repeats a `Wake` this often while requests wait, and the server honours one for three such periods."""
CHECKPOINT_TIMEOUT_S = stretched(300.0)
CLEAN_UP_TIMEOUT_S = stretched(30.0)


class Want(StrEnum):
    RUN = "run"
    EVICT = "evict"
    """Suspend, unless it turns out to be busy."""
    SUSPEND = "suspend"
    STOP = "stop"


class Order(Struct, frozen=True, omit_defaults=True):
    attempt: str
    want: Want
    ticket: int = 0
    """Counts the checkpoints asked of this attempt, so that an old refusal is not taken for a new one."""
    launch: Launch | None = None
    """Present until the attempt is accepted. A node that has forgotten one can thus never run it twice."""
    withheld: bool = False
    """It is to get no requests yet, however ready it is."""
    awake_s: float = 0
    """For this long from now, an actor is not to count as idle."""
    saves: int = 0
    """How many of its saves are on record. It may make one more, so the server can name one that is unreported."""
    copying: bool = False
    """The last of those has not reached the server, and the next must wait for that."""
    next_in_line: bool = False
    """The next wake would evict it, so it is to be saved and kept frozen."""
    only_worker_wanted: bool = False
    """Of an eviction: the wake needs no more of it than its worker, and so will not wait for its removal."""
    gracefully: bool = False
    """Of an actor's stop: its requests may finish and its program gets SIGTERM, as it is to go on from its volumes."""
    outbound: OutboundChange | None = None
    at_once: bool = False
    """Of a stop: what it writes will never be used, so it must acknowledge nothing more, and is killed."""


class Report(Struct, frozen=True, omit_defaults=True):
    attempt: str
    phase: Phase
    started: bool = False
    frozen: bool = False
    ticket: int = 0
    checkpoint_error: str | None = None
    snapshot: Snapshot | None = None
    ending: Ending | None = None
    unready: bool = False
    """A replica that has started, but takes no traffic just now."""
    restarts: int = 0
    """How often its node has restarted it while the server was out of reach."""
    last_run: Ending | None = None
    progress: Progress | None = None
    """Of a slow start. Each change gives the start a new period."""
    answered: bool = False
    """An actor's program has answered a request or a readiness check."""
    silence: Silence = Silence.NONE
    """UNANSWERED comes and goes with every slow request, so it is told only of a snapshot."""
    save: Save | None = None
    """The latest."""
    clean: bool = False
    """It has been kept frozen since that save."""
    save_problem: SaveProblem | None = None
    outbound: OutboundReport | None = None
    work: str = ""
    """What keeps an actor awake with no request, in words."""


class Artifact(Struct, frozen=True, order=True, array_like=True):
    """A snapshot, a log or a disk: a file on a node that outlives its attempt, and goes when the server says so."""

    sort: str
    id: str

    @property
    def is_disk(self) -> bool:
        """One, or all the older ones."""
        return OLDER.get(self.sort, self.sort) == DISK


SNAPSHOT = "snapshot"
LOG = "log"
DISK = "disk"
OLDER = {"older snapshots": SNAPSHOT, "older logs": LOG, "older disks": DISK}
"""All of a sort with a lower id: what a node that was deleted brings along when it joins again."""


PREDATES_VOLUMES = "its agent is too old."
"""Such an agent would run a task without its volumes."""


class NodeInfo(Struct, frozen=True, kw_only=True):
    name: str
    installation: str
    labels: dict[str, str] = {}
    capacity: dict[str, int] = {}
    runtimes: frozenset[RuntimeName] = frozenset()
    missing_runtimes: dict[RuntimeName, str] = {}
    """For each runtime that the node lacks, why, and how to get it."""
    releases: dict[RuntimeName, RuntimeReleases] = {}
    """For each runtime whose snapshots need the release that wrote them."""
    router: str | None = None
    router_exposed: bool = False
    """Its router listens off loopback, or has proxies listed."""
    router_domains: tuple[str, ...] = ()
    """Its own names, and the domains that are listed for its router."""
    peer: Address | None = None
    """Where other nodes' routers reach this one's."""
    taints: dict[str, str] = {}
    gpus: tuple[str, ...] = ()
    """What `CUDA_VISIBLE_DEVICES` calls each of its GPUs."""
    cores: tuple[Core, ...] = ()
    has_cpusets: bool = False
    """Without them it pins by affinity, which a task can undo."""
    snapshot_folder: str = ""
    """The id of its snapshot folder. If that is the server's too, there is nothing to copy."""
    version: str = ""
    fires_alarms: bool = False
    serves_sites: bool = False
    no_outbound: str | None = None
    """Why none of its sandboxes can call out, and the mend."""
    changes_outbound: bool = False
    """If not, its agent knows only lists of CIDRs, which stay as they were launched."""
    no_volumes: str | None = PREDATES_VOLUMES
    """Why it cannot make a disk of a given size. None if it can."""


class Endpoint(Struct, frozen=True, array_like=True):
    """An attempt that takes traffic, as other nodes reach it."""

    attempt: str
    node: str
    peer: Address | None
    guard: Guard = Guard()


class NodeProblem(Struct, frozen=True):
    """Something that a node keeps failing to do."""

    subject: str
    """A snapshot that it cannot copy, or the host of a service whose port it cannot open."""
    message: str
    hopeless: bool = False


class Message(Struct, frozen=True, tag=True):
    pass


# From a node.


class Hello(Message, frozen=True):
    node: NodeInfo
    cluster: str | None
    era: str
    revision: int
    stamp: float
    reports: list[Report]
    following: list[str] = []
    """The hosts whose endpoints it has been told before."""
    revoked: list[str] | None = None
    """The ids of the nodes' credentials that it knows to be revoked. None if it takes no `Revocations`."""


class Heartbeat(Message, frozen=True):
    stamp: float
    """The node's own clock. It counts its lease from here, so it runs out there before it does at the server."""
    troubles: list[NodeProblem] = []
    vitals: NodeMetrics | None = None
    """The node's shell adds these. Its machine knows nothing of them."""
    revision: int = 0
    """Of the last orders that it has applied."""


class Reports(Message, frozen=True):
    reports: list[Report]


class Usage(Message, frozen=True):
    """Actors whose use has changed: `idle` in the order in which they fell idle."""

    busy: list[str]
    idle: list[str]


class Wake(Message, frozen=True):
    host: str
    vouched: bool = False
    """The router has been told the actor's guard, and a request that waits has passed it."""
    stranger: bool = False
    """The request has come through a proxy, or from another site's page."""


class Discarded(Message, frozen=True):
    artifacts: list[Artifact] = field(name="leftovers")


class LayoutApplied(Message, frozen=True, tag="Arranged"):
    """This layout is in force."""

    layout: CpuLayout


class SitesApplied(Message, frozen=True):
    """Its router serves the sites of this version."""

    version: int


class ReleasesChanged(Message, frozen=True, tag="Equipped"):
    """Its releases have changed since its hello."""

    releases: dict[RuntimeName, RuntimeReleases]


class CpusDrifted(Message, frozen=True, tag="Drifted"):
    """An attempt was found off its CPUs, and has been put back."""

    attempt: str
    message: str


class CallFailed(Message, frozen=True):
    call: FailedCall


class Samples(Message, frozen=True):
    samples: list[Sample]


class VolumesCopied(Message, frozen=True):
    reports: list[CopyReport]


class Leaving(Message, frozen=True):
    """The node is suspending its actors and stopping its tasks, and takes no more."""


# From the server.


class Orders(Message, frozen=True, omit_defaults=True):
    revision: int
    era: str = ""
    """The run of the server that wrote this revision."""
    orders: list[Order] = []
    coming: list[str] = []
    """Attempts whose orders are in the frames that follow, since their launches would make this one too large."""
    settled: list[str] = []
    """Attempts whose end is on record, which the node may forget."""
    standby: list[str] = []
    """Likewise, but each is the last of a fixed-node replica, to be run again if the server goes out of reach."""
    discard: list[Artifact] = []
    retain: frozenset[str] | None = None
    """The template revisions, images and runtime versions that are still needed, if that has changed."""
    upload: list[str] = []
    """Snapshots to copy to the server, until that succeeds or they are discarded."""
    copied: list[str] = []
    copy_volumes: list[CopyOrder] = []
    volumes_copied: bool = False
    """To a node that is leaving: as things stand, the server waits for no copy of its volumes."""
    endpoints: dict[str, list[Endpoint]] = {}
    """Where hosts are served now. A node is told of all services and streams, and of the actors that it asks for."""
    listings: dict[str, Listing | None] = {}
    """By id, those that have changed or gone. A welcome has all that there are."""
    tcp_ports: dict[int, str] | None = None
    """The hosts that have a `tcpPort`, if that has changed."""
    sites: SiteChanges | None = None
    layout: CpuLayout | None = None
    """If it has changed. It is put in force before any of `orders` is obeyed."""
    cluster_hosts: frozenset[str] | None = None
    """The addresses of all nodes, which no sandbox may call, if they have changed."""


class Welcome(Message, frozen=True):
    cluster: str
    lease_s: float
    stamp: float
    everything: Orders
    """The node's whole desired set: it removes whatever of its own is not in it."""
    overrules: bool = False
    """An admin has confirmed a restored database, so this holds even if the node has had newer orders."""
    server_time: float | None = None


class Renewed(Message, frozen=True):
    stamp: float
    server_time: float | None = None
    """By which the node dates its saves. It is past by the time that it arrives, so they err on the early side."""
    awaited_bytes: int = 0
    """With so much of its disk free, some work that waits for room for its volumes would have it."""
    log_limits: dict[str, int] = {}
    """The bytes of logs that it may keep, for each namespace whose Quota bounds them."""


class WakeDelayed(Message, frozen=True):
    host: str
    reason: str
    message: str


class WakeRefused(Message, frozen=True):
    host: str
    status: int
    reason: str
    message: str


class Guarded(Message, frozen=True):
    """The actor is not woken for just anyone."""

    host: str
    guard: Guard


class Rejected(Message, frozen=True):
    """The server will not have this node, and trying again will not help."""

    message: str


_OfNode = Hello | Heartbeat | Discarded | LayoutApplied | SitesApplied | ReleasesChanged | VolumesCopied | Leaving
_OfTasks = Reports | Usage | Wake | CpusDrifted | CallFailed | Samples
FromNode = _OfNode | _OfTasks
FromServer = Welcome | Orders | Renewed | WakeDelayed | WakeRefused | Guarded | Rejected


class NodeFrame(Struct, frozen=True, tag=True):
    seq: int
    message: FromNode


class ServerFrame(Struct, frozen=True, tag=True):
    seq: int
    message: FromServer


class Revocation(Struct, frozen=True, array_like=True):
    """A node's credential has ended, and with it the certificates that it got."""

    credential: str
    hostname: str
    until: float
    """By then they have all expired."""


class Revocations(Struct, frozen=True, tag=True):
    """All of them after a node's hello, and later the new ones. It has no number, since their order does not matter."""

    revocations: list[Revocation]


class Arrival(Enum):
    NEXT = auto()
    REPEAT = auto()
    GAP = auto()


class Sequencer(Struct):
    """One end's count of a connection's frames."""

    sent: int = 0
    received: int = 0

    def stamp(self) -> int:
        self.sent += 1
        return self.sent

    def admit(self, seq: int) -> Arrival:
        if seq <= self.received:
            return Arrival.REPEAT
        if seq > self.received + 1:
            return Arrival.GAP
        self.received = seq
        return Arrival.NEXT
