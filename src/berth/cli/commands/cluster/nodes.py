"""`berth node`: taking a node out of service, and putting it back."""

import click

from berth.cli import options
from berth.cli.render.columns import reference
from berth.cli.render.output import echo
from berth.client import connect
from berth.model.names import Kind


@click.group()
def node() -> None:
    """Cordon, drain and uncordon nodes."""


@node.command()
@options.name_argument(Kind.NODE)
def cordon(name: str) -> None:
    """Place nothing new on a node. What runs there goes on."""
    with connect() as client:
        client.cordon(name)
    echo(f"{reference(Kind.NODE, name)} cordoned")


@node.command()
@options.name_argument(Kind.NODE)
def uncordon(name: str) -> None:
    """Let a node take work again, after a cordon or a drain."""
    with connect() as client:
        client.uncordon(name)
    echo(f"{reference(Kind.NODE, name)} uncordoned")


@node.command()
@options.name_argument(Kind.NODE)
@options.timeout_option
def drain(name: str, timeout_s: float) -> None:
    """Cordon a node, and wait until it is empty and the server has copies of its snapshots and volumes."""
    with connect() as client:
        client.drain(name, timeout_s=timeout_s)
    echo(f"{reference(Kind.NODE, name)} drained")
