"""Running totals of what the leader has committed, and of what nodes have told it. They start anew with each term."""

from collections import Counter, defaultdict

from berth.core.lifecycle import Fault, fault_of
from berth.core.state.outcome import Admitted, Moved, Outcome, Resubmitted
from berth.kinds.catalog import kinds_that_run_tasks
from berth.model.api.status import Reason
from berth.model.attempts import Phase
from berth.model.link.metrics import Histogram, Tier, Traffic
from berth.model.names import Kind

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

    def take_outcome(self, outcome: Outcome) -> None:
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

    def take_traffic(self, traffic: Traffic) -> None:
        for tier, wakes in traffic.wakes.items():
            self.wakes[tier].add(wakes)
        for cause, count in traffic.refusals.items():
            has_room = len(self.refusals) < MAX_REFUSAL_CAUSES and len(cause[1]) <= MAX_REASON_CHARS
            self.refusals[cause if cause in self.refusals or has_room else OTHER_CAUSE] += max(count, 0)
