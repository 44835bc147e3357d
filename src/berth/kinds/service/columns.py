"""Services in the CLI's tables."""

import shlex

from berth.kinds.table_cells import Display, field, node_names
from berth.model.names import Kind

DISPLAYS = {
    Kind.SERVICE: Display(
        {
            "READY": lambda service: f"{service['status']['ready']}/{service['status']['replicas']}",
            "UPDATED": field("status", "updated"),
            "RESTARTS": field("status", "restarts"),
            "GENERATION": field("metadata", "generation"),
        },
        wide={
            "RUNTIME": field("spec", "task", "runtime"),
            "IMAGE": field("spec", "task", "image"),
            "NODES": node_names,
            "TCP": field("spec", "tcpPort"),
            "EXIT": field("status", "exitCode"),
        },
        progress="{ready}/{replicas} ready, {updated} updated".format_map,
        history={"IMAGE": field("task", "image"), "COMMAND": lambda spec: shlex.join(spec["task"].get("command", ()))},
    )
}
