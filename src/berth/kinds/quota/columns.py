"""Quotas, and a namespace's usage, in the CLI's tables."""

from berth.kinds.table_cells import Cell, Columns, Display, Json, field, size
from berth.model.names import Kind


def _of(used: object, limit: object) -> str:
    return str(used) if limit is None else f"{used}/{limit}"


def _running(usage: Json) -> list[str]:
    running, nominal = usage["running"], usage["nominal"]
    return [f"{each}={_of(running.get(each, 0), nominal.get(each))}" for each in sorted(running | nominal)]


def _storage(usage: Json) -> str:
    limit = usage["storage"]["limitBytes"]
    return _of(size(usage["storage"]["usedBytes"]), None if limit is None else size(limit))


def _in_status(cell: Cell) -> Cell:
    return lambda quota: cell(quota["status"]["usage"])


RUNNING: Columns = {"QUEUE": field("queue"), "RUNNING": _running}
TOTALS: Columns = {"ACTORS": lambda usage: _of(usage["actors"], usage["actorsLimit"]), "STORAGE": _storage}

_USAGE = {header: _in_status(cell) for header, cell in (RUNNING | TOTALS).items()}

DISPLAYS = {Kind.QUOTA: Display(_USAGE | {"NETWORK": field("spec", "network")}, hidden=("SEEN",))}
