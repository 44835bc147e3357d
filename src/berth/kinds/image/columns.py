"""Images in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, age, field, size
from berth.model.names import Kind


def _size(image: Json) -> str | None:
    return None if (count := image["status"].get("sizeBytes")) is None else size(count)


DISPLAYS = {
    Kind.IMAGE: Display(
        {"BASE": field("status", "base"), "SIZE": _size, "BUILT": lambda image: age(image["status"].get("builtAt"))},
        wide={"VERSION": field("status", "version")},
        hidden=("SEEN",),
    )
}
