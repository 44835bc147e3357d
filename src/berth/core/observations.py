"""Takes note of what attempts do, for metrics and logs. Nothing here is stored, or read by a decision."""

from berth.core.events import Admitted, Moved, Resubmitted
from berth.core.lifecycle import SETTLED
from berth.core.records import Attempt, JobRecord
from berth.core.state import Cluster
from berth.model.api.status import Reason
from berth.model.attempts import Phase

_AS_PLANNED = (Reason.COMPLETED, Reason.SUSPENDED, Reason.STOPPED)


def placed(cluster: Cluster, attempt: Attempt) -> None:
    workload, note = cluster.objects[attempt.launch.workload], cluster.outcome.observations.append
    note(Moved(workload.key, attempt.id, attempt.node, None, attempt.phase, 0, None))
    slot = owner.slots.get(attempt.slot) if (owner := cluster.owner(attempt)) else None
    last = slot.history[-1] if slot and slot.history else None
    if last and last.generation == attempt.generation and last.ending.reason not in _AS_PLANNED:
        note(Resubmitted(workload.key.kind, last.ending.reason))
    if isinstance(workload, JobRecord) and _opens_run(cluster, workload, attempt):
        endings = (slot.history[-1].ended_at for slot in workload.slots.values() if slot.history)
        note(Admitted(attempt.queue or "", cluster.now - max(endings, default=workload.created_at)))


def _opens_run(cluster: Cluster, job: JobRecord, attempt: Attempt) -> bool:
    """Whether nothing of the job was running, and this is the first of the members that are placed together."""
    others = (each for each in cluster.by_owner[job.uid].values() if each is not attempt)
    return job.running_since == cluster.now and all(each.phase in SETTLED for each in others)


def moving(cluster: Cluster, attempt: Attempt, phase: Phase) -> None:
    was, lasted_s = attempt.phase, cluster.now - attempt.since
    ending = attempt.ending if phase in SETTLED and was not in SETTLED else None
    moved = Moved(attempt.launch.workload, attempt.id, attempt.node, was, phase, lasted_s, ending)
    cluster.outcome.observations.append(moved)
