"""Closes the gap between each dirty workload's plan and its attempts. Normal work and recovery both end here."""

from berth.core.policy.base import policy_of
from berth.core.policy.plan import Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.scheduling import next_in_line
from berth.core.scheduling.scheduler import Round
from berth.core.state.cluster import Cluster
from berth.core.state.pending import SchedulingRequest, Waiter
from berth.core.volumes import admission, copies
from berth.core.workloads import attempts, dependencies, members, outbound, routing
from berth.core.workloads.launches import request_for
from berth.core.workloads.plans import isolating_errors, plan_of, vacancies
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.link.messages import Want
from berth.model.names import Key, Kind


def reconcile(cluster: Cluster) -> None:
    _schedule(cluster)
    while cluster.dirty.holders:
        copies.tend(cluster)
        _schedule(cluster)


def _schedule(cluster: Cluster) -> None:
    replan(cluster)
    if not cluster.dirty.schedule:
        return
    while cluster.dirty.schedule:
        Round(cluster).run()
        # What a round places and evicts frees no room, so it is no reason for another.
        cluster.dirty.schedule = False
        replan(cluster)
    next_in_line.update(cluster)


def replan(cluster: Cluster) -> None:
    while cluster.dirty.workloads:
        keys, cluster.dirty.workloads = cluster.dirty.workloads, {}
        for key in keys:
            if workload := cluster.workload(key):
                with isolating_errors(cluster, workload):
                    _follow_plan(cluster, workload)
            if key.kind is Kind.VOLUME or (workload and workload.own_volumes):
                cluster.dirty.holders[key] = None


def _follow_plan(cluster: Cluster, workload: Workload) -> None:
    expires_at = None if workload.deleting else workload.expires_at
    if expires_at is not None and expires_at <= cluster.now:
        workload.deleting, expires_at = True, None
        cluster.save(workload)
        cluster.record_event(workload.key, "Expired", "Its time is up, so it is deleted.")
    if not (workload.deleting or workload.failure):
        policy_of(cluster, workload).handlers.before_plan(cluster, workload)
    dependencies.index(cluster, workload)
    plan = plan_of(cluster, workload)
    for attempt in cluster.attempts_of(workload):
        _direct(cluster, workload, plan, attempt)
        outbound.review(cluster, attempt)

    vacant, next_at = vacancies(cluster, workload, plan)
    request = request_for(cluster, workload, plan, vacant)[0] if vacant else None
    _enqueue(cluster, workload, request)
    _drain(cluster, workload)
    for node in cluster.nodes.set_standby(workload.key, plan.standby):
        cluster.dirty.holders |= dict.fromkeys(cluster.volumes.unsaved.referring_to(node.key))
    cluster.timers.set(workload.key, min(filter(None, (next_at, plan.revisit_at, expires_at)), default=None))
    cluster.dirty.watchers.set(workload.key, plan.revisit_after)
    if workload.deleting and not cluster.live(workload):
        _remove(cluster, workload)
    members.publish(cluster, workload)
    if workload.key.kind.routed:
        routing.publish(cluster, workload.key.host, cluster.workload(workload.key))


def _enqueue(cluster: Cluster, workload: Workload, request: SchedulingRequest | None) -> None:
    # A job keeps its age through evictions. An actor is as old as the request that wakes it.
    since = cluster.now if request and request.evicts_idle else workload.created_at
    left = cluster.pending.of(workload.key)
    if request is None:
        cluster.pending.leave(workload.key)
    elif not cluster.pending.join(Waiter(since, workload.uid, workload.key), request):
        return
    # Its leaving counts too, as it may have held up a strict queue.
    for each in filter(None, (request, left.request if left else None)):
        cluster.dirty.schedule = True
        cluster.ledger.mark_dirty(each.queue)
        if each.queue:
            cluster.mark_changed(Key.of(Kind.QUEUE, each.queue))


def _direct(cluster: Cluster, workload: Workload, plan: Plan, attempt: Attempt) -> None:
    slot_key = SlotKey.of(attempt)
    planned = slot_key in plan.run or slot_key in plan.keep
    if attempt.phase is Phase.LOST:
        if not planned:
            cluster.disown(attempt)
    elif not planned:
        attempts.stop(cluster, attempt, plan.ending or Ending(Reason.STOPPED, _why_stopped(workload, attempt)))
    elif plan.suspend or (attempt.launch.can_checkpoint and (attempt.draining or _must_reread(attempt))):
        attempts.checkpoint(cluster, attempt, Want.SUSPEND)


def _must_reread(attempt: Attempt) -> bool:
    """It reads an earlier copy of a Volume, and would not end by itself. A job keeps its copy, and its work."""
    launch = attempt.launch
    return attempt.outdated is not None and (launch.long_running or launch.replicated) and not attempt.unsavable


def _drain(cluster: Cluster, workload: Workload) -> None:
    """Stop the tasks that must move and cannot be checkpointed, at the pace that their kind sets."""
    for attempt in cluster.live(workload):
        leaving = (attempt.draining or _must_reread(attempt)) and not attempt.launch.can_checkpoint
        if leaving and policy_of(cluster, workload).may_drain(cluster, workload, attempt):
            drained = Ending(Reason.DRAINED, "Stopped: its node was drained.")
            changed = Ending(Reason.VOLUME_CHANGED, f'Stopped, to read Volume "{attempt.outdated}" as it is now.')
            attempts.stop(cluster, attempt, drained if attempt.draining else changed)


def _why_stopped(workload: Workload, attempt: Attempt) -> str:
    if workload.deleting:
        return "Stopped: it was deleted."
    if workload.failure:
        return f"Stopped: the whole has failed ({workload.failure.reason})."
    return "Stopped: it is no longer needed." if attempt.generation == workload.version else "Stopped: it was replaced."


def _remove(cluster: Cluster, workload: Workload) -> None:
    cluster.erase(workload)
    dependencies.index(cluster, workload, gone=True)
    cluster.dirty.watchers.set(workload.key, ())
    for slot in workload.slots.values():
        for summary in slot.history:
            attempts.forget(cluster, summary)
    if workload.manifest.tcp_port:
        cluster.routes.set_tcp_port(workload.key.host, None)
    policy_of(cluster, workload).handlers.on_removed(cluster, workload)
    admission.on_removed(cluster, workload)
    cluster.record_event(workload.key, "Deleted", "It is gone.")
