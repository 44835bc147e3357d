"""The part of a status that every kind reads off its attempts in the same way."""

from typing import TypeVar

from berth.core.lifecycle import Fault, fault_of
from berth.core.placement.fitting import why_waiting
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SnapshotRef, Workload
from berth.core.snapshots.replication import holders, is_durable
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.volumes import status as volume_status
from berth.core.workloads.disks import blame_disks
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
    match attempt.phase:
        case Phase.ASSIGNED | Phase.STARTING:
            return State.RESUMING if attempt.launch.wakes_on_request else State.STARTING
        case Phase.RUNNING if attempt.unready:
            return State.STARTING
        case Phase.RUNNING if attempt.unresponsive:
            return State.UNRESPONSIVE
        case Phase.RUNNING:
            return State.FROZEN if attempt.id in cluster.attempts.frozen else State.RUNNING
        case Phase.CHECKPOINTING:
            return State.SUSPENDING
        case Phase.STOPPING:
            saved = attempt.ending and attempt.ending.reason is Reason.SUSPENDED
            return State.SUSPENDING if saved else State.STOPPING
        case _:
            return State.UNKNOWN


def possibly_running(cluster: Cluster, workload: Workload) -> list[Attempt]:
    """Attempts that may well be running on a silent node, with nothing in their place. A single writer is frozen."""
    lost = [its for its in cluster.attempts_of(workload) if its.phase is Phase.LOST and not its.launch.single_writer]
    filled = {attempt.slot for attempt in cluster.live(workload)} if lost else ()

    def unreplaced_replica(attempt: Attempt) -> bool:
        away, last = cluster.nodes[attempt.node].link is None, workload.slots[attempt.slot].history[-1]
        return attempt.launch.restarts_on_node and away and attempt.slot not in filled and last.attempt == attempt.id

    return [attempt for attempt in lost if attempt.recoverable or unreplaced_replica(attempt)]


def why_not_running(cluster: Cluster, workload: Workload) -> Ending | None:
    """What keeps a workload from running in full: a lost node, a wait, a slow start, or a failure that it retries."""
    if hold := cluster.pending.on_volumes.get(workload.key):
        return hold.cause
    if lost := possibly_running(cluster, workload):
        absence, group = cluster.nodes[lost[0].node].record.absence, cluster.pending.of(workload.key)
        silence = absence.message if absence else f'Node "{lost[0].node}" is not connected.'
        return Ending(Reason.NODE_LOST, f"{silence} {why_waiting(cluster, group).message}" if group else silence)
    if dependency := cluster.pending.on_dependencies.get(workload.key):
        return dependency
    if group := cluster.pending.of(workload.key):
        return blame_disks(cluster, group, why_waiting(cluster, group))
    if slow := next((each for each in cluster.live(workload) if each.progress and each.phase is Phase.STARTING), None):
        return Ending(Reason.PREPARING, f'On node "{slow.node}": {slow.progress}')
    current = (each for each in cluster.live(workload) if each.generation == workload.version or each.stage)
    started = {attempt.slot for attempt in current if attempt.started_at}
    for index, slot in workload.slots.items():
        if slot.consecutive_failures and slot.history and not slot.done and index not in started:
            ending = slot.history[-1].ending
            if fault_of(ending.reason) is not Fault.NONE:
                pause_s = slot.retry_at - cluster.now
                retry = f"Trying again in {show_seconds(pause_s)}." if pause_s > 0 else "Trying again."
                return Ending(ending.reason, f"{ending.message}\n{retry}", ending.exit_code)
    return None


def fill_in(status: S, cluster: Cluster, workload: Workload, cause: Ending | None) -> S:
    """Add to a kind's status its cause, its live attempts and its age."""
    if workload.deleting:
        status.state, cause = State.STOPPING, Ending(Reason.STOPPED, "It is being deleted.")
    shown = (*cluster.live(workload), *possibly_running(cluster, workload))
    status.volumes = volume_status.views(cluster, workload)
    if cause := cause or volume_status.trouble(cluster, workload, shown) or _loosely_pinned(cluster, shown):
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
            since=cluster.moment(attempt.shown_since),
            exclusive_cpus=_exclusive_cpus(attempt),
        )
        for attempt in sorted(shown, key=lambda attempt: attempt.slot)
    ]
    if heard := [cluster.nodes[attempt.node].record.heard_at for attempt in shown]:
        status.observed_at = cluster.moment(min(heard))
    return status


def not_enforced(node: Node) -> str:
    return f"{node.key} may make no cpusets, so it pins by affinity, which a task can undo, and binds no memory."


def _exclusive_cpus(attempt: Attempt) -> str | None:
    pinning = attempt.launch.pinning
    return show_cpus(pinning.whole.exclusive) if pinning and pinning.held else None


def _loosely_pinned(cluster: Cluster, attempts: tuple[Attempt, ...]) -> Ending | None:
    for node in (cluster.nodes[attempt.node] for attempt in attempts if attempt.launch.pinning):
        if not node.record.info.has_cpusets:
            return Ending(Reason.NOT_ENFORCED, not_enforced(node))
    return None


def snapshot_view(cluster: Cluster, saved: SnapshotRef | None) -> SnapshotView | None:
    if saved is None:
        return None
    return SnapshotView(
        id=saved.snapshot.id,
        taken_at=cluster.moment(saved.taken_at),
        size_bytes=saved.snapshot.size_bytes,
        nodes=holders(cluster, saved),
        stored=is_durable(cluster, saved),
        missing=saved.snapshot.id in cluster.files.missing,
        release=release_of(saved.snapshot.needs.runtime_version) or None,
    )
