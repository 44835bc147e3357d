"""`berth run`: one command as a job, which lasts as long as the user stays with it."""

import secrets
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from berth.cli import options
from berth.cli.interactive.follow import follow_job
from berth.cli.interactive.terminal import handling
from berth.cli.render.columns import reference
from berth.cli.render.output import note, print_error
from berth.client import Json, connect
from berth.formats.native import read_documents, write_document
from berth.model.errors import BerthError, NotFound
from berth.model.names import API_VERSION, Key, Kind
from berth.model.quantities import CPU, MEMORY, NVIDIA_GPU
from berth.model.runtimes import RuntimeName
from berth.validation.wording import quoted


def _read_mounts(ctx: click.Context, param: click.Parameter, texts: tuple[str, ...]) -> list[Json]:
    mounts = []
    for text in texts:
        host, _, path = text.removesuffix(":ro").rpartition(":")
        if not (host and path):
            raise click.BadParameter(f"{quoted(text)} is not a mount. Write HOST:PATH, or HOST:PATH:ro.")
        # An absolute path is the node's, so this machine's links must not be followed in it.
        whole = host if host.startswith("/") else str(Path(host).resolve())
        mounts.append({"host": whole, "path": path, "readOnly": text.endswith(":ro")})
    return mounts


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--name", metavar="NAME", help="The job's name.  [default: a new one]")
@options.namespace_option()
@click.option("--queue", metavar="NAME", shell_complete=options.complete_names(Kind.QUEUE), help="Whose quota to use.")
@click.option("--priority", type=int, metavar="N", help="Higher goes first.  [default: 0]")
@click.option("--count", type=int, default=1, metavar="N", help="Members, which start together.  [default: 1]")
@click.option("--cpu", metavar="QUANTITY", help="For each member, such as 2 or 500m.")
@click.option("--memory", metavar="QUANTITY", help="For each member, such as 4Gi.")
@click.option("--gpu", metavar="N", help="For each member.")
@click.option("--image", metavar="IMAGE", help="An OCI image, or `host` for this host's files in a sandbox.")
@click.option("--runtime", type=click.Choice([each.value for each in RuntimeName]), help="[default: by the image]")
@click.option("--env", multiple=True, metavar="K=V", callback=options.read_pairs, help="A variable. May be repeated.")
@click.option(
    "--mount", multiple=True, metavar="HOST:PATH[:ro]", callback=_read_mounts, help="A node's folder. May be repeated."
)
@click.option("--time-limit", metavar="DURATION", help="Fail the job once it has run this long.")
@click.option("--retries", type=click.IntRange(0, 999), default=0, metavar="N", help="After a failure.  [default: 0]")
@click.option("--keep", is_flag=True, help="Keep the job and its logs once it has ended.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(name: str | None, namespace: str, keep: bool, **flags: Any) -> int:
    """Run a command as a job, print its output and exit with its code. Ctrl-C deletes the job.

    The members' stdout and stderr go to stdout, and the reasons for waiting go to stderr. Of more than 100 members,
    only the first is shown. The job has no standard input. The exit code is the failed member's, or 1 if it has none.
    SIGTERM deletes the job too, even with `--keep`. A broken connection is retried for 5 minutes, and the output from
    that time is not shown.
    """
    metadata = {"name": f"run-{secrets.token_hex(4)}" if name is None else name, "namespace": namespace}
    [job] = read_documents([{"apiVersion": API_VERSION, "kind": Kind.JOB, "metadata": metadata, "spec": _spec(flags)}])
    with connect() as client:
        client.apply([write_document(job)], create_only=True)
    try:
        # However the command is asked to end, its job must not go on holding quota.
        # `timeout` and CI systems send SIGTERM, and a script's `&` starts a command with SIGINT ignored.
        with handling(signal.default_int_handler, signal.SIGINT, signal.SIGTERM):
            if keep:
                note(f"{reference(job.kind, job.key.name)} created")
            return follow_job(job.key, flags["count"])
    except KeyboardInterrupt:
        keep = False
        raise
    finally:
        if not keep:
            _delete(job.key)


def _spec(flags: dict[str, Any]) -> Json:
    """A flag that was not given is null, and so takes the manifest's default."""
    resources = {CPU: flags["cpu"], MEMORY: flags["memory"], NVIDIA_GPU: flags["gpu"]}
    return {
        **{field: flags[field] for field in ("queue", "priority", "count")},
        "timeLimit": flags["time_limit"],
        "recovery": {"maxFailures": flags["retries"] + 1},
        "task": {
            **{field: flags[field] for field in ("command", "image", "runtime", "env")},
            "mounts": flags["mount"],
            "resources": {resource: text for resource, text in resources.items() if text is not None},
        },
    }


def _delete(key: Key) -> None:
    """It waits, so that the name is free again. A failure here does not replace the job's own exit code."""
    try:
        with connect() as client, suppress(NotFound):
            client.delete(key.kind, key.name, namespace=key.namespace)
            client.wait(key.kind, key.name, "deleted", namespace=key.namespace)
    except BerthError as error:
        print_error(f"{key} may be left; `berth delete job {key.name} -n {key.namespace}` removes it. {error.message}")
