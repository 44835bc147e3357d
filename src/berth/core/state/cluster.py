"""The cluster: the objects in memory, the indexes over them, and the outcome of the step under way.

Every change goes through `save`, `erase`, `add` or `move`, which keep the indexes true and mark what must be planned
or shown again.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from berth.core.lifecycle import SETTLED
from berth.core.records.attempts import Attempt
from berth.core.records.cluster import SERVER, Identity, NodeRecord, SharedSnapshot, Tally, Tombstone
from berth.core.records.objects import KindRow, PoolRecord, QuotaRecord, Row, SideRow, Stored, Workload
from berth.core.state.indexes import Dirty, Files, ReverseIndex, Routes, Unreplicated, Volumes
from berth.core.state.ledger import Ledger
from berth.core.state.nodes import Node, Nodes
from berth.core.state.outcome import DiscardStored, Effect, Outcome, Send
from berth.core.state.pending import PendingWork
from berth.core.state.sites import Namespaces, Sites
from berth.core.state.tenants import Tenants
from berth.core.state.usage import VACATING, Attempts, WorkerPools, worker_name
from berth.core.timers import Timers
from berth.model.api.status import Event, moment
from berth.model.attempts import MAX_MESSAGE_CHARS, Phase
from berth.model.directory import Listing, listing_id
from berth.model.errors import NotFound
from berth.model.guards import Guard, subscriber_of
from berth.model.link.messages import Artifact, FromServer, ServerFrame, Want
from berth.model.names import Key, Kind
from berth.model.spec.cluster_objects import Queue
from berth.model.spec.manifests import Manifest, key_of

T = TypeVar("T")
R = TypeVar("R", bound=Stored)
M = TypeVar("M", bound=Manifest)

_SIZING = (NodeRecord, PoolRecord)


class LeaseOf(Struct, frozen=True):
    node: str


class DeadlineOf(Struct, frozen=True):
    attempt: str


class QuarantineOf(Struct, frozen=True):
    node: str


class CopiesOf(Struct, frozen=True):
    holder: Key


class SharesDue(Struct, frozen=True):
    pass


Alarm = LeaseOf | QuarantineOf | DeadlineOf | CopiesOf | SharesDue | Key
"""What a timer is for. A workload's key means: plan it again."""


@lru_cache(maxsize=4096)
def _pool_and_worker(pool: str, worker: int) -> Mapping[Key, None]:
    return dict.fromkeys((Key.of(Kind.WORKER_POOL, pool), Key.of(Kind.WORKER, worker_name(pool, worker))))


@dataclass(eq=False, kw_only=True)
class Cluster:
    identity: Identity
    policies: Mapping[Kind, Any]
    """In the order of application. A policy takes a cluster, so its type is `policy_of`'s to give."""
    store_id: str
    lease_s: float
    new_id: Callable[[], str]
    token_digest: Callable[[str], str]
    """Of the token of the workload that has this uid."""

    def __post_init__(self) -> None:
        self.now = self.resumed_at = 0.0
        self.clock_offset_s = 0.0
        """How far the time of day has been set ahead of `now`, which never jumps."""
        self.timers: Timers[Alarm] = Timers()
        self.outcome, self.dirty = Outcome(), Dirty()
        self.objects: dict[Key, Stored] = {}
        self.dependents = ReverseIndex()
        self.tables: defaultdict[type, dict[Any, Any]] = defaultdict(dict)
        self.nodes, self.attempts, self.pools = Nodes(), Attempts(), WorkerPools()
        self.ledger, self.pending = Ledger({}), PendingWork()
        self.files, self.volumes, self.routes = Files(), Volumes(), Routes()
        self.sites, self.namespaces = Sites(), Namespaces()
        self.quotas: dict[str, dict[Key, QuotaRecord]] = {}
        """By namespace."""
        self.tenants = Tenants()
        self._settings: defaultdict[type, dict[Key, Any]] = defaultdict(dict)

    @property
    def time_of_day(self) -> float:
        return self.now + self.clock_offset_s

    def moment(self, at: float) -> datetime:
        """A time on the core's clock, to be shown. So an age stays true when the time of day is set."""
        return moment(at + self.clock_offset_s)

    def restore(self, rows: Iterable[Row]) -> None:
        """Take in the live rows of a store."""
        for row in sorted(rows, key=lambda row: not isinstance(row, NodeRecord)):
            match row:
                case NodeRecord():
                    self.nodes[row.info.name.lower()] = Node(row)
                case KindRow():
                    self._restore(row)
                case SharedSnapshot():
                    self.files.shared[row.id] = row
                case Tally():
                    self.tenants.tallies[row.namespace] = row
                case Attempt():
                    self._count(row, +1)
                case Tombstone() if row.node == SERVER:
                    self.files.tombstones[row.artifact] = row
                case Tombstone():
                    node = self.nodes.get(row.node)
                    (node.tombstones if node else self.files.outstanding)[row.artifact] = row
        self.rebuild_ledger()

    def _restore(self, row: KindRow) -> None:
        on_nodes = (its for its in row.all_snapshots if not its.stored)
        self.files.unreplicated |= {its.snapshot.id: Unreplicated(its, row) for its in on_nodes}
        self.files.retain(row)
        self.namespaces.add(row)
        if isinstance(row, SideRow):
            self.tables[type(row)][row.id] = row
        elif isinstance(row, Stored):
            self._put(row)
            self.volumes.index(row)
            if port := row.manifest.tcp_port:
                self.routes.tcp_ports[port] = row.key.host

    def rebuild_ledger(self) -> None:
        self.ledger = Ledger({each.key.name: each.spec for each in self.settings(Queue)})
        for attempt in self.attempts.values():
            self._count_quota(attempt, +1)
        self.dirty.schedule = True

    # Looking up.

    @property
    def on_hold(self) -> bool:
        """Its database has been restored, and no admin has confirmed that yet."""
        return self.identity.restored is not None and self.identity.restored.confirmed is None

    def get(self, cls: type[R], key: Key) -> R | None:
        found = self.objects.get(key)
        return found if isinstance(found, cls) else None

    def require(self, cls: type[R], key: Key) -> R:
        if (record := self.get(cls, key)) is None:
            raise NotFound(f"{key} does not exist.")
        return record

    def each(self, cls: type[R]) -> Iterator[R]:
        """A pass over all that is in memory."""
        return (record for record in self.objects.values() if isinstance(record, cls))

    def workload(self, key: Key) -> Workload | None:
        return self.get(Workload, key)

    def setting(self, cls: type[M], name: str, namespace: str = "") -> M | None:
        found: M | None = self._settings[cls].get(key_of(cls, name, namespace))
        return found

    def settings(self, cls: type[M]) -> Iterable[M]:
        return self._settings[cls].values()

    def table(self, cls: type[T]) -> dict[str, T]:
        """State that a kind keeps for itself, by id. That of a `SideRow` is filled from the store."""
        return self.tables[cls]

    def side_rows(self) -> Iterator[SideRow]:
        return (row for cls, table in self.tables.items() if issubclass(cls, SideRow) for row in table.values())

    def owner(self, attempt: Attempt) -> Workload | None:
        found = self.objects.get(attempt.launch.workload)
        return found if isinstance(found, Workload) and found.uid == attempt.owner else None

    def attempts_of(self, workload: Stored) -> list[Attempt]:
        return list(its.values()) if (its := self.attempts.by_owner.get(workload.uid)) else []

    def live(self, workload: Stored) -> list[Attempt]:
        its = self.attempts.by_owner.get(workload.uid)
        return [attempt for attempt in its.values() if attempt.phase not in SETTLED] if its else []

    def current(self, workload: Workload) -> list[Attempt]:
        """Its live attempts that are of the generation that they should be."""
        return [attempt for attempt in self.live(workload) if attempt.generation == workload.version]

    def shares_store(self, node: Node) -> bool:
        return node.record.info.snapshot_folder == self.store_id

    # Changing.

    def save(self, row: Row) -> None:
        self.outcome.rows[row.row_id] = row
        if isinstance(row, KindRow):
            self.namespaces.add(row)
        if isinstance(row, _SIZING):
            self.pools.sizes.clear()
        if isinstance(row, Stored):
            self.mark_dirty(self._put(row))

    def _put(self, record: Stored) -> Key:
        self.objects[key := record.key] = record
        if not isinstance(record, Workload):
            self._settings[type(record.manifest)][key] = record.manifest
        if isinstance(record, QuotaRecord):
            self.quotas.setdefault(key.namespace, {})[key] = record
            self.files.retain(record)
        if key.kind.listed:
            self._list(key, self._listing_of(record))
        return key

    def _listing_of(self, record: Stored) -> Listing | None:
        """With the digests of its tokens, which no manifest knows."""
        if not ((listing := record.manifest.listing) and listing.guard):
            return listing
        subscribers = self.token_digest(subscriber_of(record.uid)) if listing.has_subscribers else ""
        guard = Guard(listing.guard.access, self.token_digest(record.uid))
        return replace(listing, guard=guard, subscriber_digest=subscribers)

    def _list(self, key: Key, listing: Listing | None) -> None:
        if self.routes.directory.listings.get(its_id := listing_id(key)) != listing:
            self.routes.directory.update({its_id: listing})
            for node in self.nodes.connections.values():
                self.nodes.news_for(node).listings[its_id] = listing

    def erase(self, row: Row) -> None:
        self.outcome.rows[row.row_id] = None
        if isinstance(row, KindRow):
            self.namespaces.remove(row)
            self.routes.failed_calls.pop(row.key, None)
            if row.counted:
                self._tally(row, {})
        if isinstance(row, _SIZING):
            self.pools.sizes.clear()
        if isinstance(row, Stored):
            del self.objects[row.key]
            self._settings[type(row.manifest)].pop(row.key, None)
            self.mark_dirty(row.key)
            if row.key.kind.listed:
                self._list(row.key, None)
        if isinstance(row, QuotaRecord):
            self.files.retain(row, gone=True)
            del self.quotas[row.key.namespace][row.key]
            if not self.quotas[row.key.namespace]:
                del self.quotas[row.key.namespace]

    def tally_changes(self) -> None:
        """Bring the tallies up to date with the rows that this step has saved, and so into the same commit."""
        for row in [row for row in self.outcome.rows.values() if isinstance(row, KindRow)]:
            if (stored_bytes := row.stored_bytes) != row.counted:
                self._tally(row, stored_bytes)

    def _tally(self, row: KindRow, stored_bytes: dict[str, int]) -> None:
        namespace, tallies = row.key.namespace, self.tenants.tallies
        tally = tallies.setdefault(namespace, Tally(namespace=namespace))
        tally.stored_bytes = dict(Counter(tally.stored_bytes) + Counter(stored_bytes) - Counter(row.counted))
        row.counted = stored_bytes
        if tally.stored_bytes:
            self.save(tally)
        else:
            self.erase(tallies.pop(namespace))

    def mark_dirty(self, key: Key) -> None:
        """Something has happened to this object: plan it again, and those whose plans wait on it."""
        for each in (key, *self.dirty.watchers.referring_to(key)):
            self.dirty.workloads[each] = self.outcome.changed[each] = None

    def mark_changed(self, key: Key) -> None:
        """Its status may read differently now."""
        self.outcome.changed[key] = None

    def mark_node_changed(self, node: Node) -> None:
        self.mark_changed(node.key)
        if node.cpus.source:
            self.mark_changed(Key.of(Kind.CPU_POOLS, node.cpus.source))

    def review_node(self, node: Node) -> None:
        """It may have begun or ceased to take work."""
        if node.takes_work:
            self.nodes.working[node.name] = node
        else:
            self.nodes.working.pop(node.name, None)
        self.mark_node_changed(node)
        self.review_data_on(node)
        self.dirty.schedule = True

    def review_data_on(self, node: Node) -> None:
        """Look again at the volumes that are whole only there, and at the work that its data keeps there."""
        for key in (node.key, *self.volumes.unsaved.referring_to(node.key)):
            self.mark_dirty(key)

    def add(self, attempt: Attempt) -> None:
        self._count(attempt, +1)
        self._moved(attempt)

    def move(self, attempt: Attempt, phase: Phase) -> None:
        # On its way up to running, an attempt counts the same in every index.
        recount = attempt.phase not in (Phase.ASSIGNED, Phase.STARTING) or phase not in (Phase.STARTING, Phase.RUNNING)
        if recount:
            self._count(attempt, -1)
        attempt.phase, attempt.since = phase, self.now
        if recount and phase is not Phase.ENDED:
            self._count(attempt, +1)
        self.ledger.mark_dirty(attempt.queue)
        self._moved(attempt)

    def _moved(self, attempt: Attempt) -> None:
        (self.erase if attempt.phase is Phase.ENDED else self.save)(attempt)
        self.mark_dirty(attempt.launch.workload)
        for name in attempt.volumes:
            self.mark_dirty(Key(Kind.VOLUME, attempt.launch.workload.namespace, name))
        self.mark_node_changed(self.nodes[attempt.node])
        self.dirty.schedule = True
        if attempt.queue:
            self.mark_changed(Key.of(Kind.QUEUE, attempt.queue))
        if attempt.pool:
            self.outcome.changed |= _pool_and_worker(attempt.pool, attempt.worker)

    def _count(self, attempt: Attempt, sign: int) -> None:
        """The one place from which usage is derived."""
        self.attempts.count(node := self.nodes[attempt.node], attempt, sign)
        self._count_quota(attempt, sign)
        if attempt.phase not in SETTLED:
            self.tenants.count(attempt, sign)
        if pool := attempt.held_pool:
            self.pools.count(node, pool, attempt, sign)

    def _count_quota(self, attempt: Attempt, sign: int) -> None:
        if attempt.queue and attempt.phase not in SETTLED:
            self.ledger.count(attempt, sign, stopping=attempt.phase in VACATING)

    def set_priority(self, attempt: Attempt, priority: int) -> None:
        if attempt.priority != priority:
            self._count_quota(attempt, -1)
            attempt.priority = priority
            self._count_quota(attempt, +1)
            self.save(attempt)
            self.dirty.schedule = True

    def disown(self, attempt: Attempt) -> None:
        """Give up on a lost attempt for good: should its node return, it is to be removed."""
        if attempt.phase is Phase.LOST and attempt.want is not Want.STOP:
            attempt.want = Want.STOP
            self.save(attempt)
            self.order(attempt)

    def discard(self, holder: str, artifact: Artifact) -> None:
        """Have a node, or the server, delete a file. The tombstone stays until it has."""
        node = self.nodes.get(holder)
        tombstones = node.tombstones if node else self.files.tombstones
        if artifact in tombstones or not (node or holder == SERVER):
            return
        tombstones[artifact] = Tombstone(node=holder, artifact=artifact, since=self.now)
        self.save(tombstones[artifact])
        if artifact.id in self.files.withheld:
            return
        if node:
            self.nodes.news_for(node).discard.append(artifact)
        else:
            self.emit(DiscardStored([artifact]))

    # Telling.

    def order(self, attempt: Attempt) -> None:
        """Send the attempt's node its order as it will stand at the end of this step."""
        self.nodes.tell_of(self.nodes[attempt.node], attempt.id)

    def send(self, node: Node, message: FromServer) -> None:
        if (link := node.link) and link.hello_stamp is None:
            self.emit(Send(link.connection, ServerFrame(link.sequencer.stamp(), message)))

    def emit(self, effect: Effect) -> None:
        self.outcome.effects.append(effect)

    def record_event(
        self, key: Key, reason: str, message: str, attempt: str | None = None, by: str | None = None
    ) -> None:
        self.outcome.events.append(
            Event(
                seq=0,  # The store numbers them.
                time=self.moment(self.now),
                kind=key.kind,
                namespace=key.namespace or None,
                name=key.name,
                reason=reason,
                message=message[:MAX_MESSAGE_CHARS],
                attempt=attempt,
                by=by,
            )
        )
