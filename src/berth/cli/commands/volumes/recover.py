"""`berth volume recover`: going on without data that is out of reach."""

import click

from berth.cli import options
from berth.cli.render.output import echo
from berth.client import connect


@click.command()
@click.argument("target", metavar="VOLUME")
@options.namespace_option()
@click.option("--dry-run", is_flag=True, help="Only say what would be lost.")
def recover(target: str, namespace: str, dry_run: bool) -> None:
    """Go on from the last copy of a volume whose node or disk is lost, and say how much that loses.

    VOLUME is a Volume's name, KIND/NAME[/INDEX][/KEY] for a workload's own, or node/NAME for all on a node. For a
    service or a stream, it also lets replicas that are not running leave their host folders.
    """
    with connect() as client:
        for loss in client.recover_volume(target, namespace=namespace, dry_run=dry_run):
            echo(f"{loss} (dry run)" if dry_run else loss)
