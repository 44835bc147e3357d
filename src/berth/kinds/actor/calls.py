"""The wake that the server begins by itself, when the API is asked for a command or a file in a sleeping actor."""

from berth.core.events import KindRequest
from berth.core.placement.fitting import fits_now
from berth.core.reconcile import replan
from berth.core.state.cluster import Cluster
from berth.kinds.actor import deadlines, wakes
from berth.kinds.actor.record import ActorRecord


class CallArrived(KindRequest, frozen=True):
    """A call is on its way to a node, which will ask for the actor too, and is told of any obstacle then."""

    node: str

    def execute(self, cluster: Cluster) -> None:
        actor = cluster.require(ActorRecord, self.key)
        if actor.wake or actor.failure or cluster.live(actor) or deadlines.obstacle(cluster, actor):
            return
        wakes.wake(cluster, cluster.nodes[self.node], actor)
        if _would_evict(cluster, actor):
            # A node tells which of its actors it has lately used before it asks, and the victim is chosen by that.
            wakes.clear_wake(cluster, actor)


def _would_evict(cluster: Cluster, actor: ActorRecord) -> bool:
    if not any(cluster.pools.idle.values()):
        return False
    replan(cluster)
    group = cluster.pending.of(actor.key)
    return group is not None and not fits_now(cluster, group.request)
