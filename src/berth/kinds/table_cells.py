"""What the columns of a kind are made of. Each cell is a function of an object, as the API gives it."""

import time
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from berth.model.quantities import show_seconds

Json = dict[str, Any]
Cell = Callable[[Json], object]
Columns = dict[str, Cell]


class Display(NamedTuple):
    """How the CLI shows a kind, beyond the columns that all kinds have."""

    columns: Columns
    wide: Columns = {}
    hidden: tuple[str, ...] = ()
    """Those of the common columns that would always be empty."""
    progress: Callable[[Json], str] | None = None
    """Sums up a status. A wait for such a kind also tells of each instance as it comes and goes."""
    history: Columns | None = None
    """Of a spec in `berth rollout history`, if the kind is scaled and rolled out."""


def age(moment: str | None) -> str | None:
    if moment is None:
        return None
    elapsed_s = time.time() - datetime.fromisoformat(moment).timestamp()
    return show_seconds(elapsed_s) if elapsed_s >= 1 else "0s"


def time_until(moment: str | None) -> str | None:
    return moment and f"in {show_seconds(max(datetime.fromisoformat(moment).timestamp() - time.time(), 1))}"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.{1 if count < 10 * scale else 0}f} {unit}"
    return f"{count:.0f} B"


def field(*path: str) -> Callable[[Json], Any]:
    def read(item: Any) -> Any:
        for name in path:
            item = (item or {}).get(name)
        return item

    return read


def pairs(*path: str) -> Cell:
    return lambda item: ",".join(f"{key}={value}" for key, value in (field(*path)(item) or {}).items())


def joined(*path: str) -> Cell:
    return lambda item: ",".join(field(*path)(item) or ())


def each(name: str, cell: Cell) -> Cell:
    """A line for each entry of a list in the status."""
    return lambda item: [cell(entry) for entry in item["status"].get(name, ())]


def node_names(item: Json) -> str:
    return ",".join(sorted({instance["node"] for instance in item["status"].get("instances", ())}))
