"""What a manifest must obey beyond its types. A rule returns the value in its normal form, or refuses it.

`TITLE_RULES` holds a rule for each `Meta(title=...)` in the model, and `STRUCT_RULES` the rules that span the
fields of one struct. The path in a refusal is relative to the value that the rule was given.
"""

import re
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from berth.formats.validation.cpus import check_cpu_list, check_pool, check_pools, check_requests
from berth.formats.validation.jobs import check_closeness, check_cron_job, check_group, check_job, check_schedule
from berth.formats.validation.labels import check_capacity, check_key, check_labels, check_resources, check_tolerations
from berth.formats.validation.queues import check_queue, check_queue_spec, check_topology
from berth.formats.validation.sandboxes import check_bounds, check_outbound, spell_out_outbound
from berth.formats.validation.streams import (
    check_autoscale,
    check_heartbeat,
    check_pace,
    check_scaling_rule,
    check_stage,
    check_stream,
)
from berth.formats.validation.tasks import check_above_zero, check_probe, check_task
from berth.formats.wording import excerpt, quoted
from berth.model.errors import FieldPath, Invalid
from berth.model.names import DEFAULT_NAMESPACE, Kind, check_name, variable_prefix
from berth.model.quantities import NEVER, seconds
from berth.model.spec.manifests import (
    CpuPools,
    CronJob,
    Document,
    Flavor,
    Job,
    Metadata,
    PriorityClass,
    Queue,
    Service,
    Topology,
    WorkerPool,
)
from berth.model.spec.specs import (
    ActorSpec,
    ActorTemplateSpec,
    Autoscale,
    Closeness,
    Condition,
    CpuPool,
    CpuPoolsSpec,
    CronJobSpec,
    Group,
    Heartbeat,
    JobSpec,
    Pace,
    QueueSpec,
    Recovery,
    ScalingRule,
    ServiceSpec,
    Stage,
    StreamSpec,
    TopologySpec,
    Update,
)
from berth.model.spec.tasks import Bounds, Outbound, Probe, Reference, TaskSpec

DATA_KEY = re.compile(r"[A-Za-z0-9._-]{1,253}")
DATA_KEY_RULE = 'Use 1 to 253 letters, digits, ".", "-" or "_".'


def _name(text: str) -> str:
    check_name(excerpt(text))
    return text


def _duration(text: str) -> str:
    seconds(excerpt(text))
    return text


def _duration_or_never(text: str) -> str:
    if text.lower() == NEVER:
        return NEVER
    try:
        return _duration(text)
    except Invalid as error:
        raise Invalid(f'{error.message} "{NEVER}" turns it off.') from None


def _check_data_key(key: str, path: FieldPath) -> None:
    if not DATA_KEY.fullmatch(key):
        raise Invalid(f"{quoted(key)} is not a key. {DATA_KEY_RULE}", path=path)


def _data(data: dict[str, str]) -> dict[str, str]:
    for key in data:
        _check_data_key(key, (key,))
    return data


def _dependencies(dependencies: dict[str, Condition]) -> dict[str, Condition]:
    by_prefix: dict[str, str] = {}
    for name in dependencies:
        try:
            prefix = variable_prefix(_name(name))
        except Invalid as error:
            raise Invalid(f"{error.message} A dependency is in the same namespace.", path=(name,)) from None
        if (other := by_prefix.setdefault(prefix, name)) != name:
            raise Invalid(f'"{other}" and "{name}" would both set {prefix}_ADDR. Rename one.', path=(name,))
    return dependencies


def _metadata(metadata: Metadata) -> Metadata:
    return replace(metadata, namespace=metadata.namespace.lower())


def _cluster_wide(manifest: Document) -> Document:
    return replace(manifest, metadata=replace(manifest.metadata, namespace=DEFAULT_NAMESPACE))


def _recovery(recovery: Recovery) -> Recovery:
    check_above_zero({"acceptTimeout": recovery.accept_timeout, "startTimeout": recovery.start_timeout})
    return recovery


def _reference(reference: Reference) -> Reference:
    if (reference.config is None) == (reference.secret is None):
        raise Invalid("a value comes from one place. Write {config: NAME, key: KEY} or {secret: NAME, key: KEY}.")
    _check_data_key(reference.key, ("key",))
    return reference


def _check_expiry(spec: ActorSpec | ActorTemplateSpec) -> None:
    periods = {"lifetime": spec.lifetime, "deleteAfterIdle": spec.delete_after_idle}
    check_above_zero({field: text for field, text in periods.items() if text != NEVER})


def _actor(spec: ActorSpec) -> ActorSpec:
    _check_expiry(spec)
    return spec


def _template(spec: ActorTemplateSpec) -> ActorTemplateSpec:
    _check_expiry(spec)
    spec = replace(spec, task=check_task(spec.task, Kind.ACTOR_TEMPLATE))
    if spec.warm and not spec.warm_instances:
        raise Invalid("only a task on gVisor that has no cpuPools can be started ahead. Remove this.", path=("warm",))
    return spec


def _service(spec: ServiceSpec) -> ServiceSpec:
    task = check_task(spec.task, Kind.SERVICE)
    if spec.node and spec.node_selector:
        raise Invalid('"node" already says where the service runs. Remove one of the two.', path=("nodeSelector",))
    if spec.spread_by is not None:
        check_key(spec.spread_by, "label", ("spreadBy",))
    port = task.ports[0].host if task.ports else task.env.get("PORT")
    one_port = spec.node and port and (task.ports or not task.has_own_network)
    if one_port and spec.update is Update.ROLLING:
        cause = f'a new replica cannot start beside the old one, which has port {port} on the node "{spec.node}"'
        raise Invalid(f"{cause}. Write `update: replace`, or let Berth pick the port.", path=("update",))
    if one_port and spec.replicas > 1:
        cause = f'{spec.replicas} replicas cannot all have port {port} on the node "{spec.node}"'
        raise Invalid(f'{cause}. Run one, let Berth pick the port, or use "nodeSelector".', path=("replicas",))
    if spec.tcp_port in _ports_on_node(task):
        cause = f"the task itself takes port {spec.tcp_port} on its node, and so would that node's router"
        raise Invalid(f"{cause}. Choose another, or let Berth pick the task's port.", path=("tcpPort",))
    return replace(spec, task=task)


def _ports_on_node(task: TaskSpec) -> list[int]:
    if task.ports:
        return [mapping.host for mapping in task.ports]
    port = task.env.get("PORT")
    return [int(port)] if isinstance(port, str) and not task.has_own_network else []


def _dependent(workload: Job | Service) -> Job | Service:
    for name in workload.spec.depends_on:
        if name.lower() == workload.key.name:
            raise Invalid("a workload cannot wait for itself. Remove this.", path=("spec", "dependsOn", name))
    return workload


TITLE_RULES: dict[str, Callable[[Any], Any]] = {
    "name": _name,
    "duration": _duration,
    "duration or never": _duration_or_never,
    "labels": check_labels,
    "resources": check_resources,
    "capacity": check_capacity,
    "tolerations": check_tolerations,
    "data": _data,
    "dependencies": _dependencies,
    "CPU list": check_cpu_list,
    "CPU pool requests": check_requests,
}

SHORTHANDS: dict[type, Callable[[object], object]] = {Outbound: spell_out_outbound}
"""Each turns a short way to write a struct into its map."""

STRUCT_RULES: dict[type, Callable[[Any], Any]] = {
    Metadata: _metadata,
    Probe: check_probe,
    Reference: _reference,
    Recovery: _recovery,
    Outbound: check_outbound,
    Bounds: check_bounds,
    ActorSpec: _actor,
    ActorTemplateSpec: _template,
    Closeness: check_closeness,
    Group: check_group,
    JobSpec: check_job,
    CronJobSpec: check_schedule,
    QueueSpec: check_queue_spec,
    TopologySpec: check_topology,
    CpuPool: check_pool,
    CpuPoolsSpec: check_pools,
    ServiceSpec: _service,
    Heartbeat: check_heartbeat,
    ScalingRule: check_scaling_rule,
    Autoscale: check_autoscale,
    Stage: check_stage,
    Pace: check_pace,
    StreamSpec: check_stream,
    Job: _dependent,
    Service: _dependent,
    CronJob: check_cron_job,
    Queue: lambda queue: _cluster_wide(check_queue(queue)),
    CpuPools: _cluster_wide,
    Flavor: _cluster_wide,
    PriorityClass: _cluster_wide,
    Topology: _cluster_wide,
    WorkerPool: _cluster_wide,
}
