"""`berth usage`."""

from typing import Literal

import click

from berth.cli import options
from berth.cli.render.output import Table, note, print_data
from berth.client import connect
from berth.kinds.quota.columns import RUNNING, TOTALS
from berth.kinds.table_cells import Columns, field, size

_PARTS: Columns = {
    "STORED": lambda usage: [f"{sort} {size(count)}" for sort, count in usage["storage"]["parts"].items() if count]
}
_COLUMNS: dict[str, Columns] = {
    "namespace": RUNNING | TOTALS | _PARTS,
    "queue": RUNNING,
    "workload": {"WORKLOAD": field("workload")} | RUNNING,
}


@click.command()
@click.option("--by", type=click.Choice(list(_COLUMNS)), default="namespace", help="What each row is for.")
@options.namespace_option()
@options.all_namespaces_option
@options.output_option("json", "yaml")
def usage(
    by: Literal["namespace", "queue", "workload"], namespace: str, all_namespaces: bool, output: str | None
) -> None:
    """Show what a namespace runs and stores now, against its Quota if it has one."""
    with connect() as client:
        items = client.usage(by=by, namespace="*" if all_namespaces else namespace)
    if output:
        print_data({"items": items}, output)
    elif items:
        columns = {"NAMESPACE": field("namespace")} | _COLUMNS[by]
        Table(list(columns)).print([cell(item) for cell in columns.values()] for item in items)
    else:
        note("Nothing is running.")
