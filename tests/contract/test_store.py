"""What the server relies on a store for."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from berth.core.records.cluster import Identity
from berth.kinds.actor.record import ActorRecord, WakeRequest
from berth.kinds.actor.spec import Actor, ActorSpec
from berth.model.api.status import Event, moment
from berth.model.errors import BerthError, Unavailable
from berth.model.names import Kind
from berth.model.spec.manifests import Metadata
from berth.store import batch, database, json_rows, schema
from berth.store.store import Scan, Store
from tests.servers import postgres


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    where = tmp_path / "odd name?.db" if request.param == "sqlite" else request.getfixturevalue("server").new_database()
    engine = database.open_database(where)
    yield engine
    engine.dispose()


@pytest.fixture
def store(engine):
    with closing(Store(engine)) as store:
        yield store


def actor(name, namespace="default", wanted=False):
    manifest = Actor(metadata=Metadata(name=name, namespace=namespace), spec=ActorSpec(template="t"))
    return ActorRecord(manifest=manifest, uid=name, created_at=1.0, wake=WakeRequest() if wanted else None)


def rows(changes):
    made = batch.Batch()
    made.add_rows(changes, dormant=lambda record: not record.wake)
    return made


def test_the_migrations_make_todays_schema(engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == database.HEAD


def test_commits_are_synced(engine):
    with engine.connect() as connection:
        if engine.dialect.name == "sqlite":
            assert [connection.scalar(text(f"PRAGMA {name}")) for name in ("journal_mode", "synchronous")] == ["wal", 2]
        else:
            assert connection.scalar(text("SHOW synchronous_commit")) == "on"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://me:hunter2@/db?host={folder}",
        "postgresql://me@/db?host={folder}&password=hunter2",
        "postgresql://me:a@hunter2@/db?host={folder}",
        "postgresql://me:hunter2",
        "mysql://me:hunter2@/db",
    ],
)
def test_no_message_shows_the_password(url, tmp_path):
    with pytest.raises(BerthError, match="database") as refusal:
        database.open_database(url.format(folder=tmp_path))
    assert "hunter2" not in str(refusal.value)


async def test_names_are_in_byte_order_and_any_text_survives(store):
    names = ["a", "a\0", "a\0\1", "a\1", "a\1\1", "a\1\2", "a-c", "a0", "a\\u0000", "a_", "ab", "\u00e9"]
    await store.commit(rows({each.key: each for each in map(actor, reversed(names))}))

    assert [each.uid for each in await store.page(Kind.ACTOR, "default", None, 20)] == names
    assert await store.objects([actor("a\0").key]) == [actor("a\0")]
    await store.commit(rows({actor(name).key: None for name in names[1:]}))
    assert await store.page(Kind.ACTOR, "default", None, 20) == [actor("a")]


def test_a_newer_or_damaged_database_is_refused(tmp_path):
    database.open_sqlite(newer := tmp_path / "newer.db").dispose()
    with closing(sqlite3.connect(newer)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    (damaged := tmp_path / "damaged.db").write_text("not a database" * 100)

    with pytest.raises(BerthError, match="newer Berth"):
        database.open_sqlite(newer)
    with pytest.raises(BerthError, match="not a database"):
        database.open_sqlite(damaged)


async def test_only_live_rows_are_read_at_start(store):
    asleep, awake, identity = actor("asleep"), actor("awake", wanted=True), Identity(cluster="c")
    await store.commit(rows({asleep.key: asleep, awake.key: awake, "Identity": identity}))

    assert await store.live_rows() in ([awake, identity], [identity, awake])
    assert await store.objects([asleep.key, actor("absent").key]) == [asleep]


async def test_a_large_batch_writes_and_deletes_whole(store, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ARRAY_BYTES", 5000)
    actors = {each.key: each for each in (actor(f"a{n}") for n in range(700))}

    await store.commit(rows(actors))
    assert len(await store.objects(actors)) == 700
    await store.commit(rows(dict.fromkeys(actors)))
    assert await store.objects(actors) == []


async def test_look_ups_made_together_each_get_their_own_answer_though_one_is_given_up(store):
    actors = [actor(f"a{n}") for n in range(20)]
    await store.commit(rows({each.key: each for each in actors}))

    abandoned, *others = [asyncio.create_task(store.objects([each.key, actor("absent").key])) for each in actors]
    await asyncio.sleep(0)
    abandoned.cancel()

    assert await asyncio.gather(*others) == [[each] for each in actors[1:]]


async def test_a_batch_that_fails_leaves_nothing(store):
    broken = rows({actor("a").key: actor("a")})
    broken.put(schema.records, "id", None)

    with pytest.raises(Unavailable, match="Nothing was changed"):
        await store.commit(broken)
    assert await store.objects([actor("a").key]) == []


@pytest.mark.parametrize(
    ("namespace", "expected"), [(None, ["x/a", "x/b", "x/c", "y/a"]), ("x", ["x/a", "x/b", "x/c"])]
)
async def test_pages_visit_each_object_once(store, namespace, expected):
    await store.commit(rows({each.key: each for each in map(actor, "cabaa", "xxxyx")}))
    seen, after = [], None

    while page := await store.page(Kind.ACTOR, namespace, after, 2):
        seen, after = seen + page, page[-1].key

    assert [f"{each.key.namespace}/{each.key.name}" for each in seen] == expected


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("limit", [1, 2, 50])
async def test_a_scan_finds_each_match_once_across_the_rows_of_several_queries(store, monkeypatch, descending, limit):
    monkeypatch.setattr("berth.store.store.ROWS_PER_SCAN", 3)
    names = ["a_x", "b_x", "bax", "c_x", "c_xno", "d", "e", "f", "g", "h_x", "i_x", "j_x", "z_x"]
    await store.commit(rows({each.key: each for each in [*map(actor, names), actor("d_x", "other")]}))
    wanted, seen, after = Scan(Kind.ACTOR, "default", "b", "k", descending, ("_x",), ("_xno",)), [], None

    while not seen or after:
        keys, after = await store.scan(wanted, after, limit)
        seen += [key.name for key in keys]

    assert seen == sorted(["b_x", "c_x", "h_x", "i_x", "j_x"], reverse=descending)


async def test_events_are_capped(store, monkeypatch):
    monkeypatch.setattr(batch, "MAX_EVENTS", 300)
    made = batch.Batch()
    common = {"time": moment(0), "kind": Kind.JOB, "namespace": "default", "name": "j", "reason": "R", "message": ""}
    made.add_events(Event(seq=seq, **common) for seq in range(1, 1051))
    await store.commit(made)

    kept = [event.seq for event in await store.events(0, 5000, None, None, None)]

    assert len(kept) <= 300
    assert kept[-1] == await store.last_event_seq() == 1050
