"""A workload's plan, as far as its state and its dependencies allow it, and the slots that it leaves to be filled."""

from collections.abc import Iterator
from contextlib import contextmanager

from berth.core.placement.fitting import fits_now
from berth.core.policy.base import policy_of
from berth.core.policy.plan import Plan, SlotKey
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.tenants import quotas
from berth.core.workloads import dependencies, volumes
from berth.core.workloads.launches import request_for
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase

LOOK_AGAIN_S = 1.0
"""A workload is in one pending group. If it has other slots that wait, it checks this often whether those fit."""


@contextmanager
def isolating_errors(cluster: Cluster, workload: Workload) -> Iterator[None]:
    """A bug met while planning one workload fails that workload, visibly, and no other."""
    try:
        yield
    except Exception as error:
        cluster.pending.leave(workload.key)
        failure = Ending(Reason.INTERNAL_ERROR, f"Berth could not plan it: {type(error).__name__}: {error}")
        policy_of(cluster, workload).handlers.on_failure(cluster, workload, failure)


def plan_of(cluster: Cluster, workload: Workload) -> Plan:
    cluster.pending.on_dependencies.pop(workload.key, None)
    cluster.pending.on_volumes.pop(workload.key, None)
    if workload.deleting:
        return dependencies.deletion_plan(cluster, workload)
    if workload.failure:
        return Plan()
    plan, awaited = dependencies.gate(cluster, workload, policy_of(cluster, workload).plan(cluster, workload))
    if awaited:
        cluster.pending.on_dependencies[workload.key] = awaited
    plan, hold = volumes.gate(cluster, workload, plan) if plan.run else (plan, None)
    plan, over_quota = quotas.gate(cluster, workload, plan) if plan.run and cluster.quotas else (plan, None)
    if hold := hold or over_quota:
        cluster.pending.on_volumes[workload.key] = hold
    return plan


def vacancies(cluster: Cluster, workload: Workload, plan: Plan) -> tuple[list[SlotKey], float | None]:
    """The slots to fill next, and when the first of those that must wait may be."""
    if not plan.run:
        return [], None

    def occupancy(slot_key: SlotKey) -> SlotKey | int:
        return slot_key if plan.overlap else slot_key.slot

    free_at = {index: max(slot.retry_at, slot.fenced_at) for index, slot in workload.slots.items()}
    occupied = set()
    for attempt in cluster.attempts_of(workload):
        if attempt.phase is Phase.LOST:
            free_at[attempt.slot] = max(free_at.get(attempt.slot, 0), attempt.fenced_at)
        else:
            occupied.add(occupancy(SlotKey.of(attempt)))
    empty = {slot_key: free_at.get(slot_key.slot, 0) for slot_key in plan.run if occupancy(slot_key) not in occupied}
    due = [slot_key for slot_key, at in empty.items() if at <= cluster.now]
    next_at = min((at for at in empty.values() if at > cluster.now), default=None)
    if plan.gang is None:
        return due if plan.together else due[:1], next_at
    singly = {id(plan.run[slot_key]): [slot_key] for slot_key in reversed(due) if slot_key not in plan.gang}
    turns = sorted(singly.values()) + ([sorted(plan.gang)] if plan.gang and plan.gang.issubset(due) else [])
    if len(turns) < 2:
        return next(iter(turns), []), next_at
    fitting = (turn for turn in turns if fits_now(cluster, request_for(cluster, workload, plan, turn)[0]))
    return next(fitting, turns[0]), min(filter(None, (next_at, cluster.now + LOOK_AGAIN_S)))
