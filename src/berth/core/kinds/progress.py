"""The part of a status that every kind reads off its attempts in the same way."""

from typing import TypeVar

from berth.core.lifecycle import Fault, fault_of
from berth.core.nodes.cpu_pools import not_enforced
from berth.core.records import Attempt, Revision, Saved, Workload
from berth.core.scheduling.status import why_waiting
from berth.core.snapshots.replication import holders
from berth.core.state import Cluster
from berth.model.api.status import Instance, Reason, SnapshotView, State, Status
from berth.model.attempts import Ending, Phase
from berth.model.cpus import show_cpus
from berth.model.quantities import show_seconds
from berth.model.releases import release_of

S = TypeVar("S", bound=Status)

NOT_ANSWERING = Ending(
    Reason.NOT_ANSWERING,
    "It answers no request, and fails its readiness check: it is hung, or busy with one long request. "
    "If that goes on it is suspended, and what it holds is saved.",
)


def state_of(cluster: Cluster, attempt: Attempt) -> State:
    actor = attempt.launch.actor
    match attempt.phase:
        case Phase.ASSIGNED | Phase.STARTING:
            return State.RESUMING if actor and attempt.launch.routed else State.STARTING
        case Phase.RUNNING if attempt.unready:
            return State.STARTING
        case Phase.RUNNING if attempt.unresponsive:
            return State.UNRESPONSIVE
        case Phase.RUNNING:
            return State.FROZEN if attempt.id in cluster.frozen else State.RUNNING
        case Phase.CHECKPOINTING:
            return State.SUSPENDING
        case Phase.STOPPING:
            saved = attempt.ending and attempt.ending.reason is Reason.SUSPENDED
            return State.SUSPENDING if saved else State.STOPPING
        case _:
            return State.UNKNOWN


def unknown(cluster: Cluster, workload: Workload) -> list[Attempt]:
    """Attempts that may well be running on a silent node, with nothing in their place. An actor's is frozen."""
    lost = [each for each in cluster.attempts_of(workload) if each.phase is Phase.LOST and not each.launch.actor]
    filled = {attempt.slot for attempt in cluster.live(workload)} if lost else ()

    def unreplaced_replica(attempt: Attempt) -> bool:
        away, last = cluster.nodes[attempt.node].link is None, workload.slots[attempt.slot].history[-1]
        return bool(attempt.launch.service) and away and attempt.slot not in filled and last.attempt == attempt.id

    return [attempt for attempt in lost if attempt.recoverable or unreplaced_replica(attempt)]


def hindrance(cluster: Cluster, workload: Workload) -> Ending | None:
    """What keeps a workload from running in full: a lost node, a wait, a slow start, or a failure that it retries."""
    if lost := unknown(cluster, workload):
        absence, line = cluster.nodes[lost[0].node].record.absence, cluster.lines.of(workload.key)
        silence = absence.message if absence else f'Node "{lost[0].node}" is not connected.'
        return Ending(Reason.NODE_LOST, f"{silence} {why_waiting(cluster, line).message}" if line else silence)
    if dependency := cluster.held_back.get(workload.key):
        return dependency
    if line := cluster.lines.of(workload.key):
        return why_waiting(cluster, line)
    if slow := next((each for each in cluster.live(workload) if each.progress and each.phase is Phase.STARTING), None):
        return Ending(Reason.PREPARING, f'On node "{slow.node}": {slow.progress}')
    current = (each for each in cluster.live(workload) if each.generation == workload.version or each.stage)
    started = {attempt.slot for attempt in current if attempt.started_at}
    for index, slot in workload.slots.items():
        if slot.setbacks and slot.history and not slot.done and index not in started:
            ending = slot.history[-1].ending
            if fault_of(ending.reason) is not Fault.NONE:
                pause_s = slot.retry_at - cluster.now
                retry = f"Trying again in {show_seconds(pause_s)}." if pause_s > 0 else "Trying again."
                return Ending(ending.reason, f"{ending.message}\n{retry}", ending.exit_code)
    return None


def missing_pool(cluster: Cluster, revision: Revision) -> Ending | None:
    if cluster.pool(revision.spec.pool):
        return None
    return Ending(Reason.NO_CAPACITY, f'WorkerPool "{revision.spec.pool}" does not exist, so no actor of it can wake.')


def complete(status: S, cluster: Cluster, workload: Workload, cause: Ending | None) -> S:
    """Add to a kind's status its cause, its live attempts and its age."""
    if workload.deleting:
        status.state, cause = State.STOPPING, Ending(Reason.STOPPED, "It is being deleted.")
    shown = (*cluster.live(workload), *unknown(cluster, workload))
    if cause := cause or _loosely_pinned(cluster, shown):
        status.reason, status.message = cause.reason, cause.message
    status.observed_generation = workload.generation
    status.instances = [
        Instance(
            index=attempt.index,
            stage=attempt.stage,
            attempt=attempt.id,
            generation=workload.generation if attempt.generation == workload.version else attempt.generation,
            node=cluster.nodes[attempt.node].record.info.name,
            state=state_of(cluster, attempt),
            since=cluster.moment(attempt.since),
            exclusive_cpus=_exclusive_cpus(attempt),
        )
        for attempt in sorted(shown, key=lambda attempt: attempt.slot)
    ]
    if heard := [cluster.nodes[attempt.node].record.heard_at for attempt in shown]:
        status.observed_at = cluster.moment(min(heard))
    return status


def _exclusive_cpus(attempt: Attempt) -> str | None:
    pinning = attempt.launch.pinning
    return show_cpus(pinning.whole.exclusive) if pinning and pinning.held else None


def _loosely_pinned(cluster: Cluster, attempts: tuple[Attempt, ...]) -> Ending | None:
    for node in (cluster.nodes[attempt.node] for attempt in attempts if attempt.launch.pinning):
        if not node.record.info.has_cpusets:
            return Ending(Reason.NOT_ENFORCED, not_enforced(node))
    return None


def snapshot_view(cluster: Cluster, saved: Saved | None) -> SnapshotView | None:
    if saved is None:
        return None
    return SnapshotView(
        id=saved.snapshot.id,
        taken_at=cluster.moment(saved.taken_at),
        size_bytes=saved.snapshot.size_bytes,
        nodes=holders(cluster, saved),
        stored=saved.stored,
        release=release_of(saved.snapshot.needs.runtime_version) or None,
    )
