"""A Quota is ready once it holds for all that runs in its namespace."""

from berth.core.policy.base import Notes, Policy
from berth.core.policy.handlers import Handlers
from berth.core.records.attempts import Attempt
from berth.core.records.objects import QuotaRecord
from berth.core.state.cluster import Cluster
from berth.core.status.explain import MAX_ATTEMPTS_SHOWN
from berth.core.workloads import outbound
from berth.model.api.status import Reason, State, Status
from berth.model.names import Kind


class QuotaHandlers(Handlers):
    def on_changed(self, cluster: Cluster) -> None:
        for attempt in cluster.attempts.values():
            outbound.review(cluster, attempt)


class QuotaPolicy(Policy[QuotaRecord]):
    record, handlers = QuotaRecord, QuotaHandlers()

    def status(self, cluster: Cluster, quota: QuotaRecord, /) -> Status:
        status = Status(state=State.READY, observed_generation=quota.generation)
        if behind := _behind(cluster, quota):
            status.state, status.reason = State.PENDING, Reason.UPDATING
            status.message = f"Sandboxes whose outbound rule has yet to change: {len(behind)}."
        return status

    def explain(self, cluster: Cluster, quota: QuotaRecord, status: Status, target: str, /) -> Notes:
        first = _behind(cluster, quota)[:MAX_ATTEMPTS_SHOWN]
        return Notes(after=[f"{each.launch.workload}: {outbound.delay(cluster, each)}" for each in first])


def _behind(cluster: Cluster, quota: QuotaRecord) -> list[Attempt]:
    its = (each for each in cluster.attempts.values() if each.launch.workload.namespace == quota.key.namespace)
    return [each for each in its if outbound.delay(cluster, each)]


POLICIES = {Kind.QUOTA: QuotaPolicy()}
