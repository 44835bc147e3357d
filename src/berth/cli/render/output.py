"""All that the CLI prints passes through here, so that users' text cannot steer the terminal."""

import codecs
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

import click

_GAP = "   "
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_BETWEEN_SPACING = re.compile(r"[^\t\r\n]+")


def printable(text: str) -> str:
    """`text` on one line, with control characters spelt out as escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def echo(text: str = "") -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    """One line to standard error, for what is no part of the result."""
    click.echo(printable(text), err=True)


def echo_lines(message: str, *, err: bool = False) -> None:
    """Later lines, such as a runtime's own words, are indented: none can pass for a message of Berth's."""
    click.echo("\n  ".join(map(printable, message.rstrip().split("\n"))), err=err)


def print_error(message: str) -> None:
    echo_lines(message, err=True)


def print_log(chunks: Iterable[bytes]) -> None:
    """Byte for byte into a file or a pipe. A terminal gets text: no colours, and other controls spelt out."""
    if sys.stdout.isatty():
        texts = (_COLOUR.sub("", text) for text in codecs.iterdecode(chunks, "utf-8", "backslashreplace"))
        chunks = (_BETWEEN_SPACING.sub(lambda run: printable(run[0]), text).encode() for text in texts)
    for chunk in chunks:
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()


class Table:
    """Aligned columns that can be printed a batch at a time. A column only ever grows wider.

    A cell that is a list takes a line for each of its items.
    """

    def __init__(self, headers: Sequence[str], indent: str = "") -> None:
        self._headers = headers
        self._indent = indent
        self._widths = [len(header) for header in headers]
        self.empty = True

    def print(self, rows: Iterable[Sequence[object]]) -> None:
        lines = [line for row in rows for line in _lines(row)]
        if not lines:
            return
        if self.empty:
            lines.insert(0, list(self._headers))
            self.empty = False
        for line in lines:
            self._widths = [max(width, len(cell)) for width, cell in zip(self._widths, line, strict=True)]
        padded = (_GAP.join(map(str.ljust, line, self._widths)).rstrip() for line in lines)
        click.echo("\n".join(self._indent + line for line in padded))


def _lines(row: Sequence[object]) -> Iterator[Sequence[str]]:
    stacks = ((cell or [None]) if isinstance(cell, list) else [cell] for cell in row)
    texts = (["-" if item in (None, "") else printable(str(item)) for item in stack] for stack in stacks)
    return zip_longest(*texts, fillvalue="")


def print_data(value: object, form: str) -> None:
    """Print as `json`, `yaml`, or `line`: JSON on one line."""
    if form == "yaml":
        click.echo(as_yaml(value), nl=False)
    else:
        click.echo(json.dumps(value, indent=2 if form == "json" else None))


def print_items(batches: Iterable[list[Any]], form: str) -> None:
    """Print `{"items": [...]}` as JSON or YAML, holding one batch at a time."""
    empty = True
    for batch in filter(None, batches):
        if form == "yaml":
            click.echo(("items:\n" if empty else "") + as_yaml(batch), nl=False)
        else:
            items = textwrap.indent(",\n".join(json.dumps(item, indent=2) for item in batch), "    ")
            click.echo(('{\n  "items": [\n' if empty else ",\n") + items, nl=False)
        empty = False
    if empty:
        print_data({"items": []}, form)
    elif form == "json":
        click.echo("\n  ]\n}")


def as_yaml(value: object) -> str:
    import yaml  # It takes longer to import than a table takes to print.

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

        def write_double_quoted(self, text: str, split: bool = True) -> None:
            # YAML would leave some as they are, such as those that reverse the text after them.
            self.allow_unicode = text.replace("\n", "").isprintable()
            super().write_double_quoted(text, split)
            self.allow_unicode = True

    def text(dumper: Dumper, value: str) -> yaml.ScalarNode:
        style = '"' if not value.replace("\n", "").isprintable() else "|" if "\n" in value else None
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)

    Dumper.add_representer(str, text)
    return yaml.dump(value, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=110)
