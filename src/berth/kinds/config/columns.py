"""Configs and Secrets in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, field
from berth.model.names import Kind


def _keys(item: Json) -> list[str]:
    """Of a Config, or of a Secret, which is shown without its values."""
    return list(item["spec"].get("keys") or item["spec"].get("data") or ())


_DATA = Display(
    {"KEYS": lambda item: len(_keys(item)), "GENERATION": field("metadata", "generation")},
    wide={"NAMES": lambda item: ",".join(_keys(item))},
    hidden=("REASON", "SEEN"),
)
DISPLAYS = {Kind.CONFIG: _DATA, Kind.SECRET: _DATA}
