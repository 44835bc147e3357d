"""A kind's policy: its traits, and the questions that it answers. No method here changes anything."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, NoReturn, TypeVar

from berth.core.policy.handlers import Handlers, WorkloadHandlers
from berth.core.policy.plan import Plan
from berth.core.records.attempts import Attempt
from berth.core.records.objects import KindRow, SideRow, Stored, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup
from berth.model.api.status import Action, Object, State, Status
from berth.model.errors import FieldPath, Invalid
from berth.model.guards import Guard
from berth.model.names import Key, Kind, suggestion
from berth.model.spec.cluster_objects import Quota
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import Outbound

R = TypeVar("R")
W = TypeVar("W", bound=Workload)


class Proposal:
    """The cluster as it would be after an apply, against which a kind validates a manifest."""

    def __init__(self, cluster: Cluster, manifests: Sequence[Manifest]) -> None:
        self.cluster = cluster
        self.coming = {manifest.key: manifest for manifest in manifests}
        self.quotas: dict[str, dict[Key, Quota]] = {}
        """Those that are coming, by namespace."""
        for quota in (each for each in manifests if isinstance(each, Quota)):
            self.quotas.setdefault(quota.key.namespace, {})[quota.key] = quota
        self.implied: list[Manifest] = []
        """What is built in, and needed for the first time."""

    def old(self, key: Key) -> Manifest | None:
        record = self.cluster.objects.get(key)
        return record.manifest if record else None

    def new(self, key: Key) -> Manifest | None:
        deleting = (workload := self.cluster.workload(key)) and workload.deleting
        return self.coming.get(key) or (None if deleting else self.old(key))

    def refuse(self, key: Key, path: FieldPath, message: str) -> NoReturn:
        where = ".".join(map(str, path))
        raise Invalid(f"{key}: {where}: {message}", document=list(self.coming).index(key), path=path)

    def require(self, key: Key, path: FieldPath, needed: Key) -> Manifest:
        if (found := self.new(needed)) is None:
            known = (*self.cluster.objects, *self.coming)
            peers = sorted({each.name for each in known if each[:2] == needed[:2] and each != needed})
            hint = suggestion(needed.name, peers[:50]) if peers else "Apply it first, or together with this."
            self.refuse(key, path, f"{needed} does not exist. {hint}")
        return found


class Notes(NamedTuple):
    """What a kind adds to `berth why`: lines before and after those about its attempts, and what the user can do."""

    before: Sequence[str] = ()
    after: Sequence[str] = ()
    advice: str | None = None
    waiting: Sequence[PendingGroup] = ()
    """Work of any namespace that waits for it. A reader is told of what it may see."""


class Policy(Generic[R]):
    """As it stands, it suits a setting: an object that is only stored."""

    record: type[R]
    side_rows: ClassVar[tuple[type[SideRow], ...]] = ()
    status_type: ClassVar[type[Status]] = Status
    handlers: Handlers = Handlers()

    actions: ClassVar[tuple[Action, ...]] = (Action.DELETE,)
    """What the dashboard offers."""
    runs_tasks: ClassVar[bool] = False
    stateful: ClassVar[bool] = False
    """Its attempts carry on one another's memory. They have one log, and a snapshot that is lost is lost work."""
    steady_s: ClassVar[float] = 0
    """It has settled only once its attempts have stayed as they are for this long."""
    settles_with_others: ClassVar[bool] = False
    """It may settle through a change to another object, which does not name it."""

    def validate(self, proposal: Proposal, manifest: Any, /) -> None:
        """Refuse a new spec for what only other objects can tell. The core checks its references and its queue."""

    def validate_for_tenant(self, proposal: Proposal, manifest: Any, /) -> None:
        """Refuse what only an admin of all namespaces may apply. It is called for every other token."""

    def note_on_creation(self, proposal: Proposal, manifest: Any, /) -> str | None:
        """What creating it does to other objects, for `berth apply` to say."""
        return None

    def validate_delete(self, key: Key, /) -> None:
        """Raise if it may not be deleted."""

    def status(self, cluster: Cluster, record: R, /) -> Status:
        assert isinstance(record, Stored)
        return Status(state=State.READY, observed_generation=record.generation)

    def explain(self, cluster: Cluster, record: R, status: Status, target: str, /) -> Notes:
        """`target` is how a command names it."""
        return Notes()

    def is_settled(self, shown: Object, /) -> bool:
        """Whether `berth apply` has nothing more to wait for."""
        return shown.status.state in (State.RUNNING, State.SUCCEEDED, State.READY, State.SUSPENDED)

    def pool_users(self, cluster: Cluster, pool: str, /) -> int:
        """How many of its workloads take a worker of this pool when they run."""
        return 0

    def population(self, cluster: Cluster, namespace: str | None, /) -> int:
        """How many there are, the dormant ones too, if the kind keeps count."""
        return 0


class WorkloadPolicy(Policy[W], ABC):
    handlers: WorkloadHandlers[W] = WorkloadHandlers()

    runs_tasks = True
    preempted_whole: ClassVar[bool] = False
    """Its attempts are evicted all together, or not at all."""
    volumes_outlive: ClassVar[bool] = False
    """Its slots' own volumes are Volumes, which are kept when it is deleted."""

    @abstractmethod
    def plan(self, cluster: Cluster, workload: W, /) -> Plan: ...

    @abstractmethod
    def status(self, cluster: Cluster, workload: W, /) -> Status: ...

    def may_drain(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> bool:
        """Whether it is now this attempt's turn to leave a node that is being drained."""
        return True

    def guard(self, cluster: Cluster, workload: W, /) -> Guard:
        """What a request must pass before it has any effect."""
        return Guard()

    def outbound(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> Outbound:
        """The rule that it asks for now, for an attempt that has been launched."""
        return attempt.outbound_asked or attempt.launch.task.outbound


class DerivedPolicy(Policy[None], ABC):
    """For a kind whose objects have no record, and are worked out from memory."""

    @abstractmethod
    def keys(self, cluster: Cluster, /) -> Iterator[Key]:
        """In the order of `rank`."""

    @abstractmethod
    def view(self, cluster: Cluster, key: Key, /) -> Object | None: ...

    def rank(self, key: Key, /) -> tuple[str, int]:
        return key.name, -1


def policy_for(cluster: Cluster, kind: Kind) -> Policy[Any]:
    policy: Policy[Any] = cluster.policies[kind]
    return policy


def policy_of(cluster: Cluster, workload: KindRow) -> WorkloadPolicy[Workload]:
    policy: WorkloadPolicy[Workload] = cluster.policies[workload.key.kind]
    return policy
