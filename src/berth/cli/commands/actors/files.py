"""`berth actor cp`, `ls` and `rm`: an actor's files."""

import posixpath
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from berth.cli import copies, options
from berth.cli.render.files import note_left_out, print_entries
from berth.client import connect
from berth.model.errors import Conflict, Invalid, NotFound

if TYPE_CHECKING:
    from berth import Actor

_STREAM = "-"


class Location(NamedTuple):
    actor: str | None
    path: str


def _location(text: str) -> Location:
    if found := re.fullmatch(r"([A-Za-z0-9_-]+):(.*)", text, re.DOTALL):
        return Location(found[1], found[2] or ".")
    return Location(None, text)


def _in_actor(target: str, path: str | None) -> tuple[str, str | None]:
    """Read `NAME:PATH`, or `NAME [PATH]`."""
    if (place := _location(target)).actor is None:
        return target, path
    if path is not None:
        raise Invalid("There are two paths. Write NAME:PATH, or NAME PATH.")
    return place.actor, place.path


@click.command()
@click.argument("source", metavar="SRC")
@click.argument("destination", metavar="DST")
@copies.bound_options
@options.namespace_option()
def cp(source: str, destination: str, max_bytes: int, max_entries: int, namespace: str) -> None:
    """Copy a file or a folder. Either side, or both, is NAME:PATH in an actor; - is standard input or output.

    As with `cp -r`, the copy goes inside DST if that is a folder, and SRC/. copies what is in SRC.
    """
    origin, goal = _location(source), _location(destination)
    if not (origin.actor or goal.actor):
        raise Invalid("Neither side is in an actor. Write one as NAME:PATH.")
    if not (source and destination):
        raise Invalid("A path is empty. Write . for this folder.")
    name = posixpath.basename(origin.path.rstrip("/"))
    name = "" if name in (".", "..") else name

    def download(sender: "Actor", to: Path) -> None:
        note_left_out(sender.download(origin.path, to, max_bytes=max_bytes, max_entries=max_entries))

    with connect() as client:
        named = partial(client.actors.named, namespace=namespace)
        sender, receiver = (named(side.actor) if side.actor else None for side in (origin, goal))
        if receiver and source == _STREAM:
            receiver.write_file(goal.path, sys.stdin.buffer)
        elif receiver:
            inside = goal.path.endswith("/") or _is_folder(receiver, goal.path)
            with tempfile.TemporaryDirectory() as folder:
                if sender:
                    download(sender, Path(folder, "copy"))
                local = Path(folder, "copy") if sender else origin.path
                receiver.upload(local, posixpath.join(goal.path, name) if inside else goal.path)
        elif sender and destination == _STREAM:
            with sender.open(origin.path) as file:
                copies.to_stdout(file, max_bytes)
        elif sender:
            inside = destination.endswith("/") or Path(destination).is_dir()
            download(sender, Path(destination, name if inside else ""))


def _is_folder(box: "Actor", path: str) -> bool:
    try:
        box.list_files(path, limit=1)
    except (NotFound, Conflict):
        return False
    return True


@click.command()
@click.argument("target", metavar="NAME[:PATH]")
@click.argument("path", required=False, metavar="")
@options.namespace_option()
@options.output_option("json", "yaml")
def ls(target: str, path: str | None, namespace: str, output: str | None) -> None:
    """List a folder in an actor."""
    name, path = _in_actor(target, path)
    with connect() as client:
        entries = client.actors.named(name, namespace=namespace).list_files(path or ".")
    print_entries(entries, output)


@click.command()
@click.argument("target", metavar="NAME:PATH")
@click.argument("path", required=False, metavar="")
@options.namespace_option()
@click.option("-r", "--recursive", is_flag=True, help="A folder too, with all that is in it.")
def rm(target: str, path: str | None, namespace: str, recursive: bool) -> None:
    """Remove a file or a folder in an actor."""
    name, path = _in_actor(target, path)
    if path is None:
        raise Invalid(f"Which file? Write {name}:PATH. To delete the actor, run `berth delete actor {name}`.")
    with connect() as client:
        client.actors.named(name, namespace=namespace).remove(path, recursive=recursive)


COMMANDS = (cp, ls, rm)
