"""The smaller parts of the server's memory: files, volumes, routes, and the work that a step has left to do."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct, field

from berth.core.records.cluster import SharedSnapshot, Tombstone
from berth.core.records.objects import KindRow, RowId, SnapshotRef, Stored, VolumeRecord
from berth.core.state.nodes import Node
from berth.model.directory import CallFault, Directory, FailedCall
from berth.model.link.messages import Artifact, Endpoint
from berth.model.names import Key, Kind


class Unreplicated(NamedTuple):
    """A snapshot that exists on one node alone. Its owner stays in memory until that is over."""

    saved: SnapshotRef
    owner: KindRow


class Files(Struct):
    """Snapshots and logs, and what nodes must keep in order to restore the snapshots."""

    shared: dict[str, SharedSnapshot] = {}
    unreplicated: dict[str, Unreplicated] = {}
    missing: set[str] = set()
    """The snapshots that are on record as stored, and that the server has found its store to lack."""
    tombstones: dict[Artifact, Tombstone] = {}
    """Those of the server's own snapshot store."""
    outstanding: dict[Artifact, Tombstone] = {}
    """Those of deleted nodes, for what they may yet write to the server's folder. They apply on a return."""
    backups: dict[str, str] = {}
    """For each that is being made, the id below which it may need a volume's copy."""
    withheld: set[str] = set()
    """The copies whose tombstones wait for those."""
    retained: dict[RowId, set[str]] = {}
    retention_changed: bool = False

    def sendable(self, tombstones: Iterable[Artifact]) -> list[Artifact]:
        return [each for each in tombstones if each.id not in self.withheld]

    def retain(self, row: KindRow, *, gone: bool = False) -> None:
        """Have nodes keep what this row needs now."""
        needed = set() if gone else row.retained
        self.retention_changed |= self.retained.pop(row.row_id, set()) != needed
        if needed:
            self.retained[row.row_id] = needed


class Members(Struct):
    """Where the slots of one workload that have names of their own run, as nodes have been told."""

    audience: set[str] | None
    """None is every node."""
    places: dict[str, Endpoint] = {}

    def concern(self, node: Node) -> bool:
        return self.audience is None or node.name in self.audience


class Sighting(NamedTuple):
    call: FailedCall
    generation: int
    """Of its callee."""
    seen_at: float
    told_at: float
    """In an event."""


class Routes(Struct):
    directory: Directory = field(default_factory=Directory)
    members: dict[Key, Members] = {}
    replicas: dict[str, list[Endpoint]] = {}
    """For each service or stream that has any, as all nodes have been told."""
    subscribers: dict[str, dict[str, Node]] = {}
    """For each host, the nodes that follow its endpoints."""
    callers: dict[Key, dict[str, None]] = {}
    """For each workload that is being woken, the nodes on which requests wait for it."""
    failed_calls: dict[Key, dict[CallFault, Sighting]] = {}
    """By callee."""
    tcp_ports: dict[int, str] = {}
    tcp_ports_changed: bool = False

    def set_tcp_port(self, host: str, port: int | None) -> None:
        ports = {each: its for each, its in self.tcp_ports.items() if its != host} | ({port: host} if port else {})
        self.tcp_ports_changed |= ports != self.tcp_ports
        self.tcp_ports = ports


class ReverseIndex:
    """Many to many: the objects that each workload refers to, and the workloads that refer to each object."""

    def __init__(self) -> None:
        self._of: dict[Key, frozenset[Key]] = {}
        self._in: dict[Key, dict[Key, None]] = {}

    def set(self, workload: Key, objects: Collection[Key]) -> list[Key]:
        """Replace a workload's references, and return those that it has gained or lost."""
        if not (objects or workload in self._of):
            return []
        before, after = self._of.pop(workload, frozenset()), frozenset(objects)
        if after:
            self._of[workload] = after
        changed = sorted(before ^ after)
        for key in changed:
            referrers = self._in.setdefault(key, {})
            if key in after:
                referrers[workload] = None
            else:
                del referrers[workload]
            if not referrers:
                del self._in[key]
        return changed

    def referring_to(self, key: Key) -> list[Key]:
        return list(self._in.get(key, ()))


class Volumes(Struct):
    """A volume's **holder** is the object whose record has its state. One that is not current keeps it in memory."""

    unsaved: ReverseIndex = field(default_factory=ReverseIndex)
    """The nodes on which each holder has volumes that are not current."""
    ordered: dict[str, Key] = {}
    """The holder of each copy that a node has yet to report on."""
    claims: dict[Key, dict[str, VolumeRecord]] = {}
    """By workload and claim, the Volumes that were made as its own. They may outlive it."""
    lent: dict[str, str] = {}
    """By id, those that a user is copying files into, and the loan. A restart of the server ends it."""

    def index(self, holder: Stored) -> None:
        unsaved = [volume for volume in holder.volumes if not volume.current]
        self.unsaved.set(holder.key, {Key(Kind.NODE, "", volume.node or "") for volume in unsaved})
        for volume in unsaved:
            if volume.copying and volume.copying.made is None:
                self.ordered[volume.copying.snapshot] = holder.key
        if isinstance(holder, VolumeRecord) and holder.owner:
            self.claims.setdefault(holder.owner, {})[holder.claim] = holder

    def forget(self, holder: Stored) -> None:
        self.unsaved.set(holder.key, ())
        if isinstance(holder, VolumeRecord) and holder.owner:
            del self.claims[holder.owner][holder.claim]
            if not self.claims[holder.owner]:
                del self.claims[holder.owner]


class Dirty(Struct):
    workloads: dict[Key, None] = {}
    """Those that must be planned again."""
    holders: dict[Key, None] = {}
    """Those whose volumes may be due for a copy."""
    schedule: bool = False
    """Whether something that is pending might now fit."""
    watchers: ReverseIndex = field(default_factory=ReverseIndex)
    """Whose plans wait on which objects."""
