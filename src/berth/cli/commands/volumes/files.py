"""`berth volume ls`, `cp` and `rm`: a volume's files, with nothing awake."""

import posixpath
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from berth.cli import copies, options
from berth.cli.render.files import note_left_out, print_entries
from berth.cli.render.output import note
from berth.client import Client, connect
from berth.kinds.table_cells import age
from berth.model.errors import Conflict, Invalid, NotFound

if TYPE_CHECKING:
    from berth import Volume

_STREAM = "-"


def _split(text: str) -> tuple[str | None, str]:
    """A local path with a colon in it begins with a dot or a slash."""
    found = re.fullmatch(r"([A-Za-z0-9_-][A-Za-z0-9_./-]*):(.*)", text, re.DOTALL)
    return (found[1], found[2] or ".") if found else (None, text)


def _for_reading(client: Client, name: str, namespace: str) -> "Volume":
    source = client.volume(name, namespace=namespace).source()
    if why := source.get("stale"):
        how_old = age(source.get("copiedAt"))
        note(
            f"{why} " + (f"This is from that copy, which is {how_old} old." if how_old else "So it is shown as empty.")
        )
    return client.volume(name, namespace=namespace, allow_stale=bool(why))


@click.command()
@click.argument("target", metavar="VOLUME[:PATH]")
@click.argument("path", required=False, metavar="")
@options.namespace_option()
@options.output_option("json", "yaml")
def ls(target: str, path: str | None, namespace: str, output: str | None) -> None:
    """List a folder in a volume: a Volume's name, actor/NAME[/KEY] or job/NAME[/INDEX][/KEY]."""
    name, inside = _split(target)
    if name and path is not None:
        raise Invalid("There are two paths. Write VOLUME:PATH, or VOLUME PATH.")
    with connect() as client:
        entries = _for_reading(client, name or target, namespace).list_files(inside if name else path or ".")
    print_entries(entries, output)


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@click.option("--discard-memory", is_flag=True, help="Copy in even if an actor or a job then loses its saved memory.")
@copies.bound_options
@options.namespace_option()
def cp(source: str, destination: str, discard_memory: bool, max_bytes: int, max_entries: int, namespace: str) -> None:
    """Copy a file or a folder. One side is VOLUME:PATH; - is standard input or output.

    As with `cp -r`, the copy goes inside DST if that is a folder, and SRC/. copies what is in SRC. A volume that a task
    may be writing to can be read, but not written.
    """
    (sender, origin), (receiver, goal) = _split(source), _split(destination)
    if bool(sender) == bool(receiver):
        raise Invalid("Write one side, and only one, as VOLUME:PATH. A local path with a colon needs ./ in front.")
    if not (source and destination):
        raise Invalid("A path is empty. Write . for this folder.")
    name = posixpath.basename(origin.rstrip("/"))
    name = "" if name in (".", "..") else name
    with connect() as client:
        if receiver:
            volume = client.volume(receiver, namespace=namespace, allow_stale=True, discard_memory=discard_memory)
            _copy_in(source, name, volume, goal)
        elif sender:
            _copy_out(_for_reading(client, sender, namespace), origin, name, destination, max_bytes, max_entries)


@click.command()
@click.argument("target", metavar="VOLUME:PATH")
@click.option("-r", "--recursive", is_flag=True, help="Remove a folder with all that is in it.")
@click.option("--discard-memory", is_flag=True, help="Even if an actor or a job then loses its saved memory.")
@options.namespace_option()
def rm(target: str, recursive: bool, discard_memory: bool, namespace: str) -> None:
    """Remove a file or a folder from a volume to which no task may be writing."""
    name, path = _split(target)
    if name is None:
        raise Invalid(f"Which file? Write {target}:PATH. To delete a Volume, run `berth delete volume`.")
    with connect() as client:
        client.volume(name, namespace=namespace, discard_memory=discard_memory).remove(path, recursive=recursive)


def _copy_in(source: str, name: str, volume: "Volume", path: str) -> None:
    if source == _STREAM:
        volume.write_file(path, sys.stdin.buffer)
    else:
        volume.upload(source, posixpath.join(path, name) if path.endswith("/") or _is_folder(volume, path) else path)


def _copy_out(volume: "Volume", path: str, name: str, destination: str, max_bytes: int, max_entries: int) -> None:
    if destination == _STREAM:
        with volume.open(path) as file:
            copies.to_stdout(file, max_bytes)
    else:
        inside = destination.endswith("/") or Path(destination).is_dir()
        local = Path(destination, name if inside else "")
        note_left_out(volume.download(path, local, max_bytes=max_bytes, max_entries=max_entries))


def _is_folder(volume: "Volume", path: str) -> bool:
    try:
        volume.list_files(path, limit=1)
    except (NotFound, Conflict):
        return False
    return True
