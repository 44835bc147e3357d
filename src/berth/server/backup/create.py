"""Making a backup while the cluster runs.

The tables are first read into a nameless temporary file, so that a slow client keeps no transaction open. Snapshots
follow, as the server has them by then: each is in the backup whole, or is counted as not being in it.
"""

import asyncio
import hashlib
import tempfile
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, closing
from typing import IO

import msgspec
from sqlalchemy import Engine
from sqlalchemy.exc import DBAPIError

from berth.core.records.cluster import SharedSnapshot
from berth.core.records.objects import KindRow, SnapshotRef
from berth.model.api.backups import MAX_NAMED, Contents
from berth.model.errors import Unavailable
from berth.model.version import VERSION
from berth.server.backup.file_format import Head, Keys, Rows, Sort, Writer
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive
from berth.snapshots.local import Damaged, Missing
from berth.store import dump, schema
from berth.store.database import HEAD, cause_of
from berth.store.store import decode_row
from berth.system.clock import epoch_now

CHUNK_BYTES = 2**20


def fingerprint(keys: Keys) -> str:
    """Only the authority's certificate counts, as it is what tokens pin, and it names its one key."""
    certificate = keys.authority.partition(b"-----BEGIN CERTIFICATE-----")[2]
    return hashlib.sha256(keys.sealing + b"".join(certificate.split())).hexdigest()


async def stream(
    engine: Engine, archive: Archive, keys: Keys, *, with_keys: bool, with_snapshots: bool
) -> AsyncGenerator[bytes, None]:
    writer, contents, unwanted = Writer(), Contents(store=archive.title), threading.Event()
    head = Head(
        version=VERSION,
        schema=HEAD,
        taken_at=epoch_now(),
        fingerprint=fingerprint(keys),
        keys=keys if with_keys else None,
    )
    with tempfile.TemporaryFile() as frames, tempfile.TemporaryFile() as snapshots:
        frames.write(writer.frame(Sort.HEAD, head))
        reading = asyncio.create_task(asyncio.to_thread(_spool, engine, writer, contents, frames, snapshots, unwanted))
        try:
            await asyncio.wait([reading])
        finally:
            unwanted.set()
            await asyncio.gather(reading, return_exceptions=True)  # The files must outlast the thread.
        reading.result()
        while chunk := await asyncio.to_thread(frames.read, CHUNK_BYTES):
            yield chunk
        for saved in (msgspec.json.decode(line, type=SnapshotRef) for line in snapshots):
            if not saved.stored:
                contents.on_nodes[saved.nodes[0]] = contents.on_nodes.get(saved.nodes[0], 0) + 1
            elif not with_snapshots:
                contents.left_out += 1
            else:
                async with aclosing(_snapshot(archive, saved, writer, contents)) as parcel:
                    async for chunk in parcel:
                        yield chunk
            await asyncio.sleep(0)
    yield writer.frame(Sort.CONTENTS, contents)


def _spool(
    engine: Engine,
    writer: Writer,
    contents: Contents,
    frames: IO[bytes],
    snapshots: IO[bytes],
    unwanted: threading.Event,
) -> None:
    shared: dict[str, bool] = {}
    try:
        with closing(dump.pages(engine)) as pages:
            for table, page in pages:
                if unwanted.is_set():
                    return
                frames.write(writer.frame(Sort.ROWS, Rows(table, page)))
                contents.rows[table] = contents.rows.get(table, 0) + len(page)
                if table in (schema.records.name, schema.objects.name):
                    snapshots.writelines(msgspec.json.encode(saved) + b"\n" for saved in _saved_in(page, shared))
        frames.seek(0)
        snapshots.seek(0)
    except DBAPIError as error:
        raise Unavailable(f"The store failed: {cause_of(error)}. Try the backup again.") from None
    except OSError as error:
        raise Unavailable(
            f"The server cannot write the backup's rows in {tempfile.gettempdir()}: {error.strerror}. Make room there."
        ) from None


def _saved_in(page: dump.Page, shared: dict[str, bool]) -> Iterator[SnapshotRef]:
    """Each once. Only a snapshot with a `SharedSnapshot` can come twice, and those rows come before any actor's."""
    for row in (decode_row(each["body"]) for each in page):
        if isinstance(row, SharedSnapshot):
            shared[row.id] = False
        elif isinstance(row, KindRow):
            for saved in row.snapshots:
                if not shared.get(saved.snapshot.id):
                    yield saved
                if saved.snapshot.id in shared:
                    shared[saved.snapshot.id] = True


async def _snapshot(
    archive: Archive, saved: SnapshotRef, writer: Writer, contents: Contents
) -> AsyncGenerator[bytes, None]:
    yield writer.frame(Sort.SNAPSHOT, saved.snapshot)
    try:
        async with aclosing(archive.get(saved.snapshot.id)) as chunks:
            async for chunk in transfer_format.verified(saved.snapshot, transfer_format.reader(chunks)):
                yield writer.frame(Sort.CHUNK, bytes(chunk))
    except (Missing, FileNotFoundError):
        cause = "was deleted during the backup, or is missing"
    except (Damaged, EOFError) as damage:
        cause = f"is damaged: {str(damage) or 'it is cut short'}"
    except OSError as error:
        raise Unavailable(f"{archive.title} cannot be read: {error}.") from None
    else:
        contents.snapshots += 1
        yield writer.frame(Sort.WHOLE)
        return
    contents.missed += 1
    if contents.missed <= MAX_NAMED:
        contents.missed_named.append(f"{saved.snapshot.id} {cause}")
    yield writer.frame(Sort.ABANDONED)
