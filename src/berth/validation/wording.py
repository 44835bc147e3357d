"""How a refusal names its field, and shows the user's text: briefly, and with nothing that a terminal would obey."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from berth.model.errors import FieldPath, Invalid

NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_MAX_SHOWN_CHARS = 80


@contextmanager
def within(path: FieldPath) -> Iterator[None]:
    """A refusal from inside is about a field below `path`."""
    try:
        yield
    except Invalid as error:
        raise Invalid(error.message, path=(*path, *error.path)) from None


def excerpt(text: str) -> str:
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MAX_SHOWN_CHARS])
    return shown if len(text) <= _MAX_SHOWN_CHARS else f"{shown}..."


def quoted(text: str) -> str:
    return f'"{excerpt(text)}"'


def dotted(path: FieldPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{excerpt(step)}" for step in path)
    return "".join(steps).removeprefix(".")


def sort_of(value: object) -> str:
    """As `described`, for a place where a stray secret may have ended up."""
    return "text" if isinstance(value, str | int | float) else described(value)


def described(value: object) -> str:
    """What was found where something else was expected."""
    match value:
        case None:
            return "null"
        case dict():
            return "a map"
        case list() | tuple():
            return "a list"
        case bool():
            return quoted(str(value).lower())
        case str() | int() | float():
            return quoted(str(value))
        case _:
            return f"a {type(value).__name__}"
