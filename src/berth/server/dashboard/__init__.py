"""The dashboard's pages, which need no token: all that they show comes from the API, which does."""

from aiohttp import web

from berth.server.routes.table import Services


def mount(application: web.Application, services: Services) -> None:
    """Add the pages to the server's routes."""
