"""The nodes, their links, and what this step has to tell each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from berth.core.records.attempts import Attempt
from berth.core.records.cluster import NodeRecord, Tombstone
from berth.core.records.objects import AttemptSummary
from berth.core.state.cpus import NodeCpus
from berth.model.cpus import CpuLayout
from berth.model.disks import Disk
from berth.model.link.messages import Artifact, Endpoint, Hello, NodeProblem, Orders, Sequencer
from berth.model.link.metrics import PoolUsage
from berth.model.names import Key, Kind


@dataclass
class Link:
    """A node's current connection, and the news that this step has for it."""

    connection: int
    sequencer: Sequencer
    hello_stamp: float | None = None
    """Set until the node has been welcomed, which is the first thing that it hears."""
    ordered: dict[str, None] = field(default_factory=dict)
    news: Orders = field(default_factory=lambda: Orders(0))
    """The rest of what is to be sent. Its lists are filled in place."""
    endpoints: dict[str, list[Endpoint] | None] = field(default_factory=dict)
    """What the node has been told of each host that it follows; None if it must be told again."""
    troubles: list[NodeProblem] = field(default_factory=list)
    disks: list[Disk] = field(default_factory=list)
    disks_seen_at: float = 0
    pools: PoolUsage | None = None
    layout_sent: CpuLayout | None = None
    layout_in_force: CpuLayout | None = None
    sites_version: int = 0
    """Of the sites that its router has confirmed."""
    hosts_sent: frozenset[str] | None = None
    marks_sent_at: int = 0
    """The revision with which it was last told what to retain, and so what each namespace may connect to."""
    knows_marks: bool = False
    overruled: bool = False
    """Its last orders came from the database that this one was restored in place of."""
    orphans: set[str] = field(default_factory=set)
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
    tombstones: dict[Artifact, Tombstone] = field(default_factory=dict)
    standby: dict[str, None] = field(default_factory=dict)
    failed_starts: dict[str, float] = field(default_factory=dict)
    """By workload, since its last good one."""
    quarantined: bool = False
    log_bytes: dict[str, int] = field(default_factory=dict)
    """By namespace, as it last said."""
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
    def troubles(self) -> list[NodeProblem]:
        return self.link.troubles if self.link else []

    @property
    def disks(self) -> list[Disk]:
        return self.link.disks if self.link else []

    @property
    def full_disks(self) -> list[Disk]:
        """Those under pressure."""
        return [disk for disk in self.disks if disk.pressure]

    @property
    def leaving(self) -> bool:
        return self.link is not None and self.record.absence is not None

    @property
    def takes_work(self) -> bool:
        return self.link is not None and self.record.absence is None and not self.link.orphans


class Nodes(dict[str, Node]):
    """By name. Nothing else here is stored: a restarted server hears it all again."""

    def __init__(self) -> None:
        self.connections: dict[int, Node] = {}
        self.working: dict[str, Node] = {}
        """Those that take work."""
        self.under_pressure: dict[str, Node] = {}
        """Those that have a disk which is nearly full."""
        self.waiting: dict[int, Hello] = {}
        """By connection, those that are given no answer while the cluster is on hold."""
        self.hosts: frozenset[str] | None = None
        """Their addresses. None if they must be gathered again."""
        self.standby: dict[Key, list[AttemptSummary]] = {}
        self.to_tell: dict[str, Node] = {}

    def news_for(self, node: Node) -> Orders:
        """What the node will be sent at the end of this step. One that is away is told everything on its return."""
        if node.link is None:
            return Orders(0)
        self.to_tell[node.name] = node
        return node.link.news

    def tell_of(self, node: Node, attempt: str) -> None:
        if node.link:
            node.link.ordered[attempt] = None
            self.to_tell[node.name] = node

    def set_standby(self, key: Key, ended: Sequence[AttemptSummary]) -> list[Node]:
        """Have nodes keep these ended attempts of a workload, and no others. Returns those to which that is news."""
        if not (ended or key in self.standby):
            return []
        before, told = self.standby.pop(key, []), []
        if ended:
            self.standby[key] = list(ended)
        for summary in (*before, *ended):
            if (node := self.get(summary.node)) and (summary in ended) != (summary.attempt in node.standby):
                if summary in ended:
                    node.standby[summary.attempt] = None
                else:
                    del node.standby[summary.attempt]
                self.tell_of(node, summary.attempt)
                told.append(node)
        return told
