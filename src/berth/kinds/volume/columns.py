"""Volumes in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, age, field, joined, size
from berth.model.names import Kind


def _used(volume: Json) -> str | None:
    """It is measured at each copy, so it has an age unless that is current."""
    status = volume["status"]
    if not status.get("copiedAt"):
        return None
    used = size(status["usedBytes"])
    return f"{used} ({age(status['copiedAt'])} ago)" if status.get("unsavedSince") else used


def _copy(volume: Json) -> str | None:
    status = volume["status"]
    if status.get("unsavedSince") is None:
        return "current" if status.get("copiedAt") else None
    return f"{age(status['unsavedSince'])} behind"


DISPLAYS = {
    Kind.VOLUME: Display(
        {
            "SIZE": field("spec", "size"),
            "USED": _used,
            "NODE": field("status", "node"),
            "COPY": _copy,
            "USERS": joined("status", "users"),
        },
        wide={"OWNER": field("status", "owner"), "WRITER": field("status", "writer")},
        hidden=("SEEN",),
    )
}
