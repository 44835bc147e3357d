"""The routes of one host, and which of them is next."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

from berth.model.guards import Guard
from berth.model.link.messages import Endpoint
from berth.model.link.metrics import Tier
from berth.router.request import ProxyRequest
from berth.router.upstream.peer import PeerPool
from berth.router.upstream.pool import Pool

PORT_POOLS = 16
"""With this many for one attempt, those that are not in use are dropped."""


class Activity(NamedTuple):
    """What has passed between an actor's program and its clients since the last look."""

    answered: bool
    unanswered: bool
    """A request has had no byte of an answer. Its client may have given up."""
    oldest_s: float | None
    """The age of the oldest request in flight. A call to its guest counts as older than any."""
    longest_s: float
    """The same, with such a call at its true age."""


@dataclass(slots=True, eq=False)
class Route:
    attempt: str
    pool: Pool | PeerPool
    exclusive: bool = False
    """An actor on this node: its host's only route, and good only within the lease."""
    held: bool = False
    """It takes no new requests."""
    suspended: bool = False
    """Its actor's checkpoint has begun, which ends whatever is still in flight."""
    guard: Guard = field(default_factory=Guard)
    in_flight: dict[ProxyRequest, None] = field(default_factory=dict)
    chosen_at: float = 0.0
    ejected_until: float = 0.0
    woken: dict[Tier, float] = field(default_factory=dict)
    """When, from which tier, since a request was last delivered. It may be restored, freeze and thaw before one is."""

    def pool_for(self, port: int | None) -> Pool | PeerPool:
        return self.pool

    def cancel(self, request: ProxyRequest) -> None:
        self.pool.cancel(request)


@dataclass(slots=True, eq=False)
class LocalRoute(Route):
    pool: Pool
    new_port_pool: Callable[[int], Pool] = field(kw_only=True)
    port_pools: dict[int, Pool] = field(default_factory=dict)
    """For its other ports: through an actor's guest, or straight to a replica."""
    peer_requests: dict[ProxyRequest, None] = field(default_factory=dict)
    """Those that wait for the hold to end. They are in no queue, because they must wake nothing."""

    def pool_for(self, port: int | None) -> Pool:
        if port is None:
            return self.pool
        if port not in self.port_pools:
            if len(self.port_pools) >= PORT_POOLS:
                for unused in [other for other, pool in self.port_pools.items() if pool.unused]:
                    self.port_pools.pop(unused).stop()
            self.port_pools[port] = self.new_port_pool(port)
        return self.port_pools[port]

    def cancel(self, request: ProxyRequest) -> None:
        if pool := self.pool if request.port is None else self.port_pools.get(request.port):
            pool.cancel(request)

    def take_activity(self) -> Activity:
        now = monotonic()
        ages = (now - request.routed_at if request.port is None else math.inf for request in self.in_flight)
        first_at = min((request.routed_at for request in self.in_flight), default=now)
        return Activity(*self.pool.take_activity(), max(ages, default=None), now - first_at)

    def stop(self) -> None:
        self.pool.stop()
        while self.port_pools:
            self.port_pools.popitem()[1].stop()

    def close_idle(self) -> None:
        for pool in (self.pool, *self.port_pools.values()):
            pool.close_idle()


@dataclass(slots=True, eq=False)
class RemoteRoute(Route):
    listed: bool = True
    """False from a misdirected request until the agent names its endpoint again."""


@dataclass(slots=True)
class Routes:
    local: dict[str, LocalRoute] = field(default_factory=dict)
    remote: dict[Endpoint, RemoteRoute] = field(default_factory=dict)
    exclusive: LocalRoute | None = None

    def least_busy(self) -> Route | None:
        """Among equals, the one whose turn was longest ago. An ejected route is a last resort."""
        ready = [route for route in (*self.local.values(), *self.remote.values()) if not route.held]
        if len(ready) < 2:
            return ready[0] if ready else None
        now = monotonic()
        return min(ready, key=lambda route: (route.ejected_until > now, len(route.in_flight), route.chosen_at))
