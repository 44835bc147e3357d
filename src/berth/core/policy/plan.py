"""A plan: which slots a kind wants filled now, and with what. The core works out how to get there."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct, field

from berth.core.placement.flavors import Option
from berth.core.records.attempts import Attempt
from berth.core.records.objects import AttemptSummary, ResolvedTask
from berth.core.state.cpus import ByPool
from berth.core.state.nodes import Node
from berth.core.state.pending import DiskDemand
from berth.model.attempts import Ending, Profile
from berth.model.directory import Member
from berth.model.names import Key
from berth.model.spec.workloads import Closeness, Queued, Recovery


class SlotKey(NamedTuple):
    """A slot, as one generation of the spec would fill it."""

    slot: int
    generation: int

    @classmethod
    def of(cls, attempt: Attempt) -> "SlotKey":
        return cls(attempt.slot, attempt.generation)


class AttemptTemplate(Struct, frozen=True, kw_only=True):
    """How to make an attempt for a slot."""

    program: ResolvedTask
    recovery: Recovery
    profile: Profile = field(default_factory=Profile)
    variables: Callable[[int, Node], dict[str, str]] | None = lambda _slot, _node: {}
    """More for its environment, once it is placed. With None it is not even told where it runs."""
    member: Member | None = None
    """Set if each slot has a name of its own. The core fills in the index."""
    queueing: Queued | None = None
    selector: dict[str, str] = {}
    tolerations: tuple[str, ...] = ()
    pool: str | None = None
    """The WorkerPool of which it takes a worker."""
    only_node: str | None = None
    near: tuple[str, ...] = ()
    """Nodes that already have what it needs."""
    disks: DiskDemand | None = None
    """The core sets this, and narrows the two above, by where its volumes are."""
    throwaway_volumes: bool = False
    """The volumes that it may write start empty and go with the attempt, even those that name a Volume."""
    spread_by: str | None = None
    alone_as: str | None = None
    """No two attempts that have the same word here share a node."""
    group: str = ""
    closeness: Closeness | None = None
    flavor: str | None = None
    withheld: bool = False
    """It gets no requests yet."""
    awake_until: float = 0


class Placement(NamedTuple):
    """Where the scheduler has put one slot's attempt."""

    node: Node
    option: Option
    domain: tuple[tuple[str, str], ...]
    cores: ByPool


class Plan(Struct, frozen=True, kw_only=True):
    """An attempt in a slot that is neither in `run` nor in `keep` is stopped."""

    run: dict[SlotKey, AttemptTemplate] = {}
    keep: frozenset[SlotKey] = frozenset()
    """Slots that may stay filled, but are not filled again."""
    together: bool = False
    """All vacant slots are filled at once, or none."""
    gang: frozenset[SlotKey] | None = None
    """If set, these are filled at once and each other slot alone, and none waits behind one that does not fit."""
    min_count: int | None = None
    """As few as this will do."""
    closeness: Closeness | None = None
    spread: bool = False
    """Attempts that are placed at once are spread over nodes, and packed only if they do not fit so."""
    urgent: bool = False
    ending: Ending | None = None
    """What to say of the attempts that are stopped."""
    overlap: bool = False
    """A slot may hold attempts of two generations."""
    suspend: bool = False
    """Checkpoint each attempt as soon as it runs."""
    standby: tuple[AttemptSummary, ...] = ()
    """Ended attempts that their nodes should run again if they lose the server before a successor comes."""
    revisit_at: float | None = None
    revisit_after: tuple[Key, ...] = ()
    """Plan again when one of these changes."""
