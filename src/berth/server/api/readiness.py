"""What the server that leads checks before it says that it can take work."""

from berth.model.errors import Unavailable
from berth.net.health import has_free_space
from berth.server.api.table import Services


def of_leader(services: Services) -> dict[str, bool]:
    control, own = services.control, services.own_node
    try:
        cluster = control.cluster
    except Unavailable:
        cluster = None
    checks = {
        "leader": not control.deposed,
        "store": cluster is not None,
        "disk": has_free_space(*services.disks),
        "restore": not (cluster and cluster.on_hold),
    }
    if own:
        checks["node"] = bool(cluster and own in cluster.nodes and cluster.nodes[own].takes_work)
    return checks
