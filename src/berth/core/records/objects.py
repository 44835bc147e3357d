"""The rows of what users apply: objects and workloads, with their slots, snapshots and volumes."""

from collections.abc import Iterable
from functools import cached_property

from msgspec import Struct, field

from berth.model.attempts import Ending, Secrets, Snapshot
from berth.model.destinations import closed_mark, leave_mark
from berth.model.errors import Invalid
from berth.model.names import Key
from berth.model.quantities import MEMORY, amount
from berth.model.spec import cluster_objects
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import Task
from berth.model.spec.workloads import Condition

HISTORY_PER_SLOT = 5
SLOTS_PER_STAGE = 10_000
"""A slot's number, modulo this, is the index that users know it by. Only a stream has more than one stage."""

RowId = Key | str
"""Objects are found by key. Every other row is read only when the server starts."""


def position(slot: int, stage: str | None) -> str:
    """A slot as users know it. It stays the same across the revisions of a stream, whose slots' numbers do not."""
    return f"{stage}/{slot % SLOTS_PER_STAGE}" if stage else str(slot)


class Row(Struct, kw_only=True, omit_defaults=True):
    """One row in the store. Each type that is stored names its own `tag`."""

    @property
    def row_id(self) -> RowId:
        return str(self.__struct_config__.tag)

    def mark_restored(self, backup_at: float, incarnation: str) -> bool:
        """Amend it on its way out of a backup. True if it has changed."""
        return False


class AttemptSummary(Struct, frozen=True, kw_only=True):
    """A settled attempt. Its log is kept for as long as this is."""

    attempt: str
    generation: int
    node: str
    began_at: float
    ended_at: float
    ending: Ending
    stage: str | None = None


class SnapshotRef(Struct, kw_only=True):
    """A committed snapshot."""

    snapshot: Snapshot
    revision: str
    """The template revision that it was taken under. A job's has none."""
    nodes: list[str]
    """The node that took it, and then each that may have fetched a copy."""
    stored: bool
    """Whether the server has a copy."""
    taken_at: float
    suspect: bool = False
    """Its program owed an answer when it was taken, and has given none since."""
    automatic: bool = False
    """It is a save, and no suspend."""
    overrides: str = ""
    """As in the launch that it was taken of."""
    outgrown: bool = False
    """Its holder's volumes have changed since, so only its files can be used."""
    at_work: bool = False
    """Its node had found work under way in it."""


COPY_TRIES = 5
"""Whatever waits for a volume's copy is told that it has failed after so many in a row."""


class Copying(Struct, kw_only=True, omit_defaults=True):
    """A copy of a volume, from its order until the server has it."""

    snapshot: str
    at: float
    """All that was written until then is in it."""
    final: bool = False
    """Nothing could write when it was ordered, and nothing has been let in since."""
    required: bool = False
    """The disk was known to exist then."""
    urgent: bool = False
    still_since: str | None = None
    """The save since which the writer had been frozen."""
    made: SnapshotRef | None = None


class Replica(Struct, kw_only=True):
    """A further disk of a volume: for readers on another node, or the one that it is moving from."""

    node: str
    disk: str
    copy: str | None
    """The one that it was made from. Empty if that is not known."""


class VolumeState(Struct, kw_only=True, omit_defaults=True):
    """Where a volume's files are. While it is not current, they are whole on its disk alone, and it cannot move."""

    id: str
    size_bytes: int | None = None
    sparse: bool = False
    used_bytes: int = 0
    node: str | None = None
    disk: str | None = None
    written_since: float | None = None
    """When a writer was first let in, if the copy has not caught up with the last."""
    required: bool = False
    """One of those writers has started, so a node that lacks the disk has lost data."""
    writer: str | None = None
    """The latest of them."""
    restored: bool = False
    """It was current in the backup that the database came from, and may have been written since."""
    copy: SnapshotRef | None = None
    """The server has it. With none, a current volume is empty."""
    copied_at: float = 0
    still_since: str | None = None
    copying: Copying | None = None
    asked_at: float = 0
    """Someone waits for a copy that is no older."""
    failures: int = 0
    retry_at: float = 0
    problem: str | None = None
    missing: bool = False
    """Its node has lost the disk."""
    replicas: list[Replica] = []

    @property
    def current(self) -> bool:
        """Its copy has all that was ever written to it."""
        return self.written_since is None

    @property
    def unsaved_since(self) -> float | None:
        return None if self.written_since is None else max(self.written_since, self.copied_at)

    @property
    def stuck(self) -> bool:
        """No copy is worth waiting for, though more are tried."""
        return self.missing or self.failures >= COPY_TRIES

    @property
    def disk_bytes(self) -> int:
        """What its disk takes of a node."""
        if self.disk is None:
            return 0
        return self.used_bytes if self.sparse or self.size_bytes is None else self.size_bytes

    @property
    def copy_id(self) -> str | None:
        return self.copy.snapshot.id if self.copy else None

    @property
    def copies(self) -> list[SnapshotRef]:
        return [each for each in (self.copy, self.copying.made if self.copying else None) if each]


class Slot(Struct, kw_only=True, omit_defaults=True):
    """A stable position in a workload, which attempts fill one after another."""

    failures: int = 0
    """The workload's own failures in a row, which `maxFailures` bounds."""
    consecutive_failures: int = field(default=0, name="setbacks")
    """Those of any sort, which set the back-off."""
    retry_at: float = 0
    fenced_at: float = 0
    """When a single writer on a deleted node is sure to have stopped. Unlike `retry_at`, nothing shortens it."""
    avoid: str | None = None
    done: bool = False
    checkpoint: SnapshotRef | None = field(default=None, name="saved")
    history: list[AttemptSummary] = []

    def start_over(self) -> None:
        self.failures = self.consecutive_failures = 0
        self.retry_at, self.avoid, self.done = 0, None, False


def _size_of(snapshots: Iterable[SnapshotRef]) -> int:
    return sum({each.snapshot.id: each.snapshot.size_bytes for each in snapshots}.values())


class KindRow(Row, kw_only=True):
    """A row that a kind defines: an object, or something that it keeps for one."""

    counted: dict[str, int] = {}
    """Its `stored_bytes`, as its namespace's tally has them."""

    @property
    def key(self) -> Key:
        raise NotImplementedError

    @property
    def snapshots(self) -> list[SnapshotRef]:
        """Those that it holds."""
        return []

    @property
    def volumes(self) -> list[VolumeState]:
        """Those that it holds."""
        return []

    @property
    def all_snapshots(self) -> list[SnapshotRef]:
        """With its volumes' copies, which are stored as snapshots are."""
        return [*self.snapshots, *(each for volume in self.volumes for each in volume.copies)]

    @property
    def stored_bytes(self) -> dict[str, int]:
        """By sort. What it shares with other rows counts in full, since it may outlive them."""
        snapshots, volumes = self.snapshots, self.volumes
        if not (snapshots or volumes):
            return {}
        copies = (each for volume in volumes for each in volume.copies)
        on_disks = sum(volume.disk_bytes for volume in volumes)
        sizes = {"snapshots": _size_of(snapshots), "volumes": on_disks + _size_of(copies)}
        return {sort: size for sort, size in sizes.items() if size}

    @property
    def drafts(self) -> list[str]:
        """The ids of the snapshots that the server itself is storing for it."""
        return []

    @property
    def images(self) -> set[str]:
        """The versions of built images that it may yet run."""
        return set()

    def forget_save(self, saved: SnapshotRef) -> bool:
        """An automatic save is lost. True if it can do without, by going back further."""
        return False

    @property
    def retained(self) -> set[str]:
        """The revisions, images and runtime versions that nodes must keep for it."""
        return set()


class SideRow(KindRow, kw_only=True):
    """What a kind stores apart from the object, which it may outlive. It is always in memory, in `Cluster.table`."""

    id: str

    @property
    def row_id(self) -> RowId:
        return f"{self.__struct_config__.tag}/{self.id}"


class Stored(KindRow, kw_only=True, dict=True):
    """An object that a user applied."""

    manifest: Manifest
    uid: str
    created_at: float
    generation: int = 1

    @cached_property
    def key(self) -> Key:
        """A step asks for it dozens of times, and a new manifest never changes it."""
        return self.manifest.key

    @property
    def row_id(self) -> RowId:
        return self.key

    @property
    def expires_at(self) -> float | None:
        """When it is deleted unasked, even if it is dormant."""
        return None

    @property
    def due_at(self) -> float | None:
        """When it must be planned again, even if it is dormant."""
        return self.expires_at


class PoolRecord(Stored, kw_only=True, tag="PoolRecord"):
    manifest: cluster_objects.WorkerPool


class SchedulingRecord(Stored, kw_only=True, tag="SchedulingRecord"):
    manifest: (
        cluster_objects.Queue
        | cluster_objects.QueueAlias
        | cluster_objects.PriorityClass
        | cluster_objects.Flavor
        | cluster_objects.Topology
        | cluster_objects.CpuPools
    )


class QuotaRecord(Stored, kw_only=True, tag="QuotaRecord"):
    manifest: cluster_objects.Quota

    @property
    def closes_network(self) -> bool:
        return self.manifest.spec.network == "closed"

    @property
    def retained(self) -> set[str]:
        leave = {leave_mark(self.key.namespace, cidr) for cidr in self.manifest.spec.private_networks}
        return leave | ({closed_mark(self.key.namespace)} if self.closes_network else set())


class DataRecord(Stored, kw_only=True, tag="DataRecord"):
    manifest: cluster_objects.Config | cluster_objects.Secret


class VolumeRecord(Stored, kw_only=True, tag="VolumeRecord"):
    manifest: cluster_objects.Volume
    state: VolumeState | None = None
    """None until it is first used."""
    owner: Key | None = None
    claim: str = ""
    """If it was made as a workload's own: the slot's position and the volume's key, by which `owner` finds it."""

    @property
    def volumes(self) -> list[VolumeState]:
        return [self.state] if self.state else []

    @property
    def reserved_bytes(self) -> int:
        """Its size counts from when it is applied, unless it is sparse."""
        return 0 if self.manifest.spec.sparse else amount(MEMORY, self.manifest.spec.size)

    @property
    def stored_bytes(self) -> dict[str, int]:
        on_disk, copies = (self.state.disk_bytes, self.state.copies) if self.state else (0, [])
        size = max(on_disk, self.reserved_bytes) + _size_of(copies)
        return {"volumes": size} if size else {}


class ResolvedTask(Struct, frozen=True):
    """A task with the values that its references had at one moment."""

    task: Task
    secrets: Secrets = Secrets()


class Workload(Stored, kw_only=True):
    """An object that runs tasks. Its properties say what follows from its own fields, and a kind overrides them."""

    version: int = 1
    """The generation that its attempts should be of. A change that needs no restart, such as scaling, keeps it."""
    deleting: bool = False
    failure: Ending | None = None
    """Set once Berth has stopped trying."""
    slots: dict[int, Slot] = {}
    own_volumes: dict[int, dict[str, VolumeState]] = {}
    """By slot and key, unless its kind keeps them as Volumes."""
    deleting_volumes: bool = False
    """Those Volumes are deleted with it."""
    homes: dict[str, str] = {}
    """By position, the node whose folder it has written to. Empty is none, and absent is not on record."""
    image_pins: dict[str, str] = {}
    """By name, the versions of built images that it stays with, if its kind does not follow a new build."""

    @property
    def images(self) -> set[str]:
        return set() if self.finished else set(self.image_pins.values())

    @property
    def volumes(self) -> list[VolumeState]:
        return [volume for its in self.own_volumes.values() for volume in its.values()]

    def has_had(self, manifest: Manifest) -> bool:
        """Whether applying this only goes back to an earlier revision."""
        return False

    def slot(self, index: int) -> Slot:
        if index not in self.slots:
            self.slots[index] = Slot()
        return self.slots[index]

    def unfinished(self, count: int) -> list[int]:
        done = {index for index, slot in self.slots.items() if slot.done}
        return [index for index in range(count) if index not in done]

    def start_over(self) -> None:
        self.failure = None
        for slot in self.slots.values():
            slot.start_over()

    @property
    def finished(self) -> bool:
        """It will never run again as it is, so its references and dependencies no longer count."""
        return False

    @property
    def at_rest(self) -> bool:
        """Only a user or a request could give it anything to do, so it may leave memory if its kind is dormant."""
        return False

    @property
    def wanted(self) -> bool:
        """It is meant to run, so routers go on following it even while nothing serves."""
        return True

    @property
    def depends_on(self) -> dict[str, Condition]:
        return {} if self.finished else self.manifest.depends_on

    @property
    def slot_count(self) -> int:
        return 1

    @property
    def positions(self) -> list[str]:
        """Those of its replicas, if it has any."""
        return []

    @property
    def slots_with_logs(self) -> Iterable[int]:
        return range(self.slot_count)

    def stage_size(self, stage: str) -> int:
        raise Invalid(f"A {self.key.kind} has no stages. Leave out --stage.")
