"""A backup's way out of one database and into another, and all that stops it."""

import asyncio
import base64
import os
import random

import msgspec
import pytest
from sqlalchemy import select

from berth.core.records.cluster import Identity, SharedSnapshot
from berth.core.records.objects import SnapshotRef
from berth.formats.native import read_documents
from berth.kinds.actor.record import ActorRecord
from berth.model.attempts import RestoreNeeds
from berth.model.errors import Conflict, Invalid, Unavailable
from berth.model.runtimes import RuntimeName
from berth.server.auth.authority import Authority
from berth.server.backup import create, file_format
from berth.server.backup.encryption import encrypted
from berth.server.backup.file_format import Keys
from berth.server.backup.restore import restore
from berth.snapshots import transfer_format
from berth.snapshots.archive import FolderArchive
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import SnapshotFolder
from berth.store import dump, schema
from berth.store.batch import Batch
from berth.store.database import open_database
from tests import servers


class Source:
    """A cluster's database, snapshots and keys, with no server around them."""

    def __init__(self, folder, database):
        folder.mkdir()
        self.engine, self.snapshots = open_database(database), SnapshotFolder(folder / "snapshots")
        self.archive, self.file = FolderArchive(self.snapshots.path), folder / "backup"
        self.keys = Keys(os.urandom(32), Authority(folder).export())
        self.put({"Identity": Identity(cluster="c")})

    def put(self, rows):
        (batch := Batch()).add_rows(rows, lambda _: True)
        with self.engine.begin() as connection:
            batch.write(connection)

    def actor(self, name, saved=None, stored=True, memory=None, **fields):
        if saved is None:
            (self.snapshots.begin(name) / "memory").write_bytes(memory or name.encode() * 1000)
            snapshot = self.snapshots.commit(name, RestoreNeeds(runtime=RuntimeName.PROCESS, image=""))
            saved = SnapshotRef(snapshot=snapshot, revision="r", nodes=["n1"], stored=stored, taken_at=0)
        spec = {"apiVersion": "berth/v1", "kind": "Actor", "metadata": {"name": name}, "spec": {"template": "t"}}
        (manifest,) = read_documents([spec])
        self.put({manifest.key: ActorRecord(manifest=manifest, uid=name, created_at=0, latest=saved, **fields)})
        return saved

    def back_up(self, meanwhile=lambda: None, keys=True, snapshots=True):
        async def chunks():
            stream = create.stream(self.engine, self.archive, self.keys, with_keys=keys, with_snapshots=snapshots)
            first = await anext(stream)
            meanwhile()
            return [first, *[chunk async for chunk in stream]]

        self.file.write_bytes(b"".join(asyncio.run(chunks())))
        return self.file


@pytest.fixture(scope="module")
def postgres():
    with servers.postgres() as server:
        yield server


@pytest.fixture
def source(request, tmp_path):
    on_postgres = getattr(request, "param", "") == "postgres"
    database = request.getfixturevalue("postgres").new_database() if on_postgres else tmp_path / "source.db"
    source = Source(tmp_path / "source", database)
    yield source
    source.engine.dispose()


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


on_both = pytest.mark.parametrize("source", ["sqlite", "postgres"], indirect=True)


def snapshots_in(folder):
    return set(SnapshotFolder(folder / "node" / "snapshots").ids())


@on_both
def test_rows_keys_and_snapshots_come_back_as_a_new_incarnation(source, target):
    source.put({"Share/a": SharedSnapshot(id="a", holders=2)})
    source.actor("fork", source.actor("a"))

    contents = restore(source.back_up(), target, None, None)

    assert (contents.rows["objects"], contents.snapshots, snapshots_in(target)) == (2, 1, {"a"})
    assert Authority(target).export() == source.keys.authority
    assert (target / "secrets.key").read_bytes() == source.keys.sealing
    with (engine := open_database(target / "berth.db")).connect() as connection:
        body = connection.scalar(select(schema.records.c.body).where(schema.records.c.id == "Identity"))
    engine.dispose()
    assert msgspec.json.decode(body, type=Identity).restored.confirmed is None


@on_both
def test_the_tables_are_read_at_one_moment_while_commits_go_on(source):
    source.actor("a")
    pages = dump.pages(source.engine)
    next(pages)

    source.actor("b")

    assert [row["name"] for _, page in pages for row in page] == ["a"]


def test_every_snapshot_that_is_not_in_it_is_accounted_for(source, target):
    for name in ("damaged", "deleted", "whole"):
        source.actor(name)
    source.actor("fresh", stored=False)
    (source.snapshots.folder("damaged") / "memory").write_bytes(b"x" * 7000)

    contents = restore(source.back_up(lambda: source.snapshots.remove("deleted")), target, None, None)

    assert (contents.snapshots, contents.missed, contents.on_nodes) == (1, 2, {"n1": 1})
    assert [words.split()[:3] for words in contents.missed_named] == [
        ["damaged", "is", "damaged:"],
        ["deleted", "was", "deleted"],
    ]
    assert snapshots_in(target) == {"whole"}


@pytest.mark.parametrize("first_is_damaged", [False, True])
def test_a_pack_is_in_it_once_and_comes_back_for_every_snapshot_that_has_it(source, target, first_is_damaged):
    directory, memory = SnapshotDirectory(source.snapshots.path), random.Random(0).randbytes(1 << 20)
    for name in "abc":
        source.actor(name, memory=memory + name.encode())
        directory.packed.begin(name)
        directory.packed.inherit(name, "a", "actor")
        directory.pack(name, Owner("default", "actor"))
        directory.images.remove(name)
    if first_is_damaged:
        (layout := directory.packed.folder("a") / "layout").write_bytes(layout.read_bytes()[::-1])

    restore(backup := source.back_up(), target, None, None)

    restored = SnapshotDirectory(target / "node" / "snapshots")
    assert (backup.stat().st_size < 1.1 * len(memory), restored.ids()) == (True, {*"abc"[first_is_damaged:]})
    restored.assemble("c")
    assert (restored.images.folder("c") / "memory").read_bytes() == memory + b"c"


def test_an_image_that_is_evicted_while_it_is_being_read_is_taken_from_its_packs(source, target, monkeypatch):
    directory, send = SnapshotDirectory(source.snapshots.path), transfer_format.send

    def evicting(*arguments):
        if not directory.is_packed("a"):
            directory.packed.begin("a")
            directory.pack("a", Owner("default", "actor"))
            directory.images.remove("a")
        return send(*arguments)

    source.actor("a")
    monkeypatch.setattr(transfer_format, "send", evicting)
    contents = restore(source.back_up(), target, None, None)
    assert (contents.snapshots, contents.missed) == (1, 0)
    assert SnapshotDirectory(target / "node" / "snapshots").is_sound_packed("a")


@pytest.mark.parametrize("superseded", [False, True])
def test_an_actor_whose_save_was_superseded_during_the_backup_goes_back_to_its_suspend(source, target, superseded):
    save = msgspec.structs.replace(source.actor("a-1"), automatic=True)
    latest = source.actor("a")
    source.actor("a-1", latest, save=save)

    restore(source.back_up(lambda: superseded and source.snapshots.remove("a-1")), target, None, None)

    with (engine := open_database(target / "berth.db")).connect() as connection:
        body = connection.scalar(select(schema.objects.c.body).where(schema.objects.c.name == "a-1"))
    engine.dispose()
    assert msgspec.json.decode(body, type=ActorRecord).last_stored == (latest if superseded else save)


def test_snapshots_that_are_left_out_are_counted(source, target):
    source.actor("a")

    assert restore(source.back_up(snapshots=False), target, None, None).left_out == 1
    assert not snapshots_in(target)


def test_without_keys_it_takes_the_right_ones(source, target):
    file = source.back_up(keys=False)
    with pytest.raises(Invalid, match="made without keys"):
        restore(file, target, None, None)

    (target / "tls").mkdir(parents=True)
    (target / "tls" / "ca.pem").write_bytes(source.keys.authority)
    (target / "secrets.key").write_bytes(bytes(32))
    with pytest.raises(Conflict, match="not the keys"):
        restore(file, target, None, None)

    (target / "secrets.key").write_bytes(source.keys.sealing)
    restore(file, target, None, None)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: b"", "is not a Berth backup"),
        (lambda data: b"SQLite format 3" + data, "is not a Berth backup"),
        (lambda data: data[:5], "is cut short"),
        (lambda data: data[:-1], "is cut short"),
        (lambda data: data + b"\n", "is damaged"),
        (lambda data: data.replace(b"aaaa", b"aaab", 1), "is damaged"),
        (lambda data: file_format.MAGIC + b"\0\3" + data[15:], "has format 3, from a newer Berth"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_nothing_is_made(source, target, spoil, words):
    source.actor("a")
    source.file.write_bytes(spoil(source.back_up().read_bytes()))

    with pytest.raises(Invalid, match=f"{source.file} {words}"):
        restore(source.file, target, None, None)
    assert not target.exists()


def test_an_encrypted_backup_shows_nothing_and_opens_only_whole_and_with_its_passphrase(source, target):
    source.actor("a", memory=(memory := random.Random(0).randbytes(3 << 20)))
    plain = source.back_up().read_bytes()
    sealed = b"".join(encrypted([plain], "open sesame"))
    for secret in (memory[:32], base64.b64encode(source.keys.sealing)):
        assert (secret in plain, secret in sealed) == (True, False)

    for data, passphrase, words in (
        (sealed, "", "is encrypted. Set BERTH_KEY_PASSPHRASE"),
        (sealed, "open barley", "was made with another"),
        (sealed[:-1], "open sesame", "is damaged"),
        (sealed[:999] + bytes([sealed[999] ^ 1]) + sealed[1000:], "open sesame", "is damaged"),
    ):
        source.file.write_bytes(data)
        with pytest.raises(Invalid, match=f"{source.file} {words}"):
            restore(source.file, target, None, None, passphrase)
    assert not target.exists()

    source.file.write_bytes(sealed)
    assert restore(source.file, target, None, None, "open sesame").snapshots == 1
    assert (target / "secrets.key").read_bytes() == source.keys.sealing


def test_only_an_empty_folder_and_database_take_a_restore(source, target, tmp_path, postgres):
    file, url = source.back_up(), postgres.new_database()
    restore(file, tmp_path / "first", url, None)
    with pytest.raises(Conflict, match=r"database .* is not empty"):
        restore(file, target, url, None)

    (target / "admin.token").touch()
    with pytest.raises(Conflict, match=r"it has admin\.token"):
        restore(file, target, None, None)


def test_a_restore_that_fails_takes_back_what_it_added_and_can_be_repeated(source, target, monkeypatch):
    source.actor("a")
    source.actor("b")
    file, put = source.back_up(), FolderArchive.put

    async def put_until_full(archive, snapshot, read):
        if snapshot.id == "b":
            raise OSError("the disk is full")
        await put(archive, snapshot, read)

    with monkeypatch.context() as patch:
        patch.setattr(FolderArchive, "put", put_until_full)
        with pytest.raises(Unavailable, match="the disk is full"):
            restore(file, target, None, None)

    assert [path.name for path in target.rglob("*") if path.is_file()] == ["server.lock"]
    assert restore(file, target, None, None).snapshots == 2
