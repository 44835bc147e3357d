"""Volumes in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, age, field, joined, size
from berth.model.names import Kind


def _copy(volume: Json) -> str | None:
    status = volume["status"]
    if status.get("unsavedSince") is None:
        return "current" if status.get("copiedAt") else None
    return f"{age(status['unsavedSince'])} behind"


DISPLAYS = {
    Kind.VOLUME: Display(
        {
            "SIZE": field("spec", "size"),
            "USED": lambda volume: size(volume["status"]["usedBytes"]) if volume["status"].get("copiedAt") else None,
            "NODE": field("status", "node"),
            "COPY": _copy,
            "USERS": joined("status", "users"),
        },
        wide={"OWNER": field("status", "owner"), "WRITER": field("status", "writer")},
        hidden=("SEEN",),
    )
}
