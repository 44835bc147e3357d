from berth.core.policy.handlers import WorkloadHandlers
from tests.sim.daemon_set.record import DaemonSetRecord


class DaemonSetHandlers(WorkloadHandlers[DaemonSetRecord]):
    def on_nodes_changed(self, cluster):
        for daemons in cluster.each(DaemonSetRecord):
            cluster.mark_dirty(daemons.key)

    def before_plan(self, cluster, daemons):
        if new := [name for name in cluster.nodes if name not in daemons.nodes]:
            daemons.nodes += new
            cluster.save(daemons)
