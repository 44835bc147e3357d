"""The rows of built images. See `model.images`."""

from berth.core.records.objects import SideRow, SnapshotRef, Stored
from berth.model.images import BuiltImage
from berth.model.names import Key
from berth.model.spec.cluster_objects import Image


class ImageRecord(Stored, kw_only=True, tag="ImageRecord"):
    manifest: Image
    version: str | None = None
    """None until a build has succeeded."""
    steps: list[str] = []
    """The versions that led to it, which its namespace's builds may take from the cache."""
    failure: str | None = None
    failed_steps: list[str] = []
    """Of its last build, if that failed."""

    @property
    def images(self) -> set[str]:
        return {*filter(None, [self.version]), *self.steps, *self.failed_steps}


class ImageVersion(SideRow, kw_only=True, tag="ImageVersion"):
    """It is kept for as long as any row or attempt has it among its `images`."""

    image: Key
    """The one that it was made for."""
    built: BuiltImage
    made_at: float
    layer: SnapshotRef | None = None
    cache_key: str = ""
    borrows_layer: bool = False
    """Another version has it too, and is counted for it."""

    @property
    def key(self) -> Key:
        return self.image

    @property
    def snapshots(self) -> list[SnapshotRef]:
        return [self.layer] if self.layer else []

    @property
    def stored_bytes(self) -> dict[str, int]:
        return {"images": self.layer.snapshot.size_bytes} if self.layer and not self.borrows_layer else {}

    @property
    def retained(self) -> set[str]:
        return {self.built.layer, self.built.digest} - {""}
