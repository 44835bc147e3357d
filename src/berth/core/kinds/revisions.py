"""Template revisions: which one an actor runs, and how long each is kept.

A snapshot makes sense only under the revision that it was taken with, so an actor holds the revision of each of
its snapshots and attempts. A revision goes when it is no template's current one and no actor holds it.
"""

from berth.core.kinds.base import Blueprint
from berth.core.records import ActorRecord, Revision, Source, TemplateRecord
from berth.core.snapshots import replication
from berth.core.state import Cluster
from berth.model.attempts import ActorLaunch, Snapshot
from berth.model.names import Key, Kind
from berth.model.spec.specs import WorkerPoolSpec


def template_key(actor: ActorRecord) -> Key:
    return Key.of(Kind.ACTOR_TEMPLATE, actor.manifest.spec.template, actor.key.namespace)


def find_template(cluster: Cluster, key: Key) -> TemplateRecord | None:
    found = cluster.objects.get(key)
    return found if isinstance(found, TemplateRecord) else None


def revision_to_run(cluster: Cluster, actor: ActorRecord) -> Revision:
    """Its snapshot's, or its own. But it takes the newest if it has no memory to lose by that."""
    own = cluster.revisions[actor.chosen.revision if actor.chosen else actor.revision]
    template = find_template(cluster, template_key(actor))
    newest = cluster.revisions[template.revision] if template else own
    if own.spec.task.durable and newest.spec.task.durable and newest.proven:
        return newest
    return newest if not actor.chosen and (actor.source is Source.FRESH or not own.proven) else own


def hold(cluster: Cluster, actor: ActorRecord, *, gone: bool = False) -> None:
    """Bring the revisions' counts up to date with what an actor refers to now."""
    launched = (attempt.launch.actor.revision for attempt in cluster.live(actor) if attempt.launch.actor)
    held = (
        [] if gone else list(dict.fromkeys((actor.revision, *(each.revision for each in actor.snapshots), *launched)))
    )
    before, actor.held = actor.held, held
    if before == held:
        return
    for revision in map(cluster.revisions.__getitem__, dict.fromkeys((*held, *before))):
        revision.holders += (revision.id in held) - (revision.id in before)
        revision.actors += (revision.id in held[:1]) - (revision.id in before[:1])
        cluster.save(revision)
        cluster.show(revision.template)
        collect(cluster, revision)


def blueprint_of(cluster: Cluster, revision: Revision, launch: ActorLaunch) -> Blueprint:
    pool = cluster.pool(revision.spec.pool)
    where = pool.manifest.spec if pool else WorkerPoolSpec()
    return Blueprint(
        program=revision.resolved,
        recovery=revision.spec.recovery,
        selector=where.node_selector,
        tolerations=where.tolerations,
        actor=launch,
    )


def retain(cluster: Cluster, revision: Revision, snapshot: Snapshot) -> None:
    """Have nodes keep what this snapshot needs for as long as the revision lives."""
    if needed := {snapshot.needs.image, snapshot.needs.runtime_version} - {""} - revision.assets:
        revision.assets |= needed
        cluster.retention_changed = True
        cluster.save(revision)


def drop_golden(cluster: Cluster, revision: Revision) -> None:
    """Do without the golden snapshot. Its template takes another, if this is still its revision."""
    if revision.golden:
        replication.discard(cluster, revision.golden)
        revision.golden = None
        cluster.save(revision)
        cluster.stir(revision.template)


def drop_unused_goldens(cluster: Cluster) -> None:
    """Release 0.1.0 stored one for every revision."""
    for revision in cluster.revisions.values():
        if not revision.spec.has_golden_snapshot:
            drop_golden(cluster, revision)


def collect(cluster: Cluster, revision: Revision) -> None:
    template = find_template(cluster, revision.template)
    if revision.holders or (template and template.revision == revision.id):
        return
    drop_golden(cluster, revision)
    del cluster.revisions[revision.id]
    cluster.erase(revision)
    cluster.retention_changed = True
