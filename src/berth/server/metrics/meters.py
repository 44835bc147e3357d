"""Running totals of what the leader has committed, and of what nodes have told it. They start anew with each term."""

from collections import Counter, defaultdict

from berth.core.lifecycle import Fault, fault_of
from berth.core.state.outcome import Admitted, Moved, Outcome, Resubmitted
from berth.kinds.catalog import kinds_that_run_tasks
from berth.model.api.status import Reason
from berth.model.attempts import Phase
from berth.model.link.metrics import Histogram, Tier, Traffic
from berth.model.names import Kind
from berth.server.metrics.scrape import Scrape, buckets

MAX_REFUSAL_CAUSES = 100
MAX_REASON_CHARS = 40
OTHER_CAUSE = (0, "Other")
WORKLOADS = kinds_that_run_tasks()


class Meters:
    def __init__(self) -> None:
        self.commits = Histogram()
        self.reloads = 0
        self.wakes = {tier: Histogram() for tier in Tier}
        self.refusals: Counter[tuple[int, str]] = Counter()
        self.phases: defaultdict[tuple[Kind, Phase], Histogram] = defaultdict(Histogram)
        # Prometheus sees no rise in a series' first sample, and a lost node's attempts all end in that one.
        faults = [(kind, reason) for kind in WORKLOADS for reason in Reason if fault_of(reason) is Fault.PLATFORM]
        self.endings = Counter(dict.fromkeys(faults, 0))
        self.resubmits = Counter(dict.fromkeys(faults, 0))
        self.failures = Counter(dict.fromkeys(WORKLOADS, 0))
        self.queue_waits: defaultdict[str, Histogram] = defaultdict(Histogram)

    def record_outcome(self, outcome: Outcome) -> None:
        for seen in outcome.observations:
            match seen:
                case Moved():
                    if seen.was:
                        self.phases[seen.key.kind, seen.was].observe(seen.lasted_s)
                    if seen.ending:
                        self.endings[seen.key.kind, seen.ending.reason] += 1
                case Resubmitted():
                    self.resubmits[seen.kind, seen.cause] += 1
                case Admitted():
                    self.queue_waits[seen.queue].observe(seen.waited_s)
        for event in outcome.events:
            if event.reason in ("Failed", "Crashed"):
                self.failures[event.kind] += 1
            elif event.kind is Kind.QUEUE and event.reason == "Deleted":
                self.queue_waits.pop(event.name, None)

    def record_traffic(self, traffic: Traffic) -> None:
        for tier, wakes in traffic.wakes.items():
            self.wakes[tier].add(wakes)
        for cause, count in traffic.refusals.items():
            has_room = len(self.refusals) < MAX_REFUSAL_CAUSES and len(cause[1]) <= MAX_REASON_CHARS
            self.refusals[cause if cause in self.refusals or has_room else OTHER_CAUSE] += max(count, 0)

    def collect(self, scrape: Scrape) -> None:
        scrape.histogram("berth_commit_seconds", "Commits to the database.", buckets(0, 10), self.commits)
        scrape.counter(
            "berth_reloads_total",
            "Failed commits and internal errors, after which the server read its state again.",
            self.reloads,
        )
        scrape.histogram(
            "berth_wake_seconds{tier}",
            "From the arrival of the request that woke an actor until the actor was handed it.",
            buckets(0, 30),
            self.wakes,
        )
        scrape.counter(
            "berth_router_refusals_total{status,reason}", "Requests that a router refused or cut short.", self.refusals
        )
        scrape.histogram(
            "berth_phase_seconds{kind,phase}",
            "How long attempts stayed in a phase, counted as they left it.",
            buckets(0.005, 86400),
            self.phases,
        )
        scrape.histogram(
            "berth_queue_wait_seconds{queue}",
            "From a job's creation, or the end of its last attempt, until it was placed.",
            buckets(0.1, 86400),
            self.queue_waits,
        )
        scrape.counter(
            "berth_attempts_ended_total{kind,reason,fault}",
            "Attempts that ended or were lost.",
            {(kind, reason, fault_of(reason).name.lower()): count for (kind, reason), count in self.endings.items()},
        )
        scrape.counter(
            "berth_resubmits_total{kind,cause}",
            "Attempts that took the place of one that was cut short.",
            self.resubmits,
        )
        scrape.counter(
            "berth_workloads_failed_total{kind}", "Workloads that Berth gave up on: Failed, or Crashed.", self.failures
        )
