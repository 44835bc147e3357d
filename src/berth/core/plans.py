"""A workload's plan, as far as its state and its dependencies allow it, and the places that it leaves to be filled."""

from collections.abc import Iterator
from contextlib import contextmanager

from berth.core import dependencies
from berth.core.kinds.base import Place, Plan
from berth.core.kinds.catalog import policy_of
from berth.core.launches import ask_of
from berth.core.records import Workload
from berth.core.scheduling.fitting import Fitter
from berth.core.scheduling.placement.room import Room
from berth.core.scheduling.quota.ledger import When
from berth.core.state import Cluster
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase

LOOK_AGAIN_S = 1.0
"""A workload stands in one line. If it has other places that wait, it sees this often whether those fit."""


@contextmanager
def contained(cluster: Cluster, workload: Workload) -> Iterator[None]:
    """A bug met while planning one workload fails that workload, visibly, and no other."""
    try:
        yield
    except Exception as error:
        cluster.lines.leave(workload.key)
        failure = Ending(Reason.INTERNAL_ERROR, f"Berth could not plan it: {type(error).__name__}: {error}")
        policy_of(workload).fail(cluster, workload, failure)


def plan_of(cluster: Cluster, workload: Workload) -> Plan:
    cluster.held_back.pop(workload.key, None)
    if workload.deleting:
        return dependencies.farewell(cluster, workload)
    if workload.failure:
        return Plan()
    plan, awaited = dependencies.gate(cluster, workload, policy_of(workload).plan(cluster, workload))
    if awaited:
        cluster.held_back[workload.key] = awaited
    return plan


def vacancies(cluster: Cluster, workload: Workload, plan: Plan) -> tuple[list[Place], float | None]:
    """The places to fill next, and when the first of those that must wait may be."""

    def seat(place: Place) -> Place | int:
        return place if plan.overlap else place.slot

    free_at = {index: max(slot.retry_at, slot.fenced_at) for index, slot in workload.slots.items()}
    occupied = set()
    for attempt in cluster.attempts_of(workload):
        if attempt.phase is Phase.LOST:
            free_at[attempt.slot] = max(free_at.get(attempt.slot, 0), attempt.fenced_at)
        else:
            occupied.add(seat(Place.of(attempt)))
    empty = {place: free_at.get(place.slot, 0) for place in plan.run if seat(place) not in occupied}
    due = [place for place, at in empty.items() if at <= cluster.now]
    next_at = min((at for at in empty.values() if at > cluster.now), default=None)
    if plan.gang is None:
        return due if plan.together else due[:1], next_at
    singly = {id(plan.run[place]): [place] for place in reversed(due) if place not in plan.gang}
    turns = sorted(singly.values()) + ([sorted(plan.gang)] if plan.gang and plan.gang.issubset(due) else [])
    if len(turns) < 2:
        return next(iter(turns), []), next_at
    fitter = Fitter(cluster, Room(cluster), When.NOW)
    fitting = (turn for turn in turns if isinstance(fitter.fit(ask_of(cluster, workload, plan, turn)[0]), list))
    return next(fitting, turns[0]), min(filter(None, (next_at, cluster.now + LOOK_AGAIN_S)))
