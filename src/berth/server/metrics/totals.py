"""The metrics of a server itself, and those of its meters."""

from collections.abc import Mapping
from pathlib import Path

from berth.core.lifecycle import fault_of
from berth.model.link.metrics import Histogram
from berth.model.version import VERSION
from berth.server.metrics.meters import Meters
from berth.server.metrics.page import Page, between
from berth.system.process_stats import free_bytes

LAG_BOUNDS_S = (0.005, 0.025, 0.1, 0.5, 2.5)


def of_server(page: Page, folder: Path, lag: Histogram, checks: Mapping[str, bool], *, leads: bool) -> None:
    """All that a standby has."""
    page.gauge("berth_build_info", "version", "Always 1.", {(VERSION,): 1})
    page.gauge("berth_leader", "", "Whether this server leads.", {(): leads})
    page.gauge("berth_ready", "check", "Whether each check of /readyz passes.", {(c,): ok for c, ok in checks.items()})
    page.gauge("berth_disk_free_bytes", "", "Room on the data folder's disk.", {(): free_bytes(folder)})
    page.histogram("berth_loop_lag_seconds", "", "How late the server's event loop ran.", LAG_BOUNDS_S, {(): lag})


def of_meters(page: Page, meters: Meters) -> None:
    page.histogram("berth_commit_seconds", "", "Commits to the database.", between(0, 10), {(): meters.commits})
    page.counter(
        "berth_reloads_total",
        "",
        "Failed commits and internal errors, after which the server read its state again.",
        {(): meters.reloads},
    )
    page.histogram(
        "berth_wake_seconds",
        "tier",
        "From the arrival of the request that woke an actor until the actor was handed it.",
        between(0, 30),
        {(tier,): wakes for tier, wakes in meters.wakes.items()},
    )
    page.counter(
        "berth_router_refusals_total",
        "status reason",
        "Requests that a router refused or cut short.",
        meters.refusals,
    )
    page.histogram(
        "berth_phase_seconds",
        "kind phase",
        "How long attempts stayed in a phase, counted as they left it.",
        between(0.005, 86400),
        meters.phases,
    )
    page.histogram(
        "berth_queue_wait_seconds",
        "queue",
        "From a job's creation, or the end of its last attempt, until it was placed.",
        between(0.1, 86400),
        {(queue,): waits for queue, waits in meters.queue_waits.items()},
    )
    _of_setbacks(page, meters)


def _of_setbacks(page: Page, meters: Meters) -> None:
    page.counter(
        "berth_attempts_ended_total",
        "kind reason fault",
        "Attempts that ended or were lost.",
        {(kind, reason, fault_of(reason).name.lower()): count for (kind, reason), count in meters.endings.items()},
    )
    page.counter(
        "berth_resubmits_total",
        "kind cause",
        "Attempts that took the place of one that was cut short.",
        meters.resubmits,
    )
    page.counter(
        "berth_workloads_failed_total",
        "kind",
        "Workloads that Berth gave up on: Failed, or Crashed.",
        {(kind,): count for kind, count in meters.failures.items()},
    )
