"""`berth scale` and `berth rollout`: what can be done to a service or a stream, and in part to a template."""

from collections.abc import Callable
from functools import partial, wraps

import click

from berth.cli import options
from berth.cli.commands.workloads import templates
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import display_of, reference
from berth.cli.render.output import Table, echo, print_items
from berth.client import connect
from berth.kinds.table_cells import age
from berth.model.errors import Invalid
from berth.model.names import Key, Kind, check_name


def _pass_key(command: Callable[..., object], *, or_template: bool = False) -> Callable[..., object]:
    """Take `KIND NAME`, `KIND/NAME` or the `NAME` of a service, and call the command with its key."""

    kinds = "[service|stream|template]" if or_template else "[service|stream]"

    @click.argument("word", metavar=kinds, shell_complete=options.complete_names(Kind.SERVICE))
    @click.argument("name", metavar="NAME", required=False, shell_complete=options.complete_names())
    @wraps(command)
    def keyed(word: str, name: str | None, namespace: str, **others: object) -> object:
        kind, name = (Kind.SERVICE, word) if name is None and "/" not in word else options.named_subject(word, name)
        if display_of(kind).history is None and not (or_template and kind is Kind.ACTOR_TEMPLATE):
            hint = f"Change this {kind} with `berth apply`."
            if or_template:
                raise Invalid(f"Only a Service, a Stream or an ActorTemplate is rolled out. {hint}")
            raise Invalid(f"Only a Service or a Stream is scaled, and has a history. {hint}")
        return command(Key.of(kind, check_name(name), namespace), **others)

    return keyed


_pass_any_key = partial(_pass_key, or_template=True)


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
    """Restart a service, a stream or a template's actors, and follow, list and undo their updates."""


@rollout.command()
@_pass_any_key
@templates.rollout_options
@options.namespace_option()
@options.wait_options
def restart(key: Key, wipe: bool, dry_run: bool, yes: bool, no_wait: bool, timeout_s: float) -> int:
    """Replace all replicas or workers, or move a template's actors to its newest revision, and wait for that."""
    templates.refuse_options(key, wipe=wipe, dry_run=dry_run)
    if key.kind is Kind.ACTOR_TEMPLATE:
        return templates.roll_out(
            key, undo=False, wipe=wipe, dry_run=dry_run, yes=yes, no_wait=no_wait, timeout_s=timeout_s
        )
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        item = client.restart(key.name, kind=key.kind, namespace=key.namespace)
        echo(f"{reference(key.kind, key.name)} restarted, as generation {item['metadata']['generation']}")
        return waiter.wait(timeout_s)


@rollout.command()
@_pass_any_key
@options.namespace_option()
@options.timeout_option
def status(key: Key, timeout_s: float) -> int:
    """Show progress until all replicas, workers or awake actors have moved. Exits 1 on a failure or a timeout."""
    with connect() as client:
        return Waiter(client, [key]).wait(timeout_s)


@rollout.command()
@_pass_any_key
@click.option(
    "--to-generation",
    "--generation",
    "generation",
    type=click.IntRange(min=1),
    metavar="N",
    help="Go back to this one of those that `berth rollout history` lists.",
)
@templates.rollout_options
@options.namespace_option()
@options.wait_options
def undo(
    key: Key, generation: int | None, wipe: bool, dry_run: bool, yes: bool, no_wait: bool, timeout_s: float
) -> int:
    """Go back to an earlier revision, and wait until it runs."""
    templates.refuse_options(key, wipe=wipe, dry_run=dry_run)
    if key.kind is Kind.ACTOR_TEMPLATE:
        if generation is not None:
            raise Invalid("A template goes back by one rollout. For another spec, apply it and restart the template.")
        return templates.roll_out(
            key, undo=True, wipe=wipe, dry_run=dry_run, yes=yes, no_wait=no_wait, timeout_s=timeout_s
        )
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
