"""What an agent measures of itself and of its wakes. The machine knows nothing of it."""

from berth.agent.host import NodeHome
from berth.model.attempts import Launch
from berth.model.disks import Disk
from berth.model.link.metrics import Histogram, NodeMetrics, PoolUsage, Tier, Traffic
from berth.router.routing.table import RouteTable
from berth.system.process_stats import free_bytes, memory_bytes


class AgentMetrics:
    def __init__(self, home: NodeHome, routes: RouteTable) -> None:
        self.loop_lag = Histogram()
        self._home, self._routes = home, routes
        self._waking: dict[str, Tier] = {}

    def starting(self, launch: Launch) -> None:
        if not launch.wakes_on_request:
            return
        if launch.restore is None:
            self._waking[launch.attempt] = Tier.FRESH
        else:
            is_here = (self._home.snapshots / launch.restore.id).exists()
            self._waking[launch.attempt] = Tier.LOCAL if is_here else Tier.FETCHED

    def take_tier(self, attempt: str) -> Tier | None:
        """What an actor's attempt was started from. Only the first call returns it."""
        return self._waking.pop(attempt, None)

    def take_vitals(self, disks: list[Disk], pools: PoolUsage | None) -> NodeMetrics:
        traffic, self._routes.traffic = self._routes.traffic, Traffic()
        return NodeMetrics(
            traffic=traffic,
            loop_lag=self.loop_lag,
            memory_bytes=memory_bytes(),
            disk_free_bytes=free_bytes(self._home.folder),
            disks=disks,
            pools=pools,
        )
