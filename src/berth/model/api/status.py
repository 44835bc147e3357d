"""What the API shows. Every status is computed from the records when asked for, and none is stored."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from msgspec import Struct

from berth.model.disks import Disk
from berth.model.names import API_VERSION, Kind
from berth.model.releases import RuntimeReleases


class State(StrEnum):
    PENDING = "Pending"
    STARTING = "Starting"
    RUNNING = "Running"
    STOPPING = "Stopping"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"
    UNKNOWN = "Unknown"
    SUSPENDED = "Suspended"
    RESUMING = "Resuming"
    FROZEN = "Frozen"
    UNRESPONSIVE = "Unresponsive"
    SUSPENDING = "Suspending"
    CRASHED = "Crashed"
    READY = "Ready"


class Reason(StrEnum):
    # Why something waits.
    NO_CAPACITY = "NoCapacity"
    WAITING_FOR_TEMPLATE = "WaitingForTemplate"
    WAITING_FOR_DEPENDENCY = "WaitingForDependency"
    WAITING_FOR_QUOTA = "WaitingForQuota"
    WAITING_FOR_PREEMPTION = "WaitingForPreemption"
    EXCEEDS_QUOTA = "ExceedsQuota"
    QUEUE_STOPPED = "QueueStopped"
    QUEUE_UNUSABLE = "QueueUnusable"
    WAITING_FOR_SCHEDULE = "WaitingForSchedule"
    WAITING_FOR_VOLUME = "WaitingForVolume"
    PREPARING = "Preparing"
    DEPENDENCY_FAILED = "DependencyFailed"
    TEMPLATE_FAILED = "TemplateFailed"
    DISK_PRESSURE = "DiskPressure"
    # How an attempt ends well.
    COMPLETED = "Completed"
    SUSPENDED = "Suspended"
    STOPPED = "Stopped"
    DRAINED = "Drained"
    PREEMPTED = "Preempted"
    REQUEUED = "Requeued"
    RESUBMITTED = "Resubmitted"
    RESTARTED = "Restarted"
    UNWATCHED = "Unwatched"
    VOLUME_CHANGED = "VolumeChanged"
    # The workload's own faults.
    EXITED = "Exited"
    OUT_OF_MEMORY = "OutOfMemory"
    TOO_MANY_PROCESSES = "TooManyProcesses"
    OUT_OF_DISK = "OutOfDisk"
    TIME_LIMIT = "TimeLimit"
    UNHEALTHY = "Unhealthy"
    NOT_ANSWERING = "NotAnswering"
    START_FAILED = "StartFailed"
    RESTORE_FAILED = "RestoreFailed"
    SNAPSHOT_UNFIT = "SnapshotUnfit"
    # The platform's faults.
    ACCEPT_TIMEOUT = "AcceptTimeout"
    HOST_ERROR = "HostError"
    SNAPSHOT_UNAVAILABLE = "SnapshotUnavailable"
    SNAPSHOT_MISSING = "SnapshotMissing"
    VOLUME_LOST = "VolumeLost"
    NODE_LOST = "NodeLost"
    NODE_LEFT = "NodeLeft"
    INTERNAL_ERROR = "InternalError"
    # What an actor has to tell although it is well.
    PAUSED = "Paused"
    ROLLED_BACK = "RolledBack"
    SUSPEND_FAILED = "SuspendFailed"
    COPY_FAILED = "CopyFailed"
    NEARLY_FULL = "NearlyFull"
    # How an image is getting on.
    BUILDING = "Building"
    BUILD_FAILED = "BuildFailed"
    # Why a service or a node is not yet as it was asked to be.
    UPDATING = "Updating"
    ROLLOUT_FAILED = "RolloutFailed"
    NOT_READY = "NotReady"
    CORDONED = "Cordoned"
    DRAINING = "Draining"
    SET_ASIDE = "SetAside"
    USER_CODE_FAILED = "UserCodeFailed"
    DROPPING = "Dropping"
    # What a Route lacks.
    TARGET_MISSING = "TargetMissing"
    HOST_TAKEN = "HostTaken"
    WAITING_FOR_CERTIFICATE = "WaitingForCertificate"
    CERTIFICATE_FAILED = "CertificateFailed"
    CERTIFICATE_EXPIRING = "CertificateExpiring"
    # What there is to tell of CPU pools.
    NOT_ENFORCED = "NotEnforced"
    CORES_HELD = "CoresHeld"
    POOLS_UNFIT = "PoolsUnfit"


def moment(epoch_s: float) -> datetime:
    return datetime.fromtimestamp(round(epoch_s, 3), UTC)


def show_moment(epoch_s: float) -> str:
    return f"{moment(epoch_s):%Y-%m-%d %H:%M:%S} UTC"


class View(Struct, kw_only=True, rename="camel"):
    """A part of a reply."""


class Instance(View, kw_only=True):
    """A live attempt."""

    index: int
    attempt: str
    generation: int
    node: str
    state: State
    since: datetime
    exclusive_cpus: str | None = None
    stage: str | None = None


class VolumeView(View, kw_only=True):
    name: str
    """As `berth volume` takes it."""
    node: str | None
    size_bytes: int | None
    used_bytes: int
    """At its last copy."""
    copied_at: datetime | None
    """The server's copy has all that was written until then."""
    unsaved_since: datetime | None
    """What was written since is on its node alone. Absent while the copy is current."""
    problem: str | None
    """Why its last copy failed."""


class Losses(View, kw_only=True):
    items: list[str]
    """A sentence for each volume, host folder or actor's state."""


class Status(View, kw_only=True):
    state: State
    reason: Reason | None = None
    message: str | None = None
    observed_generation: int = 0
    observed_at: datetime | None = None
    """When the nodes concerned were last heard from: the age of this status. Null if it rests on no node."""
    instances: list[Instance] = []
    volumes: list[VolumeView] = []
    """Those of a workload's own."""


class SnapshotView(View, kw_only=True):
    id: str
    taken_at: datetime
    size_bytes: int
    nodes: list[str]
    stored: bool
    """Whether it is durable: the server has a copy. Until then the actor can wake only where it was taken."""
    missing: bool = False
    """It was durable, but the server's store no longer has it."""
    release: str | None = None
    """That of gVisor which wrote it, and which alone can restore it."""


class Action(StrEnum):
    SUSPEND = "suspend"
    RESUME = "resume"
    SCALE = "scale"
    CORDON = "cordon"
    UNCORDON = "uncordon"
    DRAIN = "drain"
    DELETE = "delete"


HELD_BY_ANOTHER = "another namespace"


class CoreView(View, kw_only=True):
    cpus: str
    numa: int
    cache: int
    pool: str | None
    """The pool that it belongs to, if any; `default` on a node that has no pools."""
    holder: str | None = None
    """As `kind/namespace/name`, or `another namespace` if the token may not see it."""
    attempt: str | None = None


class CpusView(View, kw_only=True):
    source: str | None
    """The CpuPools that the node follows."""
    enforced: bool
    types: dict[str, str]
    """Of each pool."""
    shared: str
    default: str
    """Where shared tasks, and all others, run now. Empty if they are not confined."""
    cores: list[CoreView]


class WarmView(View, kw_only=True):
    """What a node has made ahead of need. It is held out of what is not `used`, and gives way to any work."""

    instances: int
    """Started, and ready for new actors."""
    spares: int
    """Empty sandboxes, for wakes."""
    memory: str


class NodeStatus(Status, kw_only=True):
    capacity: dict[str, str] = {}
    used: dict[str, str] = {}
    warm: WarmView | None = None
    disks: list[Disk] = []
    runtimes: list[str] = []
    releases: dict[str, RuntimeReleases] = {}
    """By runtime."""
    router: str | None = None
    taints: dict[str, str] = {}
    cordoned: bool = False
    version: str = ""
    only_copies: int = 0
    """Snapshots that exist on this node alone."""
    unsaved_volumes: int = 0
    """Volumes that may have writes on this node alone."""
    cpus: CpusView | None = None
    lost: list[str] = []
    """Attempts whose claims stay held until the node proves that it has cleaned them up."""


class ObjectMetadata(View, kw_only=True):
    name: str
    namespace: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    generation: int = 1
    uid: str = ""
    created_at: datetime | None = None


class Object(View, kw_only=True):
    api_version: str = API_VERSION
    kind: Kind
    metadata: ObjectMetadata
    spec: Any
    status: Status


class PastAttempt(View, kw_only=True):
    index: int
    attempt: str
    generation: int
    node: str
    began_at: datetime
    ended_at: datetime
    reason: Reason
    message: str
    exit_code: int | None
    stage: str | None = None


class Event(View, kw_only=True):
    seq: int
    time: datetime
    kind: Kind
    namespace: str | None
    name: str
    reason: str
    message: str
    attempt: str | None = None
    by: str | None = None
    """The token that asked for this change."""


class Description(View, kw_only=True):
    object: Object
    history: list[PastAttempt]
    events: list[Event]


class Explanation(View, kw_only=True):
    """The answer to `berth why`: the state, then a sentence a line, then what the user can do."""

    state: State
    reason: Reason | None
    lines: list[str]
    advice: str | None = None


class Difference(View, kw_only=True):
    """One field that an apply would change. Null is a field that is absent; a Secret's values read `(secret)`."""

    path: str
    old: Any
    new: Any


class Applied(View, kw_only=True):
    kind: Kind
    namespace: str | None
    name: str
    generation: int
    outcome: str
    """`created`, `configured` or `unchanged`."""
    differences: list[Difference] = []
    """In a dry run only."""
    restarts: list[str] = []
    """For a Config or a Secret: the workloads that the change restarts, as `kind/name`."""
    note: str | None = None
    """An effect on other objects that the user may not expect."""


class Problem(View, kw_only=True):
    """A breach of the promise that `berth check` found."""

    promise: str
    """`stuck`, `leaked` or `stale`."""
    subject: str
    message: str
