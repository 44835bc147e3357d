"""Rollouts: moving a template's actors to another of its revisions, with their volumes and without their memory.

Those that have the revision already are restarted too, if their own `env` or `resources` had changed when it began.

A rollout is one field of the template. Each actor looks at it when it next starts (`revisions.pending_move`), so
sleeping ones cost nothing, however many there are. Awake ones are stopped here: one alone, and once that has run
steadily, a few at a time. The first that fails on the new revision halts it.
"""

from collections.abc import Iterator
from itertools import islice

from berth.core.lifecycle import Fault, fault_of
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.timers import STEADY_AFTER_S
from berth.core.workloads import attempts
from berth.core.workloads.status import why_not_running
from berth.kinds.actor.record import ActorRecord, Source, TemplateRecord, TemplateRollout, WakeRequest
from berth.kinds.actor.revisions import pending_move, revisions
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.link.messages import Want
from berth.model.names import Key, Kind

MAX_AT_ONCE = 8
SHARE_AT_ONCE = 4
"""At most one in so many of the awake actors is away at a time."""
TRIAL_S = 5.0
"""How long the first restarted actor must run before the next is stopped, and the last before the rollout is done."""
IDLE_ONLY_S = 60.0
"""For so long after its beginning, a rollout stops only actors that are idle."""
LOOK_AGAIN_S = 0.5

_OF_A_SNAPSHOT = (Reason.SNAPSHOT_UNFIT, Reason.RESTORE_FAILED)


def advance(cluster: Cluster, template: TemplateRecord) -> None:
    if not (rollout := template.rollout) or rollout.failure:
        return
    if (moving := [name for name in rollout.moving if _is_away(cluster, template, name)]) != rollout.moving:
        rollout.moving = moving
        cluster.save(template)
    if rollout.steady_at and rollout.steady_at <= cluster.now:
        rollout.steady_at, rollout.tried = None, True
        cluster.save(template)
    awake = list(_awake(cluster, template))
    places = min(max((len(awake) + len(moving)) // SHARE_AT_ONCE, 1), MAX_AT_ONCE)
    free = (places if rollout.tried else rollout.steady_at is None) - len(moving)
    ready = (pair for pair in awake if _may_stop(cluster, rollout, *pair))
    for actor, attempt in list(islice(ready, max(free, 0))):
        rollout.moving.append(actor.key.name)
        cluster.save(template)
        _restart(cluster, actor, attempt)


def revisit_at(cluster: Cluster, template: TemplateRecord) -> float | None:
    """No event tells a template that one of its actors has fallen idle."""
    return cluster.now + LOOK_AGAIN_S if progress(cluster, template) else None


def progress(cluster: Cluster, template: TemplateRecord) -> Ending | None:
    """What the rollout is waiting for. None once only sleeping actors are left, or it has failed."""
    if not (rollout := template.rollout) or rollout.failure:
        return None
    target = revisions(cluster)[rollout.target]
    if not target.proven:
        return None  # Its trial run is still to come, which the template's status tells.
    left = {actor.key.name for actor, attempt in _awake(cluster, template) if _is_behind(cluster, actor, attempt)}
    if not (left := left.union(rollout.moving)):
        words = f"Its awake actors run revision {target.generation}, and are watched for a moment."
        return Ending(Reason.UPDATING, words) if rollout.steady_at else None
    words = f"Awake actors still to move to revision {target.generation}: {len(left)}."
    for actor in filter(None, (_actor(cluster, template, name) for name in rollout.moving)):
        if cause := why_not_running(cluster, actor):
            return Ending(Reason.UPDATING, f"{words} {actor.key} waits ({cause.reason}): {cause.message}")
    return Ending(Reason.UPDATING, words)


def note_running(cluster: Cluster, actor: ActorRecord) -> None:
    template = cluster.get(TemplateRecord, actor.template_key)
    if template and template.rollout and actor.key.name in template.rollout.moving:
        template.rollout.steady_at = cluster.now + TRIAL_S
        cluster.save(template)


def halt_for(cluster: Cluster, actor: ActorRecord, attempt: Attempt, ending: Ending) -> bool:
    """An attempt has failed. If it was the actor's first on a rollout's target, halt that, and return True."""
    template, launch = cluster.get(TemplateRecord, actor.template_key), attempt.launch.actor
    if not (template and (rollout := template.rollout) and launch and launch.revision == rollout.target):
        return False
    if attempt.started_at is None:
        is_first = rollout.target != actor.revision in rollout.sources and actor.source is Source.LATEST
    else:
        is_first = actor.moved_by == attempt.id and cluster.now - attempt.started_at <= STEADY_AFTER_S
    if not is_first or fault_of(ending.reason) is not Fault.WORKLOAD or ending.reason in _OF_A_SNAPSHOT:
        return False
    if is_news := rollout.failure is None:
        generation = revisions(cluster)[rollout.target].generation
        words = f"The rollout has stopped, as {actor.key} failed on revision {generation}."
        rollout.failure = Ending(ending.reason, f"{words} {ending.message}", ending.exit_code)
        rollout.moving, rollout.steady_at = [], None
        cluster.save(template)
        cluster.record_event(template.key, "Failed", rollout.failure.message)
        replan_waking(cluster, template)
    return is_news


def replan_waking(cluster: Cluster, template: TemplateRecord) -> None:
    """Those that wait for a place may now need another."""
    for actor in cluster.each(ActorRecord):
        if actor.wake and actor.template_key == template.key:
            cluster.mark_dirty(actor.key)


def _actor(cluster: Cluster, template: TemplateRecord, name: str) -> ActorRecord | None:
    return cluster.get(ActorRecord, Key.of(Kind.ACTOR, name, template.key.namespace))


def _awake(cluster: Cluster, template: TemplateRecord) -> Iterator[tuple[ActorRecord, Attempt]]:
    pools = {each.spec.pool.lower() for each in revisions(cluster).values() if each.template == template.key}
    for attempt in (each for pool in sorted(pools) for each in cluster.pools.taken.get(pool, {}).values()):
        if isinstance(actor := cluster.owner(attempt), ActorRecord) and actor.template_key == template.key:
            yield actor, attempt


def _is_behind(cluster: Cluster, actor: ActorRecord, attempt: Attempt) -> bool:
    rollout, launch = pending_move(cluster, actor), attempt.launch.actor
    return bool(rollout and launch and (launch.revision, launch.overrides) != (rollout.target, actor.own))


def _may_stop(cluster: Cluster, rollout: TemplateRollout, actor: ActorRecord, attempt: Attempt) -> bool:
    if attempt.phase is not Phase.RUNNING or actor.suspend_asked or not _is_behind(cluster, actor, attempt):
        return False
    return attempt.id in cluster.pools.idle.get(attempt.pool or "", ()) or cluster.now >= rollout.began_at + IDLE_ONLY_S


def _is_away(cluster: Cluster, template: TemplateRecord, name: str) -> bool:
    actor = _actor(cluster, template, name)
    return bool(actor and (actor.wake or any(each.phase is not Phase.RUNNING for each in cluster.live(actor))))


def _restart(cluster: Cluster, actor: ActorRecord, attempt: Attempt) -> None:
    actor.wake = WakeRequest()
    cluster.save(actor)
    if attempt.launch.task.durable and not attempt.launch.volumes:
        attempts.checkpoint(cluster, attempt, Want.SUSPEND)  # Release 0.1.0 started it, so only that saves its folder.
    else:
        attempts.stop(cluster, attempt, Ending(Reason.RESTARTED, "Stopped: a rollout restarts it."))
