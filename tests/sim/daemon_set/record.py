from msgspec import field

from berth.core.records.objects import Workload
from tests.sim.daemon_set.spec import DaemonSet


class DaemonSetRecord(Workload, kw_only=True, tag="DaemonSetRecord"):
    manifest: DaemonSet
    nodes: list[str] = field(default_factory=list)
    """A node's position here is its slot."""

    @property
    def slot_count(self):
        return len(self.nodes)
