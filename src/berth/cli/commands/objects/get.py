"""`berth get`: prints objects a page at a time, so that a list of any length takes little memory."""

from collections.abc import Iterable, Iterator

import click

from berth.cli import options
from berth.cli.render.columns import AGES, columns, row
from berth.cli.render.output import Table, echo, note, print_data, print_error, print_items
from berth.client import ALL_NAMESPACES, Client, Json, connect
from berth.client.watch import MAX_OUTAGE_S, Identity, ObjectWatcher, identity
from berth.kinds.table_cells import Columns
from berth.model.errors import Invalid, NotFound, Unavailable
from berth.model.names import DEFAULT_NAMESPACE, Kind
from berth.model.quantities import show_seconds

_CPUS = ("cpus", "cpu")
"""No kind, but a view of nodes."""


def _complete_words(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    return options.complete_kinds(ctx, param, prefix) + (["cpus"] if "cpus".startswith(prefix.lower()) else [])


def _complete_names(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    kind = Kind.NODE if (ctx.params.get("word") or "").lower() in _CPUS else None
    return options.complete_names(kind)(ctx, param, prefix)


@click.command()
@click.argument("word", metavar="KIND", shell_complete=_complete_words)
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=_complete_names)
@options.namespace_option()
@options.all_namespaces_option
@click.option("-l", "--selector", multiple=True, metavar="K=V", help="Only objects with these labels.")
@click.option("-w", "--watch", is_flag=True, help="Go on to print each change. JSON is then one object a line.")
@options.output_option("json", "yaml", "wide")
def get(
    word: str,
    names: tuple[str, ...],
    namespace: str,
    all_namespaces: bool,
    selector: tuple[str, ...],
    watch: bool,
    output: str | None,
) -> int:
    """List the objects of a kind, such as services, actors or nodes, or show those that are named.

    `berth get cpus [NODE]` draws each node's cores, with their pools and holders.

    It exits 1 if a named object is missing. For queues, `USED` is used/nominal and includes the queues below. For
    streams, `WORKERS` is running/desired and `SERVING` is the generation that serves.

    `--watch` reconnects for up to 5 minutes, and then prints what changed meanwhile. In JSON, an object that is gone
    has `"deleted": true`.
    """
    labels = ",".join(selector) or None
    if word.lower() in _CPUS:
        if watch:
            raise Invalid("CPUs cannot be watched. Leave out -w, or use `berth get nodes -w -o json`.")
        return _get_cpus(list(dict.fromkeys(names)), labels, output)
    kind, wanted = _wanted(word, names)
    if wanted and (selector or (all_namespaces and kind.namespaced)):
        raise Invalid("A name picks one object in one namespace. Leave out the name, or -l and -A.")
    where = ALL_NAMESPACES if all_namespaces else namespace
    chosen = columns(kind, wide=output == "wide", namespaces=all_namespaces)
    if watch:
        if len(wanted) > 1:
            raise Invalid("A watch follows one object, or a list. Give one name, or choose by label with -l.")
        name = wanted[0] if wanted else None
        watcher = ObjectWatcher(connect, kind, namespace=where, selector=labels, name=name, on_outage=_note_outage)
        if output in ("json", "yaml"):
            _print_each(watcher, output)
        else:
            _print_changing_table(watcher, chosen)
        return 0
    with connect() as client:
        found = list(_each_named(client, kind, wanted, where))
        if wanted and not found:
            return 1
        pages = [{"items": found}] if wanted else client.pages(kind, namespace=where, selector=labels)
        batches = (page["items"] for page in pages)
        if output not in ("json", "yaml"):
            _print_table(batches, chosen, kind, where)
            if kind is Kind.VOLUME and not wanted:
                note("An actor's or a job's own volumes are shown by `berth describe actor NAME` or `job NAME`.")
        elif len(wanted) == 1:
            print_data(found[0], output)
        else:
            print_items(batches, output)
    return 0 if len(found) == len(wanted) else 1


def _get_cpus(names: list[str], labels: str | None, output: str | None) -> int:
    from berth.cli.render.cpus import draw  # Loads msgspec, which the other lists do without.

    if names and labels:
        raise Invalid("A name picks one node. Leave out the name, or -l.")
    with connect() as client:
        found = list(_each_named(client, Kind.NODE, names, DEFAULT_NAMESPACE))
        if names and not found:
            return 1
        nodes = iter(found) if names else client.objects(Kind.NODE, selector=labels)
        if output in ("json", "yaml"):
            views = ({"node": node["metadata"]["name"], "cpus": node["status"].get("cpus")} for node in nodes)
            if len(names) == 1:
                print_data(next(views), output)
            else:
                print_items(([view] for view in views), output)
        elif not draw(nodes):
            note("No nodes found.")
    return 0 if len(found) == len(names) else 1


def _wanted(word: str, names: tuple[str, ...]) -> tuple[Kind, list[str]]:
    if not names and "/" not in word:
        return Kind.parse(word), []
    subjects = options.named_subjects(word, names)
    if len({kind for kind, _ in subjects}) > 1:
        raise Invalid("`berth get` shows one kind at a time. Run it once for each.")
    return subjects[0][0], list(dict.fromkeys(name for _, name in subjects))


def _each_named(client: Client, kind: Kind, names: list[str], namespace: str) -> Iterator[Json]:
    for name in names:
        try:
            yield client.get(kind, name, namespace=namespace)
        except NotFound as error:
            if len(names) == 1:
                raise
            print_error(error.message)


def _note_outage(_: Unavailable) -> None:
    note(f"The connection to the server broke. Trying again for up to {show_seconds(MAX_OUTAGE_S)}.")


def _print_table(batches: Iterable[list[Json]], chosen: Columns, kind: Kind, namespace: str) -> None:
    table = Table(list(chosen))
    for batch in batches:
        table.print(row(chosen, item) for item in batch)
    if table.empty:
        where = f' in the namespace "{namespace}"' if kind.namespaced and namespace != ALL_NAMESPACES else ""
        note(f"No {kind.plural} found{where}.")


def _print_changing_table(batches: Iterable[list[Json]], chosen: Columns) -> None:
    """A change that no column shows is not worth a line, and neither is the passing of time."""
    table = Table(list(chosen))
    lasting = {header: cell for header, cell in chosen.items() if header not in AGES}
    shown: dict[Identity, list[object]] = {}

    def is_news(item: Json) -> bool:
        before, cells = shown.pop(identity(item), None), row(lasting, item)
        if not item.get("deleted"):
            shown[identity(item)] = cells
        return cells != before

    for batch in batches:
        table.print(row(chosen, item) for item in batch if is_news(item))


def _print_each(batches: Iterable[list[Json]], output: str) -> None:
    for batch in batches:
        for item in batch:
            if output == "yaml":
                echo("---")
            print_data(item, "line" if output == "json" else output)
