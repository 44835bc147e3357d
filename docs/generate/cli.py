"""The page of commands, from the same texts as `--help`."""

import inspect
import textwrap
from collections.abc import Iterator

import click

from berth.cli import berth

from .markdown import link, one_line, table

INTRODUCTION = """\
Every command takes `--help`. [Conventions](conventions.md) has the short forms of kinds, the exit codes and the
environment variables."""

_VERBATIM = "\b\n"
"""How click marks a paragraph that must not be wrapped."""


def render() -> Iterator[str]:
    commands = list(_commands(click.Context(berth, info_name="berth")))
    yield "# Commands"
    yield INTRODUCTION
    summaries = ((link(_heading(each)), each.command.get_short_help_str(limit=200)) for each in commands)
    yield table(("Command", "Summary"), summaries)
    for context in commands:
        yield from _section(context)


def _commands(context: click.Context) -> Iterator[click.Context]:
    """Every command that is not a group, in the order of `--help`."""
    group = context.command
    if not isinstance(group, click.Group):
        yield context
        return
    for name in group.list_commands(context):
        if command := group.get_command(context, name):
            yield from _commands(click.Context(command, context, info_name=name))


def _heading(context: click.Context) -> str:
    return f"`{context.command_path}`"


def _section(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"## {_heading(context)}"
    yield f"```\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith(_VERBATIM):
            yield f"```\n{paragraph.removeprefix(_VERBATIM)}\n```"
        else:
            yield textwrap.fill(one_line(paragraph), 120, break_on_hyphens=False)
    records = (each.get_help_record(context) for each in command.params if isinstance(each, click.Option))
    yield table(("Option", "Meaning"), ((f"`{flags}`", text) for flags, text in filter(None, records)))
