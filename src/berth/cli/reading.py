"""How a command reads what follows `-f`, in any format, and the options that fill a foreign file's gaps."""

import os
from pathlib import Path

import click

from berth.cli.options import F
from berth.cli.output import note
from berth.formats.files import Bundle
from berth.formats.foreign import read_files
from berth.formats.foreign.context import Context, Verb


def _read_swaps(ctx: click.Context, param: click.Parameter, swaps: tuple[str, ...]) -> dict[str, str]:
    images = {}
    for swap in swaps:
        old, _, new = swap.rpartition("=")  # An artifact's URL may have one too; an image has none.
        if not (old and new):
            raise click.BadParameter(f'"{swap}" is not OLD=NEW.')
        images[old] = new
    return images


def foreign_options(command: F) -> F:
    """Passed as `node`, `images` and `commands`."""
    text = "What a Mantis job runs in place of its Java artifact. N= picks a stage. May be repeated."
    command = click.option("--command", "commands", multiple=True, metavar="[N=]COMMAND", help=text)(command)
    text = "Run NEW wherever a file has the image OLD. May be repeated."
    swaps = click.option("--image", "images", multiple=True, metavar="OLD=NEW", callback=_read_swaps, help=text)
    text = "The node for the workloads of an Ankaios manifest, as its --agent."
    return click.option("--node", metavar="NAME", help=text)(swaps(command))


def read(
    verb: Verb,
    files: tuple[str, ...],
    namespace: str | None,
    node: str | None,
    images: dict[str, str],
    commands: tuple[str, ...],
) -> Bundle:
    context = Context(verb, namespace, node, images, commands, os.environ)
    bundle = read_files(files, context)
    if verb != "delete":  # What a field does is of no concern to its deletion.
        for warning in dict.fromkeys([*context.warnings, *_relative_paths(commands)]):
            note(warning)
    return bundle


def _relative_paths(commands: tuple[str, ...]) -> list[str]:
    words = (word for command in commands for word in command.replace("=", " ").split() if "." in word)
    return [
        f'warning: --command: a worker runs in a folder of its own, without "{word}". Write {Path(word).absolute()}.'
        for word in words
        if not word.startswith("/") and os.path.isfile(word)  # noqa: PTH113 (Path raises on a word that is too long)
    ]
