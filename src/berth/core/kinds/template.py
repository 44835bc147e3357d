"""Actor templates: a workload whose one slot is a trial run, which shows that the task starts and can be saved.

The trial's snapshot is kept, as the golden snapshot, only if new actors are to be clones of it.

Each generation is a `Revision`, and an actor stays with the one that it was made from. That is how changing or
deleting a template leaves existing actors alone.
"""

from berth.core.admission.references import resolve
from berth.core.kinds.base import Place, Plan, Policy
from berth.core.kinds.progress import complete, hindrance, missing_pool, snapshot_view
from berth.core.kinds.revisions import blueprint_of, collect, retain
from berth.core.records import Attempt, Revision, Saved, TemplateRecord
from berth.core.snapshots import replication
from berth.core.state import Cluster
from berth.model.api.status import Reason, State, TemplateStatus
from berth.model.attempts import ActorLaunch, Ending, Snapshot
from berth.model.link.messages import SNAPSHOT, Leftover
from berth.model.spec.tasks import TaskSpec

TRIAL_NAME = "golden"
COPYING = "Its golden snapshot is being copied to the server. Until that is done, new actors start cold."


class TemplatePolicy(Policy[TemplateRecord]):
    def plan(self, cluster: Cluster, template: TemplateRecord, /) -> Plan:
        revision = cluster.revisions[template.revision]
        if _is_ready(revision):
            return Plan(revisit_at=replication.awaited_until(cluster, revision.snapshots))
        # It takes no worker, so a template never waits behind a busy pool.
        launch = ActorLaunch(
            name=TRIAL_NAME,
            revision=revision.id,
            image=revision.image,
            golden=revision.spec.has_golden_snapshot,
            warm=revision.spec.warm_instances,
        )
        return Plan(run={Place(0, template.version): blueprint_of(cluster, revision, launch)}, suspend=True)

    def tasks(self, template: TemplateRecord, /) -> list[TaskSpec]:
        return [template.manifest.spec.task]

    def applied(self, cluster: Cluster, template: TemplateRecord, /) -> None:
        super().applied(cluster, template)
        outgoing = cluster.revisions.get(template.revision)
        revision = Revision(
            id=cluster.new_id(),
            template=template.key,
            generation=template.generation,
            spec=template.manifest.spec,
            resolved=resolve(cluster, template.key.namespace, template.manifest.spec.task),
        )
        cluster.revisions[revision.id] = revision
        cluster.retention_changed = True
        cluster.save(revision)
        template.revision = revision.id
        if outgoing:
            collect(cluster, outgoing)

    def checkpointed(self, cluster: Cluster, template: TemplateRecord, attempt: Attempt, snapshot: Snapshot, /) -> None:
        revision = cluster.revisions[template.revision]
        if revision.spec.has_golden_snapshot:
            revision.golden = replication.commit(cluster, revision, attempt, snapshot)
        else:
            cluster.discard(attempt.node, Leftover(SNAPSHOT, snapshot.id))
        revision.proven, revision.image = True, snapshot.needs.image
        retain(cluster, revision, snapshot)
        cluster.save(revision)
        template.start_over()
        words = "The golden snapshot is taken." if revision.golden else "Its trial run started, and could be saved."
        cluster.announce(template.key, "Ready", words, attempt.id)

    def checkpoint_failed(
        self, cluster: Cluster, template: TemplateRecord, attempt: Attempt, error: str | None, /
    ) -> Ending:
        return Ending(Reason.SUSPEND_FAILED, f"Its trial run could not be saved: {error}")

    def removed(self, cluster: Cluster, template: TemplateRecord, /) -> None:
        collect(cluster, cluster.revisions[template.revision])

    def status(self, cluster: Cluster, template: TemplateRecord, /) -> TemplateStatus:
        revision, live = cluster.revisions[template.revision], cluster.live(template)
        golden = revision.golden
        if template.failure:
            state = State.STOPPING if live else State.FAILED
        elif live or (golden and _copy_is_awaited(cluster, golden)):
            state = State.STARTING
        else:
            state = State.READY if _is_ready(revision) else State.PENDING
        status = TemplateStatus(
            state=state,
            message=COPYING if golden and not golden.stored else None,
            actors=sum(each.actors for each in cluster.revisions.values() if each.template == template.key),
            snapshot=snapshot_view(cluster, golden),
        )
        return complete(
            status,
            cluster,
            template,
            template.failure or hindrance(cluster, template) or missing_pool(cluster, revision),
        )


def _is_ready(revision: Revision) -> bool:
    return revision.golden is not None if revision.spec.has_golden_snapshot else revision.proven


def _copy_is_awaited(cluster: Cluster, golden: Saved) -> bool:
    return replication.awaited_until(cluster, [golden]) is not None and cluster.nodes[golden.nodes[0]].takes_work
