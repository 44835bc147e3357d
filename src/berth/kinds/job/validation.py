"""What a job must obey: its members and groups, how close they sit, and the schedule that may repeat it."""

from msgspec.structs import replace

from berth.kinds.job.spec import CronJob, CronJobSpec, Group, Job, JobSpec
from berth.model.errors import Invalid
from berth.model.spec.workloads import Closeness
from berth.validation.labels import check_key
from berth.validation.rules import Rules, check_dependencies
from berth.validation.schedules import checked_schedule
from berth.validation.tasks import check_above_zero, check_task
from berth.validation.volumes import check_one_writer

_MAX_GROUPS = 16
_MAX_MEMBERS = 10_000
MAX_CRON_NAME_CHARS = 52  # Each job's name adds a dash and ten characters.


def check_closeness(closeness: Closeness) -> Closeness:
    labels = {"required": closeness.required, "preferred": closeness.preferred}
    ways = [field for field, label in labels.items() if label is not None] + ["unconstrained"] * closeness.unconstrained
    if len(ways) > 1:
        raise Invalid(f'"{ways[0]}" already says how close the members sit. Remove one of the two.', path=(ways[1],))
    if not ways and not closeness.slices:
        raise Invalid("this asks for nothing. Write {required: LABEL}, {preferred: LABEL} or {unconstrained: true}.")
    for field, label in labels.items():
        if label is not None:
            check_key(label, "label", (field,))
    if closeness.slices:
        check_key(closeness.slices.label, "label", ("slices", "label"))
    return closeness


def check_group(group: Group) -> Group:
    _check_slices_divide(group.topology, group.count)
    return replace(group, task=check_task(group.task))


def check_job(spec: JobSpec) -> JobSpec:
    if spec.task and spec.groups:
        raise Invalid('a job has either "task" or "groups". Make the task one of the groups.', path=("task",))
    if spec.task:
        spec = replace(spec, task=check_task(spec.task))
        _check_counts(spec)
    elif spec.groups:
        _check_groups(spec)
    else:
        raise Invalid('this field is missing. Add it, or "groups" if the members differ.', path=("task",))
    check_above_zero({"timeLimit": spec.time_limit})
    counts = (group.count for group in spec.all_groups)
    check_one_writer(((*each, count) for each, count in zip(spec.tasks.items(), counts, strict=True)), "members")
    for path, task in spec.tasks.items():
        if spec.on_preemption == "checkpoint" and not task.runtime_can.saves_memory:
            hint = "Write `runtime: gvisor`, or `onPreemption: restart`."
            raise Invalid(f"the {task.runtime} runtime cannot checkpoint a job. {hint}", path=(*path, "runtime"))
        if spec.on_preemption == "checkpoint" and task.api:
            cause = "a restored job keeps its first environment, and that token ends with its attempt"
            raise Invalid(f"{cause}. Remove it, or write `onPreemption: restart`.", path=(*path, "api"))
    return spec


def _check_counts(spec: JobSpec) -> None:
    if spec.min_count and spec.min_count > spec.count:
        raise Invalid(f'{spec.min_count} is above "count". Write {spec.count} or less.', path=("minCount",))
    if spec.completions and spec.completions < spec.count:
        cause = f'{spec.completions} is below "count", which is how many run at a time'
        raise Invalid(f"{cause}. Write {spec.count} or more.", path=("completions",))
    _check_slices_divide(spec.topology, spec.count)
    for field, value in {"minCount": spec.min_count, "completions": spec.completions}.items():
        if value and spec.topology and spec.topology.slices:
            raise Invalid("slices need a fixed number of members. Remove this, or the slices.", path=(field,))


def _check_groups(spec: JobSpec) -> None:
    for field, given in {"count": spec.count != 1, "minCount": spec.min_count, "completions": spec.completions}.items():
        if given:
            raise Invalid('this goes with "task" only. Remove it: each group has its own "count".', path=(field,))
    if spec.topology and spec.topology.slices:
        raise Invalid("slices divide one group. Put them in that group's topology.", path=("topology", "slices"))
    if len(spec.groups) > _MAX_GROUPS:
        raise Invalid(f"there are {len(spec.groups)} groups. Use {_MAX_GROUPS} at most.", path=("groups",))
    if (members := sum(group.count for group in spec.groups)) > _MAX_MEMBERS:
        raise Invalid(f"there are {members:,} members in all. Use {_MAX_MEMBERS:,} at most.", path=("groups",))
    names = [group.name.lower() for group in spec.groups]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise Invalid("an earlier group has this name. Rename one.", path=("groups", index, "name"))


def _check_slices_divide(closeness: Closeness | None, count: int) -> None:
    if closeness and closeness.slices and count % closeness.slices.size:
        cause = f"a count of {count} does not divide into slices of {closeness.slices.size}"
        raise Invalid(f"{cause}. Change one of the two.", path=("topology", "slices", "size"))


def check_cron_job(cron_job: CronJob) -> CronJob:
    if len(cron_job.metadata.name) > MAX_CRON_NAME_CHARS:
        hint = f"Use {MAX_CRON_NAME_CHARS} characters at most."
        raise Invalid(f"the name leaves no room for the suffix that its jobs add. {hint}", path=("metadata", "name"))
    return cron_job


MANIFESTS = (Job, CronJob)
RULES: Rules = {
    Closeness: check_closeness,
    Group: check_group,
    JobSpec: check_job,
    Job: check_dependencies,
    CronJobSpec: lambda spec: replace(spec, **checked_schedule(spec.schedule, spec.time_zone)),
    CronJob: check_cron_job,
}
