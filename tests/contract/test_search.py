"""Finding objects without reading the others, on both databases."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace
from sqlalchemy import event

from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.spec import Actor, ActorSpec
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.names import Kind
from berth.model.spec.manifests import Metadata
from berth.store.batch import Batch
from berth.store.database import open_database
from berth.store.store import Store
from tests.servers import postgres

CRASH = Ending(Reason.RESTORE_FAILED, "It would not restore.")


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def store(request, tmp_path):
    if request.param == "sqlite":
        with closing(Store(open_database(tmp_path / "berth.db"))) as store:
            yield store
    else:
        with postgres() as server, closing(Store(open_database(server.new_database()))) as store:
            yield store


def actor(name, namespace="default", failure=None, **fields):
    manifest = Actor(metadata=Metadata(name=name, namespace=namespace), spec=ActorSpec(template="t"))
    return ActorRecord(manifest=manifest, uid=name, created_at=1.0, failure=failure, **fields)


async def put(store, records):
    (batch := Batch()).add_rows({record.key: record for record in records}, dormant=lambda _: True)
    await store.commit(batch)


async def test_a_search_finds_what_a_filter_would(store):
    chance = random.Random(0)

    def word(longest):
        return "".join(chance.choices("az_-9", k=chance.randint(1, longest)))

    made = (actor(word(4), word(1), chance.choice([None, CRASH])) for _ in range(400))
    records = {record.key: record for record in made}
    await put(store, records.values())

    assert await store.namespaces(Kind.ACTOR, 4) == sorted({key.namespace for key in records})[:4]
    assert await store.namespaces(Kind.JOB, 4) == []
    for _ in range(60):
        scope, prefix, failed = chance.choice([None, word(1)]), chance.choice(["", word(2)]), chance.random() < 0.5
        wanted = [key for key in sorted(records) if scope in (None, key.namespace)]
        wanted = [key for key in wanted if records[key].failure or not failed]
        assert not failed or await store.count_failed(Kind.ACTOR, scope) == len(wanted)
        found = []
        while page := await store.search(
            Kind.ACTOR, scope, found[-1] if found else None, 40, prefix=prefix, failed=failed
        ):
            found += page
        assert found == [key for key in wanted if key.name.startswith(prefix)]


async def test_only_a_failure_counts_as_one_and_only_while_it_lasts(store):
    crashed = actor("crashed", failure=CRASH)
    await put(store, [crashed, actor("sly", note=Ending(Reason.EXITED, '"failure":{"reason":"Exited"}'))])
    assert await store.search(Kind.ACTOR, None, None, 9, failed=True) == [crashed.key]
    await put(store, [replace(crashed, failure=None)])
    assert await store.count_failed(Kind.ACTOR, None) == 0


async def test_no_search_takes_more_steps_among_more_actors(tmp_path):
    """SQLite counts the steps of its machine, which unlike time is the same on every run."""
    engine, steps = open_database(tmp_path / "berth.db"), []
    event.listen(engine, "checkout", lambda connection, *_: connection.set_progress_handler(lambda: steps.append(1), 1))

    async def steps_of_all(store):
        steps.clear()
        for scope in (None, "default"):
            assert await store.count_failed(Kind.ACTOR, scope) == 1
            assert len(await store.search(Kind.ACTOR, scope, None, 9, failed=True)) == 1
            assert len(await store.search(Kind.ACTOR, scope, None, 9, prefix="z")) == 1
        assert await store.namespaces(Kind.ACTOR, 9) == ["default"]
        return len(steps)

    with closing(Store(engine)) as store:
        await put(store, [actor("z", failure=CRASH), actor("a")])
        among_few = await steps_of_all(store)
        await put(store, [actor(f"a{number}") for number in range(2000)])
        assert 0 < await steps_of_all(store) < 1.2 * among_few
