"""The command that answers "would it fit, and where" from files alone."""

import click
import msgspec

from berth.cli import manifest_files, options
from berth.cli.render.output import Table, note, print_items
from berth.kinds.job.simulate import Forecast, simulate
from berth.model.names import Kind


@click.command()
@manifest_files.file_options(required=True)
@manifest_files.namespace_option
@options.output_option("json", "yaml")
def plan(files: manifest_files.Files, namespace: str | None, output: str | None) -> None:
    """Show where the files' Jobs would go on the files' Nodes. Needs no server.

    Jobs are submitted in order, so each finds the room and quota that earlier ones left. `dependsOn` and `suspend`
    are ignored. The exit code is 0 whether or not they fit.
    """
    bundle = files.read("plan", namespace)
    documents = bundle.manifests(namespace, also=[Kind.NODE])
    with bundle.locating():
        forecasts = simulate(documents)
    if output:
        print_items([msgspec.to_builtins(forecasts)], output)
    elif forecasts:
        Table(("JOB", "FITS", "WHERE, OR WHY NOT")).print(map(_row, forecasts))
    else:
        note("There is no Job to place. Add one to the files.")


def _row(forecast: Forecast) -> tuple[str, str, str]:
    if forecast.fits:
        return forecast.name, "yes", " ".join(f"{node}={members}" for node, members in forecast.nodes.items())
    return forecast.name, "no", " ".join((forecast.message or "").splitlines())
