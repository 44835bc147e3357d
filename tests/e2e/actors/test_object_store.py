"""Snapshots in a real SeaweedFS."""

import select
import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from berth.kinds.actor.handlers import MAX_RESTORE_FAILURES
from berth.model.errors import BerthError, TimedOut
from tests import servers
from tests.e2e.harness.machine import address_of
from tests.e2e.harness.waiting import eventually

obstore = pytest.importorskip("obstore")


@pytest.fixture(scope="module")
def seaweed():
    with servers.seaweed() as server:
        yield server


@pytest.fixture
def url(seaweed):
    return f"{seaweed.new_bucket()}/some/prefix"


@pytest.fixture
def bucket(seaweed, url, monkeypatch):
    with monkeypatch.context() as patch:  # Nodes are to have no credentials.
        for name, value in seaweed.env.items():
            patch.setenv(name, value)
        return obstore.store.from_url(url)


class Cable(socketserver.ThreadingTCPServer):
    """A way to the store that can be cut or stalled. SeaweedFS itself takes 15 s to accept writes after a restart."""

    daemon_threads = True

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), None)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self._far_end, self._cut = address_of(endpoint), False
        self._flow = threading.Lock()

    def finish_request(self, near, _):
        with suppress(OSError), socket.create_connection(self._far_end) as far:
            while True:
                ready = select.select([near, far], [], [])[0][0]
                if self._cut or not (data := ready.recv(1 << 16)):
                    return
                with self._flow:
                    (far if ready is near else near).sendall(data)

    def stalled(self):
        return self._flow

    @contextmanager
    def cut(self):
        self._cut = True
        try:
            yield
        finally:
            self._cut = False


@pytest.fixture
def cable(cluster, seaweed):
    cable = cluster.clean_ups.enter_context(Cable(seaweed.endpoint))
    threading.Thread(target=cable.serve_forever, args=(0.05,), daemon=True).start()
    cluster.clean_ups.callback(cable.shutdown)
    return cable


def paths_in(bucket):
    return sorted(each["path"] for each in bucket.list().collect())


def evicted(actor):
    eventually(lambda: actor.status["snapshot"]["nodes"] == [])


@pytest.mark.slow
def test_an_outage_delays_durability_and_wakes_and_loses_nothing(cluster, seaweed, url, cable):
    env = seaweed.env | {"AWS_ENDPOINT_URL": cable.endpoint}
    node = cluster.up("--snapshots", url, "--snapshot-cache", "0", env=env)
    a, b = cluster.actors("process", "a", "b")
    assert (a.count(2), b.count(3)) == (2, 3)
    cluster.cli("actor", "suspend", "b", "--durable")
    assert b.status["snapshot"]["stored"]
    evicted(b)
    cluster.check()

    with cable.cut():
        snapshot = a.suspend()
        with pytest.raises(TimedOut, match="on its node only"):
            cluster.client.suspend("a", durable=True, timeout_s=0.2)
        waking = cluster.meanwhile(b.resume)
        eventually(lambda: "SnapshotUnavailable" in b.events)
        with pytest.raises(BerthError, match=r"cannot be checked: the object store.* does not answer"):
            cluster.client.check()
        assert (a.status["snapshot"]["stored"], a.status["snapshot"]["nodes"]) == (False, ["n1"])
        assert snapshot in node.snapshots()

    assert cluster.client.suspend("a", durable=True)["status"]["snapshot"]["stored"]
    waking.result()
    assert (a.count(), b.count(), "Crashed" in b.events) == (3, 4, False)
    assert seaweed.env["AWS_SECRET_ACCESS_KEY"] not in node.output


@pytest.mark.slow
@pytest.mark.gvisor
def test_a_store_that_hangs_past_the_start_timeout_crashes_no_actor(cluster, seaweed, url, cable):
    env = seaweed.env | {"AWS_ENDPOINT_URL": cable.endpoint}
    cluster.up("--snapshots", url, "--snapshot-cache", "0", env=env)
    (a,) = cluster.actors("gvisor", "a", spec={"recovery": {"startTimeout": "8s"}})
    a.count(2)
    a.save()
    evicted(a)

    with cable.stalled():
        waking = cluster.meanwhile(a.resume)
        eventually(lambda: waking.done() or a.events.count("SnapshotUnavailable") == MAX_RESTORE_FAILURES)

    waking.result()
    assert (a.count(), "RestoreFailed" in a.events) == (3, False)


@pytest.mark.slow
def test_a_damaged_object_is_never_restored_and_a_lost_one_is_found_by_check(cluster, seaweed, url, bucket):
    node = cluster.up("--snapshots", url, "--snapshot-cache", "0", env=seaweed.env)
    (a,) = cluster.actors("process", "a")
    a.count(2)
    a.save()
    a.count(2)
    node.kill()
    cluster.cli("down")  # It has to start the server again, and is not told where the snapshots are.
    node.start()
    head = f"{a.save()}/head"
    evicted(a)
    body = bytearray(bucket.get(head).bytes())

    bucket.delete(head)
    (problem,) = cluster.client.check()
    assert f"The object store {url} should have it" in problem["message"]

    body[-40] ^= 1
    bucket.put(head, bytes(body))
    with pytest.raises(BerthError, match=r"RestoreFailed.*copy is damaged"):
        a.resume()

    a.resume("previous")
    assert a.count() == 3


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_wakes_on_a_new_node_after_its_old_one_is_gone_for_good(cluster, seaweed, url, bucket):
    cluster.server("--snapshots", url, env=seaweed.env)
    old = cluster.agent("old")
    (a,) = cluster.actors("gvisor", "a")
    a.count(5)
    snapshot = cluster.client.suspend("a", durable=True)["status"]["snapshot"]
    assert (snapshot["stored"], snapshot["nodes"]) == (True, ["old"])
    assert b"manifest" not in (head := bytes(bucket.get(f"{snapshot['id']}/head").bytes()))
    assert head.startswith(b"BERTHSNP")

    old.lose_power()
    old.retired = True
    shutil.rmtree(old.folder)
    cluster.client.delete("node", "old", force=True)
    cluster.agent("new")

    assert (a.ask()["inMemory"], a.node.name, a.status["rollbacks"]) == (6, "new", 0)
    a.delete()
    cluster.delete("template", "counter")
    eventually(lambda: paths_in(bucket) == [])
