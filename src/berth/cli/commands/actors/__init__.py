"""Commands for actors."""

from collections.abc import Callable
from functools import wraps

from berth.cli import options
from berth.client import connect
from berth.model.names import Kind


def pass_actor(command: Callable[..., object]) -> Callable[..., object]:
    """Take `NAME` and `-n`, and call the command with that actor's handle, on an open client."""

    @options.name_and_namespace(Kind.ACTOR)
    @wraps(command)
    def connected(name: str, namespace: str, **others: object) -> object:
        with connect() as client:
            return command(client.actors.named(name, namespace=namespace), **others)

    return connected
