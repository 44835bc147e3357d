"""Every kind that can be applied: its record, and for a workload its policy."""

from typing import Any

from berth.core.kinds.actor import ActorPolicy
from berth.core.kinds.base import Policy
from berth.core.kinds.cron import CronPolicy
from berth.core.kinds.job import JobPolicy
from berth.core.kinds.service import ServicePolicy
from berth.core.kinds.stream import StreamPolicy
from berth.core.kinds.template import TemplatePolicy
from berth.core.records import (
    ActorRecord,
    CronRecord,
    DataRecord,
    JobRecord,
    PoolRecord,
    SchedulingRecord,
    ServiceRecord,
    Stored,
    StreamRecord,
    TemplateRecord,
    Workload,
)
from berth.model.names import Kind

RECORDS: dict[Kind, type[Stored]] = {
    # In the order of application: each may refer to those before it.
    Kind.WORKER_POOL: PoolRecord,
    Kind.CPU_POOLS: SchedulingRecord,
    Kind.TOPOLOGY: SchedulingRecord,
    Kind.FLAVOR: SchedulingRecord,
    Kind.QUEUE: SchedulingRecord,
    Kind.QUEUE_ALIAS: SchedulingRecord,
    Kind.PRIORITY_CLASS: SchedulingRecord,
    Kind.CONFIG: DataRecord,
    Kind.SECRET: DataRecord,
    Kind.ACTOR_TEMPLATE: TemplateRecord,
    Kind.ACTOR: ActorRecord,
    Kind.JOB: JobRecord,
    Kind.CRON_JOB: CronRecord,
    Kind.SERVICE: ServiceRecord,
    Kind.STREAM: StreamRecord,
}

_POLICIES: dict[type[Workload], Policy[Any]] = {
    ActorRecord: ActorPolicy(),
    TemplateRecord: TemplatePolicy(),
    JobRecord: JobPolicy(),
    CronRecord: CronPolicy(),
    ServiceRecord: ServicePolicy(),
    StreamRecord: StreamPolicy(),
}


def policy_of(workload: Workload) -> Policy[Workload]:
    return _POLICIES[type(workload)]
