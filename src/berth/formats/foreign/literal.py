"""Command lines from systems that, unlike Berth, put nothing in the place of `$(VAR)`."""

import re
from collections.abc import Iterable

_REFERENCE = re.compile(r"\$\([A-Za-z_][A-Za-z0-9_.-]*\)")


def literal(words: Iterable[str]) -> list[str]:
    return [_REFERENCE.sub(r"$\g<0>", word) for word in words]
