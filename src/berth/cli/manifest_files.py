"""How a command reads what follows `-f`, in any format, and the options that fill a foreign file's gaps."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any

import click

from berth.cli import options
from berth.cli.render.output import note
from berth.client.location import own_namespace
from berth.formats.files import Bundle
from berth.formats.foreign import read_files
from berth.formats.foreign.context import ReadContext, Verb

Command = Callable[..., object]


@dataclass(frozen=True)
class Files:
    """The files that a command was given, with what fills their gaps."""

    names: tuple[str, ...]
    node: str | None
    images: dict[str, str]
    commands: tuple[str, ...]

    def read(self, verb: Verb, namespace: str | None) -> Bundle:
        default = namespace if verb == "convert" else namespace or own_namespace()
        context = ReadContext(verb, default, self.node, self.images, self.commands, os.environ)
        bundle = replace(read_files(self.names, context), default_namespace=default)
        if verb != "delete":  # What a field does is of no concern to its deletion.
            for warning in dict.fromkeys([*context.warnings, *_relative_paths(self.commands)]):
                note(warning)
        return bundle


def file_options(*, required: bool) -> Callable[[Command], Command]:
    """`-f`, `--node`, `--image` and `--command`, passed together as `files`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "-f",
            "--filename",
            "paths",
            multiple=True,
            required=required,
            type=click.Path(readable=False),
            help="A YAML or JSON file, a folder of them, or - for standard input. May be repeated.",
        )
        @click.option(
            "--node", metavar="NAME", help="The node for the workloads of an Ankaios manifest, as its --agent."
        )
        @click.option(
            "--image",
            "images",
            multiple=True,
            metavar="OLD=NEW",
            callback=_read_image_overrides,
            help="Run NEW wherever a file has the image OLD. May be repeated.",
        )
        @click.option(
            "--command",
            "commands",
            multiple=True,
            metavar="[N=]COMMAND",
            help="What a Mantis job runs in place of its Java artifact. N= picks a stage. May be repeated.",
        )
        @wraps(command)
        def gathered(**given: Any) -> object:
            files = Files(*map(given.pop, ("paths", "node", "images", "commands")))
            return command(files=files, **given)

        return gathered

    return decorate


namespace_option = options.namespace_option(None, "The namespace of documents that name none.")


def _read_image_overrides(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    images = {}
    for pair in pairs:
        old, _, new = pair.rpartition("=")  # An artifact's URL may have one too; an image has none.
        if not (old and new):
            raise click.BadParameter(f'"{pair}" is not OLD=NEW.')
        images[old] = new
    return images


def _relative_paths(commands: tuple[str, ...]) -> list[str]:
    words = (word for command in commands for word in command.replace("=", " ").split() if "." in word)
    return [
        f'warning: --command: a worker runs in a folder of its own, without "{word}". Write {Path(word).absolute()}.'
        for word in words
        if not word.startswith("/") and os.path.isfile(word)  # noqa: PTH113 (Path raises on a word that is too long)
    ]
