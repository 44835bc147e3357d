"""The files in a volume. Its token is a pass, so these calls take no key.

They are read from the volume itself. While a sandbox has it mounted, that is its one writer, and makes the changes.
"""

import posixpath
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial, wraps
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from berth.core.records.objects import VolumeRecord
from berth.model.api.status import moment
from berth.model.errors import Conflict, Invalid, NotFound
from berth.model.link.files import Listed
from berth.server.api.responses import BYTES, json_response, send_stream
from berth.server.api.route import bearer_token, upload
from berth.server.auth.grants import Grant
from berth.server.e2b import credentials
from berth.server.e2b.control import volumes
from berth.server.e2b.control.turns import turn_at
from berth.server.e2b.credentials import Purpose
from berth.server.e2b.route import acting
from berth.server.e2b.sandbox import Sandbox
from berth.server.e2b.wire import Reply, Request, no_content, read_json, read_query
from berth.server.operations.actors import files as in_sandbox
from berth.server.operations.actors.files import GuestPath
from berth.server.operations.base import Context
from berth.server.operations.volumes import files
from berth.server.operations.volumes.files import AccountId

MAX_DEPTH = 32
MAX_ENTRIES = 50_000
MAX_TIME_S = 253_402_300_799
"""The end of the year 9999. A file may have any time."""

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
_Mode = Annotated[int, Meta(ge=0, le=0o7777)]


class _Attributes(Request, kw_only=True):
    uid: AccountId | None = None
    gid: AccountId | None = None
    mode: _Mode | None = None


class _Query(Struct, kw_only=True):
    path: Annotated[str, Meta(min_length=1, max_length=4096)]
    depth: Annotated[int, Meta(ge=0, le=MAX_DEPTH)] = 1
    uid: AccountId | None = None
    gid: AccountId | None = None
    mode: _Mode | None = None
    force: bool = False
    """Replace a file that is there, or make the folders above a new folder."""


class _Entry(Reply, kw_only=True, omit_defaults=True):
    """A volume's copy keeps only the time of modification, so that is given for all three."""

    name: str
    type: str
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: datetime
    mtime: datetime
    ctime: datetime
    target: str | None = None


@dataclass
class _Call:
    context: Context
    grant: Grant
    volume: VolumeRecord
    query: _Query
    http: web.Request

    @property
    def path(self) -> GuestPath:
        return GuestPath(posixpath.normpath("/" + self.query.path.lstrip("/")))

    async def entry(self, path: str | None = None) -> _Entry:
        path = path or self.path
        return _entry(path, await files.describe_volume_entry(self.context, self.grant, self.volume.key, path))

    async def look(self) -> _Entry | None:
        with suppress(NotFound):
            return await self.entry()
        return None

    @asynccontextmanager
    async def writing(self) -> AsyncIterator[Sandbox | None]:
        """Gives the sandbox through which to write, if there is one."""
        async with turn_at(self.volume.key):
            box = await volumes.user_of(self.context, self.grant, self.volume)
            if box and not box.is_running:
                raise Conflict(
                    f'The volume is mounted in the sandbox "{box.id}", which is paused. Resume or kill that.'
                )
            yield box

    def path_in(self, box: Sandbox) -> GuestPath:
        mount = next(each for each in box.task.volumes if each.key == f"volume/{self.volume.key.name}")
        return GuestPath(mount.path + self.path)


def _with_volume(
    handler: Callable[[_Call], Awaitable[web.StreamResponse]],
) -> Callable[[Context, web.Request], Awaitable[web.StreamResponse]]:
    @wraps(handler)
    async def serve(context: Context, http: web.Request) -> web.StreamResponse:
        grant = credentials.redeem(context, bearer_token(http) or "", http.match_info["id"], Purpose.VOLUME)
        async with acting(context, grant, http):
            volume = volumes.find(context, grant, http.match_info["id"])
            return await handler(_Call(context, grant, volume, read_query(http, _Query), http))

    return serve


@_with_volume
async def describe(call: _Call) -> web.Response:
    return json_response(await call.entry())


@_with_volume
async def list_folder(call: _Call) -> web.Response:
    entries, folders = list[_Entry](), [str(call.path)]
    for _ in range(max(call.query.depth, 1)):
        above = len(entries)
        for folder in folders:
            async with aclosing(files.volume_entries(call.context, call.grant, call.volume.key, folder)) as items:
                async for item in items:
                    entries.append(_entry(posixpath.join(folder, item.name.decode(errors="surrogateescape")), item))
                    if len(entries) > MAX_ENTRIES:
                        raise Invalid(f"That is more than {MAX_ENTRIES:,} entries. List a smaller part.")
        folders = [each.path for each in entries[above:] if each.type == "directory"]
    return json_response(entries)


@_with_volume
async def read_file(call: _Call) -> web.StreamResponse:
    chunks = files.read_volume_file(call.context, call.grant, call.volume.key, path=call.path)
    return await send_stream(call.http, chunks, BYTES, lambda: None)


@_with_volume
async def write_file(call: _Call) -> web.Response:
    context, grant, query, data = call.context, call.grant, call.query, upload(call.http)
    async with call.writing() as box:
        if await call.look() and not query.force:
            raise Conflict(f"{call.path[:200]!r} exists. Pass force to replace it.")
        if box:
            _refuse_while_mounted(box, query.uid, query.gid)
            await in_sandbox.write_file(context, grant, box.key, data, path=call.path_in(box), mode=_octal(query.mode))
        else:
            write = partial(files.write_volume_file, context, grant, call.volume.key, data)
            await write(path=call.path, mode=_octal(query.mode), uid=query.uid, gid=query.gid)
        return json_response(await call.entry(), 201)


@_with_volume
async def make_folder(call: _Call) -> web.Response:
    context, grant, query = call.context, call.grant, call.query
    async with call.writing() as box:
        if not query.force:
            await call.entry(posixpath.dirname(call.path))
        if (found := await call.look()) and not (query.force and found.type == "directory"):
            raise Conflict(f"{call.path[:200]!r} exists.")
        if box:
            _refuse_while_mounted(box, query.uid, query.gid, query.mode)
            await in_sandbox.make_folder(context, grant, box.key, path=call.path_in(box))
        else:
            make = partial(files.make_volume_folder, context, grant, call.volume.key)
            await make(path=call.path, mode=_octal(query.mode), uid=query.uid, gid=query.gid)
        return json_response(await call.entry(), 201)


@_with_volume
async def change(call: _Call) -> web.Response:
    asked = await read_json(call.http, _Attributes)
    async with call.writing() as box:
        if box:
            _refuse_while_mounted(box, asked.uid, asked.gid, asked.mode)
        else:
            set_attributes = partial(files.change_volume_entry, call.context, call.grant, call.volume.key)
            await set_attributes(path=call.path, mode=_octal(asked.mode), uid=asked.uid, gid=asked.gid)
        return json_response(await call.entry())


@_with_volume
async def remove(call: _Call) -> web.Response:
    context, grant = call.context, call.grant
    if call.path == files.TOP:
        raise Invalid("A volume's own folder cannot be removed. Name something in it.")
    async with call.writing() as box:
        await call.entry()
        if box:
            await in_sandbox.remove_file(context, grant, box.key, path=call.path_in(box), recursive=True, user="root")
        else:
            await files.remove_volume_file(context, grant, call.volume.key, path=call.path, recursive=True)
    return no_content()


def _refuse_while_mounted(box: Sandbox, *attributes: int | None) -> None:
    if any(each is not None for each in attributes):
        raise Conflict(f'The volume is mounted in the sandbox "{box.id}". Run chown or chmod there.')


def _octal(mode: int | None) -> str | None:
    return None if mode is None else f"{mode:o}"


def _entry(path: str, item: Listed) -> _Entry:
    at = moment(min(max(item.mtime_ns / 1e9, 0), MAX_TIME_S))
    return _Entry(
        name=posixpath.basename(path) or "/",
        type=_TYPES.get(stat.S_IFMT(item.mode), "unknown"),
        path=path,
        size=item.size_bytes,
        mode=stat.S_IMODE(item.mode),
        uid=item.uid,
        gid=item.gid,
        atime=at,
        mtime=at,
        ctime=at,
        target=item.target.decode(errors="replace") or None,
    )
