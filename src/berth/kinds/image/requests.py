"""What the server's builder tells the core, as a build goes on."""

from berth.core.admission import apply
from berth.core.events import KindRequest
from berth.core.records.cluster import SERVER
from berth.core.records.images import ImageRecord, ImageVersion
from berth.core.records.objects import SnapshotRef
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster
from berth.core.tenants import quotas
from berth.core.workloads.images import followers, versions
from berth.kinds.image.record import BuildRecord, builds
from berth.kinds.image.versions import collect
from berth.model.attempts import MAX_MESSAGE_CHARS, Snapshot
from berth.model.errors import Conflict
from berth.model.images import BuiltImage
from berth.model.link.messages import SNAPSHOT, Artifact
from berth.model.names import Key
from berth.model.spec.cluster_objects import Image, ImageSpec
from berth.model.spec.manifests import Metadata

MAX_IMAGES = 1000
"""In one namespace."""


class _OfBuild(KindRequest, frozen=True, kw_only=True):
    build: str
    present: tuple[Key, ...] = ()
    """The build's `sandboxes` until now. One that has left memory must be read before it is deleted."""

    @property
    def needs(self) -> list[Key]:
        return [self.key, *self.present]

    def record(self, cluster: Cluster) -> BuildRecord:
        build = builds(cluster).get(self.build)
        if build is None or cluster.get(ImageRecord, self.key) is None:
            raise Conflict(f"{self.key} was deleted while it was being built.")
        return build


class BuildBegan(_OfBuild, frozen=True, kw_only=True):
    def execute(self, cluster: Cluster) -> None:
        quotas.require_storage(cluster, (key := self.key).namespace)
        if key not in cluster.objects:
            if sum(each.key.namespace == key.namespace for each in cluster.each(ImageRecord)) >= MAX_IMAGES:
                raise Conflict(f'The namespace "{key.namespace}" has {MAX_IMAGES} images. Delete some.')
            manifest = Image(metadata=Metadata(name=key.name, namespace=key.namespace), spec=ImageSpec())
            cluster.save(ImageRecord(manifest=manifest, uid=cluster.new_id(), created_at=cluster.now))
        build = builds(cluster)[self.build] = BuildRecord(id=self.build, image=key)
        cluster.save(build)
        cluster.mark_changed(key)
        cluster.record_event(key, "Building", f"Build {self.build} has begun.", by=self.by)


class BuildAdvanced(_OfBuild, frozen=True, kw_only=True):
    """Each field that is set is noted."""

    step: str | None = None
    sandboxes: list[Key] | None = None
    draft: str | None = None
    takes: str | None = None
    """A version that exists already."""

    def execute(self, cluster: Cluster) -> None:
        build = self.record(cluster)
        if self.takes and self.takes not in versions(cluster):
            raise Conflict("An image that the build needs was deleted just now. Build it again.")
        if self.sandboxes is not None:
            _delete_all(cluster, [each for each in build.sandboxes if each not in self.sandboxes])
            build.sandboxes = self.sandboxes
        build.steps += [self.takes] if self.takes else []
        build.step, build.draft = self.step or build.step, self.draft or build.draft
        cluster.save(build)
        cluster.mark_changed(self.key)


class VersionMade(_OfBuild, frozen=True, kw_only=True):
    built: BuiltImage
    stored: Snapshot | None = None
    """Its layer, if that is the build's draft. Otherwise it shares that of a version which the build has."""
    cache_key: str = ""

    def execute(self, cluster: Cluster) -> None:
        build, layer = self.record(cluster), None
        if self.stored:
            quotas.require_storage(cluster, self.key.namespace, self.stored.size_bytes)
            layer = SnapshotRef(snapshot=self.stored, revision="", nodes=[], stored=True, taken_at=cluster.now)
            build.draft = None
        elif self.built.layer:
            owner = next(
                its for each in build.steps if (its := versions(cluster)[each]).built.layer == self.built.layer
            )
            layer = owner.layer and replication.share(cluster, owner.layer)
        version = versions(cluster)[self.built.version] = ImageVersion(
            id=self.built.version,
            image=self.key,
            built=self.built,
            made_at=cluster.now,
            layer=layer,
            cache_key=self.cache_key,
            borrows_layer=self.stored is None,
        )
        build.steps.append(version.id)
        cluster.save(version)
        cluster.save(build)
        cluster.files.retain(version)


class BuildSucceeded(_OfBuild, frozen=True, kw_only=True):
    version: str

    def execute(self, cluster: Cluster) -> None:
        build, image = self.record(cluster), cluster.require(ImageRecord, self.key)
        before, image.version = image.version, self.version
        image.steps, image.failure, image.failed_steps = build.steps, None, []
        image.generation += before not in (None, self.version)
        cluster.save(image)
        cluster.record_event(self.key, "Built", f"Build {self.build} has made version {self.version}.", by=self.by)
        for workload in followers(cluster, self.key) if before != self.version else ():
            apply.restart(cluster, workload, self.key, self.by)
        _end(cluster, build)


class BuildFailed(_OfBuild, frozen=True, kw_only=True):
    message: str

    def execute(self, cluster: Cluster) -> None:
        if (build := builds(cluster).get(self.build)) is None:
            return
        if image := cluster.get(ImageRecord, self.key):
            image.failure, image.failed_steps = self.message[:MAX_MESSAGE_CHARS], build.steps or image.failed_steps
            cluster.save(image)
            cluster.record_event(self.key, "BuildFailed", self.message, by=self.by)
        _end(cluster, build)


class CollectAsked(KindRequest, frozen=True):
    """Its key is that of any image."""

    def execute(self, cluster: Cluster) -> None:
        collect(cluster)


def _end(cluster: Cluster, build: BuildRecord) -> None:
    _delete_all(cluster, build.sandboxes)
    for draft in build.drafts:
        cluster.discard(SERVER, Artifact(SNAPSHOT, draft))
    del builds(cluster)[build.id]
    cluster.erase(build)


def _delete_all(cluster: Cluster, keys: list[Key]) -> None:
    for key in keys:
        if (workload := cluster.workload(key)) and not workload.deleting:
            apply.delete(cluster, key, None)
