"""A cluster backed up while it works, and brought back on another database."""

import os
import shutil

import pytest

from berth.model.errors import Conflict, Forbidden, Unauthorized
from tests import servers
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT
from tests.e2e.harness.waiting import eventually


@pytest.fixture
def database():
    with servers.postgres() as postgres:
        yield postgres.new_database()


@pytest.mark.slow
def test_a_backup_from_sqlite_comes_back_in_postgresql_and_destroys_nothing_unasked(database, cluster, tmp_path):
    server, file = cluster.server(node_timeout=SHORT_NODE_TIMEOUT), tmp_path / "cluster.backup"
    node, viewer = cluster.agent(), cluster.token("viewer")
    cluster.apply(manifests.document("Secret", "vault", {"data": {"word": "swordfish"}}))
    (a,) = cluster.actors("process", "a")
    a.count(3)
    first = a.save()
    web = cluster.service("web")
    with web.under_requests():
        assert "Not in" not in cluster.cli("backup", file).stdout
    with pytest.raises(Forbidden):
        list(cluster.client_with(viewer).backup())
    assert file.stat().st_mode & 0o777 == 0o600

    for _ in range(2):
        a.count()
        a.save()
    eventually(lambda: first not in node.snapshots() | server.snapshots())
    (later,), (kept,) = cluster.service("later").attempts, web.attempts
    before = node.programs(), node.snapshots()

    server.kill()
    shutil.rmtree(server.folder)
    cluster.cli("restore", file, "--database", database)
    keyless = {"BERTH_DATA_DIR": tmp_path / "second"}
    assert "Start first" in cluster.cli("server", "--port", 0, "--database", database, env=keyless, code=1).stderr
    server.arguments += ("--database", database)
    server.start()

    assert "berth restore --confirm" in cluster.cli("status", code=1).stdout
    with pytest.raises(Conflict, match="restored from a backup"):
        cluster.client.delete("service", "web")
    eventually(lambda: not cluster.client.survey_restore()["away"])
    assert f'1 task: {later} (Service "later")' in cluster.cli("restore", "--confirm", code=1).stdout
    assert (node.running, node.programs(), node.snapshots()) == (True, *before)

    cluster.cli("restore", "--confirm", "--yes")

    with pytest.raises(Unauthorized, match="out of a backup"):
        cluster.client_with(viewer).status()
    cluster.cli("token", "reinstate", "--all")
    eventually(lambda: cluster.client_with(viewer).status()["readyNodes"] and not node.processes(later))
    assert (cluster.names("service"), web.attempts) == (["web"], [kept])
    assert "backup" in a.status["message"]
    assert a.count() == 4
    cluster.apply(manifests.job("reader", "echo $WORD", env={"WORD": {"secret": "vault", "key": "word"}}))
    cluster.wait("job", "reader", "Succeeded")
    assert cluster.logs("job", "reader") == "swordfish\n"


def test_what_the_store_lacks_after_a_restore_is_shown_as_missing_until_it_is_back(cluster, tmp_path):
    store, file, locked = tmp_path / "store", tmp_path / "cluster.backup", {"BERTH_KEY_PASSPHRASE": "only for tests"}
    server = cluster.server("--snapshots", store, node_timeout=SHORT_NODE_TIMEOUT)
    cluster.agent()
    (a,) = cluster.actors("process", "a", volumes=[{"path": "data", "sparse": True}])
    a.count()
    cluster.client.actors.named("a").suspend(durable=True)
    assert "It is encrypted" in cluster.cli("backup", file, "--without-snapshots", env=locked).stdout
    server.terminate()
    shutil.rmtree(server.folder)
    store.rename(away := tmp_path / "away")
    cluster.cli("restore", file, "--snapshots", store, env=locked)

    server.start()

    eventually(lambda: a.status["reason"] == "SnapshotMissing")
    status = a.status
    assert (status["snapshot"]["stored"], status["snapshot"]["missing"], status["savedAt"]) == (False, True, None)
    assert status["volumes"][0]["copiedAt"] is None
    assert "lacks" in str(cluster.client.status()["warnings"])

    shutil.copytree(away, store, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".identity"), copy_function=os.link)
    eventually(lambda: a.status["snapshot"]["stored"])
    cluster.client.confirm_restore()


@pytest.mark.slow
def test_berth_up_keeps_its_tasks_through_a_restore_and_an_interruption_of_it(cluster, tmp_path):
    machine, file = cluster.up(node_timeout=SHORT_NODE_TIMEOUT), tmp_path / "cluster.backup"
    web = cluster.service("web")
    before = web.attempts, machine.programs()
    cluster.cli("backup", file)
    machine.terminate()
    for path in set(machine.folder.iterdir()) - {machine.node_folder}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    cluster.cli("restore", file)

    for starts in (2, 3):
        machine.launch()
        eventually(lambda starts=starts: machine.output.count("The API is at") == starts)
        if starts == 2:
            assert machine.interrupt() == 0
    cluster.cli("restore", "--confirm", "--yes")
    machine.wait_until_ready()

    assert (web.attempts, machine.programs()) == before
