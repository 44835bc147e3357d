"""When a CronJob or a stream is next due. Schedules alone go by the time of day, and so follow it when it is set."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from cronsim import CronSim

from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster


class Scheduled(Workload, kw_only=True):
    manifest: Any
    """Its spec has a `schedule`, which may be None, and a `time_zone`."""
    next_at: float | None = None
    last_at: float | None = None
    """The ticks of its schedule, as times of day."""


def next_tick(cluster: Cluster, workload: Scheduled) -> float | None:
    """As a time of day. A clock that was set back across the last tick does not bring that one again."""
    if not (spec := workload.manifest.spec).schedule:
        return None
    after, zone = cluster.time_of_day, ZoneInfo(spec.time_zone)
    # In the hour that is repeated when summer time ends, the first tick that it offers may be one that has passed.
    ticks = map(datetime.timestamp, CronSim(spec.schedule, datetime.fromtimestamp(after, zone)))
    return next((tick for tick in ticks if tick > after and tick != workload.last_at), None)


def take_tick(cluster: Cluster, workload: Scheduled) -> bool:
    """Whether it is due now, in which case it moves on. Of missed ticks, one is run."""
    if (due_at := workload.next_at) is None:
        return False
    if is_due := due_at - cluster.clock_offset_s <= cluster.now:  # As in `alarm`, to the last bit.
        workload.last_at = due_at
    next_at = next_tick(cluster, workload)
    if is_due or (next_at is not None and next_at < due_at):  # Or the clock has been set back.
        workload.next_at = next_at
        cluster.save(workload)
    return is_due


def alarm(cluster: Cluster, workload: Scheduled) -> float | None:
    return None if workload.next_at is None else workload.next_at - cluster.clock_offset_s
