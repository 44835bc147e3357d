"""Streams and their stages in the CLI's tables."""

import shlex

from berth.kinds.table_cells import Cell, Columns, Display, each, field, node_names, size, time_until
from berth.model.names import Kind


def _rate(value: float | None) -> str | None:
    return None if value is None else f"{value:.{1 if 0 < value < 10 else 0}f}/s"


def _counter(name: str) -> Cell:
    """A stage whose workers count nothing shows no zeros."""
    return lambda stage: stage["counters"].get(name, 0) if stage.get("counters") else None


STAGE: Columns = {
    "STAGE": field("name"),
    "WORKERS": lambda stage: f"{stage['running']}/{stage['workers']}",
    "RATE": lambda stage: _rate(stage.get("rate")),
    "DROP-RATE": lambda stage: _rate(stage.get("dropRate")),
    "CPU": lambda stage: None if stage.get("cpu") is None else f"{stage['cpu']:.2f}",
    "MEMORY": lambda stage: None if stage.get("memoryBytes") is None else size(stage["memoryBytes"]),
    **{
        name.upper(): _counter(name)
        for name in ("received", "emitted", "dropped", "unsent", "malformed", "late", "errors")
    },
    "METRICS": lambda stage: ",".join(f"{name}={value:g}" for name, value in stage.get("metrics", {}).items()),
}

DISPLAYS = {
    Kind.STREAM: Display(
        {
            **{name: each("stages", STAGE[name]) for name in ("STAGE", "WORKERS", "RATE", "DROPPED")},
            "SUBSCRIBERS": field("status", "subscribers"),
            "RESUBMITS": field("status", "resubmits"),
            "SERVING": field("status", "servingGeneration"),
        },
        wide={
            **{
                name: each("stages", STAGE[name]) for name in ("CPU", "MEMORY", "UNSENT", "MALFORMED", "LATE", "ERRORS")
            },
            "GENERATION": field("metadata", "generation"),
            "NODES": node_names,
            "NEXT": lambda stream: time_until(stream["status"].get("nextAt")),
        },
        progress=lambda status: ", ".join(map("{name} {running}/{workers}".format_map, status.get("stages", ()))),
        history={
            "STAGES": lambda spec: ",".join(stage["name"] for stage in spec["stages"]),
            "PARAMETERS": lambda spec: shlex.join(map("=".join, spec.get("parameters", {}).items())),
        },
    )
}
