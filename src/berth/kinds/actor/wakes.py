"""Waking an actor for a request, and answering those who wait for a wake or a suspend."""

from enum import Enum, auto

from berth.core.reconcile import replan
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.outcome import CompleteOperation
from berth.core.workloads.routing import DEAD_ENDS, tell_callers, word_of_wait
from berth.core.workloads.status import why_not_running
from berth.kinds.actor import deadlines, overrides, snapshots, volumes
from berth.kinds.actor.record import ActorRecord, ActorState, TemplateRecord, WakeRequest
from berth.kinds.actor.revisions import missing_pool, pending_move, revision_to_run
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.errors import BerthError
from berth.model.link.messages import WAKE_REPEAT_S, WakeRefused

MAX_WAITING_ACTORS = 1000
"""For each pool and namespace, so that one backlog costs the others nothing."""


class Operation(Enum):
    SUSPEND = auto()
    RESUME = auto()


def wake(cluster: Cluster, node: Node, actor: ActorRecord) -> None:
    key, host = actor.key, actor.key.host
    if actor.failure and pending_move(cluster, actor):
        actor.start_over()  # Another revision may be its cure.
    if actor.failure:
        cluster.send(node, _refusal(actor, actor.failure))
        return
    if obstacle := deadlines.obstacle(cluster, actor):
        cluster.send(node, _refusal(actor, obstacle))
        return
    if is_running(cluster, actor):
        return
    pool = revision_to_run(cluster, actor).spec.pool.lower()
    asleep = actor.state(cluster.live(actor)) is ActorState.SUSPENDED
    if asleep and cluster.pending.waiting_for(pool, key.namespace) >= MAX_WAITING_ACTORS:
        message = f'{MAX_WAITING_ACTORS} actors of its namespace already wait for WorkerPool "{pool}".'
        cluster.send(node, WakeRefused(host, 503, Reason.NO_CAPACITY, message))
        return
    if deadlines.is_paused(cluster, actor):
        deadlines.on_resume(cluster, actor)
        cluster.record_event(key, "Resumed", "A request has ended its pause.")
    if actor.wake is None or actor.wake.until is not None:
        actor.wake = WakeRequest(until=cluster.now + 3 * WAKE_REPEAT_S)
        cluster.save(actor)
    cluster.routes.callers.setdefault(key, {})[node.name] = None
    if cause := delay(cluster, actor):
        tell_callers(cluster, key, word_of_wait(key, cause))


def is_running(cluster: Cluster, actor: ActorRecord) -> bool:
    return any(attempt.phase is Phase.RUNNING for attempt in cluster.live(actor))


def template_failure(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """Why an actor cannot run, for as long as its template stays as it is."""
    if (revision := revision_to_run(cluster, actor)).proven:
        return overrides.obstacle(actor, revision)
    key = actor.template_key
    if (template := cluster.get(TemplateRecord, key)) is None:
        return Ending(Reason.TEMPLATE_FAILED, f"{key} was deleted before it became ready.")
    failure = template.failure
    return failure and Ending(Reason.TEMPLATE_FAILED, f"{key} has failed ({failure.reason}): {failure.message}")


def delay(cluster: Cluster, actor: ActorRecord) -> Ending | None:
    """Why an actor is not running yet, or could not if it were wanted."""
    if actor.wake and not cluster.live(actor) and volumes.held_until(cluster, actor):
        return Ending(Reason.WAITING_FOR_VOLUME, "It waits while its volumes are copied for a fork or a snapshot.")
    if (revision := revision_to_run(cluster, actor)).proven:
        return why_not_running(cluster, actor) if actor.wake else missing_pool(cluster, revision)
    if failure := template_failure(cluster, actor):
        return failure
    template = cluster.get(TemplateRecord, actor.template_key)
    its_cause = template and why_not_running(cluster, template)
    if its_cause and its_cause.reason in DEAD_ENDS:
        return Ending(its_cause.reason, f"{actor.template_key} cannot make its trial run: {its_cause.message}")
    detail = f": {its_cause.message}" if its_cause else "."
    return Ending(Reason.WAITING_FOR_TEMPLATE, f"{actor.template_key} is not ready yet{detail}")


def refuse_at_dead_end(cluster: Cluster, actor: ActorRecord) -> None:
    """For one that has just been asked to wake."""
    namespace = actor.key.namespace
    if namespace in cluster.quotas or namespace in cluster.tenants.queues or revision_to_run(cluster, actor).spec.queue:
        replan(cluster)
        if (cause := delay(cluster, actor)) and cause.reason in DEAD_ENDS:
            refuse_callers(cluster, actor, cause)


def refuse_callers(cluster: Cluster, actor: ActorRecord, cause: Ending) -> None:
    """Tell all who wait for the actor that it will not run."""
    tell_callers(cluster, actor.key, _refusal(actor, cause))
    cluster.emit(CompleteOperation(actor.key, Operation.RESUME, _error(actor, cause)))
    actor.awake_until = None
    clear_wake(cluster, actor)


def keep_paused(cluster: Cluster, actor: ActorRecord) -> None:
    """Undo whatever would keep a paused actor awake, or wake it."""
    if not actor.pause:
        return
    if actor.wake or actor.awake_until:
        refuse_callers(cluster, actor, Ending(Reason.PAUSED, "It was paused before it could run."))
    if cluster.live(actor) and not actor.suspend_asked:
        actor.suspend_asked = True
        cluster.save(actor)


def _refusal(actor: ActorRecord, cause: Ending) -> WakeRefused:
    return WakeRefused(actor.key.host, 502, cause.reason, _error(actor, cause).message)


def clear_wake(cluster: Cluster, actor: ActorRecord) -> None:
    actor.wake = None
    cluster.routes.callers.pop(actor.key, None)
    cluster.save(actor)


def _error(actor: ActorRecord, cause: Ending) -> BerthError:
    crashed = " has crashed" if actor.failure else ""
    return BerthError(f"{actor.key}{crashed} ({cause.reason}): {cause.message}")


def complete_resume(cluster: Cluster, actor: ActorRecord) -> None:
    deadlines.on_running(cluster, actor)
    clear_wake(cluster, actor)
    cluster.emit(CompleteOperation(actor.key, Operation.RESUME))


def complete_suspend(cluster: Cluster, actor: ActorRecord, failure: Ending | None) -> None:
    if actor.roll_to and failure is None and not actor.deleting:
        snapshots.go_back(cluster, actor)
    actor.suspend_asked, actor.roll_to = False, None
    cluster.emit(CompleteOperation(actor.key, Operation.SUSPEND, _error(actor, failure) if failure else None))
