"""What each release stored opens, whole, in this one.

A folder in `stored/` has a data folder with its database as SQL, an object store, a backup, a token, and the manifests
that were applied. `stored/record.py` says what was done with them. Add a folder at each release; edit none.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from berth.agent.journal import Journal
from berth.model.attempts import Phase
from berth.model.names import Kind
from berth.snapshots import transfer_format
from berth.snapshots.archive import open_archive
from berth.snapshots.directory import SnapshotDirectory
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.machine import Machine
from tests.e2e.harness.waiting import eventually
from tests.e2e.stored.record import BUILT, MANIFESTS, bucket_of

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/berth.sql"))

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def unpack(release, folder):
    shutil.copytree(release / "data", folder)
    folder.chmod(0o700)
    with closing(sqlite3.connect(folder / "berth.db")) as database:
        database.executescript((release / "berth.sql").read_text())


def objects_in(folder):
    with closing(sqlite3.connect(folder / "berth.db")) as database:
        return set(database.execute("SELECT kind, namespace, name FROM objects"))


def count(cluster, name):
    return Actor(cluster, name).request("GET", "/").json["count"]


@each_release
def test_a_data_folder_of_an_earlier_release_opens_whole(cluster, release):
    unpack(release, cluster.folder / "n1")

    node = cluster.up()

    applied = list(yaml.safe_load_all((release / "applied.yaml").read_text()))
    outcomes = cluster.client.apply(applied, dry_run=True)
    assert [each for each in outcomes if each["outcome"] != "unchanged"] == []
    assert [count(cluster, name) for name in ("c1", "twin", "c2")] == [4, 4, 1]
    cluster.cli("actor", "rollback", "c1", "first")
    assert count(cluster, "c1") == 2
    assert cluster.wait("job", "hello", "Succeeded")["exitCode"] == 0
    assert "Succeeded" in [event["reason"] for event in cluster.client.events(kind="job", name="hello")]
    cluster.wait("cronjob", "leap", "Ready")

    assert cluster.status("job", "held")["reason"] == "QueueStopped"
    cluster.client.stop_queue("research", "none")
    cluster.wait("job", "held", "Succeeded")

    eventually(lambda: "tick from say" in cluster.logs("stream", "ticks"))
    eventually(lambda: "Hello, only-for-tests" in cluster.logs("service", "idler"))

    token = (release / "only-for-tests.token").read_text().strip()
    assert cluster.client_with(token).get("service", "container", namespace="shop")["spec"]["replicas"] == 0
    assert cluster.api("GET", "/v1/ca").body.decode() in (release / "data/tls/ca.pem").read_text()
    stored, present = (folder / "credential.json" for folder in (release / "data/node", node.node_folder))
    assert json.loads(present.read_text())["token"] == json.loads(stored.read_text())["token"]


@each_release
def test_the_journal_of_an_earlier_release_says_what_to_start_with_no_server(release):
    entries = Journal(release / "data/node").entries()

    assert [entry.phase for entry in entries] == [Phase.RUNNING, Phase.RUNNING]
    (fixed,) = (entry.launch for entry in entries if entry.launch.service and entry.launch.service.pinned)
    assert fixed.task.env["GREETING"] == "Hello"
    assert fixed.secrets.env == {"WORD": "only-for-tests"}


@each_release
def test_a_backup_of_an_earlier_release_restores(release, tmp_path):
    unpack(release, original := tmp_path / "original")
    machine = Machine(tmp_path / "restored", tmp_path / "log", ("server",))

    machine.run("restore", release / "only-for-tests.backup")

    assert objects_in(machine.folder) == objects_in(original)
    assert machine.snapshots() == SnapshotDirectory(original / "node/snapshots").ids()
    assert (machine.folder / "secrets.key").read_bytes() == (original / "secrets.key").read_bytes()


@each_release
async def test_the_object_store_of_an_earlier_release_gives_back_every_snapshot(release, tmp_path):
    archive, originals = bucket_of(release), SnapshotDirectory(release / "data/node/snapshots")

    for snapshot in await archive.ids():
        stream = transfer_format.reader(archive.get(snapshot))
        await open_archive(tmp_path, bytes).put(originals.smallest(snapshot).snapshot, stream)

    fetched, stored = (
        {each.relative_to(top): each.read_bytes() for each in top.rglob("*") if each.is_file()}
        for top in (tmp_path, originals.path)
    )
    assert fetched == stored != {}


def test_the_next_release_will_record_every_kind():
    documents = [document for path in MANIFESTS for document in yaml.safe_load_all(path.read_text())]
    assert {*(document["kind"] for document in documents), *BUILT} == set(Kind) - {Kind.NODE, Kind.WORKER}
