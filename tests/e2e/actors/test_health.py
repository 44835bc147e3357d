"""Actors that stop answering or keep exiting, starts that are slow, and keep-awake through a fork that fails."""

import os
import socket
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.contract.layout import Layout
from tests.e2e.harness import manifests
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor

ONE_AT_A_TIME = """
import os, time
from http.server import BaseHTTPRequestHandler, HTTPServer

count, doomed = 0, False

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global count, doomed
        if doomed:
            os._exit(3)
        doomed = self.path == "/doom"
        count += 1
        while self.path == "/block" and not os.path.exists("/tmp/go"):
            time.sleep(0.05)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % count)

HTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
"""


def saved_at_one(cluster, recovery):
    ready = {"tcp": True, "every": "500ms", "timeout": "1s", "failures": 2}
    task = {"files": {"program.py": ONE_AT_A_TIME}, "ready": ready}
    (actor,) = cluster.actors("gvisor", "a", spec={"recovery": recovery}, **task)
    assert count(actor) == 1
    actor.suspend()
    return actor


def count(actor, path="/"):
    return int(actor.request("GET", path).body)


def block(cluster, actor):
    client = socket.create_connection(cluster.router)
    client.sendall(f"GET /block HTTP/1.1\r\nHost: {actor.host}\r\n\r\n".encode())
    return closing(client)


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_hung_actor_is_told_of_and_ends_with_its_memory_and_its_last_good_snapshot_kept(berth):
    actor = saved_at_one(berth, {"startTimeout": "8s", "maxFailures": 1})
    good = actor.status["snapshot"]["id"]

    with block(berth, actor):
        assert actor.wait("Unresponsive")["reason"] == "NotAnswering"
        assert [problem["promise"] for problem in berth.client.check()] == ["stuck"]
    status = actor.wait("Crashed")

    assert (status["reason"], status["previousSnapshot"]["id"]) == ("NotAnswering", good)
    assert "--previous" in berth.client.why("actor", "a")["advice"]
    actor.resume()
    berth.client.actors.named("a").write_file("/tmp/go", "")
    assert count(actor) == 3


@pytest.mark.slow
@pytest.mark.shares_berth
def test_a_program_that_is_busy_with_one_request_outlasts_its_timeout_and_answers(berth):
    actor = saved_at_one(berth, {"startTimeout": "8s", "maxFailures": 1})
    answer = berth.meanwhile(count, actor, "/block")
    attempt = actor.wait("Unresponsive")["instances"][0]["attempt"]
    time.sleep(10)  # Nothing is to happen, so there is no condition to wait on.

    berth.client.actors.named("a").write_file("/tmp/go", "")

    assert (answer.result(), actor.wait("Running")["instances"][0]["attempt"]) == (2, attempt)


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_snapshot_whose_every_wake_exits_ends_crashed_with_a_way_back(berth):
    actor = saved_at_one(berth, {"maxFailures": 2})
    count(actor, "/doom")
    actor.suspend()

    eventually(lambda: actor.request("GET", "/") and actor.state == "Crashed")

    assert (actor.status["reason"], actor.status["rollbacks"]) == ("Exited", 2)
    assert "--previous" in berth.client.why("actor", "a")["advice"]
    actor.resume("previous")
    assert count(actor) == 2


@pytest.fixture
def slow_registry(tmp_path):
    """Serves one image. Its layer trickles out until `hurry` is set."""
    layout = Layout(tmp_path)
    layout.build("first", padding=os.urandom(16 << 20))

    class Pull(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            blob = layout.path / "blobs" / (layout.digest if name == "v1" else name).replace(":", "/")
            body = blob.read_bytes() if blob.is_file() else b"{}"
            self.send_response(200)
            self.send_header("Content-Type", "application/vnd.oci.image.manifest.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            for at in range(0, len(body), 1 << 16):
                self.wfile.write(body[at : at + (1 << 16)])
                server.hurry.wait(0.1)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Pull) as server:
        place = f"127.0.0.1:{server.server_port}"
        server.hurry, server.reference = threading.Event(), f"{place}/app:v1"
        settings = tmp_path / ".config/containers/registries.conf"
        settings.parent.mkdir(parents=True)
        settings.write_text(f'[[registry]]\nlocation = "{place}"\ninsecure = true\n')
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.hurry.set()
        server.shutdown()


def test_a_pull_that_outlasts_the_start_timeout_goes_on_for_all_who_wait_for_it(cluster, slow_registry, tmp_path):
    def pulled_mib(job):
        status = cluster.status("job", job)
        return float(status["message"].split()[-4]) if status["reason"] == "Preparing" else 0

    cluster.up(env={"HOME": tmp_path})
    spec = {"recovery": {"startTimeout": "4s"}}
    cluster.apply(
        *(manifests.job(name, ":", runtime="gvisor", image=slow_registry.reference, spec=spec) for name in "ab")
    )

    eventually(lambda: min(map(pulled_mib, "ab")) > 6)  # Past the node's deadline, and the server's.
    assert "Pulling image" in cluster.client.why("job", "a")["lines"][0]
    attempts = {cluster.status("job", name)["instances"][0]["attempt"] for name in "ab"}
    slow_registry.hurry.set()

    for name in "ab":
        cluster.wait("job", name, "Succeeded")
    assert {event["attempt"] for event in cluster.client.events(kind="job")} - {None} == attempts


@pytest.mark.slow
def test_a_command_keeps_its_actor_awake_through_forks_and_snapshots_that_fail(cluster, runsc):
    def stays_awake():
        clock.resume()
        cluster.wait("actor", "clock", "Suspended")  # It woke later, so as much idle time has passed for both.
        return box.info().state == "Running"

    cluster.up(env=runsc.env)
    spec = {"task": {"image": "host", "passive": True}, "idle": {"freezeAfter": "1s", "suspendAfter": "2s"}}
    cluster.apply(manifests.document("ActorTemplate", "drowsy", spec))
    box, clock = (cluster.client.actors.create(name, template="drowsy") for name in ("box", "clock"))
    build = box.start("sleep 600", keep_awake=True)

    with runsc.before("pause", "exit 1"):
        assert b"SuspendFailed" in cluster.api("PUT", "/v1/actors/box/snapshots/early").body
    assert stays_awake()

    with runsc.stalling("pause"):
        assert b"is still" in cluster.api("POST", "/v1/actors/box/fork?to=twin&timeout=0.1").body
    eventually(lambda: (status := cluster.status("actor", "box"))["snapshot"] and status["state"] == "Running")
    assert stays_awake()

    build.kill()
    cluster.wait("actor", "box", "Suspended")
