"""The machine's outputs: instructions, named in the imperative, which the runner carries out in order."""

from msgspec import Struct

from berth.agent.machine.entries import Entry, Membership
from berth.model.attempts import Address, Launch, OutboundChange
from berth.model.cpus import CpuLayout
from berth.model.directory import Listing
from berth.model.guards import Guard
from berth.model.link.messages import Artifact, Endpoint, Guarded, NodeFrame, WakeDelayed, WakeRefused
from berth.model.link.sites import SiteChanges
from berth.model.link.volumes import CopyOrder


class Start(Struct, frozen=True):
    launch: Launch


class AwaitReady(Struct, frozen=True):
    launch: Launch
    address: Address


class CheckReady(Struct, frozen=True):
    """Probe a running actor once. It is an action, so that no probe is ever caught in a snapshot."""

    launch: Launch
    address: Address


class CheckWork(Struct, frozen=True):
    """Ask an actor's guest what is at work. The result is that in words, and empty if nothing is."""

    launch: Launch


class Checkpoint(Struct, frozen=True):
    launch: Launch


class TakeSave(Struct, frozen=True):
    """Write a snapshot of a task that runs on. `SaveWritten` comes before its end, unless it fails or is put off."""

    launch: Launch
    snapshot: str


class Stop(Struct, frozen=True):
    launch: Launch


class Destroy(Struct, frozen=True):
    launch: Launch | None
    """None for an attempt that is known by its id alone."""


Action = Start | AwaitReady | CheckReady | CheckWork | Checkpoint | TakeSave | Stop | Destroy
"""A host operation that takes time. An attempt runs one at a time, and each ends with exactly one `ActionEnded`."""


class Begin(Struct, frozen=True):
    attempt: str
    action: Action


class Cancel(Struct, frozen=True):
    attempt: str


class Watch(Struct, frozen=True):
    """Answer with `Exited` when the task exits."""

    launch: Launch


class Monitor(Struct, frozen=True):
    """Run a replica's probes until it is stopped, and report each change."""

    launch: Launch
    address: Address
    ready: bool


class SetFrozen(Struct, frozen=True):
    launch: Launch
    frozen: bool


class SetOutbound(Struct, frozen=True):
    """Answer with `OutboundSet`. It replaces any that is under way, and waits for no action."""

    launch: Launch
    change: OutboundChange


class WriteEntry(Struct, frozen=True):
    entry: Entry


class DeleteEntry(Struct, frozen=True):
    attempt: str


class WriteMembership(Struct, frozen=True):
    membership: Membership


class OpenRoute(Struct, frozen=True):
    host: str
    attempt: str
    address: Address
    exclusive: bool
    guard: Guard
    booting: bool = False
    """It may not listen yet: it has no probe, and counts as ready after a while whatever it does."""


class HoldRoute(Struct, frozen=True):
    """Send it no new requests. They wait if the route is exclusive, and otherwise go to other replicas."""

    host: str
    attempt: str
    suspending: bool = False
    """Its checkpoint begins, so the program is not to blame for connections that end from now on."""


class CloseRoute(Struct, frozen=True):
    host: str
    attempt: str


class SetRemoteRoutes(Struct, frozen=True):
    host: str
    endpoints: list[Endpoint]


class SetListings(Struct, frozen=True):
    listings: dict[str, Listing | None]
    whole: bool = False
    """There are no others."""


class RenewRoutes(Struct, frozen=True):
    until: float


class NotifyWaiters(Struct, frozen=True):
    news: WakeDelayed | WakeRefused | Guarded


class PublishPorts(Struct, frozen=True):
    ports: dict[int, str]


class SetSites(Struct, frozen=True):
    changes: SiteChanges


class SetCpuLayout(Struct, frozen=True):
    """Move every process that has no core of its own, before any later effect."""

    layout: CpuLayout


class ForbidHosts(Struct, frozen=True):
    """No sandbox may connect to these."""

    hosts: frozenset[str]


class Upload(Struct, frozen=True):
    snapshots: list[str]


class CopyVolume(Struct, frozen=True):
    """Answer with `VolumeCopied`, unless the copy or its disk is discarded first. It may be repeated."""

    order: CopyOrder


class RetainCopies(Struct, frozen=True):
    """Only the orders for these copies still stand."""

    snapshots: frozenset[str]


class Discard(Struct, frozen=True):
    artifacts: list[Artifact]


class Retain(Struct, frozen=True):
    """See `Runtime.retain`."""

    wanted: frozenset[str]


class Send(Struct, frozen=True):
    frame: NodeFrame


class HangUp(Struct, frozen=True):
    pass


class GiveUp(Struct, frozen=True):
    """This node cannot work with this server. Exit, and leave the tasks as they are."""

    message: str


TaskEffect = Begin | Cancel | Watch | Monitor | SetFrozen | SetOutbound
JournalEffect = WriteEntry | DeleteEntry | WriteMembership
RouterEffect = OpenRoute | HoldRoute | CloseRoute | SetRemoteRoutes | RenewRoutes | NotifyWaiters | SetSites
NetworkEffect = PublishPorts | ForbidHosts | SetListings
HostEffect = NetworkEffect | SetCpuLayout | Upload | CopyVolume | RetainCopies | Discard | Retain
Effect = TaskEffect | JournalEffect | RouterEffect | HostEffect | Send | HangUp | GiveUp
