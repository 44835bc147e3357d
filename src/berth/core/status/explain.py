"""`berth why`: an object's status in sentences, with what it waits for and what the user can do."""

from berth.core.records import ActorRecord, Attempt, JobRecord, ServiceRecord, Stored, StreamRecord, Workload
from berth.core.scheduling.status import why_waiting
from berth.core.snapshots.releases import is_outdated
from berth.core.state import Cluster
from berth.core.status.views import history
from berth.model.api.status import Explanation, NodeStatus, Object, Reason, State, Status
from berth.model.names import Kind
from berth.model.quantities import show_seconds
from berth.model.releases import release_of

MAX_ATTEMPTS_SHOWN = 10


def explain(cluster: Cluster, shown: Object, record: Stored | None) -> Explanation:
    status = shown.status
    lines = status.message.splitlines() if status.message else []
    if isinstance(record, Workload):
        if line := cluster.lines.of(record.key):
            place, waiting = cluster.lines.place_of(record.key)
            where = f'in Queue "{line.ask.queue}"' if line.ask.queue else "for the same room"
            lines.append(f"It is number {place} of {waiting} that wait {where}.")
        if (
            isinstance(record, JobRecord)
            and record.last_eviction
            and record.last_eviction not in (status.message or "")
        ):
            lines.append(f"It was last interrupted so: {record.last_eviction}")
        lines += [_progress(cluster, each) for each in cluster.attempts_of(record)[:MAX_ATTEMPTS_SHOWN]]
        if not lines and (past := history(cluster, record)):
            lines.append(f'Its last attempt, on node "{past[-1].node}": {past[-1].message}')
    if record and record.key.kind is Kind.QUEUE:
        queued = sorted(cluster.lines.in_queue(record.key.name), key=lambda line: line.order)
        lines += [f"{line.head} waits. {why_waiting(cluster, line).message}" for line in queued[:MAX_ATTEMPTS_SHOWN]]
    if isinstance(record, ActorRecord) and status.state is State.SUSPENDED and status.reason is None:
        lines.append("It holds no worker. A request wakes it.")
    if isinstance(record, ActorRecord) and record.latest and is_outdated(cluster, record.latest.snapshot):
        release = release_of(record.latest.snapshot.needs.runtime_version)
        lines.append(f"It stays on gVisor {release}, which its nodes have moved on from, until it is resumed --fresh.")
    if isinstance(status, NodeStatus):
        lines += [risk for each in status.releases.values() for risk in each.risks.values()]
    return Explanation(
        state=status.state,
        reason=status.reason,
        lines=lines or ["Nothing is wrong, and nothing is waiting."],
        advice=_advice(shown, record),
    )


def _progress(cluster: Cluster, attempt: Attempt) -> str:
    place = f'stage "{attempt.stage}", index {attempt.index}' if attempt.stage else f"index {attempt.index}"
    text = (
        f'Attempt {attempt.id} ({place}) on node "{attempt.node}" has been {attempt.phase} for '
        f"{show_seconds(cluster.now - attempt.since)}"
    )
    if attempt.deadline is not None:
        return f"{text}; its deadline is in {show_seconds(attempt.deadline - cluster.now)}."
    return f"{text}; it goes on if the node returns before it is replaced." if attempt.recoverable else f"{text}."


def _way_back(status: Status, actor: ActorRecord, target: str) -> str | None:
    awake = status.state is State.UNRESPONSIVE
    can_go_back = actor.previous or (awake and actor.latest)
    ways = f"{'--previous to go back one snapshot, or ' if can_go_back else ''}--fresh to start anew"
    resume = f"`berth actor resume {target}`"
    if awake:
        return f"Wait if it is at work. If not, run `berth actor suspend {target}`, and then {resume} with {ways}."
    if status.state is State.CRASHED:
        return f"Run {resume} to try again. Add {ways}."
    if status.state is State.SUSPENDED and status.reason is Reason.NOT_ANSWERING:
        return f"A request wakes it where it left off. If it is hung, run {resume} with {ways}."
    return None


def _advice(shown: Object, record: Stored | None) -> str | None:
    name, namespace = shown.metadata.name, shown.metadata.namespace
    target = name if namespace in (None, "default") else f"{name} -n {namespace}"
    if isinstance(record, ActorRecord) and (advice := _way_back(shown.status, record, target)):
        return advice
    if isinstance(record, ServiceRecord) and record.stalled:
        return f"Run `berth rollout undo {target}` to go back, or apply a mended spec."
    if isinstance(record, StreamRecord) and record.stalled:
        return f"Run `berth rollout undo stream/{target}` to go back, or apply a mended spec."
    if shown.status.state is State.FAILED:
        kind = shown.kind.lower()
        return f"Read `berth logs {kind} {target}`, then apply a mended spec, or delete it and apply it again."
    if shown.status.reason is Reason.NO_CAPACITY:
        return "It starts by itself when there is room. `berth get nodes` shows what is taken."
    if isinstance(shown.status, NodeStatus):
        return next((f"On that node: {each.mend}" for each in shown.status.releases.values() if each.mend), None)
    return None
