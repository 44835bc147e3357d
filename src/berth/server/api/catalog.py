"""Every route. Importing a module of routes is what enters them in the table."""

from berth.server.api.routes import (  # noqa: F401
    actors,
    backups,
    changes,
    cluster,
    guests,
    link,
    logs,
    metrics,
    needs,
    nodes,
    objects,
    occupancy,
    overview,
    queues,
    rollouts,
    search,
    sessions,
    snapshots,
    streams,
    tokens,
    waits,
)
from berth.server.api.table import ROUTES

__all__ = ["ROUTES"]
