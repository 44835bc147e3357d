"""`berth delete`: removes objects in tiers, so that nothing goes while something that needs it is left."""

import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

import click

from berth.cli import manifest_files, options
from berth.cli.render.columns import reference
from berth.cli.render.output import echo, print_error
from berth.client import Client, connect
from berth.client.location import default_namespace
from berth.formats.files import Document
from berth.formats.foreign.converting import checked_if_complete
from berth.kinds import REGISTRY
from berth.model.errors import Conflict, Invalid, NotFound
from berth.model.names import DEFAULT_NAMESPACE, DEPENDABLE, Key, Kind, check_name

Needs = Mapping[Key, Iterable[str]]
"""The names in each workload's `dependsOn`."""


@click.command()
@click.argument("word", metavar="[KIND]", required=False, shell_complete=options.complete_kinds)
@click.argument("names", metavar="[NAME]...", nargs=-1, shell_complete=options.complete_names())
@manifest_files.file_options(required=False)
@options.namespace_option(None)
@click.option("--no-wait", is_flag=True, help="Return once the deletion is stored.")
@options.timeout_option
@click.option("--ignore-not-found", is_flag=True, help="Count an object that does not exist as deleted.")
@click.option("--force", is_flag=True, help="Delete a node even if it has the only copy of a snapshot or a volume.")
@click.option("--volumes", is_flag=True, help="Delete a service's or a stream's own volumes too, even if it is gone.")
def delete(
    word: str | None,
    names: tuple[str, ...],
    files: manifest_files.Files,
    namespace: str | None,
    no_wait: bool,
    timeout_s: float,
    ignore_not_found: bool,
    force: bool,
    volumes: bool,
) -> int:
    """Delete objects, by name or by file, and wait until they are gone. Each goes before whatever it uses."""
    if bool(word) == bool(files.names):
        raise Invalid("Say what to delete in one way: `berth delete KIND NAME`, or `berth delete -f FILE`.")
    bundle = files.read("delete", namespace) if files.names else None
    found = list(checked_if_complete(bundle, namespace)) if bundle else []
    manifests = [manifest for _, manifest in found if manifest]
    in_files = [manifest.key if manifest else _key_as_written(source, namespace) for source, manifest in found]
    keys = _named(word, names, namespace) if word else in_files
    if force and any(key.kind is not Kind.NODE for key in keys):
        raise Invalid("Only a node can be deleted by force. Leave out --force.")
    deadline = None if no_wait else time.monotonic() + timeout_s
    code = 0
    with connect() as client:
        written = {each.key: each.depends_on for each in manifests if each.kind in DEPENDABLE}
        for tier in _tiers(keys, written if bundle else _stored_needs(client, keys)):
            going = []
            for key in tier:
                try:
                    losses = client.delete(
                        key.kind, key.name, namespace=key.namespace or DEFAULT_NAMESPACE, force=force, volumes=volumes
                    )
                    going.append(key)
                    for loss in losses:
                        echo(loss)
                except (NotFound, Conflict, Invalid) as error:
                    if not (ignore_not_found and isinstance(error, NotFound)):
                        print_error(error.message)
                        code = max(code, error.exit_code)
            _await_removal(client, going, deadline)
    return code


def _named(word: str, names: tuple[str, ...], namespace: str | None) -> list[Key]:
    subjects = options.named_subjects(word, names)
    return list(dict.fromkeys(Key.of(kind, name, namespace or default_namespace()) for kind, name in subjects))


def _key_as_written(source: Document, namespace: str | None) -> Key:
    """An unset variable elsewhere in a document does not keep its object from being deleted."""
    metadata = source.value["metadata"]
    name, namespace = metadata["name"], metadata.get("namespace") or namespace or default_namespace()
    try:
        return Key.of(Kind.parse(source.value["kind"]), check_name(name), check_name(namespace))
    except Invalid as error:
        raise Invalid(f"{source.place(('metadata', 'name'))}: {error.message} Set any variable in it.") from None


def _stored_needs(client: Client, keys: list[Key]) -> Needs:
    """The server holds a dependency back only for dependents whose deletion it has heard of, so they are sent first."""
    workloads = [key for key in keys if key.kind in DEPENDABLE]
    needs = {}
    for key in workloads if len(workloads) > 1 else ():
        with suppress(NotFound, Invalid):  # Its deletion will say so.
            needs[key] = client.get(key.kind, key.name, namespace=key.namespace)["spec"].get("dependsOn", {})
    return needs


def _tiers(keys: list[Key], needs: Needs) -> list[list[Key]]:
    depths = _depths(needs)
    tiers: dict[tuple[int, int], list[Key]] = {}
    for key in keys:
        tiers.setdefault((REGISTRY[key.kind].deleted, depths.get(key, 0)), []).append(key)
    return [tiers[rank] for rank in sorted(tiers)]


def _depths(needs: Needs) -> dict[Key, int]:
    """For each dependency, the length of the longest chain of dependents that rests on it."""
    dependents: dict[Key, list[Key]] = {}
    for key, names in needs.items():
        for name in names:
            for kind in DEPENDABLE:
                dependents.setdefault(Key.of(kind, name, key.namespace), []).append(key)
    depths: dict[Key, int] = {}
    with suppress(CycleError):  # Such a file was never applied as it is, so no order follows from it.
        for key in TopologicalSorter(dependents).static_order():
            depths[key] = max((depths[each] + 1 for each in dependents.get(key, ())), default=0)
    return depths


def _await_removal(client: Client, keys: list[Key], deadline: float | None) -> None:
    for key in keys:
        if deadline is not None:
            left_s = max(deadline - time.monotonic(), 0)
            client.wait(key.kind, key.name, "deleted", namespace=key.namespace or DEFAULT_NAMESPACE, timeout_s=left_s)
        echo(f"{reference(key.kind, key.name)} {'is being deleted' if deadline is None else 'deleted'}")
