"""Closes the gap between each stirred workload's plan and its attempts. Normal work and recovery both end here."""

from berth.core import attempts, dependencies
from berth.core.kinds.base import Place, Plan
from berth.core.kinds.catalog import policy_of
from berth.core.launches import ask_of
from berth.core.nodes import routing
from berth.core.plans import contained, plan_of, vacancies
from berth.core.records import Attempt, Workload
from berth.core.scheduling.fitting import Fitter
from berth.core.scheduling.pending import Arrival, Ask
from berth.core.scheduling.placement.room import Room
from berth.core.scheduling.quota.ledger import When
from berth.core.scheduling.scheduler import Round
from berth.core.state import Cluster
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.link.messages import Want
from berth.model.names import ROUTED, Key, Kind


def reconcile(cluster: Cluster) -> None:
    replan(cluster)
    while cluster.to_schedule:
        Round(cluster).run()
        # What a round places and evicts frees no room, so it is no reason for another.
        cluster.to_schedule = False
        replan(cluster)


def replan(cluster: Cluster) -> None:
    while cluster.to_plan:
        keys, cluster.to_plan = cluster.to_plan, {}
        for key in keys:
            if workload := cluster.workload(key):
                with contained(cluster, workload):
                    _follow_plan(cluster, workload)


def _follow_plan(cluster: Cluster, workload: Workload) -> None:
    expires_at = None if workload.deleting else policy_of(workload).expires_at(workload)
    if expires_at is not None and expires_at <= cluster.now:
        workload.deleting, expires_at = True, None
        cluster.save(workload)
        cluster.announce(workload.key, "Expired", "Its time is up, so it is deleted.")
    if not (workload.deleting or workload.failure):
        policy_of(workload).catch_up(cluster, workload)
    dependencies.index(cluster, workload)
    plan = plan_of(cluster, workload)
    for attempt in cluster.attempts_of(workload):
        _direct(cluster, workload, plan, attempt)

    vacant, next_at = vacancies(cluster, workload, plan)
    ask = ask_of(cluster, workload, plan, vacant)[0] if vacant else None
    _stand_in_line(cluster, workload, ask)
    _vacate(cluster, workload, ask)
    cluster.set_standby(workload.key, policy_of(workload).standby(cluster, workload))
    cluster.timers.set(workload.key, min(filter(None, (next_at, plan.revisit_at, expires_at)), default=None))
    cluster.followers.set(workload.key, plan.revisit_after)
    if workload.deleting and not cluster.live(workload):
        _remove(cluster, workload)
    if workload.key.kind in ROUTED:
        routing.publish(cluster, workload.key.host, cluster.workload(workload.key))


def _stand_in_line(cluster: Cluster, workload: Workload, ask: Ask | None) -> None:
    # A job keeps its age through evictions. An actor is as old as the request that wakes it.
    since = cluster.now if ask and ask.may_evict else workload.created_at
    left = cluster.lines.of(workload.key)
    if ask is None:
        cluster.lines.leave(workload.key)
    elif not cluster.lines.join(Arrival(since, workload.uid, workload.key), ask):
        return
    # Its leaving counts too, as it may have held up a strict queue.
    for each in filter(None, (ask, left.ask if left else None)):
        cluster.to_schedule = True
        cluster.ledger.stir(each.queue)
        if each.queue:
            cluster.show(Key.of(Kind.QUEUE, each.queue))


def _direct(cluster: Cluster, workload: Workload, plan: Plan, attempt: Attempt) -> None:
    place = Place.of(attempt)
    planned = place in plan.run or place in plan.keep
    if attempt.phase is Phase.LOST:
        if not planned:
            cluster.disown(attempt)
    elif not planned:
        attempts.stop(cluster, attempt, plan.ending or Ending(Reason.STOPPED, _why_stopped(workload, attempt)))
    elif plan.suspend or (attempt.vacate and attempt.launch.can_checkpoint):
        attempts.checkpoint(cluster, attempt, Want.SUSPEND)


def _vacate(cluster: Cluster, workload: Workload, ask: Ask | None) -> None:
    """Stop tasks on draining nodes. Replicas go one at a time, each when the last has been replaced if it can be."""
    live = cluster.live(workload)
    for attempt in live:
        if not attempt.vacate or attempt.launch.can_checkpoint:
            continue
        if attempt.launch.service and attempt.ready:
            moving = any(each.phase is not Phase.RUNNING for each in live)
            if moving or (ask and isinstance(Fitter(cluster, Room(cluster), When.NOW).fit(ask), list)):
                continue
        if policy_of(workload).lets_go(cluster, workload, attempt):
            attempts.stop(cluster, attempt, Ending(Reason.DRAINED, "Stopped: its node was drained."))


def _why_stopped(workload: Workload, attempt: Attempt) -> str:
    if workload.deleting:
        return "Stopped: it was deleted."
    if workload.failure:
        return f"Stopped: the whole has failed ({workload.failure.reason})."
    return "Stopped: it is no longer needed." if attempt.generation == workload.version else "Stopped: it was replaced."


def _remove(cluster: Cluster, workload: Workload) -> None:
    cluster.erase(workload)
    dependencies.index(cluster, workload, gone=True)
    cluster.followers.set(workload.key, ())
    for slot in workload.slots.values():
        for past in slot.history:
            attempts.forget(cluster, past)
    policy_of(workload).removed(cluster, workload)
    cluster.announce(workload.key, "Deleted", "It is gone.")
