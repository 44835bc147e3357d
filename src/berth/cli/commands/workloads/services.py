"""`berth scale` and `berth rollout`: what can be done to a service or a stream, and to no other kind."""

from collections.abc import Callable
from functools import wraps

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import display_of, reference
from berth.cli.render.output import Table, echo, print_items
from berth.client import connect
from berth.kinds.table_cells import age
from berth.model.errors import Invalid
from berth.model.names import Key, Kind, check_name


def _pass_key(command: Callable[..., object]) -> Callable[..., object]:
    """Take `KIND NAME`, `KIND/NAME` or the `NAME` of a service, and call the command with its key."""

    @click.argument("word", metavar="[service|stream]", shell_complete=options.complete_names(Kind.SERVICE))
    @click.argument("name", metavar="NAME", required=False, shell_complete=options.complete_names())
    @wraps(command)
    def keyed(word: str, name: str | None, namespace: str, **others: object) -> object:
        kind, name = (Kind.SERVICE, word) if name is None and "/" not in word else options.named_subject(word, name)
        if display_of(kind).history is None:
            hint = f"Change this {kind} with `berth apply`."
            raise Invalid(f"Only a Service or a Stream is scaled and rolled out. {hint}")
        return command(Key.of(kind, check_name(name), namespace), **others)

    return keyed


@click.command()
@_pass_key
@click.option(
    "--replicas",
    "--workers",
    "count",
    required=True,
    type=click.IntRange(min=0),
    metavar="N",
    help="How many should run.",
)
@options.stage_option
@options.namespace_option()
@options.wait_options
def scale(key: Key, count: int, stage: str | None, no_wait: bool, timeout_s: float) -> int:
    """Change the number of a service's replicas or of a stage's workers, and wait until that many run."""
    if stage is not None and key.kind is not Kind.STREAM:
        raise Invalid(f"A service has no stages. For a stream, write `berth scale stream {key.name}`.")
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        if key.kind is Kind.STREAM:
            client.scale_stage(key.name, count, stage=stage, namespace=key.namespace)
        else:
            client.scale(key.name, count, namespace=key.namespace)
        echo(f"{reference(key.kind, key.name)}{f': stage {stage}' if stage else ''} scaled to {count}")
        return waiter.wait(timeout_s)


@click.group()
def rollout() -> None:
    """Follow, list and undo the updates of a service or a stream."""


@rollout.command()
@_pass_key
@options.namespace_option()
@options.timeout_option
def status(key: Key, timeout_s: float) -> int:
    """Show progress until all replicas or workers run the current revision. Exits 1 on a failure or a timeout."""
    with connect() as client:
        return Waiter(client, [key]).wait(timeout_s)


@rollout.command()
@_pass_key
@click.option(
    "--to-generation",
    "--generation",
    "generation",
    type=click.IntRange(min=1),
    metavar="N",
    help="Go back to this one of those that `berth rollout history` lists.",
)
@options.namespace_option()
@options.wait_options
def undo(key: Key, generation: int | None, no_wait: bool, timeout_s: float) -> int:
    """Go back to an earlier revision, and wait until it runs."""
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        item = client.undo(key.name, kind=key.kind, namespace=key.namespace, generation=generation)
        echo(f"{reference(key.kind, key.name)} rolled back, as generation {item['metadata']['generation']}")
        return waiter.wait(timeout_s)


@rollout.command()
@_pass_key
@options.namespace_option()
@options.output_option("json", "yaml")
def history(key: Key, output: str | None) -> None:
    """List the revisions that are kept. One is proven once it has been ready."""
    with connect() as client:
        versions = client.versions(key.name, kind=key.kind, namespace=key.namespace)
    if output:
        print_items([versions], output)
        return
    contents = display_of(key.kind).history or {}
    Table(["GENERATION", "CURRENT", "PROVEN", "AGE", *contents]).print(
        [
            version["generation"],
            "yes" if version["current"] else None,
            "yes" if version["proven"] else "no",
            age(version["createdAt"]),
            *(cell(version["spec"]) for cell in contents.values()),
        ]
        for version in versions
    )
