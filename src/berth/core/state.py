"""The server's memory: the records of live work, the indexes over them, and the outcome being built.

Usage is never allocated or released. It is derived from attempts' phases in `_count`, and from nowhere else.
"""

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

from berth.core.events import DiscardStored, Effect, Outcome, Send
from berth.core.interests import Interests
from berth.core.lifecycle import SETTLED
from berth.core.readings import Readings
from berth.core.records import (
    SERVER,
    ActorRecord,
    Attempt,
    Garbage,
    Identity,
    JobRecord,
    NodeRecord,
    Past,
    PoolRecord,
    Revision,
    Row,
    Saved,
    ServiceRecord,
    Share,
    Stored,
    Workload,
    row_id,
)
from berth.core.scheduling.pending import Lines
from berth.core.scheduling.placement.cpus import NodeCpus
from berth.core.scheduling.quota.ledger import Ledger
from berth.core.timers import Timers
from berth.model.api.status import Event, moment
from berth.model.attempts import MAX_MESSAGE_CHARS, Ending, Phase
from berth.model.cpus import CpuLayout
from berth.model.link.messages import (
    Endpoint,
    FromServer,
    Hello,
    Leftover,
    Numbering,
    Orders,
    ServerFrame,
    Trouble,
    Want,
)
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Queue

VACATING = (Phase.CHECKPOINTING, Phase.STOPPING)
_SIZING = (NodeRecord, PoolRecord)


class LeaseOf(NamedTuple):
    node: str
    of: str = "lease"


class DeadlineOf(NamedTuple):
    attempt: str
    of: str = "deadline"


class AsideOf(NamedTuple):
    node: str
    of: str = "aside"


Alarm = LeaseOf | AsideOf | DeadlineOf | Key
"""What a timer is for. A workload's key means: plan it again."""


class Uncopied(NamedTuple):
    """A snapshot that exists on one node alone. Its owner stays in memory until that is over."""

    saved: Saved
    owner: ActorRecord | JobRecord | Revision


@dataclass
class Link:
    """A node's current connection, and the news that this step has for it."""

    connection: int
    numbering: Numbering
    hello_stamp: float | None = None
    """Set until the node has been welcomed, which is the first thing that it hears."""
    ordered: dict[str, None] = field(default_factory=dict)
    news: Orders = field(default_factory=lambda: Orders(0))
    """The rest of what is to be sent. Its lists are filled in place."""
    endpoints: dict[str, list[Endpoint] | None] = field(default_factory=dict)
    """What the node has been told of each host that it follows; None if it must be told again."""
    troubles: list[Trouble] = field(default_factory=list)
    layout_sent: CpuLayout | None = None
    layout_in_force: CpuLayout | None = None
    hosts_sent: frozenset[str] | None = None
    overruled: bool = False
    """Its last orders came from the database that this one was restored in place of."""
    strangers: set[str] = field(default_factory=set)
    """The tasks that it had from that database, and is still removing."""


@dataclass
class Node:
    record: NodeRecord
    link: Link | None = None
    lease_until: float = 0
    attempts: dict[str, Attempt] = field(default_factory=dict)
    used: Counter[str] = field(default_factory=Counter)
    workers: Counter[str] = field(default_factory=Counter)
    cpus: NodeCpus = field(default_factory=NodeCpus)
    garbage: dict[Leftover, Garbage] = field(default_factory=dict)
    standby: dict[str, None] = field(default_factory=dict)
    failed_starts: dict[str, float] = field(default_factory=dict)
    """By workload, since its last good one."""
    set_aside: bool = False
    cached: set[str] | None = None
    """The snapshots on its disk, once it has told this server. It is not stored."""

    @cached_property
    def name(self) -> str:
        return self.record.info.name.lower()

    @cached_property
    def key(self) -> Key:
        return Key.of(Kind.NODE, self.name)

    @property
    def host(self) -> str:
        """Where other nodes reach it."""
        return self.record.info.peer.host if self.record.info.peer else self.name

    @property
    def troubles(self) -> list[Trouble]:
        return self.link.troubles if self.link else []

    @property
    def takes_work(self) -> bool:
        return self.link is not None and self.record.absence is None and not self.link.strangers


class Cluster:
    def __init__(
        self,
        identity: Identity,
        lease_s: float,
        new_id: Callable[[], str],
        store_id: str,
        token_digest: Callable[[str], str],
    ) -> None:
        self.identity = identity
        self.store_id = store_id
        self.lease_s = lease_s
        self.new_id = new_id
        self.token_digest = token_digest
        """Of the token of the actor that has this uid."""
        self.now = self.resumed_at = 0.0
        self.clock_offset_s = 0.0
        """How far the time of day has been set ahead of `now`, which never jumps."""
        self.outcome = Outcome()
        self.timers: Timers[Alarm] = Timers()

        self.objects: dict[Key, Stored] = {}
        self.revisions: dict[str, Revision] = {}
        self.shares: dict[str, Share] = {}
        self.attempts: dict[str, Attempt] = {}
        self.nodes: dict[str, Node] = {}
        self.store_garbage: dict[Leftover, Garbage] = {}
        self.outstanding: dict[Leftover, Garbage] = {}
        """Tombstones of deleted nodes, for what they may yet write to the server's folder. They apply on a return."""

        # Indexes.
        self.by_owner: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        self.workers: defaultdict[str, dict[int, Attempt]] = defaultdict(dict)
        self._gaps: defaultdict[str, list[int]] = defaultdict(list)
        """For each pool, in order, the workers that are free below the highest that has been taken."""
        self.pool_sizes: dict[str, int] = {}
        """Those that have been summed over the nodes since a node or a pool last changed."""
        self.vacating: dict[str, Attempt] = {}
        """Attempts that will give their room back unasked."""
        self.uncopied: dict[str, Uncopied] = {}
        self.ledger = Ledger({})
        self.job_needs: dict[Key, set[str]] = {}
        """The images and runtime versions that jobs' checkpoints need."""
        self.tcp_ports: dict[int, str] = {}
        self.cpu_pools: set[Key] = set()
        self.hosts: frozenset[str] | None = None
        """The nodes' addresses. None if they must be gathered again."""
        self.dependents = Interests()

        # What nodes have said on their current connections. A restarted server hears it all again.
        self.connections: dict[int, Node] = {}
        self.working: dict[str, Node] = {}
        """The nodes that take work."""
        self.waiting: dict[int, Hello] = {}
        """By connection, the nodes that are given no answer while the cluster is on hold."""
        self.frozen: set[str] = set()
        self.readings = Readings()
        self.idle: defaultdict[str, dict[str, Attempt]] = defaultdict(dict)
        """For each pool, the actors that may be evicted, least recently used first."""
        self.callers: dict[Key, dict[str, None]] = {}
        """For each actor, the nodes on which requests wait for it."""
        self.audience: dict[str, dict[str, Node]] = {}
        """For each host, the nodes that follow its endpoints."""

        # Work in hand.
        self.lines = Lines()
        self.standby: dict[Key, list[Past]] = {}
        self.held_back: dict[Key, Ending] = {}
        """Workloads that would start but for a dependency, and which."""
        self.to_plan: dict[Key, None] = {}
        self.followers = Interests()
        self.to_schedule = False
        self.to_tell: dict[str, Node] = {}
        self.retention_changed = False
        self.tcp_ports_changed = False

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
                case Stored():
                    self.objects[row.key] = row
                case Revision():
                    self.revisions[row.id] = row
                case Share():
                    self.shares[row.id] = row
                case Attempt():
                    self._count(row, +1)
                case Garbage() if row.node == SERVER:
                    self.store_garbage[row.leftover] = row
                case Garbage():
                    (self.nodes[row.node].garbage if row.node in self.nodes else self.outstanding)[row.leftover] = row
            if isinstance(row, ActorRecord | JobRecord | Revision):
                self.uncopied |= {each.snapshot.id: Uncopied(each, row) for each in row.snapshots if not each.stored}
            if isinstance(row, ServiceRecord) and row.manifest.spec.tcp_port:
                self.tcp_ports[row.manifest.spec.tcp_port] = row.key.host
        self.cpu_pools = {key for key in self.objects if key.kind is Kind.CPU_POOLS}
        self.rebuild_ledger()

    def rebuild_ledger(self) -> None:
        manifests = (record.manifest for key, record in self.objects.items() if key.kind is Kind.QUEUE)
        self.ledger = Ledger({each.key.name: each.spec for each in manifests if isinstance(each, Queue)})
        for attempt in self.attempts.values():
            self._count_quota(attempt, +1)
        self.to_schedule = True

    # Looking up.

    @property
    def on_hold(self) -> bool:
        """Its database has been restored, and no admin has confirmed that yet."""
        return self.identity.restored is not None and self.identity.restored.confirmed is None

    def workload(self, key: Key) -> Workload | None:
        found = self.objects.get(key)
        return found if isinstance(found, Workload) else None

    def pool(self, name: str) -> PoolRecord | None:
        found = self.objects.get(Key.of(Kind.WORKER_POOL, name))
        return found if isinstance(found, PoolRecord) else None

    def owner(self, attempt: Attempt) -> Workload | None:
        found = self.workload(attempt.launch.workload)
        return found if found and found.uid == attempt.owner else None

    def attempts_of(self, workload: Stored) -> list[Attempt]:
        return list(self.by_owner.get(workload.uid, {}).values())

    def live(self, workload: Stored) -> list[Attempt]:
        return [attempt for attempt in self.attempts_of(workload) if attempt.phase not in SETTLED]

    # Changing.

    def save(self, row: Row) -> None:
        self.outcome.rows[row_id(row)] = row
        if isinstance(row, _SIZING):
            self.pool_sizes.clear()
        if isinstance(row, Stored):
            self.objects[row.key] = row
            self.stir(row.key)

    def erase(self, row: Row) -> None:
        self.outcome.rows[row_id(row)] = None
        if isinstance(row, _SIZING):
            self.pool_sizes.clear()
        if isinstance(row, Stored):
            del self.objects[row.key]
            self.stir(row.key)

    def stir(self, key: Key) -> None:
        """Something has happened to this object: plan it again, and those whose plans wait on it."""
        for stirred in (key, *self.followers.interested_in(key)):
            self.to_plan[stirred] = None
            self.show(stirred)

    def show(self, key: Key) -> None:
        self.outcome.changed[key] = None

    def show_node(self, node: Node) -> None:
        self.show(node.key)
        if node.cpus.source:
            self.show(Key.of(Kind.CPU_POOLS, node.cpus.source))

    def review_node(self, node: Node) -> None:
        """It may have begun or ceased to take work."""
        if node.takes_work:
            self.working[node.name] = node
        else:
            self.working.pop(node.name, None)
        self.show_node(node)
        self.to_schedule = True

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
        self.ledger.stir(attempt.queue)
        self._moved(attempt)

    def _moved(self, attempt: Attempt) -> None:
        (self.erase if attempt.phase is Phase.ENDED else self.save)(attempt)
        self.stir(attempt.launch.workload)
        self.show_node(self.nodes[attempt.node])
        self.to_schedule = True
        if attempt.queue:
            self.show(Key.of(Kind.QUEUE, attempt.queue))
        if attempt.pool:
            self.show(Key.of(Kind.WORKER_POOL, attempt.pool))
            self.show(Key.of(Kind.WORKER, worker_name(attempt.pool, attempt.worker)))

    def _count(self, attempt: Attempt, sign: int) -> None:
        node = self.nodes[attempt.node]
        for resource, claimed in attempt.claims.items():
            node.used[resource] += sign * claimed
            if not node.used[resource]:
                del node.used[resource]
        node.cpus.count(attempt.id, attempt.launch.pinning, sign)
        tables = [self.attempts, node.attempts, self.by_owner[attempt.owner]]
        if attempt.phase in VACATING:
            tables.append(self.vacating)
        for table in tables:
            if sign > 0:
                table[attempt.id] = attempt
            else:
                del table[attempt.id]
        if not self.by_owner[attempt.owner]:
            del self.by_owner[attempt.owner]
        self._count_quota(attempt, sign)
        if sign < 0:
            self.frozen.discard(attempt.id)
        if attempt.pool and attempt.phase not in SETTLED:
            self._count_worker(node, attempt.pool, attempt, sign)

    def _count_worker(self, node: Node, pool: str, attempt: Attempt, sign: int) -> None:
        node.workers[pool] += sign
        taken, gaps = self.workers[pool], self._gaps[pool]
        if sign > 0:
            gaps.extend(range(len(taken) + len(gaps), attempt.worker + 1))
            del gaps[bisect_left(gaps, attempt.worker)]
            taken[attempt.worker] = attempt
            return
        del taken[attempt.worker]
        insort(gaps, attempt.worker)
        self.idle[pool].pop(attempt.id, None)
        if not node.workers[pool]:
            del node.workers[pool]
        if not taken:
            del self.workers[pool], self._gaps[pool], self.idle[pool]

    def _count_quota(self, attempt: Attempt, sign: int) -> None:
        if attempt.queue and attempt.phase not in SETTLED:
            self.ledger.count(attempt, sign, stopping=attempt.phase in VACATING)

    def set_priority(self, attempt: Attempt, priority: int) -> None:
        if attempt.priority != priority:
            self._count_quota(attempt, -1)
            attempt.priority = priority
            self._count_quota(attempt, +1)
            self.save(attempt)
            self.to_schedule = True

    def disown(self, attempt: Attempt) -> None:
        """Give up on a lost attempt for good: should its node return, it is to be removed."""
        if attempt.phase is Phase.LOST and attempt.want is not Want.STOP:
            attempt.want = Want.STOP
            self.save(attempt)
            self.order(attempt)

    def free_worker(self, pool: str) -> int:
        gaps = self._gaps.get(pool)
        return gaps[0] if gaps else len(self.workers.get(pool, ()))

    def discard(self, holder: str, leftover: Leftover) -> None:
        """Have a node, or the server, delete a file. The tombstone stays until it has."""
        node = self.nodes.get(holder)
        tombstones = node.garbage if node else self.store_garbage
        if leftover in tombstones or not (node or holder == SERVER):
            return
        tombstones[leftover] = Garbage(node=holder, leftover=leftover, since=self.now)
        self.save(tombstones[leftover])
        if node:
            self.news_for(node).discard.append(leftover)
        else:
            self.emit(DiscardStored([leftover]))

    def shares_store(self, node: Node) -> bool:
        return node.record.info.snapshot_folder == self.store_id

    # Telling.

    def order(self, attempt: Attempt) -> None:
        """Send the attempt's node its order as it will stand at the end of this step."""
        self._tell_of(self.nodes[attempt.node], attempt.id)

    def _tell_of(self, node: Node, attempt: str) -> None:
        if node.link:
            node.link.ordered[attempt] = None
            self.to_tell[node.name] = node

    def set_standby(self, key: Key, ended: list[Past]) -> None:
        """Have nodes keep these ended attempts of a workload, and no others."""
        before = self.standby.pop(key, [])
        if ended:
            self.standby[key] = ended
        for past in (*before, *ended):
            if (node := self.nodes.get(past.node)) and (past in ended) != (past.attempt in node.standby):
                if past in ended:
                    node.standby[past.attempt] = None
                else:
                    del node.standby[past.attempt]
                self._tell_of(node, past.attempt)

    def news_for(self, node: Node) -> Orders:
        """What the node will be sent at the end of this step. One that is away is told everything on its return."""
        if node.link is None:
            return Orders(0)
        self.to_tell[node.name] = node
        return node.link.news

    def send(self, node: Node, message: FromServer) -> None:
        if (link := node.link) and link.hello_stamp is None:
            self.emit(Send(link.connection, ServerFrame(link.numbering.stamp(), message)))

    def emit(self, effect: Effect) -> None:
        self.outcome.effects.append(effect)

    def announce(
        self, key: Key, reason: str, message: str, attempt: str | None = None, *, by: str | None = None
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


def worker_name(pool: str, index: int) -> str:
    return f"{pool}-{index}"
