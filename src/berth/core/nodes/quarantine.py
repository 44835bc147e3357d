"""Setting aside a node that takes work and cannot start it.

The evidence is failures of the platform's sort, for several workloads, with no good start between them. A broken
program gives none: its failures are of the other sort, and one that has failed so on another node just before says
more about itself than about this one.
"""

from berth.core.records import Attempt, Slot
from berth.core.state import AsideOf, Cluster, Node
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.quantities import show_seconds

WORKLOADS = 3
WITHIN_S = 300.0
ASIDE_S = 60.0

WHY = f"It could not start {WORKLOADS} different workloads, so it is offered no work for {show_seconds(ASIDE_S)}."

_NODE_FAULTS = (Reason.ACCEPT_TIMEOUT, Reason.HOST_ERROR)


def note_failure(cluster: Cluster, attempt: Attempt, slot: Slot, ending: Ending) -> None:
    if attempt.started_at is not None or ending.reason not in _NODE_FAULTS or slot.avoid not in (None, attempt.node):
        return
    node = cluster.nodes[attempt.node]
    recent = {owner: at for owner, at in node.failed_starts.items() if at > cluster.now - WITHIN_S}
    node.failed_starts = dict(list((recent | {attempt.owner: cluster.now}).items())[-WORKLOADS:])
    others = (each for each in cluster.nodes.values() if each is not node)
    if len(node.failed_starts) < WORKLOADS or node.set_aside:
        return
    if any(each.takes_work and not (each.set_aside or each.record.cordoned) for each in others):
        node.set_aside = True
        cluster.timers.set(AsideOf(node.name), cluster.now + ASIDE_S)
        cluster.announce(node.key, Reason.SET_ASIDE, f"{WHY} The last: {ending.message}")
        cluster.show(node.key)


def clear(cluster: Cluster, node: Node) -> None:
    node.failed_starts = {}
    if node.set_aside:
        node.set_aside, cluster.to_schedule = False, True
        cluster.timers.set(AsideOf(node.name), None)
        cluster.show(node.key)
