"""Putting a backup into an empty database and data folder, with no server running.

The whole file is checked before anything is touched. Keys and snapshots are then put in place, and the one commit
of all the rows comes last: until then there is no cluster, and a failure takes back what was added.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec
from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from berth.core.records.cluster import NodeRecord
from berth.core.records.objects import KindRow, Row
from berth.core.volumes import recovery
from berth.model.api.backups import Contents
from berth.model.attempts import Snapshot, attempt_of
from berth.model.data_folder import BUILDS_FOLDER, DATABASE_FILE, NODE_FOLDER, SEALING_KEY_FILE, SERVER_LOCK, TLS_FOLDER
from berth.model.errors import Conflict, Invalid, Unavailable
from berth.server.auth.keyring import Keyring
from berth.server.auth.tokens import suspend_row
from berth.server.backup.encryption import decrypted
from berth.server.backup.file_format import FINGERPRINT_ROW, KEY_FILES, FrameType, Head, Keys, Reader, Rows
from berth.snapshots import transfer_format
from berth.snapshots.archive import Archive, open_archive
from berth.snapshots.local import Damaged
from berth.store import dump, schema
from berth.store.batch import encode
from berth.store.database import HEAD, cause_of, commit_synchronously, describe, is_url, open_database
from berth.store.store import decode_row
from berth.system.clock import new_id
from berth.system.files import exclusive_lock, replace_file


class _Aborted(Exception):
    """The backup has only a part of this snapshot, and says so."""


def restore(
    path: Path, folder: Path, database: str | Path | None, snapshots: str | Path | None, passphrase: str = ""
) -> Contents:
    with path.open("rb") as file:
        reader = Reader(decrypted(file, str(path), passphrase), str(path))
        if (head := reader.head).schema > HEAD:
            raise Invalid(f"{path} is from Berth {head.version}, whose database is newer than this one's. Upgrade it.")
        saves = _saves_in(reader)
        again = Reader(decrypted(file, str(path), passphrase), str(path))
        database = database or folder / DATABASE_FILE
        _require_empty(folder, database)
        keys = _keys(head, folder, path)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with exclusive_lock(folder / SERVER_LOCK, "server"):
                asyncio.run(_fill(again, saves, keys, folder, database, snapshots))
        except DBAPIError as error:
            raise Unavailable(f"The database {describe(database)} failed: {cause_of(error)}.") from None
    return reader.contents


def _saves_in(reader: Reader) -> set[str]:
    """Check the whole file, and name the automatic saves that are whole in it."""
    whole, snapshot = set(), ""
    for frame_type, payload in reader.frames():
        if frame_type == FrameType.SNAPSHOT:
            snapshot = reader.decode(payload, Snapshot).id
        elif frame_type == FrameType.SNAPSHOT_END and snapshot != attempt_of(snapshot):
            whole.add(snapshot)
    return whole


async def _forget_lost_saves(row: Row, saves: set[str], archive: Archive) -> bool:
    """The next save deletes the last, often while the backup is made. The actor then goes back to its suspend."""
    if not isinstance(row, KindRow):
        return False
    amended = False
    for saved in row.snapshots:
        if saved.automatic and saved.snapshot.id not in saves:
            try:
                amended |= not await archive.has(saved.snapshot.id) and row.forget_save(saved)
            except OSError as error:
                raise Unavailable(f"{archive.title} cannot be read: {error}.") from None
    return amended


def _require_empty(folder: Path, database: str | Path) -> None:
    """A node's own folder may stay, since its tasks are running, and so may the keys, which are then checked."""
    own = Path(database).name if not is_url(database) and Path(database).parent == folder else None
    allowed = {NODE_FOLDER, BUILDS_FOLDER, TLS_FOLDER, SEALING_KEY_FILE, own, f"{own}-wal", f"{own}-shm", "lost+found"}
    found = sorted(each.name for each in folder.glob("*") if each.name not in allowed and each.suffix != ".lock")
    if found:
        raise Conflict(
            f"The data folder {folder} is not empty: it has {found[0]}. Move away all but {NODE_FOLDER}/, or set "
            "BERTH_DATA_DIR to another folder."
        )


def _keys(head: Head, folder: Path, path: Path) -> Keys:
    files = [folder / name for name in KEY_FILES]
    if head.keys is None and (absent := [file for file in files if not file.exists()]):
        raise Invalid(f"{path} was made without keys. Put the cluster's own at {' and '.join(map(str, absent))}.")
    brought = msgspec.structs.astuple(head.keys) if head.keys else (b"", b"")
    keys = Keys(*(file.read_bytes() if file.exists() else key for file, key in zip(files, brought, strict=True)))
    if keys.fingerprint() != head.fingerprint:
        hint = "Move them away." if head.keys else "Put the right ones there."
        raise Conflict(f"{' and '.join(KEY_FILES)} in {folder} are not the keys of the cluster in {path}. {hint}")
    return keys


async def _fill(
    reader: Reader, saves: set[str], keys: Keys, folder: Path, database: str | Path, snapshots: str | Path | None
) -> None:
    async with AsyncExitStack() as undo:
        if not (is_url(database) or Path(database).exists()):
            for suffix in ("", "-wal", "-shm"):
                undo.callback(Path(f"{database}{suffix}").unlink, missing_ok=True)
        engine = open_database(database)
        try:
            with engine.connect() as connection:
                commit_synchronously(connection)
                if not dump.is_empty(connection):
                    raise Conflict(f"The database {describe(database)} is not empty. Restore into a new one.")
                archive = open_archive(snapshots or folder / NODE_FOLDER / "snapshots", Keyring(keys.sealing).key_for)
                for name, key in zip(KEY_FILES, msgspec.structs.astuple(keys), strict=True):
                    if not (file := folder / name).exists():
                        file.parent.mkdir(mode=0o700, exist_ok=True)
                        replace_file(file, key, durable=True)
                        undo.callback(file.unlink)
                undo.push_async_callback(_remove, archive, added := list[str]())
                await _read_into(reader, saves, connection, archive, added)
                if is_url(database):
                    connection.execute(schema.shared_keys.insert().values(id=FINGERPRINT_ROW, body=keys.fingerprint()))
                # A commit whose answer is lost may have been made, and then its keys and snapshots must be there.
                undo.pop_all()
                connection.commit()
        finally:
            engine.dispose()


async def _read_into(
    reader: Reader, saves: set[str], connection: Connection, archive: Archive, added: list[str]
) -> None:
    frames, incarnation, nodes = reader.frames(), new_id(), set[str]()
    for frame_type, payload in frames:
        if frame_type == FrameType.ROWS:
            rows = reader.decode(payload, Rows)
            if rows.table in (schema.records.name, schema.objects.name):
                for each in rows.rows:
                    amended = await _forget_lost_saves(row := decode_row(each["body"]), saves, archive)
                    if isinstance(row, NodeRecord):
                        nodes.add(row.info.name.lower())  # Their table comes before that of objects.
                    if recovery.mark_restored(row, reader.head.taken_at, nodes):
                        amended, each["live"], each["due_at"] = True, True, None
                    if row.mark_restored(reader.head.taken_at, incarnation) or amended:
                        each["body"] = encode(row)
            elif rows.table == schema.tokens.name:
                for each in rows.rows:
                    each["body"] = suspend_row(each["body"])
            dump.insert(connection, rows.table, rows.rows)
        elif frame_type == FrameType.SNAPSHOT:
            snapshot, chunks = reader.decode(payload, Snapshot), _chunks(frames)
            try:
                with suppress(_Aborted):
                    if not await archive.has(snapshot.id):
                        added.append(snapshot.id)
                    try:
                        await archive.put(snapshot, transfer_format.reader(chunks))
                    finally:
                        async for _ in chunks:  # Damage is expected if the backup goes on to abort this snapshot.
                            pass
            except (Damaged, EOFError) as damage:
                raise reader.damaged(f"snapshot {snapshot.id} is not whole ({damage})") from None
            except OSError as error:
                raise Unavailable(f"{archive.title} cannot take snapshot {snapshot.id}: {error}.") from None


async def _chunks(frames: Iterator[tuple[int, bytes]]) -> AsyncGenerator[bytes, None]:
    for frame_type, payload in frames:
        if frame_type == FrameType.SNAPSHOT_ABORTED:
            raise _Aborted
        if frame_type != FrameType.CHUNK:
            return
        yield payload


async def _remove(archive: Archive, added: list[str]) -> None:
    with suppress(OSError):  # What stays is the backup's own, which the next try finds in place.
        for snapshot in added:
            await archive.remove(snapshot)
