"""Files inside an actor. Relative paths are in its working folder."""

from collections.abc import AsyncIterable
from typing import NewType

from msgspec import Struct, field

from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations.actors.guest import GuestRequest, call, stream, target
from berth.server.operations.base import Chunks, Context, Count, writes

GuestPath = NewType("GuestPath", str)
"""Bytes that are not UTF-8 are in it as `surrogateescape` gives them."""


class Entry(Struct):
    name: GuestPath
    type: str
    """`file`, `folder`, `link` or `other`."""
    size: int
    mode: int
    modified: float
    target: GuestPath | None


class Folder(Struct):
    items: list[Entry]
    after: GuestPath | None = field(name="continue")


@writes(Kind.ACTOR)
def read_file(context: Context, grant: Grant, key: Key, *, path: GuestPath) -> Chunks:
    """The bytes of a file in an actor."""
    return stream(context, grant, key, GuestRequest("GET", target("/files", path=path)))


@writes(Kind.ACTOR)
def read_range(context: Context, grant: Grant, key: Key, *, path: GuestPath, offset: Count, length: Count) -> Chunks:
    """So many bytes of a file in an actor, from an offset."""
    request = GuestRequest("GET", target("/files/range", path=path, offset=offset, length=length))
    return stream(context, grant, key, request)


@writes(Kind.ACTOR)
async def write_file(
    context: Context, grant: Grant, key: Key, data: AsyncIterable[bytes], *, path: GuestPath, mode: str | None = None
) -> None:
    """Write a file in an actor, whole or not at all. `mode` is octal, as for chmod."""
    await call(context, grant, key, GuestRequest("PUT", target("/files", path=path, mode=mode), data), object)


@writes(Kind.ACTOR)
async def remove_file(
    context: Context, grant: Grant, key: Key, *, path: GuestPath, recursive: bool | None = None
) -> None:
    """Remove a file or a folder in an actor."""
    await call(context, grant, key, GuestRequest("DELETE", target("/files", path=path, recursive=recursive)), object)


@writes(Kind.ACTOR)
async def list_folder(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    path: GuestPath | None = None,
    after: GuestPath | None = None,
    limit: Count | None = None,
) -> Folder:
    """A page of the entries of a folder in an actor."""
    request = GuestRequest("GET", target("/folders", path=path, after=after, limit=limit))
    return await call(context, grant, key, request, Folder)


@writes(Kind.ACTOR)
def read_archive(context: Context, grant: Grant, key: Key, *, path: GuestPath) -> Chunks:
    """A path in an actor, as a tar archive."""
    return stream(context, grant, key, GuestRequest("GET", target("/archive", path=path)))


@writes(Kind.ACTOR)
async def write_archive(
    context: Context, grant: Grant, key: Key, data: AsyncIterable[bytes], *, path: GuestPath
) -> None:
    """Unpack a tar archive in an actor."""
    await call(context, grant, key, GuestRequest("PUT", target("/archive", path=path), data), object)
