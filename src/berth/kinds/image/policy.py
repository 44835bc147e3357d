"""An Image's status."""

from datetime import datetime

from berth.core.policy.base import Notes, Policy, Proposal
from berth.core.records.images import ImageRecord, ImageVersion
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.workloads.images import versions
from berth.kinds.image.record import BuildRecord, builds
from berth.kinds.image.versions import holders
from berth.model.api.status import Reason, State, Status
from berth.model.images import ImageSettings
from berth.model.names import Kind
from berth.model.spec.cluster_objects import Image

MAX_USERS_NAMED = 10


class ImageStatus(Status, kw_only=True):
    version: str | None = None
    """`built:NAME@VERSION` stays with it, whatever is built later."""
    base: str | None = None
    digest: str | None = None
    """Of its base, if that is an OCI image."""
    size_bytes: int | None = None
    """What its layer takes in the store."""
    built_at: datetime | None = None
    settings: ImageSettings | None = None


class ImagePolicy(Policy[ImageRecord]):
    record, status_type, side_rows = ImageRecord, ImageStatus, (ImageVersion, BuildRecord)

    def validate(self, proposal: Proposal, image: Image, /) -> None:
        proposal.refuse(image.key, ("kind",), "an Image is made by `berth build` or `berth actor save`. Run one.")

    def status(self, cluster: Cluster, image: ImageRecord, /) -> ImageStatus:
        status = ImageStatus(state=State.FAILED, observed_generation=image.generation)
        if version := versions(cluster).get(image.version or ""):
            built, status.state, status.built_at = version.built, State.READY, cluster.moment(version.made_at)
            status.version, status.base, status.digest = version.id, built.base, built.digest or None
            status.size_bytes, status.settings = sum(it.snapshot.size_bytes for it in version.snapshots), built.settings
        if build := next((each for each in builds(cluster).values() if each.image == image.key), None):
            status.state = State.READY if version else State.STARTING
            status.reason, status.message = Reason.BUILDING, f"It is being built. {build.step}".strip()
        elif image.failure:
            status.reason, status.message = Reason.BUILD_FAILED, image.failure
        return status

    def explain(self, cluster: Cluster, image: ImageRecord, status: Status, target: str, /) -> Notes:
        lines = []
        if image.version:
            rows = (row for row, held in holders(cluster) if image.version in held and row.key.kind is not Kind.IMAGE)
            users = sorted({str(row.key) for row in rows if not (isinstance(row, Workload) and row.finished)})
            lines.append(f"`image: built:{image.key.name}` gives version {image.version}.")
            lines.append(f"It is used by {', '.join(users[:MAX_USERS_NAMED])}." if users else "Nothing uses it.")
        again = "Build it again: the steps that succeeded are cached." if status.reason is Reason.BUILD_FAILED else None
        return Notes(after=lines, advice=again)


POLICIES = {Kind.IMAGE: ImagePolicy()}
