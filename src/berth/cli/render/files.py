"""Listings of folders, and what a copy has left out."""

import stat
import time
from typing import TYPE_CHECKING

from berth.cli.render.output import Table, note, print_data

if TYPE_CHECKING:
    from berth import Entry

_MAX_NAMED = 20
_TYPE_BITS = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}


def print_entries(entries: "list[Entry]", output: str | None) -> None:
    if output:
        print_data({"items": [vars(entry) for entry in entries]}, output)
    else:
        Table(["MODE", "SIZE", "MODIFIED", "NAME"]).print(map(_row, entries))


def note_left_out(names: list[str]) -> None:
    for name in names[:_MAX_NAMED]:
        note(f"Left out {name[:200]}: it is a device, or a link that leads out of the copy.")
    if names[_MAX_NAMED:]:
        note(f"Left out {len(names) - _MAX_NAMED:,} more.")


def _row(entry: "Entry") -> tuple[object, ...]:
    try:
        modified = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))
    except (OverflowError, OSError, ValueError):
        modified = ""
    mode = stat.filemode(_TYPE_BITS.get(entry.type, 0) | entry.mode & 0o7777)
    return mode, entry.size, modified, entry.name + (f" -> {entry.target}" if entry.target else "")
