"""`berth job`: taking a job off its nodes, and letting it run again."""

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import reference
from berth.cli.render.output import say
from berth.client import connect
from berth.model.names import Key, Kind

_name_argument = options.name_argument(Kind.JOB)


@click.group()
def job() -> None:
    """Suspend and resume jobs."""


@job.command()
@_name_argument
@options.namespace_option()
@options.timeout_option
def suspend(name: str, namespace: str, timeout_s: float) -> None:
    """Stop a job's members and give back its quota, and wait for that."""
    with connect() as client:
        client.suspend_job(name, namespace=namespace)
        client.wait(Kind.JOB, name, "Suspended", namespace=namespace, timeout_s=timeout_s)
    say(f"{reference(Kind.JOB, name)} is Suspended")


@job.command()
@_name_argument
@options.namespace_option()
@options.timeout_option
def resume(name: str, namespace: str, timeout_s: float) -> int:
    """Let a suspended job run again, and wait until it runs or is queued."""
    with connect() as client:
        client.resume_job(name, namespace=namespace)
        return Waiter(client, [Key.of(Kind.JOB, name, namespace)]).wait(timeout_s)
