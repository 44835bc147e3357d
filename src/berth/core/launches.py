"""From a blueprint to an attempt: what it demands, which nodes it prefers, and its complete launch spec."""

import dataclasses
import re
from collections import Counter

from msgspec.structs import replace

from berth.core import dependencies
from berth.core.kinds.base import Blueprint, Place, Plan, Seat
from berth.core.kinds.catalog import policy_of
from berth.core.records import SLOTS_PER_STAGE, Attempt, Workload
from berth.core.scheduling.pending import Ask, Demand
from berth.core.scheduling.placement.cpus import fractions
from berth.core.scheduling.placement.room import ALONE, PORT, Favouring, Rank
from berth.core.scheduling.priorities import priority_of, queue_of
from berth.core.snapshots.releases import as_launched_on, release_needed
from berth.core.state import Cluster, Node
from berth.model.attempts import Launch
from berth.model.quantities import CPU, CPU_POOL, TASKS, amounts, is_gpu, seconds
from berth.model.spec.tasks import Task
from berth.model.timeouts import stretched

_PLACE = re.compile(r"\$\((BERTH_(?:INDEX|ATTEMPT|NODE|HOST))\)")


def ask_of(cluster: Cluster, workload: Workload, plan: Plan, vacant: list[Place]) -> tuple[Ask, list[list[Place]]]:
    """What these places ask for, and which of them each of its demands is for."""
    alike: dict[int, list[Place]] = {}
    for place in vacant:
        alike.setdefault(id(plan.run[place]), []).append(place)
    places: dict[Demand, list[Place]] = {}
    for some in alike.values():
        places.setdefault(_demand(plan.run[some[0]]), []).extend(some)
    first = plan.run[vacant[0]]
    ask = Ask(
        demands=tuple(dataclasses.replace(demand, count=len(its)) for demand, its in places.items()),
        queue=queue_of(cluster, workload.key.namespace, first.queue),
        priority=priority_of(cluster, first.priority, first.priority_class),
        namespace=workload.key.namespace if first.queue else "",
        min_count=plan.min_count,
        closeness=plan.closeness,
        urgent=plan.urgent,
        may_evict=first.actor is not None,
        spread=first.worker is not None,
    )
    return ask, [sorted(its) for its in places.values()]


def _demand(blueprint: Blueprint) -> Demand:
    task = blueprint.program.task
    assert task.runtime
    claims = amounts(task.resources) | {TASKS: 1} | {f"{PORT}{port}": 1 for port in _host_ports(blueprint)}
    if blueprint.alone_as:
        claims[ALONE + blueprint.alone_as] = 1
    if task.cpu_pools:
        claims.pop(CPU, None)
        claims |= amounts({CPU_POOL + pool: text for pool, text in task.cpu_pools.items()})
    return Demand(
        runtime=task.runtime,
        release=release_needed(blueprint),
        claims=tuple(sorted(claims.items())),
        cpu_pools=tuple(sorted(task.cpu_pools)),
        fractions=tuple(sorted(fractions(task))) if task.cpu_pools else (),
        one_numa_node=task.numa == "strict",
        selector=tuple(sorted(blueprint.selector.items())),
        tolerations=blueprint.tolerations,
        pool=blueprint.pool,
        only_node=blueprint.only_node,
        group=blueprint.group,
        spread_by=blueprint.spread_by if blueprint.worker else None,
        closeness=blueprint.closeness,
        flavor=blueprint.flavor,
    )


def _host_ports(blueprint: Blueprint) -> list[int]:
    task = blueprint.program.task
    if task.ports:
        return [mapping.host for mapping in task.ports]
    # A service's PORT is a claim only because it will be listened on.
    on_host = (blueprint.service or blueprint.worker) and not task.has_own_network and "PORT" in task.env
    return [int(task.env["PORT"])] if on_host else []


def preference(cluster: Cluster, workload: Workload, place: Place, blueprint: Blueprint) -> Rank | None:
    """Away from a node that has just failed it; then near its snapshot; then away from its other replicas."""
    shunned = {slot.avoid for slot in workload.slots.values() if slot.avoid}
    if not (shunned or blueprint.near or blueprint.service or blueprint.worker):
        return None
    peers = (place.generation, blueprint.worker.stage) if blueprint.worker else (workload.version, None)
    staying = [each for each in cluster.live(workload) if (each.generation, each.stage) == peers and not each.ending]

    def domain(node: Node) -> str | None:
        return node.record.info.labels.get(blueprint.spread_by) if blueprint.spread_by else None

    on_node = Counter(attempt.node for attempt in staying)
    in_domain = Counter(domain(cluster.nodes[attempt.node]) for attempt in staying)
    near = [cluster.nodes[name] for name in set(blueprint.near) - shunned if name in cluster.nodes]
    return Favouring(
        near,
        lambda node: (
            node.name in shunned,
            node.name not in blueprint.near,
            in_domain[domain(node)],
            on_node[node.name],
        ),
    )


def new_attempt(
    cluster: Cluster, workload: Workload, place: Place, blueprint: Blueprint, seat: Seat, ask: Ask
) -> Attempt:
    node, demand = seat.node, seat.option.demand
    attempt_id, task, gpus = cluster.new_id(), blueprint.program.task, _free_gpus(node, demand)
    if blueprint.actor is None:
        # An actor is told nothing this way: its program outlives the attempt, and may have started before it.
        told = {"BERTH_INDEX": str(place.slot % SLOTS_PER_STAGE), "BERTH_ATTEMPT": attempt_id, "BERTH_NODE": node.name}
        told |= {"BERTH_HOST": node.host} if blueprint.worker else {}
        told |= policy_of(workload).environment(workload, place.slot)
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if node.record.info.gpus else {}
        task = _with_places(task, {"BERTH_HOST": node.host} | told)
        task = replace(task, env=told | task.env | visible)
    return Attempt(
        launch=Launch(
            attempt=attempt_id,
            workload=workload.key,
            task=task,
            start_timeout_s=stretched(seconds(blueprint.recovery.start_timeout)),
            routed=blueprint.routed,
            actor=as_launched_on(node, blueprint.actor) if blueprint.actor else None,
            service=blueprint.service,
            worker=blueprint.worker,
            resumable=blueprint.resumable,
            pinning=node.cpus.pinning(task, seat.cores) if task.cpu_pools else None,
            secrets=blueprint.program.secrets,
            after=dependencies.keys_after(cluster, workload),
        ),
        owner=workload.uid,
        slot=place.slot,
        generation=place.generation,
        node=node.name,
        recovery=blueprint.recovery,
        claims=dict(demand.claims),
        pool=blueprint.pool,
        worker=cluster.free_worker(blueprint.pool) if blueprint.pool else 0,
        gpus=gpus,
        withheld=blueprint.withheld,
        queue=ask.queue,
        priority=ask.priority,
        queued_at=workload.created_at,
        flavor=seat.option.flavor,
        flavors=dict(seat.option.flavors),
        began_at=cluster.now,
        since=cluster.now,
    )


def _with_places(task: Task, told: dict[str, str]) -> Task:
    """A variable's value may refer to where the attempt is, as `$(BERTH_INDEX)`."""

    def filled(env: dict[str, str]) -> dict[str, str]:
        return {name: _PLACE.sub(lambda match: told[match[1]], value) for name, value in env.items()}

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
