"""What keeps two servers on one PostgreSQL from both acting, and what they share through it."""

import sys
from contextlib import closing, suppress

import pytest
from sqlalchemy import event, text
from sqlalchemy.exc import DBAPIError

import berth.store
from berth.core.events import TimePassed
from berth.model.errors import BerthError, Unavailable
from berth.server.control.loop import ControlLoop
from berth.server.nodes.links import NodeLinks
from berth.store import leadership, schema
from berth.store.batch import Batch
from berth.store.database import open_database
from berth.store.leadership import Candidate
from berth.store.store import Store
from tests.e2e.harness.waiting import eventually
from tests.servers import postgres


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        yield server


@pytest.fixture
def engine(server, monkeypatch):
    monkeypatch.setattr(leadership, "LEASE_S", 3600.0)
    engine = open_database(server.new_database())
    yield engine
    engine.dispose()


@pytest.fixture
def a(engine):
    return Candidate(engine, "a", "a:1")


@pytest.fixture
def b(engine):
    return Candidate(engine, "b", "b:1")


def sql(engine, statement):
    with engine.begin() as connection:
        result = connection.execute(text(statement))
        return result.scalars().all() if result.returns_rows else None


def a_write():
    batch = Batch()
    batch.put(schema.tokens, "id", "{}")
    return batch


def test_one_leads_until_it_lets_go(a, b):
    assert a.claim().epoch == 1
    assert (b.claim(), b.leader()) == (None, (1, "a", "a:1"))
    a.release()
    assert b.claim().epoch == 2


async def test_a_leader_that_does_not_know_it_was_replaced_cannot_write(engine, a, b):
    term = a.claim()
    sql(engine, "UPDATE leader SET expires_at = 0")
    assert b.claim()

    with closing(Store(engine, term)) as store, pytest.raises(Unavailable, match="stopped being the leader"):
        await store.commit(a_write())
    assert sql(engine, "SELECT id FROM tokens") == []


def test_an_open_write_holds_up_no_renewal_and_is_ended_by_the_next_leader(engine, a, b):
    term = a.claim()
    with engine.connect() as stopped:
        stopped.execute(text("SELECT 1"))
        term.fence(stopped)
        stopped.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
        a_write().write(stopped)
        a.renew(term)
        assert not term.over

        sql(engine, "UPDATE leader SET expires_at = 0")
        assert b.claim() is None
        assert eventually(b.claim).epoch == 2
        with pytest.raises(DBAPIError):
            stopped.commit()
    assert sql(engine, "SELECT id FROM tokens") == []


async def test_a_commit_with_no_answer_is_in_doubt_and_ends_the_term(engine, a):
    def cut(connection):
        pid = connection.connection.driver_connection.info.backend_pid
        with suppress(DBAPIError), engine.connect() as other:
            other.execute(text(f"SELECT pg_terminate_backend({pid}, 60000)"))

    term = a.claim()
    event.listen(engine, "commit", cut, once=True)
    with closing(Store(engine, term)) as store:
        with pytest.raises(Unavailable, match="may have been made"):
            await store.commit(a_write())
        assert term.over


async def test_a_restart_of_the_database_within_the_lease_fails_no_write(server, engine, a):
    with closing(Store(engine, a.claim())) as store:
        server.stop()
        server.start()
        await store.commit(a_write())
    assert sql(engine, "SELECT id FROM tokens") == ["id"]


async def test_past_its_lease_a_leader_neither_shows_nor_steps(engine, a):
    with closing(Store(engine, term := a.claim())) as store:
        control = ControlLoop(store, NodeLinks(), 15, "store", str)
        await control.load()
        term.until = 0

        for act in (lambda: control.cluster, lambda: control.step(TimePassed())):
            with pytest.raises(Unavailable, match="stopped being the leader"):
                act()
        for wait in (control.committed, control.load, store.last_event_seq):
            with pytest.raises(Unavailable, match="stopped being the leader"):
                await wait()
        a.renew(term)
        assert term.over


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.delattr(berth.store, "postgres", raising=False)
    monkeypatch.setitem(sys.modules, "berth.store.postgres", None)
    with pytest.raises(BerthError, match=r"berth-orchestrator\[postgres\]"):
        open_database(f"postgresql:///berth?host={tmp_path}")
