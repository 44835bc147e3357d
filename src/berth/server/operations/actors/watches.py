"""Watches on folders inside an actor. The guest keeps their events, so a suspend or a fork loses none."""

from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, Struct

from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations.actors.files import Entry, GuestPath
from berth.server.operations.actors.guest import GuestRequest, call, extended
from berth.server.operations.base import Context, Count, writes

MAX_WAIT_S = 60


class FileWatch(Struct):
    id: str
    path: GuestPath
    """Absolute."""


class FileEvent(Struct, omit_defaults=True):
    type: str
    """`created`, `modified`, `attributes`, `removed`, or `moved` for a name that was left."""
    name: GuestPath
    """Relative to the folder, which is itself `.`."""
    entry: Entry | None = None


class FileEvents(Struct):
    items: list[FileEvent]
    offset: int
    """Where the next read goes on."""
    lost: int
    """How many events before these are no longer kept."""


@writes(Kind.ACTOR)
async def create_watch(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath,
    recursive: bool = False,
    entries: bool = False,
    user: str | None = None,
    privileged: bool = False,
) -> FileWatch:
    """Begin to record the changes in a folder of an actor. With `entries`, each says what is now at its path."""
    where = extended("/watches", path=path, recursive=recursive, entries=entries, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("POST", where), FileWatch)


@writes(Kind.ACTOR)
async def read_watch(
    context: Context,
    grant: Grant,
    key: Key,
    watch: str,
    *,
    offset: Count | None = None,
    wait_s: Annotated[int, Meta(ge=0, le=MAX_WAIT_S)] = 0,
) -> FileEvents:
    """A watch's events from an offset, or since its last read. It waits up to `wait` seconds for the first."""
    request = GuestRequest("GET", _target(watch, offset=offset, wait=wait_s))
    return await call(context, grant, key, request, FileEvents)


@writes(Kind.ACTOR)
async def remove_watch(context: Context, grant: Grant, key: Key, watch: str) -> None:
    """End a watch on a folder."""
    await call(context, grant, key, GuestRequest("DELETE", _target(watch)), object)


def _target(watch: str, **query: int | None) -> str:
    return extended(f"/watches/{quote(watch, safe='', errors='replace')}", **query)
