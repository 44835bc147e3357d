"""A Job and a CronJob as users write them."""

from typing import Annotated, Literal

from msgspec import Meta

from berth.model.errors import FieldPath
from berth.model.spec.fields import Duration, Labels, Members, Name, Priority, Spec, Tolerations
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec
from berth.model.spec.workloads import Closeness, Condition, Dependencies, Recovery


class Group(Spec, frozen=True, kw_only=True):
    """Members with their own task. The node selector and tolerations are added to the job's."""

    name: Name
    task: TaskSpec
    count: Members = 1
    """How many members the group has."""
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None


class JobSpec(Spec, frozen=True, kw_only=True):
    """A job has either `task` or `groups`. `count`, `minCount` and `completions` need `task`."""

    task: TaskSpec | None = None
    count: Members = 1
    """How many members start together, or not at all."""
    min_count: Members | None = None
    """The fewest members that the job may start with. The default is `count`."""
    completions: Members | None = None
    """How many indexes must succeed, `count` at a time. The default is `count`."""
    groups: tuple[Group, ...] = ()
    """Up to 16 groups with distinct names, and 10,000 members in all."""
    queue: Name | None = None
    """The Queue whose quota it uses. The default is its namespace's, if that has one."""
    priority: Priority = 0
    """Higher goes first. `priorityClass` can name a PriorityClass in its place."""
    priority_class: Name | None = None
    node_selector: Labels = {}
    tolerations: Tolerations = ()
    topology: Closeness | None = None
    depends_on: Dependencies = {}
    repair: Literal["members", "gang"] = "members"
    """What starts again when a member fails or is lost: only the affected members, or the whole gang."""
    on_preemption: Literal["restart", "checkpoint"] = "restart"
    """With `checkpoint`, a preempted job continues where it was. Every task must run on gVisor."""
    suspend: bool = False
    """While true, the job runs nothing and holds no quota."""
    time_limit: Duration | None = None
    """The job fails once it has run this long."""
    delete_after: Duration | None = None
    """How long a finished job is kept."""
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
    """Five cron fields: minute, hour, day of month, month and day of week. One that never occurs is refused."""
    time_zone: str = "UTC"
    """An IANA name, such as `Europe/Paris`."""
    overlap: Literal["skip", "replace", "allow"] = "skip"
    """If an earlier job is unfinished: skip this run, replace that job, or allow both."""
    suspend: bool = False
    """While true, no job is created."""
    keep: Annotated[int, Meta(ge=0, le=100)] = 3
    """How many finished jobs are kept."""
    job: JobSpec
    """Each job is named after the CronJob with a suffix, so the CronJob's name has at most 52 characters."""


class CronJob(Manifest, frozen=True, kw_only=True):
    spec: CronJobSpec

    @property
    def tasks(self) -> dict[FieldPath, TaskSpec]:
        return {("spec", "job", *path): task for path, task in self.spec.job.tasks.items()}

    @property
    def depends_on(self) -> dict[str, Condition]:
        """It waits for nothing itself. This keeps in memory what its jobs will wait for."""
        return self.spec.job.depends_on
