"""A Quota's counts with real builds and volumes, and through a change of leader."""

import os

import pytest

from berth import OverQuota
from berth.agent.volumes import support
from berth.client import Client
from berth.client.location import local_address, local_token
from berth.model.errors import BerthError, NotFound, Unavailable
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.slow

MIB = 2**20


def quota(**spec):
    return manifests.document("Quota", "limits", spec)


def stored(client):
    return client.usage()[0]["storage"]["parts"]


@pytest.mark.gvisor
def test_a_build_counts_and_is_refused_what_does_not_fit(berth, tmp_path):
    def build(name, step):
        (context / "Dockerfile").write_text(f"FROM host\n{step}\n")
        berth.client.build(name, context, outbound="deny")

    (context := tmp_path / "context").mkdir()
    berth.apply(quota(storage="1Mi"))
    with pytest.raises(BerthError, match=r"Its sandbox cannot start .* allows 1Mi of storage"):
        build("small", "RUN true")
    berth.apply(quota(storage="96Mi"))
    build("small", "RUN head -c 4M /dev/urandom >/small")
    images_bytes = stored(berth.client)["images"]
    assert 4 * MIB <= images_bytes < 16 * MIB

    with pytest.raises(BerthError, match="allows 96Mi of storage"):
        build("written", "RUN head -c 100M /dev/urandom >/large")
    (context / "large").write_bytes(b"y" * 100 * MIB)
    with pytest.raises(OverQuota, match="allows 96Mi of storage"):
        build("sent", "COPY large /")

    left = {"images": images_bytes, "snapshots": 0, "volumes": 0, "uploads": 0}
    eventually(lambda: left.items() <= stored(berth.client).items())
    assert berth.client.check() == []


@pytest.mark.skipif(bool(support.obstacle()), reason="this host cannot mount disks")
def test_an_upload_to_a_volume_counts_and_is_refused_what_does_not_fit(berth):
    berth.apply(quota(storage="16Mi"), manifests.document("Volume", "data", {"size": "1Gi", "sparse": True}))
    files = berth.client.volume("data")
    files.write_file("small", small := os.urandom(2 * MIB))
    eventually(lambda: stored(berth.client)["volumes"] >= 4 * MIB)

    with pytest.raises(OverQuota, match="allows 16Mi of storage"):
        files.write_file("large", os.urandom(20 * MIB))

    with pytest.raises(NotFound):
        files.read_file("large")
    assert files.read_file("small") == small
    files.remove("small")
    eventually(lambda: stored(berth.client)["volumes"] < 2 * MIB)
    assert berth.client.check() == []


def test_the_counts_hold_at_the_server_that_takes_over(database, tmp_path):
    flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots")
    options = {"env": {"BERTH_KEY_PASSPHRASE": "only for tests"}}
    with Cluster(tmp_path) as cluster:
        first, second = cluster.server(*flags, **options), cluster.server(*flags, name="second", **options)
        addresses = [local_address(each.folder) for each in (first, second)]
        cluster.agent(env={"BERTH_SERVER": ",".join(addresses)})
        for actor in cluster.actors("process", "a", "b"):
            actor.count()
            cluster.client.suspend(actor.name, durable=True)
        cluster.apply(quota(actors=2, storage="100Mi"), manifests.document("Volume", "v", {"size": "64Mi"}))
        before = stored(cluster.client) | {"logs": 0}
        assert before["volumes"] >= 64 * MIB

        first.kill()

        with Client(addresses[1:], local_token(second.folder)) as client:
            eventually(lambda: client.status()["readyNodes"], despite=Unavailable)
            assert (client.usage()[0]["actors"], stored(client) | {"logs": 0}) == (2, before)
            for more in (manifests.actor("c"), manifests.document("Volume", "w", {"size": "64Mi"})):
                with pytest.raises(OverQuota):
                    client.apply([more])
            client.delete("actor", "a")
            eventually(lambda: client.usage()[0]["actors"] == 1)
            client.apply([manifests.actor("c")])
            assert client.check() == []
        first.start()
