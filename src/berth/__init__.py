"""Berth: a workload orchestrator. `berth.connect()` and `berth.connect_async()` give clients of its API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth.client import AsyncClient, Client, connect, connect_async
    from berth.client.sandbox.actors import AsyncActor
    from berth.client.sandbox.commands import AsyncCommand
    from berth.client.sandbox.results import (
        ActorInfo,
        CommandFailed,
        CommandInfo,
        Endpoint,
        Entry,
        Output,
        Result,
        Snapshot,
    )
    from berth.client.sandbox.sync import Actor, Command
    from berth.model.errors import (
        BerthError,
        Conflict,
        Expired,
        Forbidden,
        Invalid,
        NotFound,
        TimedOut,
        Unauthorized,
        Unavailable,
    )

__all__ = [
    "Actor",
    "ActorInfo",
    "AsyncActor",
    "AsyncClient",
    "AsyncCommand",
    "BerthError",
    "Client",
    "Command",
    "CommandFailed",
    "CommandInfo",
    "Conflict",
    "Endpoint",
    "Entry",
    "Expired",
    "Forbidden",
    "Invalid",
    "NotFound",
    "Output",
    "Result",
    "Snapshot",
    "TimedOut",
    "Unauthorized",
    "Unavailable",
    "connect",
    "connect_async",
]

# The lightest first.
_HOMES = ("model.errors", "client", "client.sandbox.results", "client.sandbox.sync")


def __getattr__(name: str) -> object:
    # Every part of Berth imports this package, and most have no use for the client.
    for home in _HOMES if name in __all__ else ():
        if found := getattr(import_module(f"berth.{home}"), name, None):
            return found
    raise AttributeError(f"module 'berth' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
