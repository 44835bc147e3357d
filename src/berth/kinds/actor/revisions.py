"""Template revisions: which one an actor runs, and how long each is kept.

A snapshot makes sense only under the revision that it was taken with, so an actor holds the revision of each of
its snapshots and attempts. A revision goes when neither its template nor any actor needs it.
"""

from berth.core.policy.plan import AttemptTemplate
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.kinds.actor.record import ActorRecord, Source, TemplateRecord, TemplateRevision, TemplateRollout
from berth.kinds.actor.spec import DURABLE_VOLUME
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Profile, Snapshot
from berth.model.spec.cluster_objects import WorkerPool, WorkerPoolSpec


def revisions(cluster: Cluster) -> dict[str, TemplateRevision]:
    return cluster.table(TemplateRevision)


def pending_move(cluster: Cluster, actor: ActorRecord) -> TemplateRollout | None:
    """The rollout that its next start is to follow. So a rollout touches no actor that sleeps."""
    template = cluster.get(TemplateRecord, actor.template_key)
    if not (template and (rollout := template.rollout)) or rollout.failure or actor.exempt_from == rollout.id:
        return None
    if actor.revision not in rollout.sources or actor.source is not Source.LATEST:
        return None
    if actor.revision == rollout.target and not (actor.outdated and actor.outdated[1] <= rollout.began_at):
        return None
    may_move = rollout.sources[actor.revision] or not (actor.snapshots or actor.volumes or cluster.attempts_of(actor))
    own, target = revisions(cluster)[actor.revision], revisions(cluster)[rollout.target]
    if folder_is_in_snapshot(actor, own) and not target.spec.task.durable:
        return None
    return rollout if may_move and target.proven else None


def folder_is_in_snapshot(actor: ActorRecord, own: TemplateRevision) -> bool:
    """Release 0.1.0 kept a durable folder there. It reaches its volume at a wake under a revision that has one."""
    volume = actor.working_volumes.get(DURABLE_VOLUME)
    return bool(own.spec.task.durable and actor.latest and not (volume and (volume.required or volume.copy)))


def exempt(cluster: Cluster, actor: ActorRecord) -> None:
    """A user has chosen its snapshot, and the rollout that stands is not to throw that away."""
    if (template := cluster.get(TemplateRecord, actor.template_key)) and template.rollout:
        actor.exempt_from = template.rollout.id


def own_snapshot(cluster: Cluster, actor: ActorRecord) -> SnapshotRef | None:
    """The one that its next attempt restores. A durable folder's suits any revision that has such a folder."""
    own = revisions(cluster)[actor.revision]
    if own.spec.task.durable and revision_to_run(cluster, actor).spec.task.durable:
        return actor.chosen or (actor.latest if folder_is_in_snapshot(actor, own) else None)
    return None if pending_move(cluster, actor) else actor.chosen


def revision_to_run(cluster: Cluster, actor: ActorRecord) -> TemplateRevision:
    """Its snapshot's, or its own. But it takes the newest if it has no memory to lose by that."""
    if rollout := pending_move(cluster, actor):
        return revisions(cluster)[rollout.target]
    own = revisions(cluster)[actor.chosen.revision if actor.chosen else actor.revision]
    template = cluster.get(TemplateRecord, actor.template_key)
    newest = revisions(cluster)[template.revision] if template else own
    halted = template and template.rollout and template.rollout.failure and template.rollout.target == newest.id
    if own.spec.task.durable and newest.spec.task.durable and newest.proven and not halted:
        return newest
    return newest if not actor.chosen and (actor.source is Source.FRESH or not own.proven) else own


def hold(cluster: Cluster, actor: ActorRecord, *starting: str, gone: bool = False) -> None:
    """Bring the revisions' counts up to date with what an actor refers to now, or is about to start."""
    launched = (attempt.launch.actor.revision for attempt in cluster.live(actor) if attempt.launch.actor)
    in_use = (actor.revision, *(each.revision for each in actor.snapshots), *launched, *starting)
    if actor.overrides:
        running = (attempt.launch.actor for attempt in cluster.attempts_of(actor))
        needed = {actor.own, *(each.overrides for each in (*actor.snapshots, *running) if each)}
        actor.overrides = {name: each for name, each in actor.overrides.items() if name in needed}
    _count_outdated(cluster, actor, gone=gone)
    before, held = actor.held, [] if gone else list(dict.fromkeys(in_use))
    if before == held:
        return
    actor.held = held
    for revision in map(revisions(cluster).__getitem__, dict.fromkeys((*held, *before))):
        revision.holders += (revision.id in held) - (revision.id in before)
        revision.actors += (revision.id in held[:1]) - (revision.id in before[:1])
        cluster.save(revision)
        cluster.mark_changed(revision.template)
        collect(cluster, revision)


def _count_outdated(cluster: Cluster, actor: ActorRecord, *, gone: bool) -> None:
    before, since = actor.outdated or ("", cluster.now)
    if before != (after := actor.revision if not gone and _has_old_overrides(cluster, actor) else ""):
        actor.outdated = (after, since) if after else None
        for revision in filter(None, map(revisions(cluster).get, (before, after))):
            revision.outdated += 1 if revision.id == after else -1
            cluster.save(revision)


def _has_old_overrides(cluster: Cluster, actor: ActorRecord) -> bool:
    """And only a fresh start will change that. A plain process takes new ones at any wake, with its files."""
    for attempt in cluster.live(actor):
        if attempt.started_at is not None and (launch := attempt.launch).actor:
            return launch.task.runtime_can.saves_memory and launch.actor.overrides != actor.own
    saved = actor.latest
    return bool(saved and saved.overrides != actor.own and revisions(cluster)[saved.revision].saves_memory)


def attempt_template(cluster: Cluster, revision: TemplateRevision, profile: Profile) -> AttemptTemplate:
    where = pool.spec if (pool := cluster.setting(WorkerPool, revision.spec.pool)) else WorkerPoolSpec()
    return AttemptTemplate(
        program=revision.program,
        recovery=revision.spec.recovery,
        profile=profile,
        variables=None,  # Its program outlives the attempt, and may have started before it.
        selector=where.node_selector,
        tolerations=where.tolerations,
    )


def missing_pool(cluster: Cluster, revision: TemplateRevision) -> Ending | None:
    if cluster.setting(WorkerPool, revision.spec.pool):
        return None
    return Ending(Reason.NO_CAPACITY, f'WorkerPool "{revision.spec.pool}" does not exist, so no actor of it can wake.')


def retain(cluster: Cluster, revision: TemplateRevision, snapshot: Snapshot) -> None:
    """Have nodes keep what this snapshot needs for as long as the revision lives."""
    if needed := {snapshot.needs.image, snapshot.needs.runtime_version} - {""} - revision.assets:
        revision.assets |= needed
        cluster.files.retain(revision)
        cluster.save(revision)


def drop_golden(cluster: Cluster, revision: TemplateRevision) -> None:
    """Do without the golden snapshot. Its template takes another, if this is still its revision."""
    if revision.golden:
        replication.discard(cluster, revision.golden)
        revision.golden = None
        cluster.save(revision)
        cluster.mark_dirty(revision.template)


def collect(cluster: Cluster, revision: TemplateRevision) -> None:
    template = cluster.get(TemplateRecord, revision.template)
    if revision.holders or (template and revision.id in template.kept_revisions):
        return
    drop_golden(cluster, revision)
    del revisions(cluster)[revision.id]
    cluster.erase(revision)
    cluster.files.retain(revision, gone=True)
