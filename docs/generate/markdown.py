"""The pieces of Markdown that the pages are made of."""

import re
from collections.abc import Iterable, Sequence


def one_line(text: str | None) -> str:
    return " ".join((text or "").split())


def link(heading: str) -> str:
    """A link to a heading on the same page, with the anchor that GitHub gives it."""
    anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
    return f"[{heading}](#{anchor})"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """It is empty if there are no rows."""
    body = [_row(cells) for cells in rows]
    return "\n".join([_row(head), "|---" * len(head) + "|", *body]) if body else ""


def choices(values: Iterable[object]) -> str:
    *others, last = (f"`{value}`" for value in values)
    return f"{', '.join(others)} or {last}" if others else last


def bounded(name: str, low: float | None, high: float | None) -> str:
    """A number's type with its range."""
    if low is None:
        return name
    return f"{name}, {low:,.0f} or more" if high is None else f"{name}, {low:,.0f} to {high:,.0f}"


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(one_line(cell).replace("|", r"\|") for cell in cells) + " |"
