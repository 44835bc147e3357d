"""CronJobs: workloads with no slots, which make a Job at each tick of a schedule."""

from collections.abc import Iterable

from berth.core.kinds import schedules
from berth.core.kinds.base import Plan, Policy
from berth.core.kinds.progress import complete
from berth.core.records import CronRecord, JobRecord
from berth.core.state import Cluster
from berth.model.api.status import CronJobStatus, State, moment
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Job, Metadata
from berth.model.spec.specs import Condition
from berth.model.spec.tasks import TaskSpec

MAX_ACTIVE_JOBS = 100
SCHEDULE_LABEL = "berth/cronjob"


class CronPolicy(Policy[CronRecord]):
    def plan(self, cluster: Cluster, cron: CronRecord, /) -> Plan:
        return Plan(
            revisit_at=schedules.alarm(cluster, cron), revisit_after=tuple(job.key for job in _jobs(cluster, cron))
        )

    def tasks(self, cron: CronRecord, /) -> Iterable[TaskSpec]:
        return cron.manifest.spec.job.tasks.values()

    def depends_on(self, cron: CronRecord, /) -> dict[str, Condition]:
        """It waits for nothing itself. This keeps in memory what its jobs will wait for."""
        return cron.manifest.spec.job.depends_on

    def slot_count(self, cron: CronRecord, /) -> int:
        return 0

    def applied(self, cluster: Cluster, cron: CronRecord, /) -> None:
        super().applied(cluster, cron)
        cron.next_at = None if cron.manifest.spec.suspend else schedules.next_tick(cluster, cron)

    def catch_up(self, cluster: Cluster, cron: CronRecord, /) -> None:
        if schedules.take_tick(cluster, cron):
            _tick(cluster, cron)
            cluster.save(cron)
        finished = [job for job in _jobs(cluster, cron) if job.finished_at is not None]
        _delete(cluster, finished[: max(0, len(finished) - cron.manifest.spec.keep)])

    def removed(self, cluster: Cluster, cron: CronRecord, /) -> None:
        _delete(cluster, _jobs(cluster, cron))

    def status(self, cluster: Cluster, cron: CronRecord, /) -> CronJobStatus:
        jobs = _jobs(cluster, cron)
        status = CronJobStatus(
            state=State.FAILED if cron.failure else State.SUSPENDED if cron.manifest.spec.suspend else State.READY,
            next_at=None if cron.next_at is None else moment(cron.next_at),
            last_at=None if cron.last_at is None else moment(cron.last_at),
            active=[job.manifest.metadata.name for job in jobs if job.finished_at is None],
            finished=[job.manifest.metadata.name for job in jobs if job.finished_at is not None],
        )
        return complete(status, cluster, cron, cron.failure)


def _jobs(cluster: Cluster, cron: CronRecord) -> list[JobRecord]:
    found = (cluster.workload(Key.of(Kind.JOB, name, cron.key.namespace)) for name in cron.jobs)
    return [job for job in found if isinstance(job, JobRecord) and job.schedule == cron.uid and not job.deleting]


def _tick(cluster: Cluster, cron: CronRecord) -> None:
    spec, metadata = cron.manifest.spec, cron.manifest.metadata
    active = [job for job in _jobs(cluster, cron) if job.finished_at is None]
    if spec.overlap == "replace":
        _delete(cluster, active)
    elif len(active) >= (1 if spec.overlap == "skip" else MAX_ACTIVE_JOBS):
        cluster.announce(cron.key, "Skipped", f"{active[-1].key} has not finished.")
        return
    uid = cluster.new_id()
    name, labels = f"{metadata.name}-{uid[-10:].lower()}", metadata.labels | {SCHEDULE_LABEL: metadata.name}
    manifest = Job(metadata=Metadata(name=name, namespace=metadata.namespace, labels=labels), spec=spec.job)
    cron.jobs = [*(job.key.name for job in _jobs(cluster, cron)), name]
    cluster.save(JobRecord(manifest=manifest, uid=uid, created_at=cluster.now, schedule=cron.uid))
    cluster.announce(manifest.key, "Created", f"By {cron.key}.")


def _delete(cluster: Cluster, jobs: list[JobRecord]) -> None:
    for job in jobs:
        job.deleting = True
        cluster.save(job)
