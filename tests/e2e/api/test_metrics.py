"""What an operator is told of a cluster at work: its metrics, its health and its log."""

import json
import re
import socket
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from ssl import create_default_context

import pytest

from berth.client.location import local_address, local_token
from berth.model.errors import Unavailable
from berth.store.database import WAL_RESERVE_BYTES
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.machine import address_of
from tests.e2e.harness.scraping import ask, failing, scrape
from tests.e2e.harness.streams import Stream
from tests.e2e.harness.waiting import PATIENCE_S, eventually, through_a_change_of_leader

IN_JSON = {"BERTH_LOG_FORMAT": "json"}


def lines_of(machine):
    return [json.loads(line) for line in machine.output.splitlines() if not line.startswith("$ berth")]


@pytest.mark.slow
def test_each_wake_counts_in_its_own_tier_wherever_its_request_entered(cluster):
    server = cluster.server(node_timeout="12s")  # Figures travel with heartbeats, five to a lease.
    home, other = cluster.agents(n1=(), n2=())
    cluster.client.cordon(other.name)
    (a,) = cluster.actors("process", "a", idle={"freezeAfter": "100ms", "suspendAfter": "never"})
    woken, waited_s = {}, {}

    def wake(tier, entry):
        began = time.monotonic()
        a.via(entry).count()
        waited_s[tier] = waited_s.get(tier, 0) + time.monotonic() - began
        woken[tier] = woken.get(tier, 0) + 1
        eventually(lambda: scrape(server).by("berth_wake_seconds_count", "tier") == woken)
        assert 0 < scrape(server)("berth_wake_seconds_sum", tier=tier) < waited_s[tier]

    wake("fresh", home)
    for entry in (home, other):
        a.wait("Frozen")
        shown = scrape(server)
        assert (shown("berth_actors_frozen"), shown.by("berth_pool_busy_workers", "pool")) == (1, {"counter": 1})
        wake("frozen", entry)
    a.save()
    wake("local", other)
    a.save()
    cluster.client.cordon(home.name)
    cluster.client.uncordon(other.name)
    wake("fetched", home)
    assert a.node is other

    a.suspend()
    assert cluster.api("POST", "/v1/actors/a/keep-awake?seconds=600").status == 200  # No request waits for this.
    a.wait("Running")
    a.count()
    assert fetch(other.router, "GET", "/", headers={"Host": "nobody.default"}).status == 404
    eventually(lambda: scrape(server).by("berth_router_refusals_total", "reason", status="404") == {"NotFound": 1})
    shown = scrape(server)
    assert shown.by("berth_wake_seconds_count", "tier") == woken
    assert shown.by("berth_nodes", "state") == {"ready": 1, "cordoned": 1}
    for metric in ("loop_lag_seconds_count", "agent_memory_bytes", "disk_free_bytes"):
        assert shown.by(f"berth_node_{metric}", "node").keys() == {"n1", "n2"}

    with home.paused():
        eventually(lambda: scrape(server).by("berth_node_state", "state", node=home.name) == {"unknown": 1})
        eventually(lambda: scrape(server)("berth_node_agent_memory_bytes", node=home.name) is None)
    eventually(lambda: (scrape(server)("berth_node_loop_lag_seconds_sum", node=home.name) or 0) > 3)
    cluster.delete("node", home.name)
    home.retired = True
    home.process.wait(PATIENCE_S)
    assert f'node="{home.name}"' not in scrape(server).text


def test_queues_failures_and_streams_are_counted_and_logged_and_their_series_go_with_them(cluster, tmp_path):
    machine = cluster.up("--log-level", "debug", "--capacity", "cpu=4", env=IN_JSON)
    quota = {"parent": "all", "quota": [{"resources": {"cpu": {"nominal": "500m"}}}]}
    one_cpu = {"resources": {"cpu": "1"}, "spec": {"queue": "team"}}
    cluster.apply(*(manifests.document("Queue", name, quota) for name in ("team", "lender")))
    cluster.apply(manifests.job("first", manifests.until_exists(tmp_path / "go"), **one_cpu))
    cluster.wait("job", "first", "Running")
    cluster.apply(manifests.job("second", r"printf 'private\033[2J\n'; exit 3", max_failures=2, **one_cpu))
    stream = Stream(cluster, parse={"workers": 2}).start()

    drops = {"name": "logs", "stage": "parse"}
    eventually(lambda: scrape(machine).by("berth_stream_events_total", "outcome", **drops).get("dropped") == 6)
    shown = scrape(machine)
    use = [shown(f"berth_quota_{column}", queue="team", resource="cpu") for column in ("nominal", "used", "borrowed")]
    assert (use, shown.by("berth_queue_waiting", "queue")) == ([0.5, 1, 0.5], {"team": 1})
    assert shown.by("berth_attempts", "kind", phase="running") == {"Job": 1, "Stream": 2}
    assert (shown("berth_node_used", resource="cpu"), shown("berth_node_capacity", resource="cpu")) == (1, 4)
    assert shown("process_open_fds") > 3 < shown("berth_commit_seconds_count")

    (tmp_path / "go").touch()
    cluster.wait("job", "second", "Failed")
    cluster.client.resubmit("logs", stage="parse", index=0)
    eventually(lambda: scrape(machine).by("berth_resubmits_total", "cause") == {"Exited": 1, "Resubmitted": 1})
    after = scrape(machine)
    assert after.by("berth_attempts_ended_total", "fault", kind="Job") == {"none": 1, "workload": 2}
    assert after.by("berth_workloads_failed_total", "kind") == {"Job": 1}
    assert after("berth_phase_seconds_count", kind="Job", phase="assigned") == 3
    assert after("berth_queue_wait_seconds_count", queue="team") == 3
    assert after("berth_queue_wait_seconds_sum", queue="team") > shown("berth_queue_oldest_seconds", queue="team") > 0

    attempt = cluster.client.describe("job", "first")["history"][0]["attempt"]
    story = [line for line in lines_of(machine) if line.get("attempt") == attempt and "phase" in line]
    told = [line["phase"] for line in story if line["logger"].startswith("berth.server")]
    assert told == ["assigned", "starting", "running", "stopping", "ended"]
    assert {"starting", "ended"} <= {line["phase"] for line in story if line["logger"].startswith("berth.agent")}
    assert {(line["kind"], line["namespace"], line["name"], line["node"]) for line in story} == {
        ("Job", "default", "first", "n1")
    }
    faults = [line for line in lines_of(machine) if line["level"] == "info" and line.get("name") == "second"]
    assert sorted(line["reason"] for line in faults) == ["Exited", "Exited", "Failed"]
    assert "private" not in machine.output

    for kind, name in (("stream", stream.name), ("job", "first"), ("job", "second"), ("queue", "team")):
        cluster.delete(kind, name)
    assert not re.search('"(team|logs)"', scrape(machine).text)


@pytest.mark.slow
def test_an_agent_tells_its_own_health_and_tells_systemd_that_it_lives(cluster):
    server = cluster.server()
    notices = cluster.clean_ups.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    notices.settimeout(PATIENCE_S)
    notices.bind("")
    systemd = {"NOTIFY_SOCKET": "@" + notices.getsockname()[1:].decode(), "WATCHDOG_USEC": 400_000}
    node = cluster.agent("n1", "--health-port", "0", env=systemd)
    address = address_of(re.search(r"answered at (\S+)", node.output)[1])
    assert [notices.recv(100), notices.recv(100)] == [b"READY=1", b"WATCHDOG=1"]
    assert failing(fetch(address, "GET", "/readyz")) == set()

    server.kill()
    eventually(lambda: failing(fetch(address, "GET", "/readyz")) == {"link"})
    assert [fetch(address, "GET", path).status for path in ("/livez", "/readyz/router", "/readyz/x")] == [200, 200, 404]

    taken = ("agent", "--router-port", 0, "--health-port", address[1], "--log-format", "json")
    refusal = json.loads(node.run(*taken, env={"BERTH_DATA_DIR": cluster.folder / "n2"}, code=1).stderr)
    assert (refusal["level"], "Choose another port with --health-port" in refusal["message"]) == ("error", True)


@pytest.mark.slow
def test_a_full_disk_is_not_ready_but_lives_and_leads(cluster):
    disk = cluster.clean_ups.enter_context(SmallDisk(cluster.folder / "server", "96m"))
    server, ballast = cluster.server(), {"ballast": "x" * 1_000_000}
    with disk.full():
        assert failing(ask(server, "/readyz")) == {"disk"}
        with pytest.raises(Unavailable, match="disk is full"):
            cluster.apply(*(manifests.job(f"j{n}", "true", files=ballast) for n in range(WAL_RESERVE_BYTES >> 19)))
        assert [ask(server, path).status for path in ("/livez", "/readyz/leader")] == [200, 200]
        eventually(lambda: scrape(server)("berth_reloads_total") == 1)
        assert scrape(server)("berth_disk_free_bytes") == scrape(server)("berth_ready", check="disk") == 0
    eventually(lambda: not failing(ask(server, "/readyz")))


@pytest.mark.slow
def test_a_standby_answers_for_itself_with_a_leader_and_without(database, cluster, tmp_path):
    flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots")
    leader, standby = cluster.server(*flags), cluster.server(*flags, name="standby")
    assert [scrape(each)("berth_leader") for each in (leader, standby)] == [1, 0]
    assert scrape(standby)("berth_nodes") is None
    assert failing(ask(standby, "/readyz")) == failing(ask(leader, "/readyz")) == set()

    viewer, tenant = cluster.client.create_token("viewer"), cluster.token("viewer", "team")
    tokens = (viewer["token"], "", tenant, cluster.token("agent"))
    for server in (leader, standby):
        assert [ask(server, "/metrics", token).status for token in tokens] == [200, 401, 403, 403]
    cluster.client.revoke_token(viewer["id"])
    assert ask(standby, "/metrics", viewer["token"]).status == 401

    address, admin = address_of(local_address(standby.folder)), local_token(standby.folder).strip()
    trusting = create_default_context(cadata=ask(standby, "/v1/ca").body.decode())
    for connection in (HTTPConnection(*address), HTTPSConnection(*address, context=trusting)):
        with closing(connection):
            for path, sign in (("/metrics", b"berth_leader 0"), ("/v1/status", b"standbys")):
                connection.request("GET", path, headers={"Authorization": f"Bearer {admin}"})
                assert sign in connection.getresponse().read()

    database.stop()
    for server in (leader, standby):
        through_a_change_of_leader(lambda server=server: failing(ask(server, "/readyz")) >= {"leader"})
        assert through_a_change_of_leader(lambda server=server: ask(server, "/livez")).status == 200
    database.start()
    through_a_change_of_leader(lambda: not (failing(ask(leader, "/readyz")) or failing(ask(standby, "/readyz"))))
    assert scrape(leader)("berth_leader") + scrape(standby)("berth_leader") == 1
