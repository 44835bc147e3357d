"""What the engine asks of a kind: a plan, a status, and its own bookkeeping as attempts come and go."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from berth.core.lifecycle import Fault, fault_of
from berth.core.records import Attempt, Past, Resolved, Workload
from berth.core.scheduling.placement.cores import ByPool
from berth.core.scheduling.quota.flavors import Option
from berth.core.state import Cluster, Node
from berth.core.timers import STEADY_AFTER_S
from berth.model.api.status import Reason, Status
from berth.model.api.streams import Sample
from berth.model.attempts import ActorLaunch, Ending, Resumable, ServiceLaunch, Snapshot, WorkerLaunch
from berth.model.backoff import back_off_s
from berth.model.names import Key
from berth.model.spec.manifests import Document
from berth.model.spec.specs import Closeness, Condition, Recovery
from berth.model.spec.tasks import TaskSpec

W = TypeVar("W", bound=Workload)


class Place(NamedTuple):
    """A slot, as one generation of the spec would fill it."""

    slot: int
    generation: int

    @classmethod
    def of(cls, attempt: Attempt) -> "Place":
        return cls(attempt.slot, attempt.generation)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """How to make an attempt for a place."""

    program: Resolved
    recovery: Recovery
    selector: dict[str, str] = field(default_factory=dict)
    tolerations: tuple[str, ...] = ()
    pool: str | None = None
    only_node: str | None = None
    near: tuple[str, ...] = ()
    """Nodes that already have what it needs."""
    spread_by: str | None = None
    routed: bool = False
    actor: ActorLaunch | None = None
    service: ServiceLaunch | None = None
    worker: WorkerLaunch | None = None
    withheld: bool = False
    alone_as: str | None = None
    """No two attempts that have the same word here share a node."""
    resumable: Resumable | None = None
    queue: str | None = None
    priority: int = 0
    priority_class: str | None = None
    group: str = ""
    closeness: Closeness | None = None
    flavor: str | None = None


class Seat(NamedTuple):
    """Where the scheduler has put one place."""

    node: Node
    option: Option
    domain: tuple[tuple[str, str], ...]
    cores: ByPool


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Which places should be filled now. An attempt in a place that is neither in `run` nor in `keep` is stopped."""

    run: dict[Place, Blueprint] = field(default_factory=dict)
    keep: frozenset[Place] = frozenset()
    """Places that may stay filled, but are not filled again."""
    together: bool = False
    """All vacant places are filled at once, or none."""
    gang: frozenset[Place] | None = None
    """If set, these are filled at once and each other place alone, and none waits behind one that does not fit."""
    min_count: int | None = None
    """As few as this will do."""
    closeness: Closeness | None = None
    urgent: bool = False
    ending: Ending | None = None
    """What to say of the attempts that are stopped."""
    overlap: bool = False
    """A slot may hold attempts of two generations."""
    suspend: bool = False
    """Checkpoint each attempt as soon as it runs."""
    revisit_at: float | None = None
    revisit_after: tuple[Key, ...] = ()
    """Plan again when one of these changes."""


class Policy(ABC, Generic[W]):
    """One kind's rules. `plan` and `status` only read; the rest keep the kind's own fields of the record."""

    @abstractmethod
    def plan(self, cluster: Cluster, workload: W, /) -> Plan: ...

    @abstractmethod
    def status(self, cluster: Cluster, workload: W, /) -> Status: ...

    def tasks(self, workload: W, /) -> Iterable[TaskSpec]:
        """The tasks whose references follow changes of Configs and Secrets, if it still has any."""
        return ()

    def environment(self, workload: W, index: int, /) -> dict[str, str]:
        return {}

    def expires_at(self, workload: W, /) -> float | None:
        """When it is deleted unasked."""
        return None

    def is_retuned(self, before: Document, workload: W, /) -> bool:
        """Whether its spec has changed only in ways that its plan follows with no fresh start."""
        return False

    def depends_on(self, workload: W, /) -> dict[str, Condition]:
        return {}

    def slot_count(self, workload: W, /) -> int:
        return 1

    def slots_with_logs(self, workload: W, /) -> Iterable[int]:
        return range(self.slot_count(workload))

    def lets_go(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> bool:
        """Whether it is now this attempt's turn to leave a node that is being drained."""
        return True

    def tally(self, cluster: Cluster, workload: W, attempt: Attempt, last: Sample, /) -> None:
        """An attempt has ended, and this is the last that its node told of it."""
        return

    def standby(self, cluster: Cluster, workload: W, /) -> list[Past]:
        """Ended attempts that their nodes should run again if they lose the server before a successor comes."""
        return []

    def at_rest(self, workload: W, /) -> bool:
        """Whether only a user or a request could give it anything to do, so that it may leave memory."""
        return False

    def applied(self, cluster: Cluster, workload: W, /) -> None:
        """It is new, or its spec or a value that it refers to has changed."""
        workload.version = workload.generation
        workload.start_over()

    def catch_up(self, cluster: Cluster, workload: W, /) -> None:
        """Take note of the time and of other objects, just before `plan`."""
        return

    def admitted(self, cluster: Cluster, workload: W, seats: dict[Place, Seat], /) -> None:
        """These places are about to be filled."""
        return

    def preempted(self, cluster: Cluster, workload: W, ending: Ending, /) -> None:
        cluster.announce(workload.key, "Interrupted", ending.message)

    def placed(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> None:
        return

    def started(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> None:
        return

    def answered(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> None:
        """An actor's program has given its first answer."""
        return

    def recovered(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> None:
        """A lost attempt is running after all."""
        return

    def restarted(self, cluster: Cluster, workload: W, ending: Ending, times: int, /) -> None:
        """A node has restarted an attempt by itself, while the server was out of reach."""
        return

    def checkpointed(self, cluster: Cluster, workload: W, attempt: Attempt, snapshot: Snapshot, /) -> None:
        raise NotImplementedError(f"{workload.key} has no snapshots")

    def checkpoint_failed(self, cluster: Cluster, workload: W, attempt: Attempt, error: str | None, /) -> Ending | None:
        """With no error, it was merely too busy to be evicted. It runs on, unless this returns an ending."""
        return None

    def settled(self, cluster: Cluster, workload: W, attempt: Attempt, ending: Ending, /) -> None:
        if attempt.generation == workload.version:
            self.charge(cluster, workload, attempt, ending, attempt.recovery.max_failures)

    def failed(self, cluster: Cluster, workload: W, failure: Ending, /) -> None:
        cluster.announce(workload.key, "Failed", failure.message)

    def removed(self, cluster: Cluster, workload: W, /) -> None:
        return

    def fail(self, cluster: Cluster, workload: W, failure: Ending) -> None:
        """Stop trying."""
        if workload.failure is None:
            workload.failure = failure
            cluster.save(workload)
            self.failed(cluster, workload, failure)

    def charge(self, cluster: Cluster, workload: W, attempt: Attempt, ending: Ending, budget: int) -> None:
        if spend(cluster, workload, attempt, ending, budget):
            self.fail(cluster, workload, ending)


def spend(cluster: Cluster, workload: Workload, attempt: Attempt, ending: Ending, budget: int) -> bool:
    """Put an ended attempt on its slot's account, which sets the pause before the next. True if none is to come."""
    slot, fault = workload.slot(attempt.slot), fault_of(ending.reason)
    if fault is Fault.NONE:
        displaced = ending.reason in (Reason.NODE_LEFT, Reason.DRAINED) and attempt.launch.actor is None
        return displaced and not attempt.recovery.resubmit
    set_back(cluster, workload, attempt)
    if fault is Fault.WORKLOAD:
        slot.failures += 1
    else:
        slot.avoid = attempt.node
    return slot.failures >= budget or (fault is Fault.PLATFORM and not attempt.recovery.resubmit)


def ran_steadily(cluster: Cluster, attempt: Attempt) -> bool:
    return attempt.started_at is not None and cluster.now - attempt.started_at > STEADY_AFTER_S


def set_back(cluster: Cluster, workload: Workload, attempt: Attempt) -> None:
    slot = workload.slot(attempt.slot)
    slot.setbacks = 1 if ran_steadily(cluster, attempt) else slot.setbacks + 1
    slot.retry_at = cluster.now + back_off_s(slot.setbacks)
