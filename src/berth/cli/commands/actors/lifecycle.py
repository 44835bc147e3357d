"""`berth actor`: what can be done to an actor and to no other kind."""

from typing import Any, Literal

import click

from berth.cli import options
from berth.cli.commands.actors import commands, files
from berth.cli.render.columns import reference
from berth.cli.render.output import Table, say
from berth.client import Json, connect
from berth.model.errors import Invalid
from berth.model.names import Kind
from berth.model.quantities import NEVER, seconds

_name_argument = options.name_argument(Kind.ACTOR)


@click.group(commands=[*commands.COMMANDS, *files.COMMANDS])
def actor() -> None:
    """Create, suspend and fork actors, and run commands and copy files in them."""


@actor.command()
@click.argument("name")
@options.template_option("The ActorTemplate to make it from. It also decides what is not given here.")
@options.namespace_option()
@click.option(
    "-l", "--label", "labels", multiple=True, metavar="K=V", callback=options.read_pairs, help="May be repeated."
)
@click.option("--access", type=click.Choice(["auto", "token", "public"]), help="Whether the router demands its token.")
@click.option("--outbound", metavar="deny|allow|CIDR,...", help="What it may call.")
@click.option("--lifetime", metavar="DURATION", help=f"Delete it this long from now, or `{NEVER}`.")
@click.option("--delete-after-idle", metavar="DURATION", help=f"Delete it once suspended this long, or `{NEVER}`.")
def create(name: str, outbound: str | None, **choices: Any) -> None:
    """Create an actor. It takes no worker until it is first used."""
    rule = outbound if outbound in (None, "deny", "allow") else [each.strip() for each in str(outbound).split(",")]
    with connect() as client:
        client.actors.create(name, outbound=rule, **choices)
    say(f"{reference(Kind.ACTOR, name)} created")


@actor.command()
@_name_argument
@options.namespace_option()
@click.option("--durable", is_flag=True, help="Also wait until the snapshot would survive the loss of its node.")
@options.timeout_option
def suspend(name: str, namespace: str, durable: bool, timeout_s: float) -> None:
    """Take a snapshot of an actor and free its worker, and wait for that. Exits 1 if the actor crashes."""
    with connect() as client:
        _report(client.suspend(name, namespace=namespace, durable=durable, timeout_s=timeout_s))


@actor.command()
@_name_argument
@options.namespace_option()
@click.option("--previous", is_flag=True, help="From the snapshot before the latest.")
@click.option("--fresh", is_flag=True, help="From its template, giving up its state.")
@options.timeout_option
def resume(name: str, namespace: str, previous: bool, fresh: bool, timeout_s: float) -> None:
    """Wake an actor, even a crashed one, and wait until it runs. Exits 1 if it crashes."""
    if previous and fresh:
        raise Invalid("An actor resumes from one place. Give --previous or --fresh, not both.")
    source: Literal["latest", "previous", "fresh"] = "previous" if previous else "fresh" if fresh else "latest"
    with connect() as client:
        _report(client.resume(name, namespace=namespace, source=source, timeout_s=timeout_s))


@actor.command()
@_name_argument
@click.argument("new")
@options.namespace_option()
@click.option("--snapshot", metavar="NAME", help="From this named snapshot, and not from its present state.")
@options.timeout_option
def fork(name: str, new: str, namespace: str, snapshot: str | None, timeout_s: float) -> None:
    """Make a new actor with the memory, processes and files of this one."""
    with connect() as client:
        client.actors.named(name, namespace=namespace).fork(new, snapshot=snapshot, timeout_s=timeout_s)
    say(f"{reference(Kind.ACTOR, new)} forked from {name}")


@actor.command()
@_name_argument
@click.argument("snapshot", required=False)
@options.namespace_option()
@click.option("--delete", is_flag=True, help="Delete that snapshot.")
@options.timeout_option
def snapshot(name: str, snapshot: str | None, namespace: str, delete: bool, timeout_s: float) -> None:
    """Keep an actor's present state under a name. With no name, list those that it has."""
    if delete and snapshot is None:
        raise Invalid(f"Which snapshot? `berth actor snapshot {name}` lists them.")
    with connect() as client:
        box = client.actors.named(name, namespace=namespace)
        if snapshot is None:
            Table(["NAME", "TAKEN", "BYTES"]).print(
                (label, f"{each.taken_at:%Y-%m-%dT%H:%M:%SZ}", each.size_bytes)
                for label, each in box.info().snapshots.items()
            )
        elif delete:
            box.delete_snapshot(snapshot)
            say(f"snapshot {snapshot} of {reference(Kind.ACTOR, name)} deleted")
        else:
            box.snapshot(snapshot, timeout_s=timeout_s)
            say(f"snapshot {snapshot} of {reference(Kind.ACTOR, name)} taken")


@actor.command()
@_name_argument
@click.argument("snapshot")
@options.namespace_option()
@options.timeout_option
def rollback(name: str, snapshot: str, namespace: str, timeout_s: float) -> None:
    """Take an actor back to a named snapshot. `resume --previous` undoes that."""
    with connect() as client:
        client.actors.named(name, namespace=namespace).rollback(snapshot, timeout_s=timeout_s)
    say(f"{reference(Kind.ACTOR, name)} rolled back to {snapshot}")


@actor.command("keep-awake")
@_name_argument
@click.argument("duration")
@options.namespace_option()
def keep_awake(name: str, duration: str, namespace: str) -> None:
    """Wake an actor, and keep it from going idle for so long, such as 30m. 0 ends that."""
    length_s = seconds(duration)
    with connect() as client:
        client.actors.named(name, namespace=namespace).keep_awake(length_s)
    say(f"{reference(Kind.ACTOR, name)} {f'is kept awake for {duration}' if length_s else 'may sleep'}")


@actor.command()
@_name_argument
@options.namespace_option()
def token(name: str, namespace: str) -> None:
    """Print the token that the router takes for this actor."""
    with connect() as client:
        say(client.actors.named(name, namespace=namespace).token())


@actor.command()
@_name_argument
@click.argument("port", type=click.IntRange(1, 65535), required=False)
@options.namespace_option()
def url(name: str, port: int | None, namespace: str) -> None:
    """Print the URL of one of an actor's ports, or of its $PORT."""
    with connect() as client:
        say(client.actors.named(name, namespace=namespace).url(port))


def _report(item: Json) -> None:
    say(f"{reference(Kind.ACTOR, item['metadata']['name'])} is {item['status']['state']}")
