"""CronJobs: workloads with no slots, which make a Job at each tick of a schedule."""

from datetime import datetime

from berth.core.policy.base import Proposal, WorkloadPolicy
from berth.core.policy.handlers import WorkloadHandlers
from berth.core.policy.plan import Plan
from berth.core.state.cluster import Cluster
from berth.core.workloads.images import pins_of
from berth.core.workloads.status import fill_in
from berth.kinds import schedules
from berth.kinds.job.record import JobRecord
from berth.kinds.job.spec import CronJob, Job
from berth.model.api.status import State, Status, moment
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest, Metadata

MAX_ACTIVE_JOBS = 100
SCHEDULE_LABEL = "berth/cronjob"


class CronRecord(schedules.Scheduled, kw_only=True, tag="CronRecord"):
    manifest: CronJob
    jobs: list[str] = []


class CronJobStatus(Status, kw_only=True):
    next_at: datetime | None = None
    last_at: datetime | None = None
    active: list[str] = []
    finished: list[str] = []


class CronHandlers(WorkloadHandlers[CronRecord]):
    def on_applied(self, cluster: Cluster, cron: CronRecord, before: Manifest | None, /) -> None:
        super().on_applied(cluster, cron, before)
        cron.next_at = None if cron.manifest.spec.suspend else schedules.next_tick(cluster, cron)

    def before_plan(self, cluster: Cluster, cron: CronRecord, /) -> None:
        if schedules.take_tick(cluster, cron):
            _tick(cluster, cron)
            cluster.save(cron)
        finished = [job for job in _jobs(cluster, cron) if job.finished]
        _delete(cluster, finished[: max(0, len(finished) - cron.manifest.spec.keep)])

    def on_removed(self, cluster: Cluster, cron: CronRecord, /) -> None:
        _delete(cluster, _jobs(cluster, cron))


class CronPolicy(WorkloadPolicy[CronRecord]):
    record, status_type, handlers = CronRecord, CronJobStatus, CronHandlers()
    runs_tasks = False

    def validate(self, proposal: Proposal, cron: CronJob, /) -> None:
        if name := cron.spec.job.priority_class:
            proposal.require(cron.key, ("spec", "job", "priorityClass"), Key.of(Kind.PRIORITY_CLASS, name))

    def plan(self, cluster: Cluster, cron: CronRecord, /) -> Plan:
        jobs = tuple(job.key for job in _jobs(cluster, cron))
        return Plan(revisit_at=schedules.alarm(cluster, cron), revisit_after=jobs)

    def status(self, cluster: Cluster, cron: CronRecord, /) -> CronJobStatus:
        jobs = _jobs(cluster, cron)
        status = CronJobStatus(
            state=State.FAILED if cron.failure else State.SUSPENDED if cron.manifest.spec.suspend else State.READY,
            next_at=None if cron.next_at is None else moment(cron.next_at),
            last_at=None if cron.last_at is None else moment(cron.last_at),
            active=[job.manifest.metadata.name for job in jobs if not job.finished],
            finished=[job.manifest.metadata.name for job in jobs if job.finished],
        )
        return fill_in(status, cluster, cron, cron.failure)


def _jobs(cluster: Cluster, cron: CronRecord) -> list[JobRecord]:
    found = (cluster.workload(Key.of(Kind.JOB, name, cron.key.namespace)) for name in cron.jobs)
    return [job for job in found if isinstance(job, JobRecord) and job.schedule == cron.uid and not job.deleting]


def _tick(cluster: Cluster, cron: CronRecord) -> None:
    spec, metadata = cron.manifest.spec, cron.manifest.metadata
    active = [job for job in _jobs(cluster, cron) if job.finished_at is None]
    if spec.overlap == "replace":
        _delete(cluster, active)
    elif len(active) >= (1 if spec.overlap == "skip" else MAX_ACTIVE_JOBS):
        cluster.record_event(cron.key, "Skipped", f"{active[-1].key} has not finished.")
        return
    uid = cluster.new_id()
    name, labels = f"{metadata.name}-{uid[-10:].lower()}", metadata.labels | {SCHEDULE_LABEL: metadata.name}
    manifest = Job(metadata=Metadata(name=name, namespace=metadata.namespace, labels=labels), spec=spec.job)
    cron.jobs = [*(job.key.name for job in _jobs(cluster, cron)), name]
    pins = pins_of(cluster, manifest)
    cluster.save(JobRecord(manifest=manifest, uid=uid, created_at=cluster.now, schedule=cron.uid, image_pins=pins))
    cluster.record_event(manifest.key, "Created", f"By {cron.key}.")


def _delete(cluster: Cluster, jobs: list[JobRecord]) -> None:
    for job in jobs:
        job.deleting = True
        cluster.save(job)
