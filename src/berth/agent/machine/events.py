"""The machine's inputs: facts, named in the past tense."""

from collections.abc import Callable

from msgspec import Struct

from berth.agent.machine.entries import Entry
from berth.model.api.status import Reason
from berth.model.api.streams import Sample
from berth.model.attempts import Address, Ending, OutboundReport, Progress, Snapshot
from berth.model.directory import FailedCall
from berth.model.link.messages import Artifact, NodeProblem, ServerFrame
from berth.model.link.volumes import CopyReport
from berth.model.releases import RuntimeReleases
from berth.model.runtimes import RuntimeName


class Recovered(Struct, frozen=True):
    """What a restarted agent finds of an attempt that an earlier agent began."""

    entry: Entry
    address: Address | None = None
    """None if its runtime could not adopt it."""
    snapshot: Snapshot | None = None


class Booted(Struct, frozen=True):
    recovered: list[Recovered]
    remote_hosts: list[str] = []
    """The hosts whose routes to other nodes have been kept from an earlier agent."""


class TimePassed(Struct, frozen=True):
    """The time that `Machine.next_alarm` gave has come."""


class LeaveAsked(Struct, frozen=True):
    """The node is shutting down, and must first suspend or stop its tasks."""


class NodeRemoved(Struct, frozen=True):
    """The node has been deleted from its cluster, and its work is elsewhere by now."""


class LinkOpened(Struct, frozen=True):
    pass


class LinkClosed(Struct, frozen=True):
    pass


class FrameArrived(Struct, frozen=True):
    frame: ServerFrame


class PutOff(Struct, frozen=True):
    """The result of a save that would have harmed the task, and so was not made."""

    why: str


Result = Address | Snapshot | PutOff | bool | str | None


class ActionSucceeded(Struct, frozen=True):
    attempt: str
    result: Result = None


class ActionFailed(Struct, frozen=True):
    attempt: str
    ending: Ending


class ActionCancelled(Struct, frozen=True):
    attempt: str
    output: str = ""


class StartProgressed(Struct, frozen=True):
    attempt: str
    progress: Progress | None
    """None when the slow step is done."""


class SaveWritten(Struct, frozen=True):
    """A save has all that it needs of the task. That goes on after this step, unless the step freezes it."""

    attempt: str


class OutboundSet(Struct, frozen=True):
    attempt: str
    report: OutboundReport


class Exited(Struct, frozen=True):
    attempt: str
    code: int | None
    exceeded: Reason | None = None
    """The limit that it was killed for exceeding."""
    output: str = ""
    """The end of its log."""
    failed_volume: str | None = None
    """It still runs, but counts as gone, since this volume takes no more writes."""
    gave_way: bool = False
    """The memory that it ran out of was its node's. It may still run, and then counts as gone too."""


class MemoryWanted(Struct, frozen=True):
    """A frozen actor holds more than it has reserved, and others need that."""

    attempt: str


class ReadinessChanged(Struct, frozen=True):
    attempt: str
    ready: bool


class LivenessFailed(Struct, frozen=True):
    attempt: str
    output: str = ""
    heartbeat: bool = False
    """True if its heartbeats stopped, and false if its `live` probe failed."""


class TrafficSeen(Struct, frozen=True):
    """An actor's traffic since the router last reported it, which it does each second and before a checkpoint."""

    attempt: str
    answered: bool
    unanswered: bool
    oldest_s: float | None
    """The age of the oldest request in flight. A call to its guest counts as older than any."""
    longest_s: float = 0
    """The same, with such a call at its true age."""


class UseChanged(Struct, frozen=True):
    """An attempt has got its first request in flight, or has finished its last. This is on every request's path."""

    attempt: str
    busy: bool


class DemandChanged(Struct, frozen=True):
    """Requests have begun, or ceased, to wait for a host that has no route."""

    host: str
    wanted: bool
    authorized: bool = False
    """One of them has passed the host's guard."""
    stranger: bool = False
    """The first of them has come through a proxy, or from another site's page."""


class Sampled(Struct, frozen=True):
    sample: Sample


class ProblemsSeen(Struct, frozen=True):
    problems: list[NodeProblem]


class VitalsChanged(Struct, frozen=True):
    """What the shell adds to a heartbeat has changed in a way that should not wait for the next."""


class ReleasesSeen(Struct, frozen=True):
    releases: dict[RuntimeName, RuntimeReleases]


class CallFailed(Struct, frozen=True):
    call: FailedCall


class DriftCorrected(Struct, frozen=True):
    """A task was found off its CPUs, and has been moved back."""

    attempt: str
    message: str


class VolumeCopied(Struct, frozen=True):
    report: CopyReport
    """Its time is by the node's clock."""


class DiscardEnded(Struct, frozen=True):
    gone: list[Artifact]
    failed: list[Artifact]


ActionEnded = ActionSucceeded | ActionFailed | ActionCancelled
TaskEvent = (
    ActionEnded
    | StartProgressed
    | SaveWritten
    | Exited
    | ReadinessChanged
    | LivenessFailed
    | TrafficSeen
    | OutboundSet
    | MemoryWanted
)
LinkEvent = LinkOpened | LinkClosed | FrameArrived
HostEvent = (
    Sampled | ProblemsSeen | VitalsChanged | ReleasesSeen | DriftCorrected | CallFailed | VolumeCopied | DiscardEnded
)
Event = Booted | TimePassed | LeaveAsked | NodeRemoved | UseChanged | DemandChanged | TaskEvent | LinkEvent | HostEvent

Tell = Callable[[Event], None]
"""How a part of the agent gives the machine an event."""
