"""`berth queue`: stopping a queue, and letting it go on."""

from typing import Literal

import click

from berth.cli import options
from berth.cli.render.columns import reference
from berth.cli.render.output import say
from berth.client import connect
from berth.model.names import Kind

_name_argument = options.name_argument(Kind.QUEUE)


@click.group()
def queue() -> None:
    """Hold, drain and release queues."""


@queue.command()
@_name_argument
def hold(name: str) -> None:
    """Admit nothing new from a queue. What runs goes on."""
    _stop(name, "hold", "held")


@queue.command()
@_name_argument
def drain(name: str) -> None:
    """Hold a queue, and send what runs back to wait in it."""
    _stop(name, "drain", "is being drained")


@queue.command()
@_name_argument
def release(name: str) -> None:
    """Let a queue admit work again, after a hold or a drain."""
    _stop(name, "none", "released")


def _stop(name: str, stop: Literal["hold", "drain", "none"], outcome: str) -> None:
    with connect() as client:
        client.stop_queue(name, stop)
    say(f"{reference(Kind.QUEUE, name)} {outcome}")
