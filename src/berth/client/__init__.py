"""The client of Berth's HTTP API. It uses the standard library alone, since the CLI loads it on every run."""

from berth.client.api import ALL_NAMESPACES, AsyncClient, Json, connect_async
from berth.client.sync import Client, connect

__all__ = ["ALL_NAMESPACES", "AsyncClient", "Client", "Json", "connect", "connect_async"]
