from berth.core.policy.base import Notes, WorkloadPolicy
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.workloads.references import resolve
from berth.core.workloads.status import fill_in, why_not_running
from berth.model.api.status import State, Status
from berth.model.names import Kind
from tests.sim.daemon_set.handlers import DaemonSetHandlers
from tests.sim.daemon_set.record import DaemonSetRecord


class DaemonSetStatus(Status, kw_only=True):
    ready: int = 0
    wanted: int = 0


class DaemonSetPolicy(WorkloadPolicy[DaemonSetRecord]):
    record, status_type, handlers = DaemonSetRecord, DaemonSetStatus, DaemonSetHandlers()

    def plan(self, cluster, daemons):
        spec = daemons.manifest.spec
        program = resolve(cluster, daemons.key.namespace, spec.task)
        run = {
            SlotKey(slot, daemons.version): AttemptTemplate(program=program, recovery=spec.recovery, only_node=name)
            for slot, name in enumerate(daemons.nodes)
            if name in cluster.nodes
        }
        return Plan(run=run, gang=frozenset())  # Each is placed alone, so a full node holds up no other.

    def status(self, cluster, daemons):
        ready, wanted = sum(attempt.ready for attempt in cluster.current(daemons)), len(cluster.nodes)
        state = State.FAILED if daemons.failure else State.RUNNING if ready == wanted else State.PENDING
        status = DaemonSetStatus(state=state, ready=ready, wanted=wanted)
        return fill_in(status, cluster, daemons, daemons.failure or why_not_running(cluster, daemons))

    def explain(self, cluster, daemons, status, target):
        return Notes(after=[f"It runs on {status.ready} of {status.wanted} nodes."])


POLICIES = {Kind.DAEMON_SET: DaemonSetPolicy()}
