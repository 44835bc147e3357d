"""`berth kubernetes`: the controller that runs nodes as pods, and what each of those pods runs."""

import json
import logging
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import click

from berth.cli.commands.cluster.daemons import log_options
from berth.cli.render.output import note
from berth.client import connect
from berth.model.errors import BerthError, Invalid
from berth.model.quantities import seconds
from berth.system import logs

CARRIED = ("topology.kubernetes.io/region", "topology.kubernetes.io/zone", "topology.kubernetes.io/rack")
MIN_INTERVAL_S = 0.1
OPTIONS_POLL_S = 0.2

log = logging.getLogger(__name__)


@click.group()
def kubernetes() -> None:
    """Run groups of nodes as pods, sized from waiting work."""


@kubernetes.command()
@click.option("--pod-namespace", metavar="NS", help="Where groups and their pods are.  [default: its own]")
@click.option("--name", help="Sets its nodes apart from another controller's.  [default: that namespace]")
@click.option(
    "--carry",
    "carried",
    multiple=True,
    default=CARRIED,
    show_default=True,
    metavar="LABEL",
    help="A label that a node takes from its machine. May be repeated.",
)
@click.option("--interval", default="2s", show_default=True, metavar="DURATION", help="The pause between rounds.")
@log_options
def run(
    pod_namespace: str | None,
    name: str | None,
    carried: tuple[str, ...],
    interval: str,
    log_format: str,
    log_level: str,
) -> None:
    """Run the controller. It takes an admin's token."""
    from berth.kubernetes.controller import ReconcilePass
    from berth.kubernetes.groups import CONTROLLER
    from berth.validation.labels import check_labels

    if (interval_s := seconds(interval)) < MIN_INTERVAL_S:
        raise Invalid(f'--interval: "{interval}" is too short. Use {MIN_INTERVAL_S}s or more.')
    check_labels(dict.fromkeys(carried, "") | {CONTROLLER: name or ""})
    try:
        from berth.kubernetes.api import Kubernetes
    except ModuleNotFoundError:
        raise BerthError("The controller needs an extra: pip install 'berth-orchestrator[kubernetes]'.") from None

    logs.configure(log_format, log_level)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    cluster, reported = Kubernetes(pod_namespace), list[str]()
    log.info('It runs the groups in the namespace "%s".', cluster.namespace)
    with connect(patience_s=0) as client:
        while True:
            this = ReconcilePass(client, cluster, name or cluster.namespace, carried, time.time())
            try:
                this.run()
            except BerthError as error:
                this.problems.append(error.message)
            for problem in this.problems:
                if problem not in reported:
                    log.warning("%s", problem)
            reported = this.problems
            time.sleep(interval_s)


@kubernetes.command(context_settings={"ignore_unknown_options": True})
@click.option("--options-file", required=True, type=click.Path(path_type=Path), help="From the downward API.")
@click.argument("more", nargs=-1, type=click.UNPROCESSED, metavar="[AGENT OPTIONS]")
def agent(options_file: Path, more: tuple[str, ...]) -> None:
    """Wait for the controller to give this pod its node's name, size and labels, then run `berth agent`."""
    from berth.cli.commands.cluster import daemons

    note(f"Waiting for the controller to fill {options_file}.")
    while not (text := _read(options_file)):
        time.sleep(OPTIONS_POLL_S)
    options = None
    with suppress(ValueError):
        options = json.loads(text)
    if not (isinstance(options, list) and all(isinstance(each, str) for each in options)):
        raise Invalid(f"{options_file} is not a list of options. Mount the annotation berth/agent-options there.")
    daemons.agent.main([*options, *more], "berth kubernetes agent", standalone_mode=False)


def _read(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text(errors="replace").strip()
    return ""
