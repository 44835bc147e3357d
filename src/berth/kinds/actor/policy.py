"""An actor's plan and its status, in each of its states."""

import math
from datetime import datetime

from msgspec.structs import replace

from berth.core.policy.base import Notes, Proposal, WorkloadPolicy
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.snapshots.releases import is_outdated
from berth.core.state.cluster import Cluster
from berth.core.state.usage import worker_name
from berth.core.workloads import outbound
from berth.core.workloads.status import NOT_ANSWERING, fill_in, snapshot_view, state_of
from berth.kinds.actor import alarms, built_in, deadlines, overrides, saves, snapshots, undos, volumes, wakes, work
from berth.kinds.actor.alarms import AlarmView
from berth.kinds.actor.handlers import ActorHandlers
from berth.kinds.actor.pool import PoolPolicy, WorkerPolicy
from berth.kinds.actor.record import ActorRecord, ActorState, TemplateRevision
from berth.kinds.actor.revisions import attempt_template, own_snapshot, pending_move, revision_to_run, revisions
from berth.kinds.actor.spec import DURABLE_VOLUME, Actor
from berth.kinds.actor.template import TemplatePolicy
from berth.model.api.status import Action, Object, Reason, SnapshotView, State, Status
from berth.model.attempts import ActorLaunch, Profile
from berth.model.destinations import Destinations
from berth.model.guards import Guard
from berth.model.names import Key, Kind
from berth.model.quantities import seconds_or_never, show_seconds
from berth.model.releases import release_of
from berth.model.spec.tasks import Outbound

_WITHOUT_ATTEMPT = {
    ActorState.SUSPENDED: State.SUSPENDED,
    ActorState.WAKING: State.PENDING,
    ActorState.CRASHED: State.CRASHED,
}


class ActorStatus(Status, kw_only=True):
    worker: str | None = None
    revision: int = 0
    """The generation of its template that it runs, or last ran."""
    next_revision: int | None = None
    """The one that it takes at its next start, if that is another."""
    template_generation: int = 0
    snapshot: SnapshotView | None = None
    previous_snapshot: SnapshotView | None = None
    saved_at: datetime | None = None
    """The server has its state as it was then. A crash goes back to that, but its volumes never do."""
    unsaved_since: datetime | None = None
    """A crash would lose what it has done since. Absent while there is no such work."""
    save_problem: str | None = None
    """Why its last automatic save failed, or was put off."""
    rollbacks: int = 0
    snapshots: dict[str, SnapshotView] = {}
    """Those that have names."""
    forked_from: str | None = None
    awake_until: datetime | None = None
    work: str | None = None
    """What keeps it awake, under `idle.awakeWhileAtWork`."""
    deadline: datetime | None = None
    """When it is deleted or paused, as its spec says. Absent while it is paused."""
    paused_at: datetime | None = None
    expires_at: datetime | None = None
    """When it is deleted, if nothing changes."""
    alarms: list[AlarmView] = []
    outbound_pending: str | None = None
    """Why a change of its outbound rule is not yet in force."""


class ActorPolicy(WorkloadPolicy[ActorRecord]):
    record, status_type, handlers = ActorRecord, ActorStatus, ActorHandlers()
    actions = (Action.SUSPEND, Action.RESUME, Action.DELETE)
    stateful = settles_with_others = True

    def validate(self, proposal: Proposal, actor: Actor, /) -> None:
        key, path, old = actor.key, ("spec", "template"), proposal.old(actor.key)
        if isinstance(old, Actor) and old.spec.template.lower() != actor.spec.template.lower():
            cause = f'it was made from "{old.spec.template}" and its memory belongs to that program.'
            proposal.refuse(key, path, f"{cause} Delete it first, or choose another name.")
        template = Key.of(Kind.ACTOR_TEMPLATE, actor.spec.template, key.namespace)
        built_in.imply(proposal, template, for_new_actor=old is None)
        task = proposal.require(key, path, template).tasks["spec", "task"]
        if (
            actor.spec.deadline
            and actor.spec.deadline.end_commands
            and (task.others or task.startup or not task.passive)
        ):
            proposal.refuse(key, ("spec", "deadline", "endCommands"), f"{deadlines.HAS_A_PROGRAM}.")
        overrides.validate(proposal, actor)

    def plan(self, cluster: Cluster, actor: ActorRecord, /) -> Plan:
        keep, state = frozenset(map(SlotKey.of, cluster.attempts_of(actor))), actor.state(cluster.live(actor))
        due_at = min(filter(None, (alarms.next_at(cluster, actor), actor.pauses_at)), default=None)
        if state is not ActorState.WAKING:
            return Plan(keep=keep, suspend=state is ActorState.SUSPENDING, revisit_at=due_at)
        until = min(filter(None, (due_at, actor.wake.until if actor.wake else None)), default=None)
        if not (revision := revision_to_run(cluster, actor)).proven:
            return Plan(keep=keep, revisit_at=until, revisit_after=(actor.template_key,))
        if held_until := volumes.held_until(cluster, actor):
            return Plan(keep=keep, revisit_at=min(until or held_until, held_until))
        if volumes.written_names(actor, revision):  # No event says that another writer has fallen idle.
            until = min(until or math.inf, cluster.now + volumes.LOOK_AGAIN_S)
        template = _template(cluster, actor, self.guard(cluster, actor))
        return Plan(run={SlotKey(0, actor.version): template}, keep=keep, revisit_at=until)

    def guard(self, cluster: Cluster, actor: ActorRecord, /) -> Guard:
        if live := cluster.live(actor):
            return live[0].launch.guard
        access = actor.manifest.spec.access or revision_to_run(cluster, actor).spec.access
        return Guard(access, cluster.token_digest(actor.uid))

    def outbound(self, cluster: Cluster, actor: ActorRecord, attempt: Attempt, /) -> Outbound:
        assert attempt.launch.actor
        revision = revisions(cluster).get(attempt.launch.actor.revision)  # That of a lost attempt may have gone.
        return actor.manifest.spec.outbound or (revision.program.task.outbound if revision else attempt.outbound)

    def status(self, cluster: Cluster, actor: ActorRecord, /) -> ActorStatus:
        live = cluster.live(actor)
        at_risk = live and not snapshots.loses_nothing(live[0])
        unsaved_since = saves.unsaved_since(actor, live[0]) if at_risk else None
        own, following = revisions(cluster)[actor.revision], revision_to_run(cluster, actor)
        pause = deadlines.pause_of(cluster, actor)
        status = ActorStatus(
            state=_WITHOUT_ATTEMPT.get(actor.state(live)) or state_of(cluster, live[0]),
            worker=worker_name(pool, live[0].worker) if live and (pool := live[0].held_pool) else None,
            revision=own.generation,
            next_revision=None if following is own else following.generation,
            template_generation=own.generation,
            snapshot=snapshot_view(cluster, actor.latest),
            previous_snapshot=snapshot_view(cluster, _previous(actor)),
            saved_at=cluster.moment(saved_at) if (saved_at := _saved_at(cluster, actor, own)) else None,
            unsaved_since=None if unsaved_since is None else cluster.moment(unsaved_since),
            save_problem=None if unsaved_since is None else _save_problem(live[0]),
            rollbacks=actor.rollbacks,
            snapshots={name: view for name, saved in actor.named.items() if (view := snapshot_view(cluster, saved))},
            forked_from=actor.forked_from,
            awake_until=cluster.moment(until) if (until := actor.awake_until or 0) > cluster.now else None,
            work=(live[0].work or None) if live and not live[0].ending else None,
            deadline=cluster.moment(actor.deadline_at) if actor.deadline_at and not pause else None,
            paused_at=cluster.moment(pause.at) if pause else None,
            expires_at=cluster.moment(expires_at) if (expires_at := actor.expires_at) else None,
            alarms=alarms.views(cluster, actor),
            outbound_pending=outbound.delay(cluster, live[0]) if live else None,
        )
        cause = actor.failure or deadlines.cause(cluster, actor) or wakes.delay(cluster, actor) or actor.note
        if status.state is State.UNRESPONSIVE and not (cause and cause.reason is Reason.SUSPEND_FAILED):
            cause = NOT_ANSWERING
        fill_in(status, cluster, actor, cause)
        if live and live[0].evicted and not (actor.wake or actor.deleting):
            # Another may be answering from its worker already. What is left is its node's to tidy up.
            status.state, status.instances = State.SUSPENDED, []
        return status

    def explain(self, cluster: Cluster, actor: ActorRecord, status: Status, target: str, /) -> Notes:
        lines = []
        if status.state is State.SUSPENDED and status.reason is None:
            lines.append("It holds no worker. A request wakes it.")
        lines += work.explain(cluster, actor)
        for attempt in cluster.live(actor):
            lines += _explain_saves(cluster, actor, attempt)
        if actor.latest and is_outdated(cluster, actor.latest.snapshot):
            release = f"gVisor {release_of(actor.latest.snapshot.needs.runtime_version)}"
            lines.append(f"It stays on {release}, which its nodes have moved on from, until it is resumed --fresh.")
        if rollout := pending_move(cluster, actor):
            lines.append(f"A rollout moves it to revision {revisions(cluster)[rollout.target].generation}, afresh.")
        elif _has_old_overrides(cluster, actor):
            lines.append(_explain_overrides(cluster, actor, target))
        lines += deadlines.explain(cluster, actor) + alarms.explain(cluster, actor)
        return Notes(after=lines, advice=_advice(status, actor, target))

    def is_settled(self, shown: Object, /) -> bool:
        template_unready = shown.status.reason in (Reason.WAITING_FOR_TEMPLATE, Reason.TEMPLATE_FAILED)
        rule_pending = isinstance(shown.status, ActorStatus) and shown.status.outbound_pending
        return shown.status.state is not State.CRASHED and not (template_unready or rule_pending)

    def pool_users(self, cluster: Cluster, pool: str, /) -> int:
        return sum(each.actors for each in revisions(cluster).values() if each.spec.pool.lower() == pool)

    def population(self, cluster: Cluster, namespace: str | None, /) -> int:
        return sum(each.actors for each in revisions(cluster).values() if namespace in (None, each.template.namespace))


def _template(cluster: Cluster, actor: ActorRecord, guard: Guard) -> AttemptTemplate:
    revision, origin = revision_to_run(cluster, actor), snapshots.origin_of(cluster, actor)
    own = own_snapshot(cluster, actor)
    overridden = overrides.to_run(actor, revision, own)
    usual, rule = revision.program.task, actor.manifest.spec.outbound
    is_typical = not (own or overridden or actor.working_volumes) and _may_start_as_others(revision, rule)
    own_limits = actor.overrides[overridden].limits if overridden else None
    launch = ActorLaunch(
        name=actor.manifest.metadata.name,
        revision=revision.id,
        overrides=overridden,
        image=origin.snapshot.needs.image if origin and not revision.spec.task.durable else revision.image,
        restore=origin.snapshot if origin else None,
        golden=origin is not None and origin is revision.golden,
        salvage=bool(own and own.outgrown),
        warm=revision.spec.warm_instances if is_typical else 0,
        warm_outbound=usual.outbound if rule and not usual.runs_only_commands else None,
        freeze_after_s=seconds_or_never(revision.spec.idle.freeze_after),
        suspend_after_s=seconds_or_never(revision.spec.idle.suspend_after),
        awake_while_at_work=revision.spec.idle.awake_while_at_work,
        save_every_s=seconds_or_never(revision.spec.save_every),
        awaited=actor.key in cluster.routes.callers,
        guard=guard,
        built_in_limit=built_in.has_own_limit(revision) and not (own_limits and own_limits.memory),
    )
    program = overrides.applied_to(revision.program, actor.overrides[overridden]) if overridden else revision.program
    if rule:
        program = replace(program, task=replace(program.task, outbound=rule))
    return replace(
        attempt_template(cluster, revision, Profile(routed=True, actor=launch)),
        program=program,
        recovery=actor.manifest.spec.recovery or revision.spec.recovery,
        pool=revision.spec.pool.lower(),
        only_node=origin.nodes[0] if origin and not origin.stored else None,
        near=tuple(replication.holders(cluster, origin)) if origin and origin is not revision.golden else (),
        queueing=revision.spec,
        awake_until=actor.awake_until or 0,
    )


def _may_start_as_others(revision: TemplateRevision, rule: Outbound | None) -> bool:
    """A warm instance's program starts under its template's rule, and so might miss something that this one allows."""
    if rule is None or revision.spec.has_golden_snapshot:
        return True
    return Destinations(revision.program.task.outbound).covers(Destinations(rule))


def _previous(actor: ActorRecord) -> SnapshotRef | None:
    """Where `--previous` leads."""
    return actor.set_aside.saved if actor.set_aside and undos.can_undo(actor) else actor.previous


def _saved_at(cluster: Cluster, actor: ActorRecord, revision: TemplateRevision) -> float | None:
    if revision.spec.task.durable and (folder := actor.working_volumes.get(DURABLE_VOLUME)) and folder.copied_at:
        return None if folder.copy_id in cluster.files.missing else folder.copied_at
    if revision.spec.task.durable and folder and folder.required:
        return None  # Its snapshots hold nothing.
    return saved.taken_at if (saved := actor.last_stored) and replication.is_durable(cluster, saved) else None


def _has_old_overrides(cluster: Cluster, actor: ActorRecord) -> bool:
    if running := next((attempt.launch.actor for attempt in cluster.live(actor)), None):
        return running.overrides != actor.own
    return overrides.to_run(actor, revision_to_run(cluster, actor), actor.chosen) != actor.own


def _explain_overrides(cluster: Cluster, actor: ActorRecord, target: str) -> str:
    changed = "Its `env`, `resources`, `limits` or `volumes` have changed. They take effect"
    if not revision_to_run(cluster, actor).saves_memory:
        return f"{changed} at its next wake."
    return (
        f"{changed} when its program is started anew: suspend it, and run `berth actor resume {target} --fresh` "
        f"or `berth rollout restart template {actor.template_key.name}`. Either keeps only its volumes."
    )


def _save_problem(attempt: Attempt) -> str | None:
    if attempt.unresponsive:
        return "Its next save is put off until it answers, since a hung program is no state to go back to."
    if (problem := attempt.save_problem) and not problem.paced:
        return f"{'Its last save failed' if problem.failed else 'Its next save is put off'}: {problem.message}"
    return None


def _explain_saves(cluster: Cluster, actor: ActorRecord, attempt: Attempt) -> list[str]:
    if attempt.started_at is None or attempt.ending:
        return []
    if snapshots.loses_nothing(attempt):
        return ["A crash would lose nothing that it has synced to its durable folder."]
    stored, since = actor.last_stored, saves.unsaved_since(actor, attempt)
    saved = f"It was saved {show_seconds(cluster.now - stored.taken_at)} ago" if stored else "It has not been saved yet"
    if since is None:
        return [f"{saved}, and has not run since."]
    lines = [f"{saved}. A crash would lose the last {show_seconds(cluster.now - since)} of its work."]
    if any(not each.read_only for each in attempt.launch.volumes):
        cost = "its commands would end" if attempt.launch.task.runs_only_commands else "it would start afresh on them"
        if_changed = f" If they have changed since its save, {cost}." * attempt.launch.saves_memory
        lines.append(f"Its volumes would keep what was written.{if_changed}")
    if actor.pending_save:
        lines.append("A newer save counts once it has been copied to the server.")
    if attempt.save_problem and attempt.save_problem.paced:
        lines.append(f"It is saved less often than `saveEvery`: {attempt.save_problem.message}")
    return [*lines, *filter(None, [_save_problem(attempt)])]


def _advice(status: Status, actor: ActorRecord, target: str) -> str | None:
    awake = status.state is State.UNRESPONSIVE
    can_go_back = _previous(actor) or (awake and actor.latest)
    ways = f"{'--previous to go back one snapshot, or ' if can_go_back else ''}--fresh to start anew"
    ways += " on its volumes" if actor.working_volumes else ""
    resume = f"`berth actor resume {target}`"
    if awake:
        return f"Wait if it is at work. If not, run `berth actor suspend {target}`, and then {resume} with {ways}."
    if status.state is State.CRASHED:
        return f"Run {resume} to try again. Add {ways}."
    if status.reason is Reason.PAUSED:
        return f"Run {resume} to go on with it."
    if status.state is State.SUSPENDED and status.reason is Reason.NOT_ANSWERING:
        return f"A request wakes it where it left off. If it is hung, run {resume} with {ways}."
    return None


POLICIES = {
    Kind.ACTOR: ActorPolicy(),
    Kind.ACTOR_TEMPLATE: TemplatePolicy(),
    Kind.WORKER_POOL: PoolPolicy(),
    Kind.WORKER: WorkerPolicy(),
}
