"""An Actor and an ActorTemplate as users write them."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from berth.model.errors import FieldPath
from berth.model.guards import Access
from berth.model.names import DEFAULT_POOL, Key
from berth.model.spec.fields import Duration, DurationOrNever, Name, Priority, Resources, Spec
from berth.model.spec.manifests import Manifest, key_of
from berth.model.spec.tasks import Bounds, Outbound, Reference, TaskSpec, VolumeMount
from berth.model.spec.workloads import Recovery

DEFAULT_WARM, MAX_WARM = 2, 64
DURABLE_VOLUME = "durable"
"""Its key does not follow its path, which a new revision may change."""


class Idle(Spec, frozen=True, kw_only=True):
    """An actor is idle while it has no request in flight."""

    freeze_after: DurationOrNever = "10s"
    """How long it may be idle before it is frozen."""
    suspend_after: DurationOrNever = "5m"
    """How long it may be idle before it is suspended."""
    awake_while_at_work: bool = False
    """It is not idle while a command runs, or a process that one has left behind. Only on gVisor."""


class Start(StrEnum):
    """How a new actor starts. `clone` restores one golden snapshot, so all its actors share their random state."""

    BOOT = "boot"
    CLONE = "clone"


class ActorTemplateSpec(Spec, frozen=True, kw_only=True):
    task: TaskSpec
    start: Start = Start.BOOT
    """A program that has `volumes` or `durable` is always started for itself."""
    warm: Annotated[int, Meta(ge=0, le=MAX_WARM)] | None = None
    """How many started instances each node keeps for new actors, and more in a burst. On gVisor the default is 2."""
    pool: Name = DEFAULT_POOL
    """The WorkerPool in which its actors wake."""
    idle: Idle = Idle()
    save_every: DurationOrNever = "1m"
    """How often a busy actor is saved, if that takes under 2% of its time. An idle one is saved whatever this says."""
    access: Access = Access.AUTO
    lifetime: DurationOrNever = "never"
    """An actor is deleted this long after it was created."""
    delete_after_idle: DurationOrNever = "never"
    """An actor is deleted once it has been suspended this long."""
    queue: Name | None = None
    """The Queue whose quota it uses. The default is its namespace's, if that has one."""
    priority: Priority = 0
    """Higher goes first. `priorityClass` can name a PriorityClass in its place."""
    priority_class: Name | None = None
    recovery: Recovery = Recovery()

    @property
    def has_golden_snapshot(self) -> bool:
        """A passive task has no program whose state its clones could share, and a restore is quicker than a boot.

        Any other program's memory would know the volumes of the trial run, and not those of its actor.
        """
        if self.task.passive and not (self.task.others or self.task.startup):
            return True
        return self.start is Start.CLONE and not (self.task.all_volumes or self.task.durable)

    @property
    def warm_instances(self) -> int:
        """A task with CPU pools must have its cores before its first step, and they come with its attempt.

        So does a named Volume.
        """
        named = any(each.volume for each in self.task.all_volumes.values())
        if not self.task.runtime_can.saves_memory or self.task.cpu_pools or named:
            return 0
        return DEFAULT_WARM if self.warm is None else self.warm


class ActorTemplate(Manifest, frozen=True, kw_only=True):
    spec: ActorTemplateSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "task"): self.spec.task}

    @property
    def outbound_rules(self) -> dict[FieldPath, Outbound]:
        """None, since each of its actors may have its own."""
        return {}


class AtDeadline(StrEnum):
    DELETE = "delete"
    PAUSE = "pause"


class Deadline(Spec, frozen=True, kw_only=True):
    """A time that no activity moves. `berth actor deadline` does."""

    after: Duration
    """It counts from when this is applied, and anew from the end of each pause."""
    then: AtDeadline = AtDeadline.DELETE
    """What becomes of the actor when it passes."""
    end_commands: bool = False
    """The pause keeps its files, but none of its commands. Only for a `passive` task without companions."""


class ActorSpec(Spec, frozen=True, kw_only=True):
    """Unset fields take the template's values. `recovery` and `access` change at the next wake."""

    template: Name
    """An ActorTemplate in the same namespace."""
    env: dict[str, str | Reference] = {}
    """Added to the template's. Like `resources`, it changes when the program is next started without its memory."""
    resources: Resources = {}
    """Each replaces the template's of that name."""
    limits: Bounds | None = None
    """Each that is given replaces the template's. They change as `resources` do, and so do `volumes`."""
    volumes: tuple[VolumeMount, ...] = ()
    """Volumes that it mounts besides its template's. Each entry names one with `volume`."""
    recovery: Recovery | None = None
    access: Access | None = None
    outbound: Outbound | None = None
    """It replaces the template's, and changes at once, even while the actor is awake."""
    lifetime: DurationOrNever | None = None
    """It is deleted this long after it was created."""
    delete_after_idle: DurationOrNever | None = None
    """It is deleted once it has been suspended this long."""
    deadline: Deadline | None = None
    auto_resume: bool = False
    """A request ends its pause."""
    delete_after_pause: DurationOrNever = "never"
    """It is deleted once it has been paused this long."""


class Actor(Manifest, frozen=True, kw_only=True):
    spec: ActorSpec

    @property
    def outbound_rules(self) -> dict[FieldPath, Outbound]:
        return {("spec",): self.spec.outbound} if self.spec.outbound else {}

    @property
    def template_key(self) -> Key:
        return key_of(ActorTemplate, self.spec.template, self.metadata.namespace)
