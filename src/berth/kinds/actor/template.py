"""Actor templates: a workload whose one slot is a trial run, which shows that the task starts and can be saved.

The trial's snapshot is kept, as the golden snapshot, only if new actors are to be clones of it.

Each generation is a `TemplateRevision`, and an actor stays with the one that it was made from. That is how changing or
deleting a template leaves existing actors alone, until a rollout moves them.
"""

from msgspec.structs import replace

from berth.core.policy.base import Notes, Proposal, WorkloadPolicy
from berth.core.policy.handlers import WorkloadHandlers
from berth.core.policy.plan import Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.snapshots.releases import is_outdated
from berth.core.state.cluster import Cluster
from berth.core.workloads.references import resolve
from berth.core.workloads.status import fill_in, snapshot_view, why_not_running
from berth.kinds.actor import built_in, rollouts
from berth.kinds.actor.record import TemplateRecord, TemplateRevision
from berth.kinds.actor.revisions import attempt_template, collect, drop_golden, missing_pool, retain, revisions
from berth.kinds.actor.spec import ActorTemplate
from berth.model.api.status import Object, Reason, SnapshotView, State, Status
from berth.model.attempts import ActorLaunch, Ending, Profile, Snapshot
from berth.model.link.messages import SNAPSHOT, Artifact
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest

TRIAL_NAME = "golden"
COPYING = "Its golden snapshot is being copied to the server. Until that is done, new actors start cold."


class TemplateStatus(Status, kw_only=True):
    revision: int = 0
    """The generation in which its present spec was first applied. New actors are made from it."""
    actors: int = 0
    updated: int = 0
    """Those of its actors that have that revision."""
    snapshot: SnapshotView | None = None


class TemplateHandlers(WorkloadHandlers[TemplateRecord]):
    def on_resumed(self, cluster: Cluster) -> None:
        """Release 0.1.0 stored a golden snapshot for every revision."""
        for revision in revisions(cluster).values():
            if not revision.spec.has_golden_snapshot:
                drop_golden(cluster, revision)

    def on_nodes_changed(self, cluster: Cluster) -> None:
        """Drop the golden snapshots that no node would restore. Their templates take new ones."""
        for revision in revisions(cluster).values():
            if revision.golden and is_outdated(cluster, revision.golden.snapshot):
                cluster.record_event(revision.key, "Outdated", "Golden snapshot dropped: no node runs its release.")
                drop_golden(cluster, revision)

    def on_applied(self, cluster: Cluster, template: TemplateRecord, before: Manifest | None, /) -> None:
        super().on_applied(cluster, template, before)
        outgoing = template.kept_revisions if template.revision else []
        if template.rollout and not revisions(cluster)[template.rollout.target].proven:
            template.rollout = None  # It never will be now, and no actor has moved.
        revision = TemplateRevision(
            id=cluster.new_id(),
            template=template.key,
            generation=template.generation,
            spec=template.manifest.spec,
            resolved=resolve(cluster, template.key.namespace, template.manifest.spec.task),
        )
        revisions(cluster)[revision.id], template.revision = revision, revision.id
        cluster.files.retain(revision)
        cluster.files.retain(template)
        cluster.save(revision)
        _collect_all(cluster, outgoing)

    def before_plan(self, cluster: Cluster, template: TemplateRecord, /) -> None:
        rollouts.advance(cluster, template)

    def on_checkpointed(self, cluster: Cluster, template: TemplateRecord, trial: Attempt, snapshot: Snapshot) -> None:
        revision = revisions(cluster)[template.revision]
        if revision.spec.has_golden_snapshot:
            revision.golden = replication.commit(cluster, revision, trial, snapshot, revision.id)
        else:
            cluster.discard(trial.node, Artifact(SNAPSHOT, snapshot.id))
        revision.proven, revision.image = True, snapshot.needs.image
        retain(cluster, revision, snapshot)
        cluster.save(revision)
        template.start_over()
        words = "The golden snapshot is taken." if revision.golden else "Its trial run started, and could be saved."
        cluster.record_event(template.key, "Ready", words, trial.id)

    def on_not_saved(self, cluster: Cluster, template: TemplateRecord, trial: Attempt, error: str | None, /) -> Ending:
        return Ending(Reason.SUSPEND_FAILED, f"Its trial run could not be saved: {error}")

    def on_snapshot_lost(self, cluster: Cluster, key: Key, saved: SnapshotRef, cause: Ending, /) -> None:
        for revision in revisions(cluster).values():
            if revision.golden is saved:
                drop_golden(cluster, revision)

    def on_removed(self, cluster: Cluster, template: TemplateRecord, /) -> None:
        cluster.files.retain(template, gone=True)
        _collect_all(cluster, template.kept_revisions)


class TemplatePolicy(WorkloadPolicy[TemplateRecord]):
    record, status_type, handlers = TemplateRecord, TemplateStatus, TemplateHandlers()
    side_rows = (TemplateRevision,)

    def validate(self, proposal: Proposal, template: ActorTemplate, /) -> None:
        proposal.require(template.key, ("spec", "pool"), Key.of(Kind.WORKER_POOL, template.spec.pool))

    def plan(self, cluster: Cluster, template: TemplateRecord, /) -> Plan:
        revision = revisions(cluster)[template.revision]
        times = (replication.awaited_until(cluster, revision.snapshots), rollouts.revisit_at(cluster, template))
        revisit_at = min(filter(None, times), default=None)
        if _is_ready(revision):
            return Plan(revisit_at=revisit_at)
        # It takes no worker, so a template never waits behind a busy pool.
        golden, warm = revision.spec.has_golden_snapshot, revision.spec.warm_instances
        launch = ActorLaunch(
            name=TRIAL_NAME,
            revision=revision.id,
            image=revision.image,
            golden=golden,
            warm=warm,
            built_in_limit=built_in.has_own_limit(revision),
        )
        queueing = revision.spec if template.key.namespace in cluster.tenants.queues else None
        trial = attempt_template(cluster, revision, Profile(actor=launch))
        trial = replace(trial, throwaway_volumes=True, queueing=queueing)
        return Plan(run={SlotKey(0, template.version): trial}, suspend=True, revisit_at=revisit_at)

    def status(self, cluster: Cluster, template: TemplateRecord, /) -> TemplateStatus:
        revision, live = revisions(cluster)[template.revision], cluster.live(template)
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
            revision=revision.generation,
            updated=revision.actors,
            actors=sum(each.actors for each in revisions(cluster).values() if each.template == template.key),
            snapshot=snapshot_view(cluster, golden),
        )
        cause = template.failure or why_not_running(cluster, template) or missing_pool(cluster, revision)
        cause = cause or _rollout_failure(template) or rollouts.progress(cluster, template)
        return fill_in(status, cluster, template, cause)

    def is_settled(self, shown: Object, /) -> bool:
        return super().is_settled(shown) and shown.status.reason not in (Reason.UPDATING, Reason.ROLLOUT_FAILED)

    def explain(self, cluster: Cluster, template: TemplateRecord, status: Status, target: str, /) -> Notes:
        assert isinstance(status, TemplateStatus)
        behind, advice = status.actors - status.updated, None
        if status.reason is Reason.ROLLOUT_FAILED:
            advice = (
                f"Run `berth rollout undo template {target}` to go back, or apply a mended spec and restart it again."
            )
        elif behind and not (template.rollout and template.rollout.target == template.revision):
            advice = f"Run `berth rollout restart template {target}` to move them."
        return Notes(after=[f"Its actors on another revision: {behind}."] if behind else [], advice=advice)


def _rollout_failure(template: TemplateRecord) -> Ending | None:
    if (rollout := template.rollout) and rollout.failure and rollout.target == template.revision:
        return Ending(Reason.ROLLOUT_FAILED, rollout.failure.message)
    return None


def _collect_all(cluster: Cluster, names: list[str]) -> None:
    for name in dict.fromkeys(names):
        collect(cluster, revisions(cluster)[name])


def _is_ready(revision: TemplateRevision) -> bool:
    return revision.golden is not None if revision.spec.has_golden_snapshot else revision.proven


def _copy_is_awaited(cluster: Cluster, golden: SnapshotRef) -> bool:
    return replication.awaited_until(cluster, [golden]) is not None and cluster.nodes[golden.nodes[0]].takes_work
