"""Takes note of what attempts do, for metrics and logs. Nothing here is stored, or read by a decision."""

from berth.core.lifecycle import SETTLED
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.state.outcome import Moved, Resubmitted
from berth.model.api.status import Reason
from berth.model.attempts import Phase

_AS_PLANNED = (Reason.COMPLETED, Reason.SUSPENDED, Reason.STOPPED)


def placed(cluster: Cluster, workload: Workload, attempt: Attempt) -> None:
    note, slot = cluster.outcome.observations.append, workload.slots.get(attempt.slot)
    note(Moved(workload.key, attempt.id, attempt.node, None, attempt.phase, 0, None))
    last = slot.history[-1] if slot and slot.history else None
    if last and last.generation == attempt.generation and last.ending.reason not in _AS_PLANNED:
        note(Resubmitted(workload.key.kind, last.ending.reason))


def moving(cluster: Cluster, attempt: Attempt, phase: Phase) -> None:
    was, lasted_s = attempt.phase, cluster.now - attempt.since
    ending = attempt.ending if phase in SETTLED and was not in SETTLED else None
    moved = Moved(attempt.launch.workload, attempt.id, attempt.node, was, phase, lasted_s, ending)
    cluster.outcome.observations.append(moved)
