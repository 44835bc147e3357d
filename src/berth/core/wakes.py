"""Requests to wake or suspend an actor. Each only records an intent, which the actor's plan then follows."""

from berth.core.admission.apply import require
from berth.core.events import Conclude, Operation
from berth.core.kinds.actor import explain_to_callers, guard_of, refusal, unwant
from berth.core.kinds.catalog import policy_of
from berth.core.kinds.revisions import revision_to_run
from berth.core.nodes import routing
from berth.core.records import ActorRecord, Source, Wish, Workload
from berth.core.state import Cluster, Node
from berth.model.api.status import Reason, State
from berth.model.attempts import Phase
from berth.model.errors import Conflict, NotFound
from berth.model.link.messages import WAKE_REPEAT_S, Guarded, WakeDelayed, WakeRefused
from berth.model.names import ROUTED, Key

MAX_WAITING_ACTORS = 1000
"""For each pool, so that a full line for one pool costs the others nothing."""


def keys_of(host: str) -> list[Key]:
    """What a host may name, the actor first. At most one of them exists."""
    name, _, namespace = host.partition(".")
    return [Key.of(kind, name, namespace) for kind in ROUTED]


def wake(cluster: Cluster, node: Node, host: str, *, vouched: bool) -> None:
    """A request for `host` waits on this node."""
    found = next(filter(None, map(cluster.workload, keys_of(host))), None)
    if found is None or found.deleting:
        name, _, namespace = host.partition(".")
        message = (
            f'There is no actor, service or stream "{name}" in the namespace "{namespace}". Ask for NAME.NAMESPACE.'
        )
        cluster.send(node, WakeRefused(host, 404, NotFound.code, message))
        return
    guard = guard_of(cluster, found) if isinstance(found, ActorRecord) and not vouched else None
    if guard and guard.applies(exposed=node.record.info.router_exposed):
        cluster.send(node, Guarded(host, guard))
        return
    routing.follow(cluster, node, host)
    if isinstance(found, ActorRecord):
        _wake_actor(cluster, node, found)
    else:
        _explain_service(cluster, node, found)
    routing.publish(cluster, host, found)


def _explain_service(cluster: Cluster, node: Node, service: Workload) -> None:
    """Or a stream, which is served in the same way."""
    if any(attempt.takes_requests for attempt in cluster.live(service)):
        return
    policy, host = policy_of(service), service.key.host
    status, wanted = policy.status(cluster, service), policy.slot_count(service)
    reason = status.reason or Reason.NOT_READY
    message = f"{service.key} is {status.state}, with no ready replica. {status.message or ''}".strip()
    if status.state in (State.FAILED, State.SUCCEEDED, State.SUSPENDED) or not wanted:
        is_over = wanted and status.state is not State.SUSPENDED
        cluster.send(node, WakeRefused(host, 502 if is_over else 503, reason, message))
    else:
        cluster.send(node, WakeDelayed(host, reason, message))


def _wake_actor(cluster: Cluster, node: Node, actor: ActorRecord) -> None:
    key, host = actor.key, actor.key.host
    if actor.failure:
        cluster.send(node, refusal(actor, actor.failure))
        return
    if _is_running(cluster, actor):
        return
    pool = revision_to_run(cluster, actor).spec.pool.lower()
    if not (actor.wish or cluster.live(actor)) and cluster.lines.waiting_for(pool) >= MAX_WAITING_ACTORS:
        message = f'{MAX_WAITING_ACTORS} actors already wait for WorkerPool "{pool}".'
        cluster.send(node, WakeRefused(host, 503, Reason.NO_CAPACITY, message))
        return
    if actor.wish is None or actor.wish.until is not None:
        actor.wish = Wish(until=cluster.now + 3 * WAKE_REPEAT_S)
        cluster.save(actor)
    cluster.callers.setdefault(key, {})[node.name] = None
    explain_to_callers(cluster, actor)


def resume(cluster: Cluster, key: Key, source: Source) -> None:
    actor = require_actor(cluster, key)
    if source is not Source.LATEST and cluster.live(actor):
        raise Conflict(f"{key} is awake, and this would throw its memory away. Suspend it first.")
    if source is Source.PREVIOUS and actor.previous is None:
        raise Conflict(f"{key} has no previous snapshot. Resume it with --fresh to start it anew.")
    if _is_running(cluster, actor):
        cluster.emit(Conclude(key, Operation.RESUME))
        return
    actor.start_over()
    actor.wish = Wish(actor.source if cluster.live(actor) else source)
    cluster.save(actor)


def suspend(cluster: Cluster, key: Key, *, briefly: bool = False) -> None:
    actor = require_actor(cluster, key)
    if actor.failure:
        raise Conflict(f"{key} has crashed ({actor.failure.reason}), so there is nothing to suspend.")
    if not briefly:
        keep_awake(cluster, key, 0)
    if actor.wish and not briefly:
        unwant(cluster, actor)
        cluster.emit(Conclude(key, Operation.RESUME, Conflict(f"{key} was suspended before it could run.")))
    if cluster.live(actor):
        actor.suspend_asked, actor.wish = True, (actor.wish or Wish()) if briefly else None
        cluster.save(actor)
    elif lost := [attempt for attempt in cluster.attempts_of(actor) if attempt.recoverable]:
        error = Conflict(f'{key} was running on node "{lost[0].node}", which is lost: nothing can be saved.')
        cluster.emit(Conclude(key, Operation.SUSPEND, error))
    else:
        cluster.emit(Conclude(key, Operation.SUSPEND))


def keep_awake(cluster: Cluster, key: Key, seconds: float) -> None:
    """Until then it is not idle, and is woken again if it is drained, preempted or dies."""
    actor = require_actor(cluster, key)
    if seconds and actor.failure:
        raise Conflict(f"{key} has crashed ({actor.failure.reason}). Resume it first.")
    if seconds or actor.awake_until:
        actor.awake_until = cluster.now + seconds if seconds else None
        cluster.save(actor)
        for attempt in cluster.attempts_of(actor):
            attempt.awake_until = actor.awake_until or 0
            cluster.save(attempt)
            cluster.order(attempt)


def _is_running(cluster: Cluster, actor: ActorRecord) -> bool:
    return any(attempt.phase is Phase.RUNNING for attempt in cluster.live(actor))


def require_actor(cluster: Cluster, key: Key) -> ActorRecord:
    actor = require(cluster, key)
    assert isinstance(actor, ActorRecord)
    if actor.deleting:
        raise Conflict(f"{key} is being deleted.")
    return actor
