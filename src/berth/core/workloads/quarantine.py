"""Quarantine for a node that takes work and cannot start it.

The evidence is failures of the platform's sort, for several workloads, with no good start between them. A broken
program gives none: its failures are of the other sort, and one that has failed so on another node just before says
more about itself than about this one.
"""

from berth.core.records.attempts import Attempt
from berth.core.records.objects import Slot
from berth.core.state.cluster import Cluster, QuarantineOf
from berth.core.state.nodes import Node
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.quantities import show_seconds

WORKLOADS = 3
WITHIN_S = 300.0
QUARANTINE_S = 60.0

WHY = f"It could not start {WORKLOADS} different workloads, so it is offered no work for {show_seconds(QUARANTINE_S)}."

_NODE_FAULTS = (Reason.ACCEPT_TIMEOUT, Reason.HOST_ERROR)


def note_failure(cluster: Cluster, attempt: Attempt, slot: Slot, ending: Ending) -> None:
    if attempt.started_at is not None or ending.reason not in _NODE_FAULTS or slot.avoid not in (None, attempt.node):
        return
    node = cluster.nodes[attempt.node]
    recent = {owner: at for owner, at in node.failed_starts.items() if at > cluster.now - WITHIN_S}
    node.failed_starts = dict(list((recent | {attempt.owner: cluster.now}).items())[-WORKLOADS:])
    others = (each for each in cluster.nodes.values() if each is not node)
    if len(node.failed_starts) < WORKLOADS or node.quarantined:
        return
    if any(each.takes_work and not (each.quarantined or each.record.cordoned) for each in others):
        node.quarantined = True
        cluster.timers.set(QuarantineOf(node.name), cluster.now + QUARANTINE_S)
        cluster.record_event(node.key, Reason.SET_ASIDE, f"{WHY} The last: {ending.message}")
        cluster.mark_changed(node.key)


def clear(cluster: Cluster, node: Node) -> None:
    node.failed_starts = {}
    if node.quarantined:
        node.quarantined, cluster.dirty.schedule = False, True
        cluster.timers.set(QuarantineOf(node.name), None)
        cluster.mark_changed(node.key)
