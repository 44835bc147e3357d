"""A Job and a CronJob as users write them."""

from typing import Annotated, Literal

from msgspec import Meta

from berth.model.errors import FieldPath
from berth.model.spec.fields import Duration, Labels, Members, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Closeness, Condition, Dependencies, Recovery


class Group(Spec, frozen=True, kw_only=True):
    """Members with a task of their own. Its selector and tolerations add to the job's."""

    name: Name
    task: TaskSpec
    count: Members = 1
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None


class JobSpec(Spec, frozen=True, kw_only=True):
    """It has either `task` or `groups`. `count`, `minCount` and `completions` go with `task`."""

    task: TaskSpec | None = None
    count: Members = 1
    min_count: Members | None = None
    completions: Members | None = None
    """Run this many indexes, `count` at a time."""
    groups: tuple[Group, ...] = ()
    queue: Name | None = None
    priority: Priority = 0
    priority_class: Name | None = None
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None
    depends_on: Dependencies = {}
    repair: Literal["members", "gang"] = "members"
    """What starts again when a member fails or is lost."""
    on_preemption: Literal["restart", "checkpoint"] = "restart"
    suspend: bool = False
    time_limit: Duration | None = None
    delete_after: Duration | None = None
    recovery: Recovery = Recovery()

    @property
    def all_groups(self) -> tuple[Group, ...]:
        return (Group(name="main", task=self.task, count=self.count),) if self.task else self.groups

    @property
    def tasks(self) -> dict[tuple[str | int, ...], TaskSpec]:
        """Each task, by its path in this spec."""
        if self.task:
            return {("task",): self.task}
        return {("groups", index, "task"): group.task for index, group in enumerate(self.groups)}


class Job(Manifest, frozen=True, kw_only=True):
    spec: JobSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", *path): task for path, task in self.spec.tasks.items()}

    @property
    def depends_on(self) -> dict[str, Condition]:
        return self.spec.depends_on


class CronJobSpec(Spec, frozen=True, kw_only=True):
    schedule: str
    """Five cron fields."""
    time_zone: str = "UTC"
    overlap: Literal["skip", "replace", "allow"] = "skip"
    suspend: bool = False
    keep: Annotated[int, Meta(ge=0, le=100)] = 3
    """How many finished jobs stay."""
    job: JobSpec


class CronJob(Manifest, frozen=True, kw_only=True):
    spec: CronJobSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "job", *path): task for path, task in self.spec.job.tasks.items()}

    @property
    def depends_on(self) -> dict[str, Condition]:
        """It waits for nothing itself. This keeps in memory what its jobs will wait for."""
        return self.spec.job.depends_on
