"""A Quota is ready once it holds for all that runs in its namespace."""

from berth.core.policy.base import Notes, Policy, Proposal
from berth.core.policy.handlers import Handlers
from berth.core.records.attempts import Attempt
from berth.core.records.objects import QuotaRecord
from berth.core.state.cluster import Cluster
from berth.core.status.explain import MAX_ATTEMPTS_SHOWN
from berth.core.tenants import charging, hosts, quotas, usage
from berth.core.workloads import outbound
from berth.model.api.status import Reason, State, Status
from berth.model.api.usage import NamespaceUsage
from berth.model.names import Kind
from berth.model.spec.cluster_objects import Queue, Quota


class QuotaStatus(Status, kw_only=True):
    usage: NamespaceUsage
    """Of its namespace, against all of that's Quotas. Builds' uploads are left out."""


class QuotaHandlers(Handlers):
    def on_resumed(self, cluster: Cluster) -> None:
        charging.review(cluster)

    def on_changed(self, cluster: Cluster) -> None:
        charging.review(cluster)
        cluster.namespaces.changed = True
        for attempt in cluster.attempts.values():
            outbound.review(cluster, attempt)


class QuotaPolicy(Policy[QuotaRecord]):
    record, status_type, handlers = QuotaRecord, QuotaStatus, QuotaHandlers()

    def validate(self, proposal: Proposal, quota: Quota, /) -> None:
        hosts.refuse_overlap(proposal, quota)
        for other in quotas.proposed(proposal, quota.key.namespace):
            if quota.spec.queue and other.spec.queue and other.spec.queue.lower() != quota.spec.queue.lower():
                cause = f'{other.key} names "{other.spec.queue}", and a namespace has one queue'
                proposal.refuse(quota.key, ("spec", "queue"), f"{cause}. Change that, or remove this.")

    def status(self, cluster: Cluster, quota: QuotaRecord, /) -> QuotaStatus:
        [used], queue = usage.of_namespaces(cluster, {quota.key.namespace: 0}), quota.manifest.spec.queue
        status = QuotaStatus(state=State.READY, observed_generation=quota.generation, usage=used)
        if queue and cluster.setting(Queue, queue) is None:
            status.reason, status.message = Reason.QUEUE_UNUSABLE, f'Queue "{queue}" does not exist, so its work waits.'
        elif full := quotas.why_no_actors(cluster, quota.key.namespace, 1):
            status.reason, status.message = Reason.EXCEEDS_QUOTA, full
        if behind := [*_behind(cluster, quota), *outbound.unaware_standbys(cluster, quota.key.namespace)]:
            status.state, status.reason = State.PENDING, Reason.UPDATING
            status.message = f"Sandboxes whose outbound rule has yet to change: {len(behind)}."
        return status

    def explain(self, cluster: Cluster, quota: QuotaRecord, status: Status, target: str, /) -> Notes:
        first = _behind(cluster, quota)[:MAX_ATTEMPTS_SHOWN]
        standbys = outbound.unaware_standbys(cluster, quota.key.namespace)[:MAX_ATTEMPTS_SHOWN]
        return Notes(after=[*(f"{each.launch.workload}: {outbound.delay(cluster, each)}" for each in first), *standbys])


def _behind(cluster: Cluster, quota: QuotaRecord) -> list[Attempt]:
    its = (each for each in cluster.attempts.values() if each.launch.workload.namespace == quota.key.namespace)
    return [each for each in its if outbound.delay(cluster, each)]


POLICIES = {Kind.QUOTA: QuotaPolicy()}
