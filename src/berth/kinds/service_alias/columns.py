"""ServiceAliases in the CLI's tables."""

from berth.kinds.table_cells import Display, Json
from berth.model.names import Kind


def _ports(alias: Json) -> str:
    ports = alias["spec"].get("ports") or ()
    return ",".join(f"{each['port']}:{each.get('targetPort') or each['port']}" for each in ports) or "all"


DISPLAYS = {
    Kind.SERVICE_ALIAS: Display(
        {"TO": lambda alias: ",".join(alias["status"]["targets"]), "PORTS": _ports},
        wide={"ALLOW FROM": lambda alias: ",".join(alias["spec"].get("allowFrom") or ())},
        hidden=("REASON", "SEEN"),
    )
}
