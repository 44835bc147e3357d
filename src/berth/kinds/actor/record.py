"""What is stored of actors, templates and their revisions, and the states of an actor that follow from it."""

from collections.abc import Sequence
from enum import Enum, StrEnum, auto

from msgspec import Struct, field
from msgspec.structs import replace

from berth.core.records.attempts import Attempt
from berth.core.records.objects import ResolvedTask, SideRow, SnapshotRef, VolumeState, Workload
from berth.kinds.actor.spec import DURABLE_VOLUME, Actor, ActorTemplate, ActorTemplateSpec, AtDeadline
from berth.model.api.status import Reason, show_moment
from berth.model.attempts import Ending, current_mark
from berth.model.names import Key
from berth.model.quantities import seconds_or_never
from berth.model.spec.tasks import Bounds, VolumeMount


class ActorState(Enum):
    SUSPENDED = auto()
    """It has no attempt, and nobody waits for one."""
    WAKING = auto()
    """Someone waits for it, and it waits for a worker or for its template."""
    AWAKE = auto()
    """It has an attempt, whose phase says the rest. Its node may suspend it unasked, and the scheduler may evict it."""
    SUSPENDING = auto()
    """It has an attempt, and a user waits for that to be saved."""
    CRASHED = auto()
    """Its wakes have spent their budget. Only a resume or a rollback leads on."""


TRANSITIONS = {
    ActorState.SUSPENDED: {ActorState.WAKING, ActorState.AWAKE},  # The second when a lost node returns with it.
    ActorState.WAKING: {ActorState.AWAKE, ActorState.SUSPENDED},
    ActorState.AWAKE: {ActorState.SUSPENDING, ActorState.SUSPENDED, ActorState.WAKING, ActorState.CRASHED},
    ActorState.SUSPENDING: {ActorState.AWAKE, ActorState.SUSPENDED, ActorState.WAKING, ActorState.CRASHED},
    ActorState.CRASHED: {ActorState.WAKING, ActorState.SUSPENDED},
}


class Source(StrEnum):
    """What an actor's next attempt starts from."""

    LATEST = "latest"
    PREVIOUS = "previous"
    FRESH = "fresh"


class WakeRequest(Struct, frozen=True, omit_defaults=True):
    """Someone is waiting for an actor to run. Once it does, it needs no further reason to go on."""

    source: Source = Source.LATEST
    until: float | None = None


class Pause(Struct, frozen=True, omit_defaults=True):
    at: float
    by_deadline: bool = False
    ends_commands: bool = False


class Overrides(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an actor's spec changes in its template's task, with the values that its references had at one moment."""

    env: dict[str, str] = {}
    secrets: dict[str, str] = {}
    """Still sealed."""
    resources: dict[str, str] = {}
    limits: Bounds | None = None
    volumes: tuple[VolumeMount, ...] = ()
    for_host: bool = False
    """They were applied for a task that is in no sandbox, and so by someone who has power over the host."""


class Alarm(Struct, kw_only=True, omit_defaults=True):
    id: str
    """An alarm that is set again under its name has a new one."""
    at: float
    due_at: float | None
    """Of its next try. None once Berth has given up."""
    path: str | None = None
    failures: int = 0
    problem: str | None = None


Volumes = dict[str, VolumeState]
"""By key."""


class Undo(Struct, frozen=True):
    at: float = 0
    """Of its rollback."""
    since_s: float | None = None
    """How long that was after the one before, if there was one."""


class SetAside(Struct):
    """What a rollback has displaced, for as long as `--previous` leads there."""

    volumes: Volumes
    snapshots: tuple[str, str]
    """The ids of the actor's latest and previous snapshot, as the rollback left them."""
    undone: bool = False
    """The actor has its own work again, and it is what the rollback gave that is set aside."""
    saved: SnapshotRef | None = None
    undo: Undo = Undo()


class ActorRecord(Workload, kw_only=True, tag="ActorRecord"):
    manifest: Actor
    revision: str = ""
    """The one that it last ran, or was made from."""
    held: list[str] = []
    """The revisions that count it among their holders, its own first."""
    latest: SnapshotRef | None = None
    previous: SnapshotRef | None = None
    fallback: SnapshotRef | None = None
    """The one that a suspect snapshot would have pushed out. It is kept until there is a sound one."""
    save: SnapshotRef | None = None
    """The newest state that the server has, if that is none of those three."""
    pending_save: SnapshotRef | None = None
    """One that is on its way to the server, and counts for nothing until it is there."""
    failed_wakes: int = 0
    """Those in a row that exited soon or hung, which `maxFailures` bounds."""
    wake: WakeRequest | None = field(default=None, name="wish")
    suspend_asked: bool = False
    rollbacks: int = 0
    note: Ending | None = None
    """A rollback, a hang or a failed suspend, shown until the next suspend succeeds."""
    crash: Ending | None = None
    """What caused the rollback of its note, until it next runs."""
    named: dict[str, SnapshotRef] = {}
    named_volumes: dict[str, Volumes] = {}
    """For each named snapshot, its own volumes as they were at the same instant."""
    set_aside: SetAside | None = None
    undos: dict[str, Undo] = {}
    """The named snapshots that were once set aside, and that no user has named."""
    rolled_back_at: float = 0
    holds: dict[str, float] = {}
    """For each fork or named snapshot that waits for its volumes to be copied: until when it is kept asleep."""
    roll_to: str | None = None
    """The named snapshot that it goes back to once it is suspended."""
    undo_asked: bool = False
    """Its last rollback is undone once it has stopped."""
    forked_from: str | None = None
    awake_until: float | None = None
    rested_at: float | None = None
    lifetime_s: float | None = None
    idle_life_s: float | None = None
    deadline_at: float | None = None
    """It has no force during a pause."""
    run_for_s: float | None = None
    """It is being resumed, and its deadline is set so far off once it runs."""
    pause: Pause | None = None
    ending_commands: bool = False
    """Once it is asleep, only the files in its latest snapshot are to count."""
    alarms: dict[str, Alarm] = {}
    own: str = ""
    """The id of the overrides with which its program is next started, if it has any."""
    overrides: dict[str, Overrides] = {}
    """By id: those, and the ones that its snapshots and its attempt were made with."""
    outdated: tuple[str, float] | None = None
    """If its memory has other overrides than its own: the revision that counts it for that, and since when."""
    moved_by: str = ""
    """The attempt that was its first on its present revision, if it has had another."""
    exempt_from: str = ""
    """The rollout during which a user took it back to an older snapshot, and which therefore leaves it there."""

    def state(self, live: Sequence[Attempt]) -> ActorState:
        if live:
            return ActorState.SUSPENDING if self.suspend_asked else ActorState.AWAKE
        if self.failure:
            return ActorState.CRASHED
        return ActorState.WAKING if self.wake else ActorState.SUSPENDED

    @property
    def wanted(self) -> bool:
        return self.wake is not None

    @property
    def at_rest(self) -> bool:
        return self.wake is None and self.awake_until is None and all(saved.stored for saved in self.snapshots)

    @property
    def template_key(self) -> Key:
        return self.manifest.template_key

    @property
    def pauses_at(self) -> float | None:
        deadline = self.manifest.spec.deadline
        return self.deadline_at if deadline and deadline.then is AtDeadline.PAUSE and not self.pause else None

    @property
    def expires_at(self) -> float | None:
        if not (self.lifetime_s or self.idle_life_s or self.deadline_at or self.pause):
            return None
        paused_since = self.pause.at if self.pause else self.pauses_at
        spans = (
            (self.created_at, self.lifetime_s),
            (None if self.wake else self.rested_at, self.idle_life_s),
            (paused_since, seconds_or_never(self.manifest.spec.delete_after_pause)),
        )
        times = [since + span for since, span in spans if since is not None and span]
        if self.deadline_at is not None and paused_since is None:
            times.append(self.deadline_at)
        return min(times, default=None)

    @property
    def due_at(self) -> float | None:
        """One that has crashed or is paused does nothing until it is resumed, and its alarms wait for that."""
        if self.failure or self.pause:
            return self.expires_at
        alarms = (alarm.due_at for alarm in self.alarms.values())
        return min(filter(None, (self.expires_at, self.pauses_at, *alarms)), default=None)

    @property
    def source(self) -> Source:
        return self.wake.source if self.wake else Source.LATEST

    @property
    def chosen(self) -> SnapshotRef | None:
        """The snapshot of its own that its next attempt is to restore."""
        if (source := self.source) is Source.LATEST:
            return self.latest
        return self.previous if source is Source.PREVIOUS else None

    @property
    def snapshots(self) -> list[SnapshotRef]:
        own = (self.latest, self.previous, self.fallback, self.save, self.pending_save)
        displaced = self.set_aside.saved if self.set_aside else None
        return [saved for saved in (*own, displaced, *self.named.values()) if saved]

    @property
    def working_volumes(self) -> Volumes:
        """Its own, as its next attempt would have them."""
        return self.own_volumes.get(0, {})

    @property
    def volumes(self) -> list[VolumeState]:
        kept = (*self.named_volumes.values(), *([self.set_aside.volumes] if self.set_aside else []))
        return [volume for each in (self.working_volumes, *kept) for volume in each.values()]

    @property
    def last_stored(self) -> SnapshotRef | None:
        """The furthest that any crash would take it back, the loss of a node's disk included."""
        line = (self.save, self.latest, self.previous if self.latest else None)
        return next((saved for saved in line if saved and saved.stored), None)

    def forget_save(self, saved: SnapshotRef) -> bool:
        if is_spare := saved is self.save:
            self.save = None
        return is_spare

    def mark_restored(self, backup_at: float, incarnation: str) -> bool:
        """One that was awake needs no note: it is found still running, or is rolled back as after any loss."""
        if self.rested_at is not None:
            words = f"It is as the backup of {show_moment(backup_at)} has it, without later work."
            self.note = Ending(Reason.ROLLED_BACK, words)
        return self.rested_at is not None


class TemplateRollout(Struct, kw_only=True):
    """An order to move a template's actors to one of its revisions. It stands until the next."""

    id: str
    target: str
    origin: str | None
    """The revision that an undo goes back to."""
    sources: dict[str, bool]
    """The revisions whose actors it concerns. Where this is false, only those that have nothing to lose move."""
    began_at: float
    moving: list[str] = []
    """The names of the awake actors that it has stopped, and that do not run again yet."""
    steady_at: float | None = None
    """When those that it has restarted so far will have run for long enough."""
    tried: bool = False
    """One of them has."""
    failure: Ending | None = None
    """Why it has stopped."""


class TemplateRecord(Workload, kw_only=True, tag="TemplateRecord"):
    manifest: ActorTemplate
    revision: str = ""
    rollout: TemplateRollout | None = None

    @property
    def kept_revisions(self) -> list[str]:
        """Those that it needs even if they have no actors."""
        return [self.revision, *filter(None, (self.rollout.target, self.rollout.origin) if self.rollout else ())]

    @property
    def retained(self) -> set[str]:
        return {current_mark(self.revision)}


class TemplateRevision(SideRow, kw_only=True, tag="Revision"):
    """One generation of a template. It lives for as long as it is current or an actor was made from it."""

    template: Key
    generation: int
    spec: ActorTemplateSpec
    resolved: ResolvedTask
    actors: int = 0
    holders: int = 0
    """Its actors, and those that have moved on but keep a snapshot of it. Counted, as most are not in memory."""
    outdated: int = 0
    """Its actors whose own `env` or `resources` wait for a fresh start."""
    proven: bool = False
    """It has once become ready. From then on its actors can start with or without the golden snapshot."""
    golden: SnapshotRef | None = None
    image: str = ""
    assets: set[str] = field(default_factory=set)
    """The images and runtime versions that its actors' snapshots need."""

    @property
    def saves_memory(self) -> bool:
        return self.spec.task.runtime_can.saves_memory and not self.spec.task.durable

    @property
    def program(self) -> ResolvedTask:
        """With its durable folder as the volume that it is."""
        if not (task := self.resolved.task).durable:
            return self.resolved
        implied = VolumeMount(path=task.durable, name=DURABLE_VOLUME, size=task.limits.disk, sparse=True)
        return replace(self.resolved, task=replace(task, volumes=(*task.volumes, implied)))

    @property
    def written_volumes(self) -> dict[str, list[str]]:
        """The paths of each volume that its actors may write, by its key."""
        task, paths = self.program.task, dict[str, list[str]]()
        for mount in (*task.volumes, *(mount for each in task.others for mount in each.volumes)):
            if not (mount.read_only or mount.path in paths.get(mount.key, ())):
                paths.setdefault(mount.key, []).append(mount.path)
        return paths

    @property
    def snapshots(self) -> list[SnapshotRef]:
        return [self.golden] if self.golden else []

    @property
    def key(self) -> Key:
        return self.template

    @property
    def images(self) -> set[str]:
        return set(self.resolved.task.built)

    @property
    def retained(self) -> set[str]:
        return {self.id, *self.assets}
