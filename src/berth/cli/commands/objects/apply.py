"""The commands that take manifests in: apply and convert."""

import click

from berth.cli import manifest_files, options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import reference
from berth.cli.render.differences import difference_lines
from berth.cli.render.output import as_yaml, echo, note, print_items
from berth.client import Json, connect
from berth.formats.foreign import converting
from berth.formats.native import write_document
from berth.model.names import Key
from berth.model.spec.cluster_objects import DataSpec


@click.command()
@manifest_files.file_options(required=True)
@manifest_files.namespace_option
@click.option("--no-wait", is_flag=True, help="Return once the objects are stored.")
@options.timeout_option
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
def apply(files: manifest_files.Files, namespace: str | None, no_wait: bool, timeout_s: float, dry_run: bool) -> int:
    """Create or update objects, all or none, and wait until they run, are queued or are ready.

    The files may be Berth's, or those of Agent Substrate, Ankaios, Kueue, CPU-Pooler or Mantis, in any mix.

    It also waits for the workloads that a changed Config or Secret restarts. A job that is queued counts as done.
    It warns of an object that has settled with something wrong, such as an alias that selects nothing.
    `--dry-run` marks added, removed and changed fields with `+`, `-` and `~`, shows text as a unified diff, and hides a
    Secret's values.
    """
    bundle = files.read("apply", namespace)
    if not (manifests := bundle.manifests(namespace)):
        note("Nothing in these files makes an object in Berth.")
        return 0
    documents = [write_document(manifest) for manifest in manifests]
    workloads = [manifest.key for manifest in manifests if not isinstance(manifest.spec, DataSpec)]
    with connect() as client, bundle.locating():
        if no_wait or dry_run:
            _report(client.apply(documents, dry_run=dry_run), dry_run=dry_run)
            return 0
        if len(workloads) < len(manifests):
            # The instances that a Config or a Secret replaces must be known before they go.
            workloads += _restarted(client.apply(documents, dry_run=True))
        waiter = Waiter(client, workloads)
        applied = client.apply(documents)
        _report(applied, dry_run=False)
        waiter.include(_restarted(applied))
        return waiter.wait(timeout_s)


def _report(applied: list[Json], *, dry_run: bool) -> None:
    for item in applied:
        echo(f"{reference(item['kind'], item['name'])} {item['outcome']}{' (dry run)' if dry_run else ''}")
        for difference in item.get("differences", ()):
            for line in difference_lines(difference):
                echo(f"  {line}")
        if restarts := item.get("restarts"):
            echo(f"  {'would restart' if dry_run else 'restarts'} {', '.join(restarts)}")
        if said := item.get("note"):
            note(said)


def _restarted(applied: list[Json]) -> list[Key]:
    return [
        Key.of(*options.named_subject(workload, None), item["namespace"])
        for item in applied
        for workload in item.get("restarts", ())
    ]


@click.command()
@manifest_files.file_options(required=True)
@manifest_files.namespace_option
@options.output_option("yaml", "json")
def convert(files: manifest_files.Files, namespace: str | None, output: str | None) -> None:
    """Check files of any format that `apply` takes, and print them as Berth manifests. Needs no server."""
    documents = converting.convert(files.read("convert", namespace), namespace)
    if output == "json":
        print_items([documents], output)
    else:
        click.echo("---\n".join(map(as_yaml, documents)), nl=False)
