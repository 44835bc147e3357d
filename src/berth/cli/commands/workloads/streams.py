"""`berth stream`: runs a pipeline's file, and shows and replaces a stream's workers."""

from importlib.util import find_spec
from pathlib import Path

import click

from berth.cli import options
from berth.cli.interactive.wait import Waiter
from berth.cli.render.columns import reference
from berth.cli.render.output import Table, as_yaml, echo, note, print_data
from berth.client import Json, connect
from berth.model.errors import BerthError, Invalid, NotFound, Unavailable
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind, check_name
from berth.net.addresses import host_and_port

_EXTRA_MODULES = ("lark", "re2", "zmq")
_INSTALL = "Run `pip install 'berth-orchestrator[stream]'`"


def stream_key(name: str, namespace: str) -> Key:
    """Read `NAME` or `stream/NAME`."""
    kind, name = options.named_subject(name, None) if "/" in name else (Kind.STREAM, name)
    if kind is not Kind.STREAM:
        raise Invalid(f"This command is for streams. See `berth logs {kind.lower()} {name}`.")
    return Key.of(kind, check_name(name), namespace)


@click.group()
def stream() -> None:
    """Run a pipeline, and list or replace its workers."""


def _read_pairs(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    split = [pair.partition("=") for pair in pairs]
    for key, equals, value in split:
        if not (key and equals):
            raise click.BadParameter(f'"{(key + equals + value)[:80]}" is not {param.metavar}.')
    return {key: value for key, _, value in split}


def _read_sizes(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, int]:
    size: click.ParamType[int] = click.IntRange(min=1)
    return {stage.lower(): size.convert(text, param, ctx) for stage, text in _read_pairs(ctx, param, pairs).items()}


@stream.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--name", help="The stream's name, if not the one that the file gives.")
@options.namespace_option()
@click.option(
    "-p", "--parameter", "parameters", multiple=True, metavar="K=V", callback=_read_pairs, help="May be repeated."
)
@click.option("--workers", multiple=True, metavar="STAGE=N", callback=_read_sizes, help="May be repeated.")
@click.option("--local", is_flag=True, help="Run it in this process, and print its events. Needs no server.")
@click.option("--dry-run", is_flag=True, help="Print the manifest, and change nothing. Needs no server.")
@options.wait_options
def run(
    file: Path,
    name: str | None,
    namespace: str,
    parameters: dict[str, str],
    workers: dict[str, int],
    local: bool,
    dry_run: bool,
    no_wait: bool,
    timeout_s: float,
) -> int:
    """Run the pipeline in a Python file as a stream, or as a new revision of one, and wait until it runs."""
    if local and (name or workers or dry_run or no_wait):
        raise Invalid("--local makes no stream. Leave out --name, --workers, --dry-run and --no-wait.")
    try:
        from berth.stream import deploy

        if local:
            deploy.run_locally(file, parameters=parameters)
            return 0
        document = deploy.manifest(file, name=name, namespace=namespace, parameters=parameters, workers=workers)
    except ModuleNotFoundError as error:
        if error.name not in _EXTRA_MODULES:
            raise
        raise BerthError(f'This pipeline needs the package "{error.name}". {_INSTALL}.') from None
    if not (dry_run or all(map(find_spec, _EXTRA_MODULES))):
        note(f"Workers need packages that this machine lacks. {_INSTALL} on each node that lacks them too.")
    return _submit(document, dry_run=dry_run, no_wait=no_wait, timeout_s=timeout_s)


def _submit(document: Json, *, dry_run: bool, no_wait: bool, timeout_s: float) -> int:
    from berth.formats.native import read_documents, write_document  # The other commands here do without msgspec.

    (manifest,) = read_documents([document])
    if dry_run:
        click.echo(as_yaml(write_document(manifest)), nl=False)
        return 0
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [manifest.key])
        (applied,) = client.apply([write_document(manifest)])
        echo(f"{reference(applied['kind'], applied['name'])} {applied['outcome']}")
        return waiter.wait(timeout_s)


@stream.command()
@options.name_argument(Kind.STREAM)
@options.stage_option
@click.option("--index", required=True, type=click.IntRange(min=0), metavar="N", help="The worker's index.")
@options.namespace_option()
@options.wait_options
def resubmit(name: str, stage: str | None, index: int, namespace: str, no_wait: bool, timeout_s: float) -> int:
    """Replace one worker, and wait until its successor runs. It counts as no failure."""
    key = stream_key(name, namespace)
    with connect() as client:
        waiter = Waiter(client, [] if no_wait else [key])
        client.resubmit(key.name, index, stage=stage, namespace=namespace)
        echo(f"{reference(key.kind, key.name)}: worker {f'{stage}/' if stage else ''}{index} resubmitted")
        return waiter.wait(timeout_s)


@stream.command()
@options.name_and_namespace(Kind.STREAM)
@click.option("-w", "--watch", is_flag=True, help="Print them again at each change. JSON is then one object a line.")
@options.output_option("json")
def workers(name: str, namespace: str, watch: bool, output: str | None) -> None:
    """List the workers that have started, with their addresses."""
    key = stream_key(name, namespace)
    with connect() as client:
        for turn, discovery in enumerate(client.discover(key.name, namespace=namespace, watch=watch)):
            if output:
                print_data(discovery, "line" if watch else output)
                continue
            if turn:
                echo()
            _print_workers(discovery)
        if not watch:
            return
        try:
            client.get(Kind.STREAM, key.name, namespace=namespace)
        except NotFound:
            note(f"{key} was deleted.")
            return
    flag = "" if namespace == DEFAULT_NAMESPACE else f" -n {namespace}"
    raise Unavailable(f"The server ended the watch. See `berth get stream {key.name}{flag}`, and watch again.")


def _print_workers(discovery: Json) -> None:
    table = Table(["GENERATION", "SERVING", "STAGE", "INDEX", "ATTEMPT", "NODE", "ADDRESS", "DATA-PORT"])
    table.print(
        [
            version["generation"],
            "yes" if version["serving"] else "no",
            stage["name"],
            *(worker[field] for field in ("index", "attempt", "node")),
            worker["port"] and host_and_port(worker["host"], worker["port"]),
            worker["dataPort"] or None,
        ]
        for version in discovery["versions"]
        for stage in version["stages"]
        for worker in stage["workers"]
    )
    if table.empty:
        note("No worker has started.")
