"""From a template to an attempt: what it demands, which nodes it prefers, and its complete launch spec."""

import re
from collections import Counter

from msgspec.structs import asdict, replace

from berth.core.placement.room import ALONE, PORT, Preferring, Rank
from berth.core.policy.plan import AttemptTemplate, Placement, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SLOTS_PER_STAGE, Workload
from berth.core.snapshots.releases import as_launched_on, release_needed
from berth.core.state.cluster import Cluster
from berth.core.state.cpus import fractions
from berth.core.state.nodes import Node
from berth.core.state.pending import Demand, SchedulingRequest
from berth.core.tenants import charging
from berth.core.volumes import attaching, folders
from berth.core.workloads import dependencies, outbound
from berth.model.attempts import Launch
from berth.model.quantities import CPU, CPU_POOL, TASKS, Amounts, amounts, is_gpu, seconds
from berth.model.spec.cluster_objects import PriorityClass
from berth.model.spec.tasks import Task
from berth.model.spec.workloads import Queued
from berth.model.timeouts import stretched

_LOCATION = re.compile(r"\$\((BERTH_(?:INDEX|ATTEMPT|NODE|HOST))\)")


def priority_of(cluster: Cluster, spec: Queued) -> int:
    named = spec.priority_class and cluster.setting(PriorityClass, spec.priority_class)
    return named.spec.value if named else spec.priority


def request_for(
    cluster: Cluster, workload: Workload, plan: Plan, vacant: list[SlotKey]
) -> tuple[SchedulingRequest, list[list[SlotKey]]]:
    """What these slots ask for, and which of them each of its demands is for."""
    alike: dict[int, list[SlotKey]] = {}
    for slot_key in vacant:
        alike.setdefault(id(plan.run[slot_key]), []).append(slot_key)
    slots: dict[Demand, list[SlotKey]] = {}
    first, namespace = plan.run[vacant[0]], workload.key.namespace
    queue = charging.queue_of(cluster, namespace, first.queueing)
    for some in alike.values():
        template = plan.run[some[0]]
        charged = charging.charged(cluster, namespace, queue, template.program.task, template.profile)
        slots.setdefault(_demand(plan, template, charged), []).extend(some)
    request = SchedulingRequest(
        demands=tuple(replace(demand, count=len(its)) for demand, its in slots.items()),
        queue=queue,
        priority=priority_of(cluster, first.queueing) if first.queueing else 0,
        namespace=namespace,
        min_count=plan.min_count,
        closeness=plan.closeness,
        urgent=plan.urgent,
        evicts_idle=first.profile.evictable,
        spread=plan.spread,
    )
    return request, [sorted(its) for its in slots.values()]


def _demand(plan: Plan, template: AttemptTemplate, charged: Amounts) -> Demand:
    task = template.program.task
    claims = amounts(task.resources) | {TASKS: 1} | {f"{PORT}{port}": 1 for port in _host_ports(template)}
    if template.alone_as:
        claims[ALONE + template.alone_as] = 1
    if task.cpu_pools:
        claims.pop(CPU, None)
        claims |= amounts({CPU_POOL + pool: text for pool, text in task.cpu_pools.items()})
    return replace(
        demand_of(task, claims),
        charged=tuple(sorted(charged.items())),
        release=release_needed(template.profile),
        selector=tuple(sorted(template.selector.items())),
        tolerations=template.tolerations,
        pool=template.pool,
        only_node=template.only_node,
        disks=template.disks,
        group=template.group,
        spread_by=template.spread_by if plan.spread else None,
        closeness=template.closeness,
        flavor=template.flavor,
    )


def demand_of(task: Task, claims: dict[str, int]) -> Demand:
    """What a task needs of a node, wherever it is to run."""
    assert task.runtime
    return Demand(
        runtime=task.runtime,
        claims=tuple(sorted(claims.items())),
        cpu_pools=tuple(sorted(task.cpu_pools)),
        fractions=tuple(sorted(fractions(task))) if task.cpu_pools else (),
        one_numa_node=task.numa == "strict",
    )


def _host_ports(template: AttemptTemplate) -> list[int]:
    task = template.program.task
    if task.ports:
        return [mapping.host for mapping in task.ports]
    # A replica's PORT is a claim only because it will be listened on.
    on_host = template.profile.replicated and not task.has_own_network and "PORT" in task.env
    return [int(task.env["PORT"])] if on_host else []


def preference(cluster: Cluster, workload: Workload, slot_key: SlotKey, template: AttemptTemplate) -> Rank | None:
    """Away from a node that has just failed it; then near its snapshot; then away from its other replicas."""
    shunned = {slot.avoid for slot in workload.slots.values() if slot.avoid}
    if not (shunned or template.near or template.profile.replicated):
        return None
    peers = (slot_key.generation, stage) if (stage := template.profile.stage) else (workload.version, None)
    staying = [each for each in cluster.live(workload) if (each.generation, each.stage) == peers and not each.ending]

    def domain(node: Node) -> str | None:
        return node.record.info.labels.get(template.spread_by) if template.spread_by else None

    on_node = Counter(attempt.node for attempt in staying)
    in_domain = Counter(domain(cluster.nodes[attempt.node]) for attempt in staying)
    near = [cluster.nodes[name] for name in set(template.near) - shunned if name in cluster.nodes]

    def rank(node: Node) -> tuple[int, ...]:
        return node.name in shunned, node.name not in template.near, in_domain[domain(node)], on_node[node.name]

    return Preferring(near, rank)


def new_attempt(
    cluster: Cluster,
    workload: Workload,
    slot_key: SlotKey,
    template: AttemptTemplate,
    at: Placement,
    request: SchedulingRequest,
) -> Attempt:
    node, demand = at.node, at.option.demand
    attempt_id, task, gpus = cluster.new_id(), template.program.task, _free_gpus(node, demand)
    if template.variables:
        index = slot_key.slot % SLOTS_PER_STAGE
        told = {"BERTH_INDEX": str(index), "BERTH_ATTEMPT": attempt_id, "BERTH_NODE": node.name}
        told |= template.variables(slot_key.slot, node)
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if node.record.info.gpus else {}
        task = _with_location(task, {"BERTH_HOST": node.host} | told)
        task = replace(task, env=told | task.env | visible)
    attachments, volumes = attaching.attach(cluster, workload, slot_key.slot, template, node, attempt_id)
    asked = Launch(
        attempt=attempt_id,
        workload=workload.key,
        owner=workload.uid,
        task=task,
        start_timeout_s=stretched(seconds(template.recovery.start_timeout)),
        **asdict(as_launched_on(node, template.profile)),
        pinning=node.cpus.pinning(task, at.cores) if task.cpu_pools else None,
        secrets=template.program.secrets,
        after=dependencies.keys_after(cluster, workload),
        member=template.member and replace(template.member, index=slot_key.slot),
        volumes=attachments,
        folder_lock=folders.claim(cluster, workload, slot_key.slot, template),
    )
    asked = charging.confined(cluster, request.queue, asked)
    launch = outbound.granted(cluster, asked, node)
    named = charging.named_queue(cluster, workload.key.namespace, template.queueing)
    return Attempt(
        launch=launch,
        outbound_asked=None if launch is asked else task.outbound,
        owner=workload.uid,
        slot=slot_key.slot,
        generation=slot_key.generation,
        node=node.name,
        recovery=template.recovery,
        claims=dict(demand.claims),
        pool=template.pool,
        worker=cluster.pools.free_worker(template.pool) if template.pool else 0,
        gpus=gpus,
        withheld=template.withheld,
        awake_until=template.awake_until,
        queue=request.queue,
        queue_named=None if named == request.queue else named or "",
        charged=dict(demand.charged),
        priority=request.priority,
        queued_at=workload.created_at,
        flavor=at.option.flavor,
        flavors=dict(at.option.flavors),
        volumes=volumes,
        throwaway_volumes=template.throwaway_volumes,
        disk_bytes=demand.disks.on(node.name) if demand.disks else 0,
        began_at=cluster.now,
        since=cluster.now,
    )


def _with_location(task: Task, told: dict[str, str]) -> Task:
    """A variable's value may refer to where the attempt is, as `$(BERTH_INDEX)`."""

    def filled(env: dict[str, str]) -> dict[str, str]:
        return {name: _LOCATION.sub(lambda match: told[match[1]], value) for name, value in env.items()}

    return replace(
        task,
        env=filled(task.env),
        init=tuple(replace(each, env=filled(each.env)) for each in task.init),
        companions=tuple(replace(each, env=filled(each.env)) for each in task.companions),
    )


def _free_gpus(node: Node, demand: Demand) -> tuple[str, ...]:
    if not (wanted := sum(count for resource, count in demand.claims if is_gpu(resource))):
        return ()
    held = {gpu for attempt in node.attempts.values() for gpu in attempt.gpus}
    return tuple(gpu for gpu in node.record.info.gpus if gpu not in held)[:wanted]
