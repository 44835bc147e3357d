"""What each release stored opens, whole, in this one.

A folder in `stored/` is what `berth up --node-name n1` left after `berth down`, without keys or logs, and with its
database as SQL. It had `examples/counter-process.yaml` and `examples/job.yaml`, three queues, a cron job and a
service that prints a config's greeting; `c1` was asked three times. Add a folder when a format changes; edit none.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.e2e.harness.actors import Actor
from tests.e2e.harness.waiting import eventually

RELEASES = sorted((Path(__file__).parent / "stored").iterdir())


def unpack(release, folder):
    shutil.copytree(release / "node", folder / "node")
    folder.chmod(0o700)
    with closing(sqlite3.connect(folder / "berth.db")) as database:
        database.executescript((release / "berth.sql").read_text())


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_data_folder_of_an_earlier_release_opens_whole(cluster, release):
    unpack(release, cluster.folder / "n1")

    cluster.up()

    assert cluster.names("actor") == ["c1", "c2", "c3"]
    assert [json.loads(Actor(cluster, name).request("GET", "/").body)["count"] for name in ("c1", "c2")] == [4, 1]
    assert cluster.wait("job", "hello", "Succeeded")["exitCode"] == 0
    assert cluster.names("queue") == ["company", "production", "research"]
    cluster.wait("cronjob", "leap", "Ready")
    cluster.wait("service", "idler", "Running")
    eventually(lambda: "Hello" in cluster.logs("service", "idler"))
