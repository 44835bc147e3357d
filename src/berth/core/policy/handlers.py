"""How a kind records what happens, and what a failure costs. Besides its requests, only these change its records."""

from typing import Generic, TypeVar

from berth.core.lifecycle import Cause, Fault, fault_of
from berth.core.policy.plan import Placement, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.timers import STEADY_AFTER_S
from berth.model.api.status import Reason
from berth.model.api.streams import Sample
from berth.model.attempts import Ending, Save, Snapshot
from berth.model.backoff import back_off_s
from berth.model.names import Key
from berth.model.spec.manifests import Manifest

W = TypeVar("W", bound=Workload)


class Handlers:
    """For what concerns a kind as a whole."""

    def on_changed(self, cluster: Cluster) -> None:
        """An apply or a delete has changed some of its objects."""

    def on_nodes_changed(self, cluster: Cluster) -> None:
        """A node has come or gone, or has other releases of its runtimes."""

    def on_namespaces_changed(self, cluster: Cluster) -> None:
        """A namespace has come into use or gone out of it, or its Quotas have changed."""

    def on_resumed(self, cluster: Cluster) -> None:
        """The server has started, or has woken from a pause."""


class WorkloadHandlers(Handlers, Generic[W]):
    """The defaults suit a kind that keeps no state of its own."""

    # The workload.

    def on_applied(self, cluster: Cluster, workload: W, before: Manifest | None, /) -> None:
        """It is new, or its spec has changed from `before`. That is None too if a value that it refers to has."""
        workload.version = workload.generation
        workload.start_over()

    def before_plan(self, cluster: Cluster, workload: W, /) -> None:
        """Record what follows from the time, and from other objects."""

    def on_request(self, cluster: Cluster, workload: W, node: Node, /) -> bool:
        """A request for it waits on this node. True if the kind answers that, as by waking it."""
        return False

    def on_preempted(self, cluster: Cluster, workload: W, ending: Ending, /) -> None:
        cluster.record_event(workload.key, "Interrupted", ending.message)

    def on_failure(self, cluster: Cluster, workload: W, failure: Ending, /) -> None:
        """Its budget of failures is spent, or it cannot be planned."""
        if give_up(cluster, workload, failure):
            cluster.record_event(workload.key, "Failed", failure.message)

    def on_removed(self, cluster: Cluster, workload: W, /) -> None:
        """It is deleted, and has no live attempt left."""

    # Its attempts.

    def on_placed(self, cluster: Cluster, workload: W, placements: dict[SlotKey, Placement], /) -> None:
        """Attempts are about to be made for these slots."""

    def on_transition(self, cluster: Cluster, workload: W, attempt: Attempt, cause: Cause, /) -> None:
        """An attempt has moved through the lifecycle table."""

    def on_answered(self, cluster: Cluster, workload: W, attempt: Attempt, /) -> None:
        """An attempt's program has given its first answer."""

    def on_restarted(self, cluster: Cluster, workload: W, ending: Ending, times: int, /) -> None:
        """A node has restarted an attempt so many times more, while the server was out of reach."""

    def on_sample(self, cluster: Cluster, workload: W, attempt: Attempt, sample: Sample, /) -> None:
        """A node has measured an attempt."""

    def on_settled(self, cluster: Cluster, workload: W, attempt: Attempt, ending: Ending, /) -> None:
        """An attempt has ended or is lost, so its slot is free."""
        budget = attempt.recovery.max_failures
        if attempt.generation == workload.version and count_failure(cluster, workload, attempt, ending, budget):
            self.on_failure(cluster, workload, ending)

    # Its snapshots, if its attempts can be checkpointed.

    def on_checkpointed(self, cluster: Cluster, workload: W, attempt: Attempt, snapshot: Snapshot, /) -> None:
        raise NotImplementedError(f"{workload.key} has no snapshots")

    def on_saved(self, cluster: Cluster, workload: W, attempt: Attempt, save: Save, /) -> None:
        """Its node has saved it unasked, and it runs on."""
        raise NotImplementedError(f"{workload.key} has no saves")

    def on_not_saved(self, cluster: Cluster, workload: W, attempt: Attempt, error: str | None, /) -> Ending | None:
        """A checkpoint has failed or, with no error, it was too busy. It runs on, unless this returns an ending."""
        return None

    def on_snapshot_lost(self, cluster: Cluster, key: Key, saved: SnapshotRef, cause: Ending, /) -> None:
        """The node that had the only copy was deleted."""
        cluster.mark_dirty(key)


def give_up(cluster: Cluster, workload: Workload, failure: Ending) -> bool:
    """Stop trying to run it. False if that had already happened."""
    if workload.failure:
        return False
    workload.failure = failure
    cluster.save(workload)
    return True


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
