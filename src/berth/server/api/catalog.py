"""Every route. Importing a module of routes is what enters them in the table."""

from berth.server.api.table import ROUTES

__all__ = ["ROUTES"]
