"""Berth: a workload orchestrator. `berth.connect()` and `berth.connect_async()` give clients of its API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from berth.client import AsyncClient as AsyncClient
    from berth.client import Client as Client
    from berth.client import connect as connect
    from berth.client import connect_async as connect_async
    from berth.client.actors.actors import AsyncActor as AsyncActor
    from berth.client.actors.blocking import Actor as Actor
    from berth.client.actors.blocking import Command as Command
    from berth.client.actors.blocking import FileWatch as FileWatch
    from berth.client.actors.code import CodeContext as CodeContext
    from berth.client.actors.code import CodeError as CodeError
    from berth.client.actors.code import CodeFailed as CodeFailed
    from berth.client.actors.code import Display as Display
    from berth.client.actors.code import Execution as Execution
    from berth.client.actors.commands import AsyncCommand as AsyncCommand
    from berth.client.actors.results import ActorInfo as ActorInfo
    from berth.client.actors.results import CommandFailed as CommandFailed
    from berth.client.actors.results import CommandInfo as CommandInfo
    from berth.client.actors.results import Endpoint as Endpoint
    from berth.client.actors.results import Entry as Entry
    from berth.client.actors.results import FileEvent as FileEvent
    from berth.client.actors.results import Output as Output
    from berth.client.actors.results import Result as Result
    from berth.client.actors.results import Snapshot as Snapshot
    from berth.client.actors.results import Usage as Usage
    from berth.client.actors.watches import AsyncFileWatch as AsyncFileWatch
    from berth.client.volumes import AsyncVolume as AsyncVolume
    from berth.client.volumes import Volume as Volume
    from berth.model.errors import BerthError as BerthError
    from berth.model.errors import Conflict as Conflict
    from berth.model.errors import Expired as Expired
    from berth.model.errors import Forbidden as Forbidden
    from berth.model.errors import Invalid as Invalid
    from berth.model.errors import NotFound as NotFound
    from berth.model.errors import OverQuota as OverQuota
    from berth.model.errors import TimedOut as TimedOut
    from berth.model.errors import TooManyRequests as TooManyRequests
    from berth.model.errors import Unauthorized as Unauthorized
    from berth.model.errors import Unavailable as Unavailable
else:
    # Each name is imported at its first use: every part of Berth imports this package, and most need no client.
    _EXPORTS = {
        "client": "AsyncClient Client connect connect_async",
        "client.actors.actors": "AsyncActor",
        "client.actors.blocking": "Actor Command FileWatch",
        "client.actors.code": "CodeContext CodeError CodeFailed Display Execution",
        "client.actors.commands": "AsyncCommand",
        "client.actors.results": (
            "ActorInfo CommandFailed CommandInfo Endpoint Entry FileEvent Output Result Snapshot Usage"
        ),
        "client.actors.watches": "AsyncFileWatch",
        "client.volumes": "AsyncVolume Volume",
        "model.errors": (
            "BerthError Conflict Expired Forbidden Invalid NotFound OverQuota TimedOut TooManyRequests Unauthorized "
            "Unavailable"
        ),
    }
    _MODULE_OF = {name: f"berth.{module}" for module, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'berth' has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
