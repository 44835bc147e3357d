"""What servers on one PostgreSQL agree on: their keys, which it never sees, and their snapshot store."""

import asyncio
import base64
import json
import shutil
from contextlib import asynccontextmanager, closing

import pytest

from berth.model.errors import BerthError
from berth.server.auth.authority import Authority
from berth.server.backup.file_format import KEY_FILES
from berth.server.ha import shared_keys, shared_store
from berth.server.ha.shared_keys import share
from berth.store.database import open_database
from berth.store.leadership import Candidate
from berth.store.store import Store
from tests.servers import postgres


@pytest.fixture(scope="module")
def server():
    with postgres() as server:
        yield server


@pytest.fixture
def store(server):
    with closing(Store(open_database(server.new_database()))) as store:
        yield store


@pytest.fixture
def folders(tmp_path):
    for folder in (made := [tmp_path / name for name in "abcd"]):
        folder.mkdir()
    return made


def keys_in(folder):
    return {name: (folder / name).read_bytes() for name in KEY_FILES}


def as_0_1_0_stored(keys):
    content = json.dumps({name: base64.b64encode(key).decode() for name, key in keys.items()}, separators=(",", ":"))
    return json.dumps({"content": base64.b64encode(content.encode()).decode(), "salt": "", "nonce": ""})


def files_with(server, keys, where):
    """Those of PostgreSQL's own that have the sealing key in a form that Berth could write."""
    server.sql("CHECKPOINT")
    sealing = keys[KEY_FILES[0]]
    forms = (sealing, base64.b64encode(sealing), json.loads(as_0_1_0_stored(keys))["content"][:80].encode())
    files = ((path, path.read_bytes()) for path in server.folder.glob(where) if path.is_file())
    return [path for path, data in files if any(form in data for form in forms)]


@asynccontextmanager
async def led_from(folder, store):
    leading = asyncio.create_task(shared_keys.hand_out(folder, store))
    yield
    leading.cancel()


async def test_a_new_server_gets_the_keys_from_the_leader_and_the_database_never_does(server, store, folders):
    first, second, foreign, _ = folders
    Authority(foreign)
    await share(first, store, "")
    await store.set_shared("request/no key", "")
    async with led_from(first, store):
        await share(second, store, "")
        with pytest.raises(BerthError, match="another cluster's"):
            await share(foreign, store, "")

    assert keys_in(first) == keys_in(second)
    assert list(await store.shared()) == ["fingerprint"]
    assert files_with(server, keys_in(first), "data/pg_wal/*") == []


async def test_of_two_servers_that_found_a_cluster_at_once_one_takes_the_others_keys(store, folders):
    async def start(folder):
        await share(folder, store, "")
        async with led_from(folder, store):
            await both_started.wait()

    both_started = asyncio.Barrier(2)
    await asyncio.gather(*map(start, folders[:2]))
    assert keys_in(folders[0]) == keys_in(folders[1])


async def test_with_no_leader_and_no_passphrase_a_new_server_says_what_it_needs(store, folders, monkeypatch):
    monkeypatch.setattr(shared_keys, "ANSWER_TIMEOUT_S", 0)
    await share(folders[0], store, "")
    with pytest.raises(BerthError, match="Start first a server that has them"):
        await share(folders[1], store, "")
    assert list(folders[1].iterdir()) == []


async def test_a_passphrase_needs_no_leader_and_is_changed_only_on_request(store, folders):
    first, second, third, _ = folders
    await share(first, store, "open sesame")
    await share(first, store, "a slip of the hand")
    for wrong, complaint in (("", "is not set"), ("a slip of the hand", "is not the passphrase")):
        with pytest.raises(BerthError, match=complaint):
            await share(second, store, wrong, is_new=bool(wrong))
    await share(second, store, "open sesame")

    await share(second, store, "open barley", is_new=True)

    with pytest.raises(BerthError, match="is not the passphrase"):
        await share(third, store, "open sesame")
    await share(third, store, "open barley")
    assert keys_in(first) == keys_in(second) == keys_in(third)


@pytest.mark.parametrize("passphrase", ["", pytest.param("open sesame", marks=pytest.mark.slow)])
async def test_keys_that_0_1_0_stored_in_the_clear_leave_the_databases_files(server, store, folders, passphrase):
    old, new, *_ = folders
    await share(old, store, "")
    await store.set_shared("fingerprint", None)
    await store.set_shared("cluster", as_0_1_0_stored(keys := keys_in(old)))
    with store.engine.connect() as connection:
        database = connection.exec_driver_sql("SELECT oid FROM pg_database WHERE datname = current_database()").scalar()
    assert files_with(server, keys, f"data/base/{database}/*")
    with pytest.raises(BerthError, match="may be their only copy"):
        await share(new, store, "")

    await share(mending := new if passphrase else old, store, passphrase)

    assert files_with(server, keys, f"data/base/{database}/*") == []
    assert keys_in(mending) == keys


async def test_a_server_with_another_snapshot_store_is_refused_until_the_cluster_moves(store, tmp_path, monkeypatch):
    async def refused(place):
        with pytest.raises(BerthError, match="is another store"):
            await shared_store.agree(store, place)

    await shared_store.agree(store, shared := tmp_path / "shared")
    (mounted_elsewhere := tmp_path / "link").symlink_to(shared)
    await shared_store.agree(store, mounted_elsewhere)
    await refused(tmp_path / "own")
    await refused("s3://bucket/a")
    shutil.rmtree(shared)  # As on a machine that has not mounted it.
    await refused(shared)

    monkeypatch.setattr("berth.store.leadership.LEASE_S", 3600.0)
    (leader := Candidate(store.engine, "a", "a:1")).claim()
    with pytest.raises(BerthError, match="Stop it first"):
        await shared_store.agree(store, "s3://bucket/a", is_new=True)
    leader.release()
    await shared_store.agree(store, "s3://bucket/a", is_new=True)
    await shared_store.agree(store, "s3://bucket/a")
    await refused("s3://bucket/b")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    await refused("s3://bucket/a")
