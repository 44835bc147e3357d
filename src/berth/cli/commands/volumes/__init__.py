"""`berth volume`."""

import click

from berth.cli.commands.volumes.recover import recover


@click.group(commands=[recover])
def volume() -> None:
    """Reach into volumes, and recover them."""
