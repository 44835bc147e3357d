"""What an ended attempt costs its slot: a part of its budget of failures, and a back-off."""

from berth.core.lifecycle import Fault, fault_of
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.timers import STEADY_AFTER_S
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.backoff import back_off_s


def count_failure(cluster: Cluster, workload: Workload, attempt: Attempt, ending: Ending, budget: int) -> bool:
    """Count an ended attempt against its slot, and set the pause before the next. True if none is to come."""
    slot, fault = workload.slot(attempt.slot), fault_of(ending.reason)
    if fault is Fault.NONE:
        displaced = ending.reason in (Reason.NODE_LEFT, Reason.DRAINED) and not attempt.launch.evictable
        return displaced and not attempt.recovery.resubmit
    back_off(cluster, workload, attempt)
    if fault is Fault.WORKLOAD:
        slot.failures += 1
    else:
        slot.avoid = attempt.node
    return slot.failures >= budget or (fault is Fault.PLATFORM and not attempt.recovery.resubmit)


def ran_steadily(cluster: Cluster, attempt: Attempt) -> bool:
    return attempt.started_at is not None and cluster.now - attempt.started_at > STEADY_AFTER_S


def back_off(cluster: Cluster, workload: Workload, attempt: Attempt) -> None:
    slot = workload.slot(attempt.slot)
    slot.consecutive_failures = 1 if ran_steadily(cluster, attempt) else slot.consecutive_failures + 1
    slot.retry_at = cluster.now + back_off_s(slot.consecutive_failures)
