"""What goes into the agent's machine, as facts, and what comes out, as instructions to be followed in order."""

from dataclasses import dataclass, field

from berth.agent.machine.entries import Entry, Membership
from berth.model.api.status import Reason
from berth.model.api.streams import Sample
from berth.model.attempts import Address, Ending, Guard, Launch, Progress, Snapshot
from berth.model.cpus import CpuLayout
from berth.model.link.messages import (
    Endpoint,
    Guarded,
    Leftover,
    NodeFrame,
    ServerFrame,
    Trouble,
    WakeDelayed,
    WakeRefused,
)
from berth.model.releases import RuntimeReleases
from berth.model.spec.tasks import RuntimeName


@dataclass(frozen=True)
class Survivor:
    """What a new agent finds of an attempt that an earlier one began."""

    entry: Entry
    address: Address | None = None
    """None if its runtime could not adopt it."""
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class Booted:
    survivors: list[Survivor]
    following: list[str] = field(default_factory=list)
    """The hosts whose routes to other nodes have been kept from an earlier agent."""


@dataclass(frozen=True)
class TimePassed:
    pass


@dataclass(frozen=True)
class LinkOpened:
    pass


@dataclass(frozen=True)
class LinkClosed:
    pass


@dataclass(frozen=True)
class FrameArrived:
    frame: ServerFrame


@dataclass(frozen=True)
class LeaveAsked:
    pass


@dataclass(frozen=True)
class Dismissed:
    """The node has been deleted from its cluster, and its work is elsewhere by now."""


@dataclass(frozen=True)
class ActionSucceeded:
    attempt: str
    result: Address | Snapshot | bool | None = None


@dataclass(frozen=True)
class ActionFailed:
    attempt: str
    ending: Ending


@dataclass(frozen=True)
class ActionCancelled:
    attempt: str
    output: str = ""


@dataclass(frozen=True)
class StartProgressed:
    attempt: str
    progress: Progress | None
    """None when the step that was slow is done."""


@dataclass(frozen=True)
class Exited:
    attempt: str
    code: int | None
    exceeded: Reason | None = None
    """The limit that it was killed for passing."""
    output: str = ""
    """The end of its log."""


@dataclass(frozen=True)
class ReadinessChanged:
    attempt: str
    ready: bool


@dataclass(frozen=True)
class LivenessFailed:
    attempt: str
    output: str = ""
    heartbeat: bool = False
    """It was heartbeats that stopped, and not the `live` probe that failed."""


@dataclass(frozen=True)
class Sampled:
    sample: Sample


@dataclass(slots=True)
class UseChanged:
    """An attempt has got its first request in flight, or has finished its last. This is on every request's path."""

    attempt: str
    busy: bool


@dataclass(frozen=True)
class TrafficSeen:
    """What the router has seen of an actor since it last told. It tells each second, and before a checkpoint."""

    attempt: str
    answered: bool
    unanswered: bool
    oldest_s: float | None
    """The age of the oldest request in flight."""


@dataclass(frozen=True)
class DemandChanged:
    host: str
    wanted: bool
    vouched: bool = False


@dataclass(frozen=True)
class TroublesSeen:
    troubles: list[Trouble]


@dataclass(frozen=True)
class ReleasesSeen:
    releases: dict[RuntimeName, RuntimeReleases]


@dataclass(frozen=True)
class DriftMended:
    attempt: str
    message: str


@dataclass(frozen=True)
class DiscardEnded:
    gone: list[Leftover]
    failed: list[Leftover]


Input = (
    Booted
    | TimePassed
    | LinkOpened
    | LinkClosed
    | FrameArrived
    | LeaveAsked
    | Dismissed
    | ReadinessChanged
    | LivenessFailed
    | ActionSucceeded
    | ActionFailed
    | ActionCancelled
    | StartProgressed
    | Exited
    | UseChanged
    | TrafficSeen
    | DemandChanged
    | DiscardEnded
    | TroublesSeen
    | ReleasesSeen
    | DriftMended
    | Sampled
)


# Actions take time. An attempt has one at most, and each is answered by exactly one of the three events above.


@dataclass(frozen=True)
class Start:
    launch: Launch


@dataclass(frozen=True)
class AwaitReady:
    launch: Launch
    address: Address


@dataclass(frozen=True)
class CheckReady:
    """Ask an actor that runs, once. It is an action, so that no probe is ever caught in a snapshot."""

    launch: Launch
    address: Address


@dataclass(frozen=True)
class Checkpoint:
    launch: Launch


@dataclass(frozen=True)
class Stop:
    launch: Launch


@dataclass(frozen=True)
class Destroy:
    launch: Launch | None
    """None for an attempt that is known by its name alone."""


Action = Start | AwaitReady | CheckReady | Checkpoint | Stop | Destroy


@dataclass(frozen=True)
class Begin:
    attempt: str
    action: Action


@dataclass(frozen=True)
class Cancel:
    attempt: str


@dataclass(frozen=True)
class Watch:
    """Answer with `Exited` when the task exits."""

    launch: Launch


@dataclass(frozen=True)
class Monitor:
    """Run a replica's probes until it is stopped, and tell of each change."""

    launch: Launch
    address: Address
    ready: bool


@dataclass(frozen=True)
class SetFrozen:
    launch: Launch
    frozen: bool


@dataclass(frozen=True)
class Record:
    entry: Entry


@dataclass(frozen=True)
class Forget:
    attempt: str


@dataclass(frozen=True)
class Remember:
    membership: Membership


@dataclass(frozen=True)
class OpenRoute:
    host: str
    attempt: str
    address: Address
    exclusive: bool
    guard: Guard
    booting: bool = False
    """It may not listen yet: it has no probe, and is taken for ready after a while whatever it does."""


@dataclass(frozen=True)
class HoldRoute:
    """New requests wait for this attempt."""

    host: str
    attempt: str


@dataclass(frozen=True)
class RetireRoute:
    """New requests go to other replicas."""

    host: str
    attempt: str


@dataclass(frozen=True)
class SetRemoteRoutes:
    host: str
    endpoints: list[Endpoint]


@dataclass(frozen=True)
class PublishPorts:
    ports: dict[int, str]


@dataclass(frozen=True)
class Arrange:
    """Move all that has no core of its own, before any later effect."""

    layout: CpuLayout


@dataclass(frozen=True)
class Forbid:
    """No sandbox may call these."""

    hosts: frozenset[str]


@dataclass(frozen=True)
class Upload:
    snapshots: list[str]


@dataclass(frozen=True)
class CloseRoute:
    host: str
    attempt: str


@dataclass(frozen=True)
class RenewRoutes:
    until: float


@dataclass(frozen=True)
class TellWaiters:
    news: WakeDelayed | WakeRefused | Guarded


@dataclass(frozen=True)
class Discard:
    leftovers: list[Leftover]


@dataclass(frozen=True)
class Retain:
    wanted: frozenset[str]


@dataclass(frozen=True)
class Send:
    frame: NodeFrame


@dataclass(frozen=True)
class HangUp:
    pass


@dataclass(frozen=True)
class GiveUp:
    """This node cannot work with this server. Exit, and leave the tasks as they are."""

    message: str


Effect = (
    Begin
    | Cancel
    | Watch
    | SetFrozen
    | Record
    | Forget
    | Remember
    | OpenRoute
    | HoldRoute
    | RetireRoute
    | SetRemoteRoutes
    | PublishPorts
    | Arrange
    | Forbid
    | Upload
    | Monitor
    | CloseRoute
    | RenewRoutes
    | TellWaiters
    | Discard
    | Retain
    | Send
    | HangUp
    | GiveUp
)
