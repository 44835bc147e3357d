"""The outbound rule that each sandbox has now: what its workload asks for, as far as its namespace and its node allow.

A launch has the rule of its moment. A later one goes with the attempt's orders, and its node reports when that holds.
"""

from collections.abc import Iterable
from functools import partial

from berth.core.policy.base import Proposal, policy_of
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.model.attempts import Launch, OutboundChange, OutboundReport, Phase
from berth.model.destinations import beyond_leave, within_leave
from berth.model.errors import Forbidden
from berth.model.names import Key
from berth.model.runtimes import CAPABILITIES
from berth.model.spec.cluster_objects import Quota
from berth.model.spec.tasks import PUBLIC, Outbound

_MAX_SHOWN = 8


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


def leave_of(cluster: Cluster, namespace: str) -> frozenset[str]:
    """The private networks that its sandboxes may list. Each of its Quotas adds some."""
    quotas = cluster.quotas.get(namespace, {}).values()
    return frozenset(cidr for quota in quotas for cidr in quota.manifest.spec.private_networks)


def lack_of_leave(rule: Outbound, namespace: str, leave: Iterable[str]) -> str | None:
    """If a rule lists private networks that its namespace may not have, sentences that say so and give the mend."""
    if not (lacking := beyond_leave(rule, leave)):
        return None
    listed = ", ".join(map(str, lacking[:_MAX_SHOWN]))
    metadata = f"{{name: private-networks, namespace: {namespace}}}"
    quota = f"{{apiVersion: berth/v1, kind: Quota, metadata: {metadata}, spec: {{privateNetworks: [{listed}]}}}}"
    return (
        f'Its outbound rule lists {listed}, which is private, and the namespace "{namespace}" has no permission for '
        f"that. An admin of all namespaces can give it, by applying: {quota}"
    )


def refuse_if_closed(proposal: Proposal, key: Key, rule: Outbound, before: Outbound | None) -> None:
    """A rule that stays as it was is let through, so that the rest of a spec can still be changed."""
    if rule.allow and rule != before and (cause := closure(proposal.cluster, key.namespace)):
        raise Forbidden(f"{key} asks for outbound connections. {cause} Write `outbound: deny`, or ask that admin.")


def refuse_without_leave(proposal: Proposal, key: Key, rule: Outbound, before: Outbound | None) -> None:
    """Likewise. A Quota in the same apply counts."""
    if rule == before or not beyond_leave(rule, ()):
        return
    keys = (*proposal.cluster.quotas.get(key.namespace, ()), *proposal.coming)
    quotas = (proposal.new(each) for each in keys if each.namespace == key.namespace)
    leave = (cidr for quota in quotas if isinstance(quota, Quota) for cidr in quota.spec.private_networks)
    if cause := lack_of_leave(rule, key.namespace, leave):
        raise Forbidden(f"{key}: {cause}")


def granted(cluster: Cluster, launch: Launch, node: Node) -> Launch:
    """A new launch, with no more of a network than it may have, for itself or for the warm instances that follow it."""
    return launch.narrowed(partial(_granted, cluster, launch.workload.namespace, node))


def _granted(cluster: Cluster, namespace: str, node: Node, asked: Outbound) -> Outbound:
    if not asked.allow:
        return asked
    if closure(cluster, namespace):
        return Outbound()
    rule = within_leave(asked, leave_of(cluster, namespace))
    if node.record.info.changes_outbound:
        return rule
    # Its agent would ignore `deny`, fail on a name, and resolve any name under any rule.
    cidrs = tuple(each for each in rule.allow if "/" in each and not (each == PUBLIC and rule.deny))
    return rule if cidrs == rule.allow and PUBLIC in cidrs else Outbound(allow=cidrs, dns=False)


def asked_for(cluster: Cluster, attempt: Attempt) -> Outbound:
    workload = cluster.owner(attempt)
    return policy_of(cluster, workload).outbound(cluster, workload, attempt) if workload else attempt.outbound


def review(cluster: Cluster, attempt: Attempt) -> None:
    """Order a change if its rule is no longer the right one."""
    launch = attempt.launch
    if not launch.task.runtime_can.own_network:
        return
    rule = _granted(cluster, launch.workload.namespace, cluster.nodes[attempt.node], asked_for(cluster, attempt))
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


def unaware_standbys(cluster: Cluster, namespace: str) -> list[str]:
    """A sentence for each ended sandbox that its node could start again by itself, under a rule that is too wide."""
    sentences = []
    for key, ended in cluster.nodes.standby.items():
        workload = cluster.workload(key) if key.namespace == namespace else None
        if workload and any(rule.allow for rule in workload.manifest.outbound_rules.values()):
            nodes = filter(None, (cluster.nodes.get(each.node) for each in ended))
            unaware = (node for node in nodes if not (node.link and node.link.knows_marks))
            sentences += [f'{key}: Node "{node.name}" could restart it, and has yet to hear.' for node in unaware]
    return sentences


def take_revision(cluster: Cluster, node: Node, revision: int) -> None:
    """A node has said which orders it has had."""
    if node.link and not node.link.knows_marks and revision >= node.link.marks_sent_at:
        node.link.knows_marks = True
        for key in (key for quotas in cluster.quotas.values() for key in quotas) if node.standby else ():
            cluster.mark_changed(key)
