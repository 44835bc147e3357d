"""Services on one node: restarts, probes, logs, and what is left after a start that goes wrong."""

import json
import os
import signal
import socket
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from tests.e2e.harness.manifests import document
from tests.e2e.harness.puppets import Puppet, apply_file, reserved_port
from tests.e2e.harness.waiting import eventually


def exiting(name, code, restart):
    """A service that exits at its second probe, by when it has surely been found ready."""
    probe = {"exec": ["sh", "-c", "[ -e once ] && : >twice; : >once"], "every": "50ms", "timeout": "30s"}
    task = {"command": ["sh", "-c", f"until [ -e twice ]; do sleep 0.02; done; echo bye; exit {code}"], "ready": probe}
    return document("Service", name, {"restart": restart, "task": task})


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_service_restarts_as_its_policy_says_and_ever_more_slowly(berth):
    endings = {"always": 0, "onFailure": 3}
    berth.apply(
        *(exiting(restart, code, restart) for restart, code in endings.items()),
        exiting("done", 0, "onFailure"),
        exiting("broken", 3, "never"),
    )

    for name, code in endings.items():
        status = eventually(lambda name=name: (now := berth.status("service", name))["restarts"] >= 5 and now)
        assert (status["exitCode"], status["state"] in ("Failed", "Succeeded")) == (code, False)
    history = berth.client.describe("service", "onFailure")["history"]
    pauses_s = [
        (datetime.fromisoformat(later["beganAt"]) - datetime.fromisoformat(earlier["endedAt"])).total_seconds()
        for earlier, later in pairwise(history)
    ]
    assert pauses_s[-1] > 0.9

    done, broken = berth.wait("service", "done", "Succeeded"), berth.wait("service", "broken", "Failed")
    assert (done["restarts"], broken["restarts"], broken["reason"], broken["exitCode"]) == (0, 0, "Exited", 3)
    assert "bye" in berth.cli("why", "service", "broken").stdout


@pytest.mark.shares_berth
def test_an_unready_replica_is_passed_over_and_an_ill_one_is_replaced(berth):
    often = {"every": "100ms", "timeout": "30s", "failures": 2}
    web = Puppet(berth, replicas=2, task={"ready": {"http": "/ready"} | often, "live": {"http": "/live"} | often})
    first, second = web.start().attempts
    assert web.answering() == {first, second}

    with web.flagged("unready", first):
        eventually(lambda: web.condition == ("Starting", "NotReady"))
        assert (web.answering(), web.status["ready"]) == ({second}, 1)
    web.wait("Running")
    assert web.answering() == {first, second}

    with web.flagged("ill", second):
        eventually(lambda: second not in web.attempts)
    status = web.wait("Running")
    assert (status["restarts"], web.attempts[0], web.answering()) == (1, first, set(web.attempts))
    assert [(past["attempt"], past["reason"]) for past in web.history] == [(second, "Unhealthy")]


@pytest.mark.shares_berth
def test_a_start_on_a_busy_port_is_mended_and_deleted_without_remains(berth):
    web = Puppet(berth, recovery={"maxFailures": 2})
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        busy = {"ready": {"tcp": True}, "env": {"PORT": str(squatter.getsockname()[1])}}
        assert "is already in use" in apply_file(berth, web.document(task=busy), code=1).stderr
        assert (web.status["state"], web.attempts) == ("Failed", [])

    apply_file(berth, web.document(task={"env": {"PORT": str(reserved_port(berth))}}))
    (attempt,) = web.attempts
    assert web.get()["pid"] in berth.node.processes(attempt)
    assert berth.node.processes() == berth.node.processes(attempt)

    berth.cli("delete", "service", "web")
    assert (berth.names("service"), berth.node.leftovers()) == ([], [])


@pytest.mark.shares_berth
def test_a_service_for_a_node_that_never_joined_says_so_and_is_deleted_at_once(server):
    web = Puppet(server, node="nowhere").apply()
    assert web.condition == ("Pending", "NoCapacity")
    assert "nowhere" in web.status["message"]

    server.cli("delete", "service", "web", "--no-wait")

    assert server.names("service") == []


@pytest.mark.shares_berth
def test_a_name_with_a_dot_or_a_slash_gets_one_refusal_by_file_and_by_api(server):
    for name in ("my.web", "my/web"):
        documents = [Puppet(server, "fine").document(), Puppet(server, name).document()]

        reply = server.api("POST", "/v1/apply", json.dumps({"items": documents}))

        error = reply.json["error"]
        assert (reply.status, error["document"], error["path"]) == (400, 1, ["metadata", "name"])
        assert name in error["message"]
        assert error["message"] in apply_file(server, *documents, code=2).stderr
    assert (server.names("service"), Puppet(server, "fine").events) == ([], [])


@pytest.mark.shares_berth
def test_logs_are_cut_by_lines_and_by_time_and_followed_through_a_crash(berth):
    web = Puppet(berth).start()

    def logs(*flags):
        return berth.cli("logs", "service", "web", *flags).stdout

    web.get("/say/early")
    eventually(lambda: berth.logs("service", "web", since_s=0.1) == "")
    between = datetime.now(UTC).isoformat()
    web.get("/say/late")
    assert logs("--since", between) == "late\n"
    assert logs("--since", "1h", "--tail", 2) == "early\nlate\n"

    follower = berth.follow("logs", "-f", "--tail", 1, "service", "web")
    assert follower.stdout.readline() == "late\n"
    os.kill(web.get()["pid"], signal.SIGKILL)
    assert follower.stdout.readline() == "v1 starts\n"
    assert (logs(), logs("--previous")) == ("v1 starts\n", "v1 starts\nearly\nlate\n")

    berth.delete("service", "web")
    assert (follower.stdout.read(), follower.wait()) == ("v1 stops\nv1 exits\n", 0)


@pytest.mark.gvisor
@pytest.mark.slow
def test_a_sandboxed_service_is_served_adopted_and_rolled(berth, tmp_path):
    (tmp_path / "shared").mkdir()
    (tmp_path / "shared/note").write_text("from the host")
    berth.apply(document("Secret", "keys", {"data": {"key": "sesame"}}))
    key = {"secret": "keys", "key": "key"}
    task = {
        "runtime": "gvisor",
        "env": {"KEY": key},
        "files": {"/etc/key": key},
        "mounts": [{"host": str(tmp_path / "shared"), "path": "/data", "readOnly": True}],
    }
    web = Puppet(berth, update="rolling", task=task).start()
    assert (web.get("/env")["KEY"], web.get("/file//etc/key")) == ("sesame", "sesame")
    assert web.get("/file//data/note") == "from the host"
    before = web.get()

    berth.node.kill()
    berth.node.start()
    assert web.get() == before

    with web.under_requests():
        web.start("v2")
    assert web.answering("version") == {"v2"}
    assert berth.logs("service", "web", previous=True) == "v1 starts\nv1 stops\nv1 exits\n"
