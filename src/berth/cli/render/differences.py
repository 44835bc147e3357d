"""How the differences of a dry run read: a line for a field, and a unified diff for text of several lines."""

import json
from collections.abc import Iterator
from difflib import unified_diff

from berth.client import Json

_SECRET = "(secret)"


def difference_lines(difference: Json) -> Iterator[str]:
    path, old, new = difference["path"], difference["old"], difference["new"]
    sign = "+" if old is None else "-" if new is None else "~"
    texts = [value for value in (old, new) if value is not None]
    if all(isinstance(text, str) for text in texts) and any("\n" in text.strip() for text in texts):
        yield f"{sign} {path}:"
        hunks = list(unified_diff(_lines(old), _lines(new), lineterm="", n=2))[2:]  # Less the two file names.
        yield from (f"    {line.expandtabs(4)}" for line in hunks)
    else:
        yield f"{sign} {path}: {' -> '.join(dict.fromkeys(map(_shown, texts)))}"


def _lines(text: str | None) -> list[str]:
    return [] if text is None else text.split("\n")


def _shown(value: object) -> str:
    return _SECRET if value == _SECRET else json.dumps(value, ensure_ascii=False)
