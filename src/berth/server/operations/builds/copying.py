"""COPY and ADD: which members of an archive a step's sources name, and putting them in a sandbox, as Docker would."""

import hashlib
import posixpath
import re
import tarfile
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from fnmatch import fnmatchcase
from itertools import groupby, takewhile
from typing import NamedTuple

from berth.model.errors import Invalid, NotFound
from berth.server.builds.uploads import Member, NoArchive, Uploads
from berth.server.operations.builds.workshop import ROOT, Workshop
from berth.system.archives import CHUNK_BYTES, EMPTY, parts

MAX_LINK_HOPS = 8

_WILDCARD = re.compile(r"[*?\[]")


class Selection(NamedTuple):
    members: list[Member]
    """With their paths below the destination."""
    is_one_file: bool
    """So the destination may be its new name."""

    @property
    def digest(self) -> str:
        """Times do not count, so that a fresh checkout finds the cache."""
        facts = [(it.path, it.type, it.mode, it.target, it.digest) for it in self.members]
        return hashlib.sha256(ascii((facts, self.is_one_file)).encode()).hexdigest()


def names_of(source: str) -> tuple[str, ...]:
    """No path leads above the top."""
    return tuple(parts(posixpath.normpath(f"/{source}")))


def select(members: Sequence[Member], pattern: Sequence[str]) -> list[tuple[Member, bool]] | None:
    """A file keeps its last name, and a folder stands for its contents. Each with whether the pattern names it itself.

    None if nothing has such a path.
    """
    depth = len(pattern)
    found = [it for it in members if len(it.path) >= depth and all(map(_matches, it.path, pattern))]
    kept = (it for it in found if len(it.path) > depth or it.type != tarfile.DIRTYPE)
    placed = [(it._replace(path=it.path[depth:] or it.path[-1:]), len(it.path) == depth) for it in kept]
    return placed if found or not pattern else None


async def from_upload(uploads: Uploads, name: str, sources: Sequence[str], *, unpack: bool) -> Selection:
    if name not in uploads.named:
        raise Invalid("Its files were not uploaded.")
    found = [(source, select(uploads.named[name], names_of(source))) for source in sources]
    chosen = _joined(found, "the build's folder")
    if not unpack:
        return _selection(chosen)
    unpacked: list[tuple[Member, bool]] = []
    for member, is_named in chosen:
        contents = [(member, is_named)]
        if is_named and member.type == tarfile.REGTYPE and member.size_bytes:
            with suppress(NoArchive):
                contents = [(each, False) for each in await uploads.add(uploads.read(member))] or contents
        unpacked += contents
    return _selection(unpacked)


async def from_stage(uploads: Uploads, workshop: Workshop, sources: Sequence[str]) -> Selection:
    async def fetch(pattern: tuple[str, ...]) -> list[tuple[Member, bool]] | None:
        fixed = tuple(takewhile(lambda name: not _WILDCARD.search(name), pattern))
        if not fixed:
            raise Invalid("A source in another stage must be below one of its folders, and cannot be all of it.")
        path, rest = "/" + "/".join(fixed), (fixed[-1], *pattern[len(fixed) :])
        for _ in range(MAX_LINK_HOPS):
            try:
                async with aclosing(workshop.pack(path)) as archive:
                    members = await uploads.add(archive)
            except NotFound:
                return None
            if not members or members[0].type != tarfile.SYMTYPE:
                return select([it._replace(path=(fixed[-1], *it.path[1:])) for it in members], rest)
            path = posixpath.join(posixpath.dirname(path), members[0].target)
        return None

    return _selection(_joined([(source, await fetch(names_of(source))) for source in sources], "that stage"))


async def place(
    uploads: Uploads, workshop: Workshop, selection: Selection, destination: str, owner: str | None, mode: int | None
) -> None:
    """With no `owner`, each keeps its own."""
    members = selection.members
    if selection.is_one_file and not destination.endswith(("/", "/.")) and not await workshop.is_folder(destination):
        destination, name = posixpath.split(destination)
        members = [members[0]._replace(path=(name,))]
    if mode is not None:
        members = [each._replace(mode=mode) for each in members]
    runs = [(its, list(run)) for its, run in groupby(members, lambda each: owner or "{}:{}".format(*each.owner))]
    for its_owner, run in runs or [(owner or ROOT, [])]:
        await workshop.unpack(archive_of(uploads, run), destination, its_owner)


async def archive_of(uploads: Uploads, members: Sequence[Member]) -> AsyncIterator[bytes]:
    pending = bytearray()
    for member in members:
        header = tarfile.TarInfo("/".join(member.path))
        header.type, header.mode, header.mtime = member.type, member.mode, member.mtime
        header.size, header.linkname = member.size_bytes, member.target
        pending += header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
        async for chunk in uploads.read(member):
            pending += chunk
            if len(pending) >= CHUNK_BYTES:
                yield bytes(pending)
                pending.clear()
        pending += bytes(-member.size_bytes % tarfile.BLOCKSIZE)
    yield bytes(pending) + EMPTY


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern.replace("[^", "[!"))


def _joined(found: Sequence[tuple[str, list[tuple[Member, bool]] | None]], where: str) -> list[tuple[Member, bool]]:
    """A wildcard may match nothing."""
    for source, chosen in found:
        if chosen is None and not _WILDCARD.search(source):
            hint = " Is it in .dockerignore?" if "folder" in where else ""
            raise Invalid(f"There is no {source[:200]!r} in {where}.{hint}")
    return [each for _, chosen in found for each in chosen or ()]


def _selection(chosen: Sequence[tuple[Member, bool]]) -> Selection:
    return Selection([member for member, _ in chosen], is_one_file=len(chosen) == 1 and chosen[0][1])
