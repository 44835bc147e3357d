"""Services and jobs on several nodes: where they go, how they are reached, and nodes that come and go."""

import socket

import pytest

from tests.e2e.harness.actors import fetch, talk_over_websocket
from tests.e2e.harness.manifests import PROGRAM, job, on_node, until_exists
from tests.e2e.harness.waiting import eventually


def test_a_service_is_reached_from_any_router_and_from_its_dependents(cluster):
    near, far = cluster.up(name="near"), cluster.agent("far")
    web = cluster.service("web", replicas=2)
    for node in (near, far):
        eventually(lambda: {web.who(node.router).node for _ in range(2)} == {"near", "far"})  # noqa: B023

    echoing = {"command": ["python3", "-S", "program.py"], "files": {"program.py": PROGRAM}, "stopGrace": "1s"}
    echo = cluster.service("echo", node="far", task=echoing)
    assert talk_over_websocket(near.router_url, echo.host, "one", "two") == ["one", "two"]

    db = cluster.service("db", node="far")
    app = cluster.service("app", node="near", dependsOn={"db": "running"})
    first, dependent = app.who(far.router, "/db"), app.who(far.router)
    assert first == db.who(far.router)

    cluster.service("db", node="near")
    assert (app.who(far.router, "/db").node, app.who(far.router)) == ("near", dependent)


def test_a_tcp_port_is_open_at_every_router(cluster):
    with socket.create_server(("127.0.0.2", 0)) as free:
        port = free.getsockname()[1]
    cluster.up("--router-host", "127.0.0.2")
    cluster.agent("n2", "--router-host", "127.0.0.3")
    cluster.service("db", node="n2", tcpPort=port)
    for host in ("127.0.0.2", "127.0.0.3"):
        assert fetch((host, port), "GET", "/who").json["node"] == "n2"


@pytest.mark.slow
def test_labels_taints_and_gpus_decide_where_work_goes(cluster, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cluster.up("--label", "zone=west", "--capacity", "nvidia.com/gpu=0", name="plain")
    cluster.agent("big", "--label", "zone=east", "--taint", "gpu", "--capacity", "nvidia.com/gpu=3")
    assert cluster.service("anywhere", replicas=2).places == ["plain", "plain"]
    cluster.apply(job("east", "echo $BERTH_NODE:$CUDA_VISIBLE_DEVICES", spec={"nodeSelector": {"zone": "east"}}))
    assert "taint" in cluster.cli("why", "job", "east").stdout
    cluster.delete("job", "east")

    def train(name, gpus):
        script = f"echo $BERTH_NODE:$CUDA_VISIBLE_DEVICES; {until_exists(tmp_path / name)}"
        spec = {"nodeSelector": {"zone": "east"}, "tolerations": ["gpu"]}
        cluster.apply(job(name, script, spec=spec, resources={"nvidia.com/gpu": gpus} if gpus else {}))

    def told(name):
        cluster.wait("job", name, "Running")
        return eventually(lambda: cluster.logs("job", name)).strip()

    for name, gpus in {"pair": 2, "single": 1, "none": 0, "late": 2}.items():
        train(name, gpus)
    assert [told(name) for name in ("pair", "single", "none")] == ["big:0,1", "big:2", "big:"]
    assert cluster.status("job", "late")["reason"] == "NoCapacity"
    (tmp_path / "pair").touch()
    assert told("late") == "big:0,1"


@pytest.mark.slow
def test_logs_come_from_another_node_and_a_reconnect_runs_no_finished_job_again(cluster, tmp_path):
    server, node = cluster.server(), cluster.agent()
    runs = tmp_path / "runs"
    cluster.apply(
        job("early", f"echo early >>'{runs}'; echo one; {until_exists(tmp_path / 'go')}; echo two", spec=on_node("n1")),
        job("late", f"{until_exists(tmp_path / 'end')}; echo late >>'{runs}'"),
    )
    follower = cluster.follow("logs", "-f", "job", "early")
    assert follower.stdout.readline() == "one\n"
    (tmp_path / "go").touch()
    assert (follower.stdout.read(), follower.wait()) == ("two\n", 0)
    cluster.wait("job", "early", "Succeeded")
    cluster.wait("job", "late", "Running")

    server.kill()
    (tmp_path / "end").touch()
    eventually(lambda: not node.processes())
    node.kill()
    node.launch()
    server.start()
    node.wait_until_ready()

    cluster.wait("job", "late", "Succeeded")
    assert (runs.read_text().split(), node.processes()) == (["early", "late"], {})
    assert cluster.logs("job", "early", tail=1) == "two\n"


@pytest.mark.slow
def test_a_service_that_is_moved_as_the_server_restarts_ends_up_as_one_copy(cluster):
    server, (b, c) = cluster.server(), cluster.agents(b=(), c=())
    web = cluster.service("web", node="b")
    assert web.who(c.router).node == "b"

    server.kill()
    with b.paused():  # So that the move is certain to come before the old node is back.
        server.start()
        web.apply(node="c")

    web.wait("Running")
    replica = web.who(b.router)
    assert (web.places, replica.node) == (["c"], "c")
    assert (b.processes(), c.programs()) == ({}, {replica.pid})


@pytest.mark.slow
def test_a_second_agent_cannot_take_a_name_in_use(berth, tmp_path):
    web = berth.service("web")
    replica = web.who(berth.router)
    joining = {"BERTH_DATA_DIR": tmp_path / "twin", "BERTH_SERVER": berth.api_url, "BERTH_TOKEN": berth.token("agent")}

    for name in ("n1", "N1"):
        complaint = berth.cli("agent", "--name", name, "--router-port", 0, env=joining, code=1).stderr
        assert "belongs to another node" in complaint

    assert (berth.status("node", "n1")["state"], web.who(berth.router)) == ("Ready", replica)
    assert "NodeLost" not in [event["reason"] for event in berth.client.events(kind="node")]


@pytest.mark.slow
def test_work_is_replaced_without_waiting_for_the_lease_of_an_agent_that_is_interrupted(cluster):
    staying, leaving = cluster.up(name="staying", node_timeout="1h"), cluster.agent("leaving")
    web = cluster.service("web", replicas=2)
    cluster.client.cordon("staying")
    (a,) = cluster.actors("process", "a")
    a.count(7)
    cluster.client.uncordon("staying")
    assert (web.places, a.node) == (["leaving", "staying"], leaving)

    assert leaving.interrupt() == 0

    assert (leaving.leftovers(), cluster.status("node", "leaving")["reason"]) == ([], "NodeLeft")
    web.wait("Running")
    assert (web.places, web.status["restarts"]) == (["staying", "staying"], 0)
    assert (a.via(staying).count(), a.status["rollbacks"]) == (8, 0)
