"""Keeping a database's URL, which may hold a password, out of `ps` and away from other programs."""

import os
import re
import sys
from pathlib import Path

DATABASE_VARIABLE = "BERTH_DATABASE"


def conceal(url: str | Path | None) -> None:
    """If a password is among this process's arguments, it starts again with the URL in its environment instead."""
    os.environ.pop(DATABASE_VARIABLE, None)
    if not (isinstance(url, str) and re.search(r"://[^/@]*:.*@|[?&]\w*password=", url)):
        return
    words, kept = iter(sys.orig_argv), []
    for word in words:
        if word == "--database":
            next(words, None)
        elif not word.startswith("--database="):
            kept.append(word)
    if kept != sys.orig_argv:
        os.execve(sys.executable, [sys.executable, *kept[1:]], os.environ | {DATABASE_VARIABLE: url})
