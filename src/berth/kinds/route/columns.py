"""Routes in the CLI's tables."""

from berth.kinds.table_cells import Display, Json, field
from berth.model.names import Kind


def _paths(route: Json) -> str:
    def shown(path: Json) -> str:
        return f"{path['prefix']}={path['to']}" + (f":{path['port']}" if path.get("port") else "")

    return ",".join(map(shown, route["spec"]["paths"])) or "actors"


DISPLAYS = {
    Kind.ROUTE: Display(
        {
            "HOST": field("spec", "host"),
            "PATHS": _paths,
            "CERTIFICATE": field("status", "certificate"),
            "EXPIRES": lambda route: (route["status"].get("expiresAt") or "").partition("T")[0],
        },
        hidden=("SEEN",),
    )
}
