"""The client of Berth's HTTP API.

    clients    `Client` and `AsyncClient`: the API's routes, and `actors`
    actors/    commands, files, ports and snapshots
    api        one method for each route
    transport/ connections, fail-over and retries

It uses the standard library alone, so a copy of the package works in a sandbox where nothing is installed.
"""

from berth.client.api import ALL_NAMESPACES, Json
from berth.client.clients import AsyncClient, Client, connect, connect_async

__all__ = ["ALL_NAMESPACES", "AsyncClient", "Client", "Json", "connect", "connect_async"]
