"""The service `filesystem.Filesystem`."""

import posixpath
import stat
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import Annotated

from msgspec import Meta

from berth.guest.entries import MAX_DEPTH, MAX_PAGE
from berth.model.errors import BerthError, Conflict, NotFound
from berth.server.e2b.envd.caller import Caller, as_text
from berth.server.e2b.envd.connect import ConnectError, Message, Messages
from berth.server.e2b.wire import Refused, Request
from berth.server.operations.actors import files, watches
from berth.server.operations.actors.files import Entry
from berth.server.operations.actors.following import follow_watch
from berth.server.operations.actors.watches import FileEvents, FileWatch

KEEP_ALIVE: Message = {"keepalive": {}}
MAX_LISTED = 100_000
METADATA_PREFIX = "e2b."
"""Of the extended attributes that are a file's metadata."""

_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_TYPE_BITS = {"folder": stat.S_IFDIR, "link": stat.S_IFLNK}
_EVENT_TYPES = {
    "created": "EVENT_TYPE_CREATE",
    "modified": "EVENT_TYPE_WRITE",
    "attributes": "EVENT_TYPE_CHMOD",
    "removed": "EVENT_TYPE_REMOVE",
    "moved": "EVENT_TYPE_RENAME",
}
_LATEST_S = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


class AtPath(Request):
    path: str = ""


class ListDir(AtPath):
    depth: Annotated[int, Meta(ge=0)] = 0


class Move(Request):
    source: str
    destination: str


class Watch(AtPath):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False
    """A sandbox has none, and its volumes can always be watched."""


class Watcher(Request):
    watcher_id: Annotated[str, Meta(min_length=1, max_length=128)]


async def describe(caller: Caller, asked: AtPath) -> Message:
    try:
        entry = await files.describe_file(*caller.at, path=caller.path(asked.path), **caller.rights)
    except Conflict as error:
        raise NotFound(error.message) if error.reason == "ENOTDIR" else error from None
    return {"entry": _entry(entry)}


async def list_folder(caller: Caller, asked: ListDir) -> Message:
    path, depth, after = caller.path(asked.path), min(asked.depth or 1, MAX_DEPTH), None
    entries: list[Message] = []
    for _ in range(MAX_LISTED // MAX_PAGE):
        page = await files.list_folder(
            *caller.at, path=path, after=after, limit=MAX_PAGE, depth=depth, attributes=True, **caller.rights
        )
        entries += map(_entry, page.items)
        if (after := page.after) is None:
            return {"entries": entries}
    raise Refused(413, f"The listing has more than {MAX_LISTED:,} entries. List a smaller folder, or less deep.")


async def make_folder(caller: Caller, asked: AtPath) -> Message:
    made = await files.make_folder(*caller.at, path=caller.path(asked.path), **caller.rights)
    if not made.created:
        raise ConnectError("already_exists", f'The folder "{made.entry.path}" already exists.')
    return {"entry": _entry(made.entry)}


async def move(caller: Caller, asked: Move) -> Message:
    path, to = caller.path(asked.source), caller.path(asked.destination)
    return {"entry": _entry(await files.move_file(*caller.at, path=path, to=to, **caller.rights))}


async def remove(caller: Caller, asked: AtPath) -> Message:
    """What is missing counts as removed. An empty path is refused, though elsewhere it is the home folder."""
    try:
        await files.remove_file(*caller.at, path=caller.path(asked.path or "."), recursive=True, **caller.rights)
    except BerthError as error:
        if error.reason not in ("ENOENT", "ENOTDIR"):
            raise
    return {}


async def watch(caller: Caller, asked: Watch) -> Messages:
    async with aclosing(follow_watch(*caller.at, (await _create_watch(caller, asked)).id)) as batches:
        await anext(batches)
        yield {"start": {}}
        async for batch in batches:
            for event in _events(batch):
                yield {"filesystem": event}


async def create_watcher(caller: Caller, asked: Watch) -> Message:
    return {"watcherId": as_text((await _create_watch(caller, asked)).id)}


async def read_watcher(caller: Caller, asked: Watcher) -> Message:
    return {"events": _events(await watches.read_watch(*caller.at, asked.watcher_id))}


async def remove_watcher(caller: Caller, asked: Watcher) -> Message:
    await watches.remove_watch(*caller.at, asked.watcher_id)
    return {}


async def _create_watch(caller: Caller, asked: Watch) -> FileWatch:
    return await watches.create_watch(
        *caller.at,
        path=caller.path(asked.path),
        recursive=asked.recursive,
        entries=asked.include_entry,
        **caller.rights,
    )


def _events(batch: FileEvents) -> list[Message]:
    if batch.lost:
        raise ConnectError("data_loss", f"{batch.lost + len(batch.items):,} changes came too fast to be kept.")
    return [
        {"name": as_text(each.name), "type": _EVENT_TYPES[each.type]}
        | ({"entry": _entry(each.entry)} if each.entry else {})
        for each in batch.items
        if each.type in _EVENT_TYPES
    ]


def _entry(entry: Entry) -> Message:
    """A link has the type of what it leads to, if that exists."""
    path, final = as_text(entry.path or ""), entry.resolved or entry
    described: Message = {
        "name": posixpath.basename(path) or path,
        "path": path,
        "type": _TYPES.get(final.type, "FILE_TYPE_UNSPECIFIED"),
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(_TYPE_BITS.get(entry.type, stat.S_IFREG) | entry.mode & 0o7777),
        "owner": as_text(entry.owner or ""),
        "group": as_text(entry.group or ""),
    }
    with suppress(ValueError):  # It is not a number.
        described["modifiedTime"] = datetime.fromtimestamp(min(max(entry.modified, 0), _LATEST_S), UTC)
    if entry.target is not None:
        described["symlinkTarget"] = as_text(entry.resolved.path if entry.resolved else entry.target)
    if metadata := {name: value for name, value in entry.attributes.items() if name.startswith(METADATA_PREFIX)}:
        described["metadata"] = {as_text(name[len(METADATA_PREFIX) :]): as_text(it) for name, it in metadata.items()}
    return described
