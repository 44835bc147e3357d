"""Files inside an actor. Relative paths are in its working folder.

With a `user`, a request has that user's rights, what it makes is theirs, and `~` is their home. With `privileged` too,
it keeps root's rights.
"""

from collections.abc import AsyncIterable
from typing import NewType

from msgspec import Struct, field

from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations.actors.guest import GuestRequest, call, extended, stream, target
from berth.server.operations.base import Chunks, Context, Count, writes

GuestPath = NewType("GuestPath", str)
"""Bytes that are not UTF-8 are in it as `surrogateescape` gives them."""

_LATER_OPTIONS = ("user", "privileged", "depth", "attributes")
"""Those that a guest of release 0.1.0 would ignore."""


class Resolved(Struct):
    type: str
    path: GuestPath


class Entry(Struct, omit_defaults=True):
    name: GuestPath
    """In a listing, its path from the folder that was listed."""
    type: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    mode: int
    modified: float
    target: GuestPath | None
    path: GuestPath | None = None
    """Absolute. This and the fields after it are missing in a volume, and from a guest of release 0.1.0."""
    owner: str | None = None
    group: str | None = None
    resolved: Resolved | None = None
    """What a link leads to in the end, if that exists."""
    attributes: dict[str, str] = {}
    """Its extended attributes under `user.`, without that prefix."""


class Folder(Struct):
    items: list[Entry]
    after: GuestPath | None = field(name="continue")


class Written(Struct, omit_defaults=True):
    path: GuestPath | None = None
    """Absolute."""


class MadeFolder(Struct):
    created: bool
    """False if it was there already."""
    entry: Entry


@writes(Kind.ACTOR)
def read_file(
    context: Context, grant: Grant, key: Key, *, path: GuestPath, user: str | None = None, privileged: bool = False
) -> Chunks:
    """The bytes of a file in an actor."""
    request = GuestRequest("GET", _target("/files", path=path, user=user, privileged=privileged))
    return stream(context, grant, key, request)


@writes(Kind.ACTOR)
def read_range(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath,
    offset: Count,
    length: Count,
    user: str | None = None,
    privileged: bool = False,
) -> Chunks:
    """So many bytes of a file in an actor, from an offset."""
    where = _target("/files/range", path=path, offset=offset, length=length, user=user, privileged=privileged)
    return stream(context, grant, key, GuestRequest("GET", where))


@writes(Kind.ACTOR)
async def write_file(
    context: Context,
    grant: Grant,
    key: Key,
    data: AsyncIterable[bytes],
    *,
    path: GuestPath,
    mode: str | None = None,
    attributes: str | None = None,
    user: str | None = None,
    privileged: bool = False,
) -> Written:
    """Write a file in an actor, whole or not at all. `mode` is octal, as for chmod, and `attributes` a JSON object."""
    where = _target("/files", path=path, mode=mode, attributes=attributes, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("PUT", where, data), Written)


@writes(Kind.ACTOR)
async def remove_file(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath,
    recursive: bool | None = None,
    user: str | None = None,
    privileged: bool = False,
) -> None:
    """Remove a file or a folder in an actor."""
    where = _target("/files", path=path, recursive=recursive, user=user, privileged=privileged)
    await call(context, grant, key, GuestRequest("DELETE", where), object)


@writes(Kind.ACTOR)
async def move_file(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath,
    to: GuestPath,
    user: str | None = None,
    privileged: bool = False,
) -> Entry:
    """Move a file or a folder within an actor, to exactly that path."""
    where = extended("/move", path=path, to=to, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("POST", where), Entry)


@writes(Kind.ACTOR)
async def describe_file(
    context: Context, grant: Grant, key: Key, *, path: GuestPath, user: str | None = None, privileged: bool = False
) -> Entry:
    """What is at a path in an actor. A link is not followed."""
    where = extended("/entry", path=path, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("GET", where), Entry)


@writes(Kind.ACTOR)
async def list_folder(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath | None = None,
    after: GuestPath | None = None,
    limit: Count | None = None,
    depth: Count | None = None,
    attributes: bool = False,
    user: str | None = None,
    privileged: bool = False,
) -> Folder:
    """A page of the entries of a folder in an actor, and of those below it down to `depth`."""
    page = {"after": after, "limit": limit, "depth": None if depth == 1 else depth}
    where = _target("/folders", path=path, **page, attributes=attributes, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("GET", where), Folder)


@writes(Kind.ACTOR)
async def make_folder(
    context: Context, grant: Grant, key: Key, *, path: GuestPath, user: str | None = None, privileged: bool = False
) -> MadeFolder:
    """Make a folder in an actor, and those above it."""
    where = extended("/folders", path=path, user=user, privileged=privileged)
    return await call(context, grant, key, GuestRequest("PUT", where), MadeFolder)


@writes(Kind.ACTOR)
def read_archive(
    context: Context, grant: Grant, key: Key, *, path: GuestPath, user: str | None = None, privileged: bool = False
) -> Chunks:
    """A path in an actor, as a tar archive."""
    request = GuestRequest("GET", _target("/archive", path=path, user=user, privileged=privileged))
    return stream(context, grant, key, request)


@writes(Kind.ACTOR)
async def write_archive(
    context: Context,
    grant: Grant,
    key: Key,
    data: AsyncIterable[bytes],
    *,
    path: GuestPath,
    user: str | None = None,
    privileged: bool = False,
) -> None:
    """Unpack a tar archive in an actor."""
    where = _target("/archive", path=path, user=user, privileged=privileged)
    await call(context, grant, key, GuestRequest("PUT", where, data), object)


def _target(route: str, **query: str | int | None) -> str:
    given = {name: value for name, value in query.items() if value is not None and value is not False}
    return (extended if any(name in given for name in _LATER_OPTIONS) else target)(route, **given)
