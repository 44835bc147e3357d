"""`berth why`: an object's status in sentences, with what it waits for and what the user can do."""

from collections.abc import Sequence

from berth.core.placement.fitting import why_waiting
from berth.core.policy.base import policy_for
from berth.core.records.attempts import Attempt
from berth.core.records.objects import Stored, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.pending import PendingGroup
from berth.core.status import waiting
from berth.core.status.redaction import redact_lines
from berth.core.status.views import history
from berth.core.volumes import status as volume_status
from berth.core.workloads import failed_calls, outbound
from berth.core.workloads.disks import describe_disks, full_nodes_of
from berth.model.api.status import Explanation, NodeStatus, Object, Reason, State, Status
from berth.model.names import DEFAULT_NAMESPACE
from berth.model.quantities import show_seconds

MAX_ATTEMPTS_SHOWN = 10
MAKE_ROOM = "Free some space on that disk, or delete actors, snapshots or jobs that you no longer need."


def explain(
    cluster: Cluster, shown: Object, record: Stored | None, server_disks: Sequence[str] = (), reader: str | None = None
) -> Explanation:
    """`server_disks` are the warnings of the server's own, which concern all work and every node.

    `reader` is the one namespace that the reader may see, or None.
    """
    status, name, namespace = shown.status, shown.metadata.name, shown.metadata.namespace
    target = name if namespace in (None, DEFAULT_NAMESPACE) else f"{name} -n {namespace}"
    notes = policy_for(cluster, shown.kind).explain(cluster, record, status, target)
    lines = status.message.splitlines() if status.message else []
    if isinstance(record, Workload):
        if group := cluster.pending.of(record.key):
            lines += waiting.explain(cluster, record.key, group, reader)
        lines += [*notes.before, *(_progress(cluster, its) for its in cluster.attempts_of(record)[:MAX_ATTEMPTS_SHOWN])]
        if not lines and (past := history(cluster, record)):
            lines.append(f'Its last attempt, on node "{past[-1].node}": {past[-1].message}')
        lines += volume_status.explain(cluster, record)
        lines += _network(cluster, record)
    lines += failed_calls.explain(cluster, record) if record else []
    lines += _waiting_for_it(cluster, notes.waiting, reader)
    disks = redact_lines(_full_disks(cluster, status, record, server_disks), reader)
    lines += [line for line in disks if line not in lines]
    advice = notes.advice or _advice(shown, target)
    return Explanation(
        state=status.state,
        reason=status.reason,
        lines=[*lines, *notes.after] or ["Nothing is wrong, and nothing is waiting."],
        advice=f"{MAKE_ROOM} {advice or ''}".strip() if disks else advice,
    )


def _waiting_for_it(cluster: Cluster, groups: Sequence[PendingGroup], reader: str | None) -> list[str]:
    own = [group for group in groups if reader in (None, group.request.namespace)]
    lines = [f"{group.head} waits. {why_waiting(cluster, group).message}" for group in own[:MAX_ATTEMPTS_SHOWN]]
    others = sum(len(group.waiters) for group in groups) - sum(len(group.waiters) for group in own)
    return [*lines, f"Workloads of other namespaces that wait: {others}."] if others else lines


def _full_disks(cluster: Cluster, status: Status, record: Stored | None, server_disks: Sequence[str]) -> list[str]:
    if isinstance(status, NodeStatus):
        return [*(disk.describe() for disk in status.disks if disk.pressure), *server_disks]
    if isinstance(record, Workload):
        return [*describe_disks(full_nodes_of(cluster, record, waits=status.state is State.PENDING)), *server_disks]
    return []


def _network(cluster: Cluster, workload: Workload) -> list[str]:
    delays = (outbound.delay(cluster, each) for each in cluster.attempts_of(workload)[:MAX_ATTEMPTS_SHOWN])
    tasks = workload.manifest.tasks.values()
    may_be_sandbox = not tasks or any(task.runtime_can.own_network for task in tasks)
    closure = outbound.closure(cluster, workload.key.namespace) if may_be_sandbox else None
    namespace, attempts = workload.key.namespace, cluster.live(workload)[:MAX_ATTEMPTS_SHOWN]
    rules = [*workload.manifest.outbound_rules.values(), *(task.outbound for task in tasks)]
    rules += [outbound.asked_for(cluster, each) for each in attempts]
    lacks = (outbound.lack_of_leave(rule, namespace, outbound.leave_of(cluster, namespace)) for rule in rules)
    return [*filter(None, (closure, *dict.fromkeys((*lacks, *delays))))]


def _progress(cluster: Cluster, attempt: Attempt) -> str:
    place = f'stage "{attempt.stage}", index {attempt.index}' if attempt.stage else f"index {attempt.index}"
    lasted = show_seconds(cluster.now - attempt.shown_since)
    text = f'Attempt {attempt.id} ({place}) on node "{attempt.node}" has been {attempt.phase} for {lasted}'
    if attempt.deadline is not None:
        return f"{text}; its deadline is in {show_seconds(attempt.deadline - cluster.now)}."
    return f"{text}; it goes on if the node returns before it is replaced." if attempt.recoverable else f"{text}."


def _advice(shown: Object, target: str) -> str | None:
    if shown.status.state is State.FAILED:
        kind = shown.kind.lower()
        return f"Read `berth logs {kind} {target}`, then apply a mended spec, or delete it and apply it again."
    if shown.status.reason is Reason.NO_CAPACITY:
        return "It starts by itself when there is room. `berth get nodes` shows what is taken."
    return None
