"""Making a backup while the cluster runs.

The tables are first read into a nameless temporary file, so that a slow client keeps no transaction open. Snapshots
follow, as the server has them by then: each is in the backup whole, or is counted as not being in it. A pack that
several have is in the backup once, with the first of them.
"""

import asyncio
import tempfile
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import IO

import msgspec
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from berth.core.records.cluster import SharedSnapshot
from berth.core.records.objects import KindRow, Row, SideRow, SnapshotRef, Stored
from berth.core.volumes import holders
from berth.model.api.backups import MAX_NAMED, Contents
from berth.model.api.status import show_moment
from berth.model.errors import Unavailable
from berth.model.quantities import show_seconds
from berth.model.version import VERSION
from berth.server.backup.file_format import FrameType, Head, Keys, Rows, Writer
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.local import Damaged, Missing
from berth.store import dump, schema
from berth.store.database import HEAD, cause_of
from berth.store.store import decode_row
from berth.system.clock import epoch_now

CHUNK_BYTES = 2**20
MAX_PACKS_REMEMBERED = 200_000
"""Beyond these, a pack may be in the backup twice."""

_GONE = "was deleted during the backup, or is missing"


async def stream(
    engine: Engine, archive: Archive, keys: Keys, *, with_keys: bool, with_snapshots: bool, asked_at: float = 0
) -> AsyncGenerator[bytes, None]:
    """The tables have been read by its first chunk. `asked_at` is when volumes' copies were asked for."""
    writer, contents, cancelled = Writer(), Contents(store=archive.title), threading.Event()
    head = Head(
        version=VERSION,
        schema=HEAD,
        taken_at=epoch_now(),
        fingerprint=keys.fingerprint(),
        keys=keys if with_keys else None,
    )
    with tempfile.TemporaryFile() as frames, tempfile.TemporaryFile() as snapshots:
        frames.write(writer.frame(FrameType.HEAD, head))
        spool = partial(_spool, engine, writer, contents, frames, snapshots, cancelled, asked_at)
        reading = asyncio.create_task(asyncio.to_thread(spool))
        try:
            await asyncio.wait([reading])
        finally:
            cancelled.set()
            await asyncio.gather(reading, return_exceptions=True)  # The files must outlast the thread.
        reading.result()
        while chunk := await asyncio.to_thread(frames.read, CHUNK_BYTES):
            yield chunk
        included: set[str] = set()
        for ref in (msgspec.json.decode(line, type=SnapshotRef) for line in snapshots):
            if not ref.stored:
                contents.on_nodes[ref.nodes[0]] = contents.on_nodes.get(ref.nodes[0], 0) + 1
            elif not with_snapshots:
                contents.left_out += 1
            else:
                async with aclosing(_snapshot(archive, ref, writer, contents, included)) as snapshot:
                    async for chunk in snapshot:
                        yield chunk
            await asyncio.sleep(0)
    yield writer.frame(FrameType.CONTENTS, contents)


def _spool(
    engine: Engine,
    writer: Writer,
    contents: Contents,
    frames: IO[bytes],
    snapshots: IO[bytes],
    cancelled: threading.Event,
    asked_at: float,
) -> None:
    shared: dict[str, bool] = {}
    try:
        with closing(dump.pages(engine)) as pages:
            for table, page in pages:
                if cancelled.is_set():
                    return
                frames.write(writer.frame(FrameType.ROWS, Rows(table, page)))
                contents.rows[table] = contents.rows.get(table, 0) + len(page)
                if table in (schema.records.name, schema.objects.name):
                    rows = [decode_row(each["body"]) for each in page]
                    snapshots.writelines(msgspec.json.encode(ref) + b"\n" for ref in _snapshots_in(rows, shared))
                    _count_volumes(rows, contents, asked_at)
        frames.seek(0)
        snapshots.seek(0)
    except DBAPIError as error:
        raise Unavailable(f"The store failed: {cause_of(error)}. Try the backup again.") from None
    except OSError as error:
        raise Unavailable(
            f"The server cannot write the backup's rows in {tempfile.gettempdir()}: {error.strerror}. Make room there."
        ) from None


def _count_volumes(rows: list[Row], contents: Contents, asked_at: float) -> None:
    for holder in (row for row in rows if isinstance(row, Stored)):
        for volume in holder.volumes:
            contents.volumes += 1
            if volume.unsaved_since is None or volume.unsaved_since >= asked_at:
                continue
            contents.volumes_behind += 1
            if contents.volumes_behind <= MAX_NAMED:
                age = show_seconds(epoch_now() - volume.copied_at)
                held = f"is as of {show_moment(volume.copied_at)}, {age} before" if volume.copy else "has no copy yet"
                contents.behind_named.append(f'{holders.title(holder, volume)} in "{holder.key.namespace}" {held}')


def _snapshots_in(rows: list[Row], shared: dict[str, bool]) -> Iterator[SnapshotRef]:
    """Each once. Only a snapshot with a `SharedSnapshot` can come twice, and those rows come before any actor's.

    A side row may come before them, so all of its snapshots are remembered.
    """
    for row in rows:
        if isinstance(row, SharedSnapshot):
            shared.setdefault(row.id, False)
        elif isinstance(row, KindRow):
            for ref in row.all_snapshots:
                if not shared.get(ref.snapshot.id):
                    yield ref
                if ref.snapshot.id in shared or isinstance(row, SideRow):
                    shared[ref.snapshot.id] = True


async def _snapshot(
    archive: Archive, ref: SnapshotRef, writer: Writer, contents: Contents, included: set[str]
) -> AsyncGenerator[bytes, None]:
    for _ in range(2):  # An image may be packed and evicted while it is being read.
        yield writer.frame(FrameType.SNAPSHOT, ref.snapshot)
        try:
            async with aclosing(archive.get(ref.snapshot.id, lambda _: included)) as chunks:
                head = await transfer_format.read_head(ref.snapshot, read := transfer_format.reader(chunks))
                async for chunk in transfer_format.verified(head, read):
                    yield writer.frame(FrameType.CHUNK, bytes(chunk))
        except (Missing, FileNotFoundError):
            cause = _GONE
        except (Damaged, EOFError) as damage:
            cause = f"is damaged: {str(damage) or 'it is cut short'}"
        except OSError as error:
            raise Unavailable(f"{archive.title} cannot be read: {error}.") from None
        else:
            if len(included) < MAX_PACKS_REMEMBERED:
                included.update(transfer_format.packs_of(head))
            contents.snapshots += 1
            yield writer.frame(FrameType.SNAPSHOT_END)
            return
        yield writer.frame(FrameType.SNAPSHOT_ABORTED)
        if cause != _GONE:
            break
    contents.missed += 1
    if contents.missed <= MAX_NAMED:
        contents.missed_named.append(f"{ref.snapshot.id} {cause}")
