"""What users can ask of a template: to move its actors to its newest revision, or back, and what that would cost."""

from msgspec.structs import replace

from berth.core.admission.review import Review
from berth.core.events import KindRequest
from berth.core.state.cluster import Cluster
from berth.kinds.actor.record import TemplateRecord, TemplateRevision, TemplateRollout
from berth.kinds.actor.revisions import collect, revisions
from berth.kinds.actor.rollouts import replan_waking
from berth.kinds.actor.spec import ActorTemplate
from berth.model.api.status import View
from berth.model.errors import Conflict


class Move(View, kw_only=True):
    """What a rollout does to the actors of one revision."""

    revision: int
    actors: int
    """Of the rollout's own revision, only those count whose own `env` or `resources` have changed."""
    keeps: list[str]
    """The paths of their volumes that the new revision mounts too."""
    leaves: list[str]
    """Those of the others."""
    loses: str
    skipped: bool
    """They have no volume, or would leave one. So they move only with `wipe`, or if they have never run."""


class RolloutPlan(View, kw_only=True):
    revision: int
    moves: list[Move]


class RolloutAsked(KindRequest, frozen=True, kw_only=True):
    undo: bool = False
    wipe: bool = False

    def target(self, cluster: Cluster) -> TemplateRevision:
        template = cluster.require(TemplateRecord, self.key)
        if template.deleting:
            raise Conflict(f"{self.key} is being deleted.")
        current = revisions(cluster)[template.revision]
        if not self.undo:
            if template.failure and not current.proven:
                raise Conflict(f"{self.key} has failed ({template.failure.reason}). Apply a mended spec first.")
            return current
        rollout = template.rollout
        earlier = rollout.origin if rollout and rollout.target == current.id else _last_in_use(cluster, current)
        if earlier is None:
            raise Conflict(f"{self.key} keeps no earlier revision. Apply the spec that you want.")
        return revisions(cluster)[earlier]

    def manifest(self, cluster: Cluster) -> ActorTemplate:
        """The template as it will be."""
        return replace(cluster.require(TemplateRecord, self.key).manifest, spec=self.target(cluster).spec)

    def plan(self, cluster: Cluster) -> RolloutPlan:
        target = self.target(cluster)
        moves = (_move(each, target, wipe=self.wipe) for each in self._sources(cluster, target))
        return RolloutPlan(revision=target.generation, moves=[move for move in moves if move.actors])

    def execute(self, cluster: Cluster) -> None:
        template, target = cluster.require(TemplateRecord, self.key), self.target(cluster)
        sources, before = self._sources(cluster, target), template.kept_revisions
        origin = template.revision if self.undo else _origin(cluster, template, target)
        if self.undo:
            _reinstate(cluster, template, target, self.manifest(cluster))
        template.rollout = TemplateRollout(
            id=cluster.new_id(),
            target=target.id,
            origin=origin,
            sources={each.id: not _move(each, target, wipe=self.wipe).skipped for each in sources},
            began_at=cluster.now,
        )
        cluster.save(template)
        for name in dict.fromkeys(before):
            collect(cluster, revisions(cluster)[name])
        replan_waking(cluster, template)
        words = f"Its actors are to move {'back ' if self.undo else ''}to revision {target.generation}."
        cluster.record_event(self.key, "RolloutAsked", words, by=self.by)

    def _sources(self, cluster: Cluster, target: TemplateRevision) -> list[TemplateRevision]:
        """An undo leaves alone those that never got as far as the revision that it goes back to."""
        if self.undo:
            return [each for each in _others(cluster, target) if each.id > target.id or _is_current(cluster, each)]
        return [*_others(cluster, target), target]


def _is_current(cluster: Cluster, revision: TemplateRevision) -> bool:
    return cluster.require(TemplateRecord, revision.template).revision == revision.id


def _others(cluster: Cluster, revision: TemplateRevision) -> list[TemplateRevision]:
    """Oldest first."""
    its = (each for each in revisions(cluster).values() if each.template == revision.template and each is not revision)
    return sorted(its, key=lambda each: each.id)


def _last_in_use(cluster: Cluster, current: TemplateRevision) -> str | None:
    return next((each.id for each in reversed(_others(cluster, current)) if each.proven and each.actors), None)


def _origin(cluster: Cluster, template: TemplateRecord, target: TemplateRevision) -> str | None:
    """Asking twice, as after a failure, does not change what an undo means."""
    if template.rollout and template.rollout.target == target.id:
        return template.rollout.origin
    return _last_in_use(cluster, target)


def _reinstate(cluster: Cluster, template: TemplateRecord, revision: TemplateRevision, manifest: ActorTemplate) -> None:
    """As an apply, but of the very revision, so that the actors which still run it need not move."""
    Review(cluster, [manifest])
    template.manifest, template.revision = manifest, revision.id
    template.version = template.generation = template.generation + 1
    template.start_over()
    cluster.files.retain(template)


def _move(source: TemplateRevision, target: TemplateRevision, *, wipe: bool) -> Move:
    had, has = source.written_volumes, target.written_volumes
    keeps = [path for key, paths in had.items() if key in has for path in paths]
    memory = "their memory, their running commands and " if source.saves_memory else "their running commands and "
    return Move(
        revision=source.generation,
        actors=source.outdated if source is target else source.actors,
        keeps=keeps,
        leaves=[path for key, paths in had.items() if key not in has for path in paths],
        loses=memory + ("all other files" if keeps else "all their files"),
        skipped=not wipe and (not had or any(key not in has for key in had)),
    )
