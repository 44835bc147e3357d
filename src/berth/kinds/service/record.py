"""What is stored of a service: its revisions, and how far its rollout has got."""

from msgspec import field

from berth.core.records.objects import ResolvedTask, Workload
from berth.kinds.rollouts import Revision, Rollout
from berth.kinds.service.spec import Service, ServiceSpec, runs_alike
from berth.model.attempts import Ending
from berth.model.spec.manifests import Manifest


class ServiceRevision(Revision, kw_only=True):
    spec: ServiceSpec
    resolved: ResolvedTask | None
    """Dropped once no attempt can be made from it."""


class ServiceRecord(Workload, kw_only=True, tag="ServiceRecord"):
    manifest: Service
    revisions: list[ServiceRevision] = field(default_factory=list, name="versions")
    """Oldest first. The last is current."""
    fallback: int | None = None
    """During a rolling update, the generation that keeps serving meanwhile."""
    stalled: Ending | None = None
    """Why the current revision was given up on, while the fallback goes on."""
    restarts: int = 0
    exit_code: int | None = None

    @property
    def rollout(self) -> Rollout:
        if self.stalled:
            return Rollout.STALLED
        if self.failure:
            return Rollout.OVER
        return Rollout.STEADY if self.fallback is None else Rollout.ROLLING

    @property
    def slot_count(self) -> int:
        return self.manifest.spec.replicas

    @property
    def positions(self) -> list[str]:
        return list(map(str, range(self.slot_count)))

    @property
    def images(self) -> set[str]:
        return {version for each in self.revisions if each.resolved for version in each.resolved.task.built}

    def has_had(self, manifest: Manifest) -> bool:
        return isinstance(manifest, Service) and any(runs_alike(each.spec, manifest.spec) for each in self.revisions)

    @property
    def replicas(self) -> list[int]:
        """The slots that should be filled."""
        return self.unfinished(self.slot_count)
