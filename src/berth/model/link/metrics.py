"""What a node measures, and its heartbeats carry to the server, so that one scrape covers the cluster."""

from bisect import bisect_left
from enum import StrEnum

from msgspec import Struct

from berth.model.disks import Disk

BOUNDS_S = (
    *(0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0),
    *(60.0, 120.0, 300.0, 900.0, 3600.0, 14400.0, 86400.0),
)
"""All histograms count in these buckets, and each metric shows some of them. They are part of the link's protocol."""


class Histogram(Struct, array_like=True):
    """Lengths of time. Unlike a library's, it can be sent, and added to another."""

    counts: dict[int, int] = {}
    """By the place in `BOUNDS_S` of the first bound that is not passed."""
    total_s: float = 0

    def observe(self, seconds: float) -> None:
        bucket = bisect_left(BOUNDS_S, seconds)
        self.counts[bucket] = self.counts.get(bucket, 0) + 1
        self.total_s += max(seconds, 0)

    def add(self, other: "Histogram") -> None:
        for bucket in range(len(BOUNDS_S) + 1):
            if (count := other.counts.get(bucket, 0)) > 0:
                self.counts[bucket] = self.counts.get(bucket, 0) + count
        self.total_s += max(0, other.total_s)

    def up_to(self, bound_s: float) -> int:
        last = bisect_left(BOUNDS_S, bound_s)
        return sum(count for bucket, count in self.counts.items() if bucket <= last)


class Tier(StrEnum):
    """What an actor was woken from."""

    FROZEN = "frozen"
    LOCAL = "local"
    """A snapshot, its own or its template's, that was on the node."""
    FETCHED = "fetched"
    FRESH = "fresh"
    """No snapshot: its program started from the beginning."""


class Traffic(Struct, omit_defaults=True):
    """What a router has seen since it was last asked."""

    wakes: dict[Tier, Histogram] = {}
    refusals: dict[tuple[int, str], int] = {}
    """By status and reason."""


class PoolUsage(Struct, frozen=True, kw_only=True):
    """The sandboxes that a node has made ahead of need."""

    instances: int = 0
    """Warm instances that are ready for a new actor."""
    spares: int = 0
    memory_bytes: int = 0
    """Of those, and of the ones that are being made."""
    hits: int = 0
    misses: int = 0
    """Since the agent started: the new actors that took a warm instance, and those that found none."""


class NodeMetrics(Struct, frozen=True, kw_only=True):
    traffic: Traffic
    """Since the heartbeat before."""
    loop_lag: Histogram
    """Since the agent started."""
    memory_bytes: int
    disk_free_bytes: int
    disks: list[Disk] = []
    """Release 0.1.0 sends none."""
    pools: PoolUsage | None = None
    log_bytes: dict[str, int] = {}
    """By namespace."""
