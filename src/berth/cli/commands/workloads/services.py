"""`berth scale` and `berth rollout`: what can be done to a service or a stream, and to no other kind."""

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import display_of, reference
from berth.cli.render.output import Table, print_items, say
from berth.client import connect
from berth.kinds.cells import age
from berth.model.errors import Invalid
from berth.model.names import Key, Kind, check_name


def _subject_arguments(command: options.F) -> options.F:
    command = click.argument("name", metavar="NAME", required=False, shell_complete=options.complete_names())(command)
    complete = options.complete_names(Kind.SERVICE)
    return click.argument("word", metavar="[service|stream]", shell_complete=complete)(command)


def _subject(word: str, name: str | None, namespace: str) -> Key:
    """Read `KIND NAME`, `KIND/NAME`, or the `NAME` of a service."""
    kind, name = (Kind.SERVICE, word) if name is None and "/" not in word else options.named_subject(word, name)
    if display_of(kind).history is None:
        raise Invalid(f"Only a Service or a Stream is scaled and rolled out. Change this {kind} with `berth apply`.")
    return Key.of(kind, check_name(name), namespace)


@click.command()
@_subject_arguments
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
@options.no_wait_option
@options.timeout_option
def scale(
    word: str, name: str | None, count: int, stage: str | None, namespace: str, no_wait: bool, timeout_s: float
) -> int:
    """Change the number of a service's replicas or of a stage's workers, and wait until that many run."""
    key = _subject(word, name, namespace)
    if stage is not None and key.kind is not Kind.STREAM:
        raise Invalid(f"A service has no stages. For a stream, write `berth scale stream {key.name}`.")
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        if key.kind is Kind.STREAM:
            client.scale_stage(key.name, count, stage=stage, namespace=namespace)
        else:
            client.scale(key.name, count, namespace=namespace)
        say(f"{reference(key.kind, key.name)}{f': stage {stage}' if stage else ''} scaled to {count}")
        return waiter.wait(timeout_s)


@click.group()
def rollout() -> None:
    """Follow, list and undo the updates of a service or a stream."""


@rollout.command()
@_subject_arguments
@options.namespace_option()
@options.timeout_option
def status(word: str, name: str | None, namespace: str, timeout_s: float) -> int:
    """Show progress until all replicas or workers run the current revision. Exits 1 on a failure or a timeout."""
    key = _subject(word, name, namespace)
    with connect() as client:
        return Waiter(client, [key]).wait(timeout_s)


@rollout.command()
@_subject_arguments
@click.option(
    "--to-generation",
    "--generation",
    "generation",
    type=click.IntRange(min=1),
    metavar="N",
    help="Go back to this one of those that `berth rollout history` lists.",
)
@options.namespace_option()
@options.no_wait_option
@options.timeout_option
def undo(word: str, name: str | None, generation: int | None, namespace: str, no_wait: bool, timeout_s: float) -> int:
    """Go back to an earlier revision, and wait until it runs."""
    key = _subject(word, name, namespace)
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        item = client.undo(key.name, kind=key.kind, namespace=namespace, generation=generation)
        say(f"{reference(key.kind, key.name)} rolled back, as generation {item['metadata']['generation']}")
        return waiter.wait(timeout_s)


@rollout.command()
@_subject_arguments
@options.namespace_option()
@options.output_option("json", "yaml")
def history(word: str, name: str | None, namespace: str, output: str | None) -> None:
    """List the revisions that are kept. One is proven once it has been ready."""
    key = _subject(word, name, namespace)
    with connect() as client:
        versions = client.versions(key.name, kind=key.kind, namespace=namespace)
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
