"""`berth actor`: what can be done to an actor and to no other kind."""

from typing import TYPE_CHECKING, Any, Literal

import click

from berth.cli import options
from berth.cli.commands.actors import commands, files, pass_actor
from berth.cli.render.columns import reference
from berth.cli.render.output import Table, echo, note
from berth.client import Json, connect
from berth.model.errors import Invalid
from berth.model.names import DEFAULT_NAMESPACE, Kind
from berth.model.quantities import NEVER, seconds

if TYPE_CHECKING:
    from berth import Actor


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
@click.option("-e", "--env", multiple=True, metavar="K=V", callback=options.read_pairs, help="May be repeated.")
@click.option(
    "--secret-env",
    multiple=True,
    metavar="K=SECRET/KEY",
    callback=options.read_pairs,
    help="A variable from a Secret. May be repeated.",
)
@click.option("--cpu", metavar="QUANTITY", help="What it reserves, such as 500m.")
@click.option("--memory", metavar="QUANTITY", help="What it reserves, such as 1Gi.")
@click.option("--access", type=click.Choice(["auto", "token", "public"]), help="Whether the router demands its token.")
@click.option("--outbound", metavar="deny|allow|HOST,...", help="What it may call: host names and CIDRs.")
@click.option("--lifetime", metavar="DURATION", help=f"Delete it this long from now, or `{NEVER}`.")
@click.option("--delete-after-idle", metavar="DURATION", help=f"Delete it once suspended this long, or `{NEVER}`.")
@click.option("--deadline", metavar="DURATION", help="As --lifetime, but `berth actor deadline` can move it.")
@click.option("--at-deadline", type=click.Choice(["delete", "pause"]), default="delete", help="[default: delete]")
def create(name: str, outbound: str | None, secret_env: dict[str, str], **choices: Any) -> None:
    """Create an actor. It takes no worker until it is first used."""
    rule = None if outbound is None else _read_rule(outbound)
    resources = {resource: given for resource in ("cpu", "memory") if (given := choices.pop(resource)) is not None}
    for variable, source in secret_env.items():
        secret, _, key = source.partition("/")
        if not key:
            raise Invalid(f"--secret-env names a Secret and a key in it. Write {variable}=SECRET/KEY.")
        choices["env"][variable] = {"secret": secret, "key": key}
    with connect() as client:
        client.actors.create(name, outbound=rule, resources=resources, **choices)
    echo(f"{reference(Kind.ACTOR, name)} created")


@actor.command()
@options.name_and_namespace(Kind.ACTOR)
@click.option("--durable", is_flag=True, help="Also wait until the snapshot would survive the loss of its node.")
@options.timeout_option
def suspend(name: str, namespace: str, durable: bool, timeout_s: float) -> None:
    """Take a snapshot of an actor and free its worker, and wait for that. Exits 1 if the actor crashes."""
    with connect() as client:
        _report(client.suspend(name, namespace=namespace, durable=durable, timeout_s=timeout_s))


@actor.command()
@options.name_and_namespace(Kind.ACTOR)
@click.option("--end-commands", is_flag=True, help="Keep all of a sandbox's files, but none of its processes.")
@options.timeout_option
def pause(name: str, namespace: str, end_commands: bool, timeout_s: float) -> None:
    """Suspend an actor so that no request wakes it until it is resumed."""
    with connect() as client:
        client.pause(name, namespace=namespace, end_commands=end_commands, timeout_s=timeout_s)
    echo(f"{reference(Kind.ACTOR, name)} is paused")


@actor.command()
@pass_actor
@click.argument("duration")
def deadline(box: "Actor", duration: str) -> None:
    """Move an actor's deadline to so long from now, such as 30m."""
    box.set_deadline(seconds(duration))
    echo(f"{reference(Kind.ACTOR, box.name)} has its deadline in {duration}")


@actor.command()
@options.name_and_namespace(Kind.ACTOR)
@click.option("--previous", is_flag=True, help="From the snapshot before the latest.")
@click.option("--fresh", is_flag=True, help="From its template, giving up its state.")
@options.timeout_option
def resume(name: str, namespace: str, previous: bool, fresh: bool, timeout_s: float) -> None:
    """Wake an actor, even a paused or crashed one, and wait until it runs. Exits 1 if it crashes."""
    if previous and fresh:
        raise Invalid("An actor resumes from one place. Give --previous or --fresh, not both.")
    source: Literal["latest", "previous", "fresh"] = "previous" if previous else "fresh" if fresh else "latest"
    with connect() as client:
        _report(client.resume(name, namespace=namespace, source=source, timeout_s=timeout_s))


@actor.command()
@pass_actor
@click.argument("new")
@click.option("--snapshot", metavar="NAME", help="From this named snapshot, and not from its present state.")
@options.timeout_option
def fork(box: "Actor", new: str, snapshot: str | None, timeout_s: float) -> None:
    """Make a new actor with the memory, processes and files of this one."""
    box.fork(new, snapshot=snapshot, timeout_s=timeout_s)
    echo(f"{reference(Kind.ACTOR, new)} forked from {box.name}")


@actor.command()
@pass_actor
@click.option("--template", required=True, metavar="NAME", help="The ActorTemplate to make, or to replace.")
def save(box: "Actor", template: str) -> None:
    """Make a template whose actors start with this one's present files."""
    box.save(template)
    echo(f"{reference(Kind.ACTOR_TEMPLATE, template)} saved from {box.name}")


@actor.command()
@pass_actor
@click.argument("snapshot", required=False)
@click.option("--delete", is_flag=True, help="Delete that snapshot.")
@options.timeout_option
def snapshot(box: "Actor", snapshot: str | None, delete: bool, timeout_s: float) -> None:
    """Keep an actor's present state under a name. With no name, list those that it has."""
    if delete and snapshot is None:
        raise Invalid(f"Which snapshot? `berth actor snapshot {box.name}` lists them.")
    if snapshot is None:
        Table(["NAME", "TAKEN", "BYTES"]).print(
            (label, f"{each.taken_at:%Y-%m-%dT%H:%M:%SZ}", each.size_bytes)
            for label, each in box.info().snapshots.items()
        )
    elif delete:
        box.delete_snapshot(snapshot)
        echo(f"snapshot {snapshot} of {reference(Kind.ACTOR, box.name)} deleted")
    else:
        box.snapshot(snapshot, timeout_s=timeout_s)
        echo(f"snapshot {snapshot} of {reference(Kind.ACTOR, box.name)} taken")


@actor.command()
@pass_actor
@click.argument("snapshot")
@options.timeout_option
def rollback(box: "Actor", snapshot: str, timeout_s: float) -> None:
    """Take an actor back to a named snapshot. `resume --previous` undoes that."""
    box.rollback(snapshot, timeout_s=timeout_s)
    echo(f"{reference(Kind.ACTOR, box.name)} rolled back to {snapshot}")
    target = box.name if box.namespace == DEFAULT_NAMESPACE else f"{box.name} -n {box.namespace}"
    note(
        f"`berth actor resume {target} --previous` undoes this, until the actor has woken and is then suspended "
        "(also by idling, or by another rollback) or crashes."
    )


@actor.command("keep-awake")
@pass_actor
@click.argument("duration")
def keep_awake(box: "Actor", duration: str) -> None:
    """Wake an actor, and keep it from going idle for so long, such as 30m. 0 ends that."""
    length_s = seconds(duration)
    box.keep_awake(length_s)
    echo(f"{reference(Kind.ACTOR, box.name)} {f'is kept awake for {duration}' if length_s else 'may sleep'}")


@actor.command("outbound")
@pass_actor
@click.argument("rule", metavar="deny|allow|HOST,...")
def set_outbound(box: "Actor", rule: str) -> None:
    """Change what an actor may call, and wait until that is in force. A host is a name or a CIDR."""
    box.set_outbound(_read_rule(rule))
    echo(f"{reference(Kind.ACTOR, box.name)} configured")


def _read_rule(text: str) -> str | list[str]:
    return text if text in ("deny", "allow") else [each.strip() for each in text.split(",")]


@actor.command("wake-in")
@pass_actor
@click.argument("duration")
@click.option("--path", metavar="/PATH", help="Also make a POST to its program, until that answers with a 2xx.")
@click.option("--name", "alarm", metavar="ALARM", help="A name for the alarm. It replaces any that has this name.")
def wake_in(box: "Actor", duration: str, path: str | None, alarm: str | None) -> None:
    """Set an alarm that wakes an actor after so long, such as 30m. It fires at least once."""
    alarm = box.wake_in(duration, path=path, name=alarm)
    echo(f"{reference(Kind.ACTOR, box.name)} wakes in {duration}, by the alarm {alarm}")


@actor.command()
@pass_actor
@click.option("--cancel", metavar="ALARM", help="Remove this alarm.")
def alarms(box: "Actor", cancel: str | None) -> None:
    """List an actor's alarms, or cancel one."""
    if cancel is not None:
        box.cancel_alarm(cancel)
        echo(f"alarm {cancel} of {reference(Kind.ACTOR, box.name)} cancelled")
        return
    Table(["NAME", "AT", "PATH", "STATE", "FAILURES", "PROBLEM"]).print(
        (name, f"{it.at:%Y-%m-%dT%H:%M:%SZ}", it.path, "Failed" if it.failed else "Pending", it.failures, it.problem)
        for name, it in box.info().alarms.items()
    )


@actor.command()
@pass_actor
def token(box: "Actor") -> None:
    """Print the token that the router takes for this actor."""
    echo(box.token())


@actor.command()
@pass_actor
@click.argument("port", type=click.IntRange(1, 65535), required=False)
def url(box: "Actor", port: int | None) -> None:
    """Print the URL of one of an actor's ports, or of its $PORT."""
    echo(box.url(port))


def _report(item: Json) -> None:
    echo(f"{reference(Kind.ACTOR, item['metadata']['name'])} is {item['status']['state']}")
