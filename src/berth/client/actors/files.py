"""An actor's files. Paths resolve inside the sandbox, links included.

With a `user`, a call has that user's rights, what it makes is theirs, and `~` is their home.
"""

import os
import posixpath
import stat
from collections.abc import AsyncIterable
from pathlib import Path, PurePosixPath
from typing import Any

from berth.client import packing
from berth.client.actors import archives
from berth.client.actors.calls import ActorCalls
from berth.client.actors.results import Entry, path_below
from berth.client.actors.sources import Data, pieces
from berth.client.actors.watches import AsyncFileWatch
from berth.client.transport.response import Response, Unsent
from berth.model.errors import BerthError, Invalid, NotFound, Unavailable
from berth.system.archives import EMPTY

READ_BYTES = 256 * 2**20
"""The most that `read_file` holds, unless it is told otherwise."""

_PAGE_SIZE = 1000
_MAX_LINKS = 8

RemotePath = str | bytes | PurePosixPath
LocalPath = str | os.PathLike[str]


class AsyncFileAccess:
    """What actors and volumes have in common."""

    _calls: ActorCalls

    async def read_file(self, path: RemotePath, *, max_bytes: int = READ_BYTES, user: str | None = None) -> bytes:
        """A file's content. For one of more than `max_bytes`, there are `open` and `download`."""

        async def attempt() -> bytes:
            async with await self._calls.open("GET", "/files", self._at(path, user)) as file:
                return await file.read(max_bytes + 1)

        if len(content := await self._calls.transport.retry(attempt)) > max_bytes:
            mend = "Use `open` or `download`, or give a larger `max_bytes`."
            raise BerthError(f"{os.fsdecode(path)!r} has more than {max_bytes:,} bytes. {mend}")
        return content

    async def read_text(self, path: RemotePath, *, max_bytes: int = READ_BYTES, user: str | None = None) -> str:
        """As UTF-8, with U+FFFD for what is not."""
        return (await self.read_file(path, max_bytes=max_bytes, user=user)).decode(errors="replace")

    async def open(self, path: RemotePath, *, user: str | None = None) -> Response:
        """A file of any size, to be read as it comes, and closed. If the actor is suspended meanwhile, a read fails."""
        return await self._calls.transport.retry(lambda: self._calls.open("GET", "/files", self._at(path, user)))

    async def write_file(
        self, path: RemotePath, data: Data, *, mode: int | None = None, user: str | None = None
    ) -> None:
        """Make or replace a file, all at once, and the folders above it. A file or an iterable is streamed."""
        query = self._at(path, user) | {"mode": None if mode is None else f"{mode:o}"}
        if isinstance(data, bytes | str):
            await self._calls.transport.retry(lambda: self._calls.json("PUT", "/files", query, self._pieces(data)))
        else:
            await self._calls.once("PUT", "/files", query, self._pieces(data))

    async def list_files(
        self, path: RemotePath, *, limit: int | None = None, depth: int = 1, user: str | None = None
    ) -> list[Entry]:
        """What is in a folder, by name: all of it, or the first `limit`. In an actor, `depth` levels of it."""
        entries: list[Entry] = []
        query = self._at(path, user) | {"limit": _PAGE_SIZE if limit is None else min(limit, _PAGE_SIZE)}
        query |= self._beyond_volumes("depth", None if depth == 1 else depth)
        while limit is None or len(entries) < limit:
            page = await self._calls.repeatable("GET", "/folders", query)
            with self._calls.parsing():
                entries += (_entry(os.fsdecode(path), item, depth) for item in page["items"])
                if not page["continue"]:
                    break
                query["after"] = os.fsencode(page["continue"])
            if limit is None and len(entries) >= archives.COPY_ENTRIES:
                raise BerthError(f"{os.fsdecode(path)!r} has more than {len(entries):,} entries. Give a `limit`.")
        return entries[:limit]

    async def make_folder(self, path: RemotePath, *, user: str | None = None) -> None:
        """With the folders above it. It may be there already."""
        await self._calls.transport.retry(lambda: self._calls.json("PUT", "/archive", self._at(path, user), EMPTY))

    async def upload(self, source: LocalPath, destination: RemotePath, *, user: str | None = None) -> None:
        """Stream a local file or folder in, to be `destination`. A folder is merged with one that is there."""
        path = Path(source)

        async def attempt() -> None:
            if stat.S_ISDIR(mode := path.stat().st_mode):
                await self._calls.json("PUT", "/archive", self._at(destination, user), self._pieces(packing.pack(path)))
                return
            with await self._calls.transport.io.offload(lambda: path.open("rb")) as file:  # A pipe waits for a writer.
                await self._calls.json(
                    "PUT", "/files", self._at(destination, user) | {"mode": f"{mode & 0o777:o}"}, self._pieces(file)
                )

        try:
            # A pipe cannot be read a second time.
            await self._calls.transport.retry(attempt, Unavailable if path.is_file() or path.is_dir() else Unsent)
        except OSError as error:
            raise Invalid(f"Cannot read {path}: {error.strerror}.") from error

    async def download(
        self,
        source: RemotePath,
        destination: LocalPath,
        *,
        max_bytes: int = archives.COPY_BYTES,
        max_entries: int = archives.COPY_ENTRIES,
        user: str | None = None,
    ) -> list[str]:
        """Stream a file or folder out, to be `destination`. A folder is merged with one that is there.

        Nothing is written outside `destination`, and nothing at all if the copy fails or passes either bound.
        Returns what was left out: devices, and links that lead outside.
        """
        # No copy makes a link that leads out of its destination, so one that is found here is the user's own.
        local, remote = Path(os.path.realpath(destination)), os.fsdecode(source)
        if not local.name:
            raise Invalid("A copy cannot take the place of /. Give a folder below it.")

        async def attempt() -> list[str]:
            async with await self._calls.open("GET", "/archive", self._at(remote, user)) as archive:
                return await archives.unpack(
                    archive, local, archives.Bound(max_bytes, max_entries), self._calls.transport.io
                )

        for _ in range(_MAX_LINKS):
            try:
                return await self._calls.transport.retry(attempt)
            except archives.TopIsLink as link:
                remote = posixpath.join(posixpath.dirname(remote.rstrip("/")), link.target)
            except OSError as error:
                what = f" at {error.filename2 or error.filename!r}" if error.filename else ""
                raise BerthError(f"Cannot write to {local}: {error.strerror}{what}.") from error
        raise BerthError(f"{os.fsdecode(source)!r} is one of a chain of more than {_MAX_LINKS} links.")

    async def remove(self, path: RemotePath, *, recursive: bool = False, user: str | None = None) -> None:
        """A file, a link or an empty folder; with `recursive`, any folder."""
        await self._calls.once("DELETE", "/files", self._at(path, user) | {"recursive": recursive})

    def _pieces(self, data: Data) -> AsyncIterable[bytes]:
        return pieces(data, self._calls.transport.io)

    def _at(self, path: RemotePath, user: str | None) -> dict[str, Any]:
        return {"path": _encoded(path), **self._beyond_volumes("user", user)}

    def _beyond_volumes(self, name: str, value: object) -> dict[str, Any]:
        if value is not None and not isinstance(self, AsyncFiles):
            raise Invalid(f"`{name}` is for an actor's files, and this is a volume. Leave it out.")
        return {name: value}


class AsyncFiles(AsyncFileAccess):
    """The part of `AsyncActor` that has to do with files."""

    async def read_range(self, path: RemotePath, offset: int, length: int, *, user: str | None = None) -> bytes:
        """So many bytes of a file from an offset, or fewer at its end."""
        if offset < 0 or length < 0:
            raise Invalid(f"The offset is {offset} and the length {length}. Neither may be negative.")

        async def attempt() -> bytes:
            query = self._at(path, user) | {"offset": offset, "length": length}
            try:
                file, before = await self._calls.open("GET", "/files/range", query), 0
            except NotFound:  # Either the file is missing, or the guest is from a snapshot of 0.1.0.
                file, before = await self._calls.open("GET", "/files", self._at(path, user)), offset
            async with file:
                await file.skip(before)
                return (await file.read(length + 1))[:length]  # To the response's end, so that its connection is kept.

        return await self._calls.transport.retry(attempt)

    async def stat(self, path: RemotePath, *, user: str | None = None) -> Entry:
        """What is at a path. A link is not followed."""
        item = await self._calls.repeatable("GET", "/files/entry", self._at(path, user))
        with self._calls.parsing():
            return Entry.read(item, os.fsdecode(path))

    async def move(self, path: RemotePath, to: RemotePath, *, user: str | None = None) -> None:
        """To exactly that path, making the folders above it. It replaces a file, or an empty folder."""
        await self._calls.once("POST", "/files/move", self._at(path, user) | {"to": _encoded(to)}, None, None)

    def watch(self, path: RemotePath, *, recursive: bool = False, user: str | None = None) -> AsyncFileWatch:
        """The changes in a folder, for a `with` block, from whose start they count. Iterate over it for them."""
        return AsyncFileWatch(self._calls, self._at(path, user) | {"recursive": recursive})


def _encoded(path: RemotePath) -> bytes:
    try:
        return os.fsencode(path)
    except (TypeError, UnicodeError):
        raise Invalid(f"{path!r} is not a path. Give text or bytes.") from None


def _entry(folder: str, item: dict[str, Any], depth: int) -> Entry:
    return Entry.read(item, path_below(folder, item["name"], depth))
