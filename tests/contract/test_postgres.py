"""The store behind a real PgBouncer, and through a real fail-over of PostgreSQL."""

from contextlib import closing, contextmanager

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from berth.store import leadership, schema
from berth.store.batch import Batch
from berth.store.database import open_database
from berth.store.leadership import Candidate
from berth.store.store import Store
from tests.e2e.harness.waiting import eventually
from tests.servers import pgbouncer, postgres

NOTING_HOW_EACH_WRITE_COMMITS = """
CREATE TABLE commits (written name, setting text);
CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO commits VALUES (TG_TABLE_NAME, current_setting('synchronous_commit')); RETURN NULL;
END $$;
CREATE TRIGGER noted AFTER INSERT OR UPDATE ON leader FOR EACH ROW EXECUTE FUNCTION note();
CREATE TRIGGER noted AFTER INSERT OR UPDATE ON tokens FOR EACH ROW EXECUTE FUNCTION note();
"""


@pytest.fixture(autouse=True)
def _long_lease(monkeypatch):
    monkeypatch.setattr(leadership, "LEASE_S", 3600.0)


@pytest.fixture
def primary():
    with postgres() as server:
        yield server


@contextmanager
def opened(url):
    engine = open_database(url)
    try:
        yield engine
    finally:
        engine.dispose()


async def write(store, name):
    (batch := Batch()).put(schema.tokens, name, name)
    await store.commit(batch)


@pytest.mark.parametrize(
    ("default", "used"),
    [
        ("off", "on"),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in (("local", "on"), ("remote_apply",) * 2)),
    ],
)
async def test_behind_pgbouncer_every_statement_works_and_commits_synchronously(primary, default, used):
    url = primary.new_database()
    primary.sql(f"ALTER DATABASE {url.rpartition('/')[2]} SET synchronous_commit = {default}")
    with pgbouncer(primary) as pooler, opened(url.replace(primary.address, pooler.address)) as engine:
        with engine.begin() as connection:
            connection.exec_driver_sql(NOTING_HOW_EACH_WRITE_COMMITS)
        term = (candidate := Candidate(engine, "a", "a:1")).claim()
        with closing(Store(engine, term)) as leading, closing(Store(engine)) as starting:
            for number in range(20):  # The driver would prepare a statement at its sixth use.
                candidate.renew(term)
                await write(leading if number % 2 else starting, str(number))
                assert len(await leading.tokens(str)) == number + 1
        with engine.connect() as connection:
            assert set(connection.execute(text("SELECT * FROM commits"))) == {("leader", used), ("tokens", used)}


async def test_a_term_goes_on_at_the_promoted_standby_while_the_old_primary_stays_up_read_only(primary):
    url = primary.new_database()
    with primary.standby() as standby, opened(url.replace("/berth@", f"/berth@{standby.address},")) as engine:
        term = (candidate := Candidate(engine, "a", "a:1")).claim()
        assert candidate.replicates_asynchronously()
        primary.configure("synchronous_standby_names", "*")
        eventually(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == "sync")
        assert not candidate.replicates_asynchronously()
        with closing(Store(engine, term)) as store:
            await write(store, "before")

            primary.configure("default_transaction_read_only", "on")
            standby.promote()

            eventually(lambda: candidate.renew(term) is None, despite=DBAPIError)
            await write(store, "after")
            assert sorted(await store.tokens(str)) == ["after", "before"]
