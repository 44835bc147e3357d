"""Files in a volume, with nothing awake. `part` tells a workload's volumes apart, as `KEY` or `INDEX/KEY`.

They are read from the stored copy if that is current, and otherwise from the disk. If the disk is out of reach, only a
caller who says `stale` gets the copy. For a write, the server is the volume's one writer.
"""

import asyncio
import os
import re
import stat
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing, suppress
from datetime import datetime
from functools import partial
from typing import Annotated, NamedTuple

from msgspec import Meta
from msgspec.structs import replace

from berth.core.records.objects import Stored, VolumeRecord, VolumeState
from berth.core.state.cluster import Cluster
from berth.core.tenants import quotas
from berth.core.volumes import admission, attaching, copies, holders
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.revisions import folder_is_in_snapshot, revision_to_run, revisions
from berth.kinds.job.record import JobRecord
from berth.kinds.volume.requests import LendAsked, ReturnAsked, VolumeName, locate
from berth.model.api.status import View, moment, show_moment
from berth.model.attempts import Attachment, Snapshot
from berth.model.errors import BerthError, Conflict, Forbidden, Invalid, TimedOut, Unavailable
from berth.model.link import files
from berth.model.link.files import (
    MAX_LISTED,
    PIECE_BYTES,
    Exchange,
    Exchanged,
    Listed,
    ListFolder,
    Listing,
)
from berth.model.names import Key
from berth.model.timeouts import stretched
from berth.server.auth.grants import Grant
from berth.server.control.loop import ControlLoop
from berth.server.operations.actors.files import Entry, Folder, GuestPath
from berth.server.operations.base import Chunks, Context, Count, writes
from berth.snapshots.trees import views
from berth.system.cancellation import in_thread, uninterrupted
from berth.system.clock import new_id

SILENCE_S = stretched(300.0)
"""An upload that sends nothing for so long has kept the volume's users waiting long enough."""

TOP = GuestPath("/")

AccountId = Annotated[int, Meta(ge=0, le=2**32 - 2)]

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Source(View, kw_only=True):
    """Where a volume's files are read from."""

    node: str | None = None
    """None stands for the stored copy."""
    copied_at: datetime | None = None
    stale: str | None = None
    """Why the copy may lack the latest writes, and how old it is."""


class _Place(NamedTuple):
    source: Source
    disk: str
    copy: Snapshot | None


@writes()
async def find_source(context: Context, grant: Grant, key: Key, *, part: str = "") -> Source:
    """Where a volume's files would be read from now: its node, or its stored copy."""
    return (await _place(context, key, part, stale=True)).source


@writes()
async def list_volume_folder(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    part: str = "",
    path: GuestPath | None = None,
    after: GuestPath | None = None,
    limit: Count | None = None,
    stale: bool = False,
) -> Folder:
    """A page of the entries of a folder in a volume."""
    page = os.fsencode(after or ""), min(limit or MAX_LISTED, MAX_LISTED)
    listing = await _list(context, key, part, ListFolder("", _names(path or ""), *page), stale=stale)
    items = list(map(_entry, listing.items))
    return Folder(items, items[-1].name if listing.more else None)


async def volume_entries(context: Context, grant: Grant, key: Key, path: str) -> AsyncGenerator[Listed, None]:
    """All that is in a folder of a Volume, with its owners. It takes what a listing takes."""
    grant.require_write(key)
    after, more = b"", True
    while more:
        listing = await _list(context, key, "", ListFolder("", _names(path), after, MAX_LISTED))
        for item in listing.items:
            yield item
            after = item.name
        more = listing.more


async def describe_volume_entry(context: Context, grant: Grant, key: Key, path: str) -> Listed:
    """What is at a path of a Volume. It takes what a listing takes."""
    grant.require_write(key)
    return (await _list(context, key, "", ListFolder("", _names(path), b"", 1, itself=True))).items[0]


@writes()
def read_volume_file(
    context: Context, grant: Grant, key: Key, *, part: str = "", path: GuestPath, stale: bool = False
) -> Chunks:
    """The bytes of a file in a volume."""
    return _download(context, key, part, _names(path), stale=stale, as_archive=False)


@writes()
def read_volume_archive(
    context: Context, grant: Grant, key: Key, *, part: str = "", path: GuestPath, stale: bool = False
) -> Chunks:
    """A path in a volume, as a tar archive."""
    return _download(context, key, part, _names(path), stale=stale, as_archive=True)


@writes()
async def write_volume_file(
    context: Context,
    grant: Grant,
    key: Key,
    data: AsyncIterable[bytes],
    *,
    part: str = "",
    path: GuestPath,
    mode: str | None = None,
    uid: AccountId | None = None,
    gid: AccountId | None = None,
    discard_memory: bool = False,
) -> None:
    """Write the body to a file in a volume that has no writer, whole or not at all. `mode` is octal.

    If that would void the saved memory of the volume's actor or job, it takes `discardMemory`.
    """
    change = files.WriteFile(_bits(mode), uid, gid)
    await _upload(context.control, grant, _name(key, part), _names(path), change, data, discard_memory)


@writes()
async def make_volume_folder(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    part: str = "",
    path: GuestPath,
    mode: str | None = None,
    uid: AccountId | None = None,
    gid: AccountId | None = None,
    discard_memory: bool = False,
) -> None:
    """Make a folder in a volume that has no writer, and those above it."""
    change = files.MakeFolder(_bits(mode), uid, gid)
    await _upload(context.control, grant, _name(key, part), _names(path), change, None, discard_memory)


@writes()
async def change_volume_entry(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    part: str = "",
    path: GuestPath,
    mode: str | None = None,
    uid: AccountId | None = None,
    gid: AccountId | None = None,
    discard_memory: bool = False,
) -> None:
    """Set the mode or the owner of a file or a folder in a volume that has no writer."""
    change = files.SetAttributes(_bits(mode), uid, gid)
    await _upload(context.control, grant, _name(key, part), _names(path), change, None, discard_memory)


@writes()
async def write_volume_archive(
    context: Context,
    grant: Grant,
    key: Key,
    data: AsyncIterable[bytes],
    *,
    part: str = "",
    path: GuestPath,
    discard_memory: bool = False,
) -> None:
    """Unpack the body, a tar archive, in a volume that has no writer. `discardMemory` is as for a file."""
    await _upload(context.control, grant, _name(key, part), _names(path), files.Unpack(), data, discard_memory)


@writes()
async def remove_volume_file(
    context: Context,
    grant: Grant,
    key: Key,
    *,
    part: str = "",
    path: GuestPath,
    recursive: bool = False,
    discard_memory: bool = False,
) -> None:
    """Remove a file, a link or a folder from a volume that has no writer. `discardMemory` is as for a write."""
    if not (names := _names(path)):
        raise Invalid("The volume's own folder cannot be removed. Give a path within it.")
    await _upload(context.control, grant, _name(key, part), names, files.Remove(recursive), None, discard_memory)


# Reading.


async def _place(context: Context, key: Key, part: str, *, stale: bool) -> _Place:
    def find(cluster: Cluster) -> _Place:
        holder, volume = locate(cluster, _name(key, part))
        if volume is None:
            return _Place(Source(), "", None)
        source = Source(copied_at=moment(volume.copied_at) if volume.copy else None)
        if not volume.current:
            node = cluster.nodes[volume.node or ""]
            if node.link and not volume.missing:
                source.node = node.name
            else:
                cause = "no longer has the disk" if volume.missing else "is not connected, and has the latest data"
                copy = f"Its last copy is of {show_moment(volume.copied_at)}" if volume.copy else "It has no copy yet"
                source.stale = f"{node.key} {cause} of {holders.title(holder, volume)}. {copy}."
        return _Place(source, volume.disk or "", volume.copy.snapshot if volume.copy else None)

    place = await context.control.read([key], find)
    if place.source.stale and not stale:
        raise Conflict(f"{place.source.stale} To read what the server has, allow stale data.")
    return place


async def _list(context: Context, key: Key, part: str, question: ListFolder, *, stale: bool = False) -> Listing:
    source, disk, copy = await _place(context, key, part, stale=stale)
    if source.node:
        return await context.control.ask(source.node, replace(question, disk=disk), Listing)
    async with context.stored_trees.open(context.snapshots.archive, copy) as tree:
        return await in_thread(partial(views.answer, tree, question))


async def _download(
    context: Context, key: Key, part: str, path: list[bytes], *, stale: bool, as_archive: bool
) -> Chunks:
    source, disk, copy = await _place(context, key, part, stale=stale)
    if source.node:
        order = files.BeginDownload(new_id(), disk, path, as_archive)
        async with _transfer(context.control, source.node, order):
            while not (answer := await context.control.ask(source.node, Exchange(order.transfer), Exchanged)).done:
                if answer.data:
                    yield answer.data
    else:
        async with context.stored_trees.open(context.snapshots.archive, copy) as tree:
            with closing(views.download(tree, path, as_archive=as_archive)) as pieces:
                while piece := await in_thread(partial(next, pieces, b"")):
                    yield piece


# Writing.


async def _upload(
    control: ControlLoop,
    grant: Grant,
    name: VolumeName,
    path: list[bytes],
    change: files.Change,
    data: AsyncIterable[bytes] | None,
    discard_memory: bool,
) -> None:
    async def give(piece: bytes) -> None:
        answer = await control.ask(node, Exchange(order.transfer, piece), Exchanged)
        while not (answer.ready or answer.done):
            answer = await control.ask(node, Exchange(order.transfer), Exchanged)

    def attachment(cluster: Cluster) -> tuple[str, Attachment]:
        holder, volume = locate(cluster, name)
        if not (volume and volume.node and cluster.volumes.lent.get(volume.id) == loan):
            raise Unavailable("The copy was interrupted. Try again.")
        return volume.node, attaching.attachment(holders.names(holder)[volume.id], volume)

    def review(cluster: Cluster) -> None:
        holder, volume = locate(cluster, name)
        _require_writable(cluster, grant, holder)
        if data is not None:
            quotas.require_storage(cluster, name.key.namespace)
        if volume and not discard_memory:
            require_no_memory(cluster, holder, volume)

    loan, written, sent_bytes = new_id(), False, 0
    lend = LendAsked(key=name.key, rest=name.rest, loan=loan, by=grant.who)
    await control.submit(lend, review)
    try:
        node, volume = await control.read([name.key], attachment)
        order = files.BeginUpload(loan, volume, path, change)
        async with _transfer(control, node, order), aclosing(_pieces(data)) as pieces:
            async for piece in pieces:
                quotas.require_storage(control.cluster, name.key.namespace, sent_bytes := sent_bytes + len(piece))
                await give(piece)
            await give(b"")
        await control.read([name.key], attachment)  # The server may have forgotten the loan, or the disk, meanwhile.
        written = True
    finally:
        with suppress(Unavailable):
            await uninterrupted(control.submit(ReturnAsked(key=name.key, rest=name.rest, loan=loan, written=written)))
    await control.committed()


def _bits(mode: str | None) -> int | None:
    if mode is not None and not re.fullmatch(r"[0-7]{1,4}", mode):
        raise Invalid(f"The mode {mode[:20]!r} is not octal. Write one such as 644.")
    return int(mode, 8) if mode else None


async def _pieces(data: AsyncIterable[bytes] | None) -> Chunks:
    """Full ones, since each costs a round trip to the node."""
    if data is None:
        return
    pending, chunks = bytearray(), aiter(data)
    try:
        while (chunk := await asyncio.wait_for(anext(chunks, None), SILENCE_S)) is not None:
            pending += chunk
            if len(pending) >= PIECE_BYTES:
                yield bytes(pending)
                pending.clear()
    except TimeoutError:
        raise TimedOut(f"Nothing was sent for {SILENCE_S:g} s, so the copy stopped there.") from None
    if pending:
        yield bytes(pending)


def _require_writable(cluster: Cluster, grant: Grant, holder: Stored) -> None:
    for user in admission.users_of(cluster, holder) if isinstance(holder, VolumeRecord) else [holder]:
        _require_power(cluster, grant, user)
    if isinstance(holder, ActorRecord) and folder_is_in_snapshot(holder, revisions(cluster)[holder.revision]):
        raise Conflict(f"{holder.key} still has its durable folder in a snapshot. Wake it once, and try again.")


def require_no_memory(cluster: Cluster, holder: Stored, volume: VolumeState) -> None:
    """Memory is restored only over the files that it knew, so a write to its volume is the end of it."""
    if copies.may_be_written(cluster, volume):
        return  # The loan is refused for that, whatever the caller accepts.
    if isinstance(holder, ActorRecord):
        revision = revisions(cluster)[holder.latest.revision if holder.latest else holder.revision]
        at_stake = holder.latest is not None and revision.saves_memory and not holder.latest.outgrown
        loss = "its running commands and all files outside its volumes"
        if revision.resolved.task.runs_only_commands:
            loss = "and with that its running commands"
        other_way = "Use `berth actor cp`, which wakes it and loses nothing."
    elif isinstance(holder, JobRecord):
        members = (holder.slots.get(index) for index, its in holder.own_volumes.items() if volume in its.values())
        at_stake = any(member and member.checkpoint for member in members)
        loss, other_way = "and start from its beginning", "Wait until it has ended."
    else:
        return
    if at_stake:
        raise Conflict(
            f"If its volume changed, {holder.key} would lose its saved memory, {loss}. {other_way} "
            "To accept the loss, add --discard-memory (`discard_memory=True` in Python, `discardMemory` in the API)."
        )


def _require_power(cluster: Cluster, grant: Grant, user: Stored) -> None:
    """A task that is not isolated runs what is in its volume, and follows its links, with the host's rights."""
    tasks = (
        [revision_to_run(cluster, user).spec.task] if isinstance(user, ActorRecord) else user.manifest.tasks.values()
    )
    for power in (task.runtime_can.power for task in tasks):
        if power and power not in grant.powers:
            raise Forbidden(
                f"{user.key} is not in a sandbox, so its files are power over the host, which this token lacks. "
                f"Ask an admin for a token with `--allow {power}`."
            )


# Both.


@asynccontextmanager
async def _transfer(
    control: ControlLoop, node: str, order: files.BeginDownload | files.BeginUpload
) -> AsyncIterator[None]:
    try:
        await control.ask(node, order, Exchanged)
        yield
    finally:
        with suppress(BerthError):  # The node ends it when it has a new link.
            await uninterrupted(control.ask(node, files.EndTransfer(order.transfer), Exchanged))


def _name(key: Key, part: str) -> VolumeName:
    return VolumeName(key, tuple(filter(None, part.lower().split("/"))))


def _names(path: str) -> list[bytes]:
    """It starts at the volume's own folder, with or without a slash."""
    names: list[bytes] = []
    for name in os.fsencode(path).split(b"/"):
        if b"\0" in name or (name == b".." and not names):
            raise Invalid(f"{path[:200]!r} is not a path within the volume.")
        if name == b"..":
            names.pop()
        elif name not in (b"", b"."):
            names.append(name)
    return names


def _entry(item: Listed) -> Entry:
    name, target = GuestPath(os.fsdecode(item.name)), GuestPath(os.fsdecode(item.target))
    kind = _TYPES.get(stat.S_IFMT(item.mode), "other")
    return Entry(name, kind, item.size_bytes, stat.S_IMODE(item.mode), item.mtime_ns / 1e9, target or None)
