"""Machines in network namespaces, joined over TLS, with a firewall that cuts one of them off."""

import os
import signal
import time
from contextlib import suppress
from datetime import datetime
from threading import Event

import pytest

from berth.cli.commands.cluster.daemons import ROUTER_PORT
from berth.net.addresses import API_PORT
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import SHORT_NODE_TIMEOUT, Cluster
from tests.e2e.harness.machine import is_stopped
from tests.e2e.harness.network import Network
from tests.e2e.harness.waiting import POLL_S, eventually


@pytest.fixture
def network():
    with Network() as network:
        yield network


@pytest.fixture
def cluster(network, tmp_path):
    site = network["server"]
    with Cluster(tmp_path) as cluster:
        cluster.server("--host", site.address, "--port", API_PORT, node_timeout=SHORT_NODE_TIMEOUT, prefix=site.prefix)
        assert cluster.api_url == f"https://{site.address}:{API_PORT}"
        yield cluster


def join(cluster, network, *names):
    """One command on each machine, with one join token, which no later start is given."""
    token = cluster.cli("token", "create", "--role", "agent").stdout.strip()
    joining = {"BERTH_SERVER": f"{network['server'].address}:{API_PORT}", "BERTH_TOKEN": token}
    for name in names:
        flags = ("--router-host", network[name].address, "--router-port", ROUTER_PORT)
        cluster.agent(name, *flags, env=joining, prefix=network[name].prefix, wait=False)
    for node in (nodes := cluster.machines[1:]):
        node.wait_until_ready()
        node.env = {name: value for name, value in node.env.items() if name not in joining}
    return nodes


def seen_at(status):
    return datetime.fromisoformat(status["observedAt"]).timestamp()


@pytest.mark.slow
def test_services_carry_on_through_a_partition_and_their_status_tells_its_age(cluster, network, tmp_path):
    a, b, c = join(cluster, network, "a", "b", "c")
    runs = tmp_path / "runs"
    web, steady = cluster.service("web", replicas=3), cluster.service("steady", node="c")
    always = cluster.service("always", node="c")
    never = cluster.service("never", node="c", restart="never", first=f"echo never >>'{runs}'")
    script = f"echo job >>'{runs}'; {manifests.until_exists(tmp_path / 'go')}"
    cluster.apply(manifests.job("once", script, spec=manifests.on_node("c")))
    cluster.wait("job", "once", "Running")
    eventually(lambda: {web.who(a.router).node for _ in range(3)} == {"a", "b", "c"})
    before = {service: service.who(b.router) for service in (steady, always, never)}

    with network["c"].cut_off():
        cut_at = time.time()
        assert {web.who(a.router).node for _ in range(6)} == {"a", "b"}
        status = steady.wait("Unknown")
        assert (status["reason"], cluster.status("node", "c")["state"]) == ("NodeLost", "Unknown")

        (tmp_path / "go").touch()
        os.kill(before[never].pid, signal.SIGKILL)
        os.kill(before[always].pid, signal.SIGKILL)
        eventually(lambda: before[always].pid not in c.processes())
        restarted = always.who(c.router)
        assert (steady.who(c.router), web.who(c.router).node) == (before[steady], "c")

        assert seen_at(steady.status) == seen_at(status) < cut_at + 1
        heading, row = (line.split() for line in cluster.cli("get", "service", "steady").stdout.splitlines())
        assert ("Unknown" in row, "SEEN" in heading) == (True, True)
        eventually(lambda: web.status["ready"] == 3 and "c" not in web.places)
        assert cluster.client.check_report() == {"problems": [], "unchecked": ["c"]}

    steady.wait("Running")
    assert (always.wait("Running")["restarts"], never.wait("Failed")["exitCode"]) == (1, 137)
    assert (steady.who(a.router), always.who(a.router)) == (before[steady], restarted)
    cluster.wait("job", "once", "Succeeded")
    eventually(lambda: c.programs() == {before[steady].pid, restarted.pid})
    assert runs.read_text().split() == ["never", "job"]
    cluster.cli("check")


def keep_counting(actor, answers, enough):
    while not enough.wait(POLL_S):
        if (reply := actor.request()).status == 502:
            # It was under way as the node froze the actor, and that attempt is removed only after the partition.
            assert (reply.json["reason"], enough.is_set()) == ("Stopped", True)
        elif reply.status != 503:
            answers.append((time.time(), reply.json["count"]))
    return reply.status


@pytest.mark.gvisor
@pytest.mark.slow
def test_an_actor_is_never_served_from_both_sides_of_a_partition(cluster, network):
    nodes = join(cluster, network, "a", "b", "c")
    (actor,) = cluster.actors("gvisor", "x", spec={"access": "public"})
    actor.count(5)
    actor.save()
    assert [actor.via(node).count() for node in nodes] == [6, 7, 8]
    home, attempt = actor.node, actor.attempt
    elsewhere = next(node for node in nodes if node is not home)
    answers, enough = [], Event()

    with network[home.name].cut_off():
        local_user = cluster.meanwhile(keep_counting, actor.via(home), answers, enough)
        try:
            assert actor.via(elsewhere).count() == 6
        finally:
            enough.set()
        assert (actor.node is not home, actor.status["rollbacks"]) == (True, 1)
        assert all(map(is_stopped, home.processes(attempt)))
        (given_up,) = (each for each in cluster.client.events(kind="node") if each["reason"] == "NodeLost")
        assert answers[0][1] == 9
        assert answers[-1][0] < datetime.fromisoformat(given_up["time"]).timestamp()
        answered_alone = len(answers)

    expected = [] if local_user.result() == 502 else [7]
    assert [count for _, count in answers[answered_alone:]] == expected, "a request that waited goes to the successor"
    eventually(lambda: not home.processes(attempt) and not cluster.status("node", home.name)["lost"])
    cluster.cli("check")


@pytest.mark.slow
def test_an_edge_node_that_reboots_alone_starts_its_own_services_in_order(cluster, network, tmp_path):
    (edge,) = join(cluster, network, "edge")
    starts = tmp_path / "starts"
    # The database is slow to start, so that a dependent which did not wait for it would come first.
    db = cluster.service("db", node="edge", first=f"sleep 1; echo db >>'{starts}'")
    app = cluster.service("app", node="edge", dependsOn={"db": "running"}, first=f"echo app >>'{starts}'")
    roaming = cluster.service("roaming", first=f"echo roaming >>'{starts}'")
    starts.write_text("")

    with network["edge"].cut_off():
        edge.lose_power()
        edge.launch()

        def behind_the_app():
            with suppress(ConnectionRefusedError):
                return app.who(edge.router, "/db")

        assert eventually(behind_the_app) == db.who(edge.router)
        assert starts.read_text().split() == ["db", "app"]
        replicas = db.who(edge.router), app.who(edge.router)

    edge.wait_until_ready()
    for service in (db, app, roaming):
        service.wait("Running")
    assert (db.who(edge.router), app.who(edge.router)) == replicas
    assert starts.read_text().split() == ["db", "app", "roaming"]
