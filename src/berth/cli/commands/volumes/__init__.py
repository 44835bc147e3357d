"""`berth volume`."""

import click

from berth.cli.commands.volumes.files import cp, ls, rm
from berth.cli.commands.volumes.recover import recover


@click.group(commands=[ls, cp, rm, recover])
def volume() -> None:
    """Reach into volumes, and recover them."""
