"""The outbound rule that each sandbox has now: what its workload asks for, as far as its namespace and its node allow.

A launch has the rule of its moment. A later one goes with the attempt's orders, and its node reports when that holds.
"""

from berth.core.policy.base import Proposal, policy_of
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.model.attempts import Launch, OutboundChange, OutboundReport, Phase
from berth.model.errors import Forbidden
from berth.model.names import Key
from berth.model.runtimes import CAPABILITIES
from berth.model.spec.tasks import PUBLIC, Outbound


def closure(cluster: Cluster, namespace: str) -> str | None:
    """If a namespace's network is closed, a sentence that says so."""
    closing = (key for key, quota in cluster.quotas.get(namespace, {}).items() if quota.closes_network)
    if key := min(closing, default=None):
        return f'An admin has closed the network of the namespace "{namespace}", by Quota "{key.name}".'
    return None


def obstacle(cluster: Cluster) -> str | None:
    """If there are nodes for sandboxes, and none of them can give one a network: why."""
    infos = (node.record.info for node in cluster.nodes.working.values())
    lacking = None
    for info in (each for each in infos if any(CAPABILITIES[name].own_network for name in each.runtimes)):
        if not info.no_outbound:
            return None
        lacking = f'No node can give a sandbox a network. On "{info.name}": {info.no_outbound} Then restart its agent.'
    return lacking


def refuse_if_closed(proposal: Proposal, key: Key, rule: Outbound, before: Outbound | None) -> None:
    """A rule that stays as it was is let through, so that the rest of a spec can still be changed."""
    if rule.allow and rule != before and (cause := closure(proposal.cluster, key.namespace)):
        raise Forbidden(f"{key} asks for outbound connections. {cause} Write `outbound: deny`, or ask that admin.")


def granted(cluster: Cluster, launch: Launch, node: Node) -> Launch:
    """A new launch, with no more of a network than it may have."""
    namespace = launch.workload.namespace
    if closure(cluster, namespace):
        return launch.cut_off()
    rule = _granted(cluster, namespace, node, launch.task.outbound)
    return launch if rule is launch.task.outbound else launch.with_outbound(rule)


def _granted(cluster: Cluster, namespace: str, node: Node, asked: Outbound) -> Outbound:
    if not asked.allow:
        return asked
    if closure(cluster, namespace):
        return Outbound()
    if node.record.info.changes_outbound:
        return asked
    # Its agent would ignore `deny`, and fail on a name.
    cidrs = tuple(each for each in asked.allow if "/" in each and not (each == PUBLIC and asked.deny))
    return asked if cidrs == asked.allow else Outbound(allow=cidrs, dns=False)


def review(cluster: Cluster, attempt: Attempt) -> None:
    """Order a change if its rule is no longer the right one."""
    launch = attempt.launch
    if not launch.task.runtime_can.own_network:
        return
    workload = cluster.owner(attempt)
    asked = policy_of(cluster, workload).outbound(cluster, workload, attempt) if workload else attempt.outbound
    rule = _granted(cluster, launch.workload.namespace, cluster.nodes[attempt.node], asked)
    if rule != attempt.outbound:
        _order(cluster, attempt, rule, after=attempt.outbound_change.number if attempt.outbound_change else 0)


def take_report(cluster: Cluster, attempt: Attempt, report: OutboundReport | None) -> None:
    if report == attempt.outbound_report:
        return
    attempt.outbound_report, change = report, attempt.outbound_change
    if report and report.number > (change.number if change else 0):  # The database has been restored.
        _order(cluster, attempt, attempt.outbound, after=report.number)
    elif report and report.problem:
        cluster.record_event(attempt.launch.workload, "OutboundFailed", report.problem, attempt.id)
    _mark_changed(cluster, attempt)


def _order(cluster: Cluster, attempt: Attempt, rule: Outbound, *, after: int) -> None:
    attempt.outbound_change = OutboundChange(after + 1, rule)
    cluster.save(attempt)
    cluster.order(attempt)
    _mark_changed(cluster, attempt)


def _mark_changed(cluster: Cluster, attempt: Attempt) -> None:
    for key in (attempt.launch.workload, *cluster.quotas.get(attempt.launch.workload.namespace, ())):
        cluster.mark_changed(key)


def failure(cluster: Cluster, attempt: Attempt) -> str | None:
    """Why its last change is not worth waiting for."""
    change, report = attempt.outbound_change, attempt.outbound_report
    if change and not cluster.nodes[attempt.node].record.info.changes_outbound:
        return f'The agent of node "{attempt.node}" is too old to change its outbound rule while it runs.'
    if change and report and report.number == change.number and report.problem:
        return f'Node "{attempt.node}" cannot change its outbound rule, and goes on trying. {report.problem}'
    return None


def delay(cluster: Cluster, attempt: Attempt) -> str | None:
    """None if its last change is in force."""
    if (change := attempt.outbound_change) is None or attempt.outbound_report == OutboundReport(change.number):
        return None
    is_fenced = attempt.phase is Phase.LOST and attempt.launch.single_writer and attempt.fenced_at <= cluster.now
    if is_fenced and not change.rule.allow:  # Its node keeps it frozen until it has been cut off.
        return None
    return failure(cluster, attempt) or f'Node "{attempt.node}" has yet to change its outbound rule.'
