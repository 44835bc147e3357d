"""Proof that the soak's power cut loses what was not synced, and that its databases' users notice."""

import random
from types import SimpleNamespace

import pytest

from berth.agent.volumes import support
from tests.e2e.harness.cluster import Cluster
from tests.soak.databases import Sqlite
from tests.soak.users import patiently


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")
@pytest.mark.slow
def test_a_database_that_does_not_sync_loses_writes(cluster, monkeypatch):
    monkeypatch.setattr(Sqlite, "PROGRAM", Sqlite.PROGRAM.replace("synchronous = extra", "synchronous = off"))
    cluster.server()
    node = cluster.agent()
    fleet = SimpleNamespace(client=cluster.client, apply=cluster.apply, status=cluster.status, routers=[node.router])
    database = Sqlite(fleet, random.Random(0), "process", "delete")
    for _ in range(20):
        patiently(lambda: database.write() or True)

    node.lose_power()
    node.start()
    fleet.routers = [node.router]

    with pytest.raises(AssertionError, match="writes were acknowledged"):
        database.verify()
