"""What is stored of a build while it runs: all that must be cleared away if its server dies."""

from berth.core.records.objects import SideRow
from berth.core.state.cluster import Cluster
from berth.model.names import Key


class BuildRecord(SideRow, kw_only=True, tag="BuildRecord"):
    image: Key
    step: str = ""
    sandboxes: list[Key] = []
    """Its actors and their templates, each named here before it is applied."""
    draft: str | None = None
    """The layer that is being stored."""
    steps: list[str] = []
    """The versions that it has made, or taken from the cache."""

    @property
    def key(self) -> Key:
        return self.image

    @property
    def images(self) -> set[str]:
        return set(self.steps)

    @property
    def drafts(self) -> list[str]:
        return [self.draft] if self.draft else []


def builds(cluster: Cluster) -> dict[str, BuildRecord]:
    return cluster.table(BuildRecord)
