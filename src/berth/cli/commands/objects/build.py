"""`berth build`."""

from pathlib import Path
from typing import Any

import click

from berth.cli import options
from berth.cli.render.columns import reference
from berth.cli.render.output import echo, note
from berth.client import Json, connect
from berth.model.names import Kind, check_name
from berth.model.quantities import seconds


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "-t",
    "--tag",
    "name",
    required=True,
    metavar="NAME",
    callback=options.parsed_by(check_name),
    help="The image's name.",
)
@click.option(
    "-f", "--file", "dockerfile", type=click.Path(dir_okay=False, path_type=Path), help="[default: DIR/Dockerfile]"
)
@options.namespace_option()
@click.option(
    "--build-arg", "arguments", multiple=True, metavar="K=V", callback=options.read_pairs, help="May be repeated."
)
@click.option("--target", metavar="STAGE", help="The stage to build, if not the last.")
@click.option("--no-cache", is_flag=True, help="Run every step.")
@click.option("--outbound", metavar="deny|allow|HOST,...", help="What its steps may call.  [default: allow]")
@click.option("--memory", default="4Gi", show_default=True, metavar="QUANTITY", help="The limit for its steps.")
@click.option("--registry-secret", metavar="SECRET", help="Has the `username` and `password` for FROM's registry.")
@click.option(
    "--timeout",
    "timeout_s",
    default="1h",
    show_default=True,
    metavar="DURATION",
    callback=options.parsed_by(seconds),
    help="When it is given up.",
)
def build(name: str, folder: Path, outbound: str | None, **choices: Any) -> None:
    """Build an image from a Dockerfile, in a sandbox. Tasks of its namespace then run it as `image: built:NAME`."""
    rule = outbound if outbound in (None, "deny", "allow") else [each.strip() for each in str(outbound).split(",")]
    with connect() as client:
        built = client.build(name, folder, outbound=rule, on_line=_print_line, **choices)
    echo(f"{reference(Kind.IMAGE, name)} built, as version {built['version']}")


def _print_line(line: Json) -> None:
    note(f"  {click.unstyle(line['text']).expandtabs()}" if line.get("isOutput") else line["text"])
