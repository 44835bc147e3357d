"""`berth job` and `berth queue`: pausing and resuming batch work."""

from typing import Literal

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import reference
from berth.cli.render.output import echo
from berth.client import connect
from berth.model.names import Key, Kind


@click.group()
def job() -> None:
    """Suspend and resume jobs."""


@job.command()
@options.name_and_namespace(Kind.JOB)
@options.timeout_option
def suspend(name: str, namespace: str, timeout_s: float) -> None:
    """Stop a job's members and give back its quota, and wait for that."""
    with connect() as client:
        client.suspend_job(name, namespace=namespace)
        client.wait(Kind.JOB, name, "Suspended", namespace=namespace, timeout_s=timeout_s)
    echo(f"{reference(Kind.JOB, name)} is Suspended")


@job.command()
@options.name_and_namespace(Kind.JOB)
@options.timeout_option
def resume(name: str, namespace: str, timeout_s: float) -> int:
    """Let a suspended job run again, and wait until it runs or is queued."""
    with connect() as client:
        client.resume_job(name, namespace=namespace)
        return Waiter(client, [Key.of(Kind.JOB, name, namespace)]).wait(timeout_s)


@click.group()
def queue() -> None:
    """Hold, drain and release queues."""


@queue.command()
@options.name_argument(Kind.QUEUE)
def hold(name: str) -> None:
    """Admit nothing new from a queue. What runs goes on."""
    _stop(name, "hold", "held")


@queue.command()
@options.name_argument(Kind.QUEUE)
def drain(name: str) -> None:
    """Hold a queue, and send what runs back to wait in it."""
    _stop(name, "drain", "is being drained")


@queue.command()
@options.name_argument(Kind.QUEUE)
def release(name: str) -> None:
    """Let a queue admit work again, after a hold or a drain."""
    _stop(name, "none", "released")


def _stop(name: str, stop: Literal["hold", "drain", "none"], outcome: str) -> None:
    with connect() as client:
        client.stop_queue(name, stop)
    echo(f"{reference(Kind.QUEUE, name)} {outcome}")
