"""Workloads that depend on each other: the order of starts and stops, and how one finds another."""

import socket

import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.puppets import Puppet, apply_file, diary, reserved_port
from tests.e2e.harness.waiting import eventually

SANDBOXED = """
import json, os, socket, ssl, sys
from urllib.request import Request, urlopen

print(json.load(urlopen(f"http://{os.environ['DB_ADDR']}/"))["version"])
token = {"Authorization": f"Bearer {os.environ['BERTH_TOKEN']}"}
request = Request(f"{os.environ['BERTH_SERVER']}/v1/services/db", headers=token)
print(json.load(urlopen(request, context=ssl._create_unverified_context()))["status"]["state"])
try:
    socket.create_connection((os.environ["DB_HOST"], int(sys.argv[1])), 1)
except OSError as error:
    print(error)
"""


def chain(cluster):
    """Three services, each of which depends on the one before."""
    return (
        Puppet(cluster, "db"),
        Puppet(cluster, "api", dependsOn={"db": "running"}),
        Puppet(cluster, "web", dependsOn={"api": "running"}),
    )


def is_closed(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) != 0


@pytest.mark.shares_berth
def test_dependents_start_once_their_dependency_is_ready_and_stop_before_it(berth):
    db, api, web = chain(berth)

    with db.flagged("unready"):
        berth.apply(web.document(), api.document(), db.document())
        eventually(lambda: diary(berth))
        assert 'Service "db"' in berth.cli("why", "service", "api").stdout
        assert [api.condition, web.condition] == [("Pending", "WaitingForDependency")] * 2
        assert diary(berth) == ["db starts"]
    web.wait("Running")
    assert diary(berth) == ["db starts", "api starts", "web starts"]

    with web.flagged("lingering"):
        berth.cli("delete", "service", "db", "api", "web", "--no-wait")
        eventually(lambda: "web stops" in diary(berth))
        assert (db.get()["version"], diary(berth)[3:]) == ("v1", ["web stops"])
    db.wait("deleted")
    assert diary(berth)[3:] == [f"{name} {event}" for name in ("web", "api", "db") for event in ("stops", "exits")]


@pytest.mark.slow
def test_services_killed_with_their_agent_start_again_in_order_and_a_finished_job_does_not(cluster, tmp_path):
    cluster.server()
    agent, (db, api, web) = cluster.agent(), chain(cluster)
    cluster.apply(
        job("migrate", f"echo ran >>'{tmp_path}/runs'"),
        db.document(dependsOn={"migrate": "succeeded"}),
        api.document(),
        web.document(),
    )
    web.wait("Running")

    agent.kill()
    kill_each(agent.processes())
    eventually(lambda: not agent.processes())
    with db.flagged("unready"):
        agent.start()
        eventually(lambda: diary(cluster)[3:])
        eventually(lambda: [api.condition, web.condition] == [("Pending", "WaitingForDependency")] * 2)
        assert diary(cluster)[3:] == ["db starts"]
    web.wait("Running")

    assert diary(cluster)[3:] == ["db starts", "api starts", "web starts"]
    assert (tmp_path / "runs").read_text() == "ran\n"

    assert agent.interrupt() == 0
    assert diary(cluster)[6:] == [f"{name} {event}" for name in ("web", "api", "db") for event in ("stops", "exits")]


@pytest.mark.slow
def test_a_dependencys_addresses_outlast_its_update_and_a_restart_of_berth(berth):
    port = reserved_port(berth)
    db = Puppet(berth, "my-db", tcpPort=port).start()
    web = Puppet(berth, dependsOn={"my-db": "running"}).start()
    env, dependent = web.get("/env"), web.get()
    assert env["MY_DB_ADDR"] == f"{env['MY_DB_HOST']}:{env['MY_DB_PORT']}"

    def versions():
        # With no name in `Host`, these requests can only be passed on as plain TCP.
        addresses = (env["MY_DB_HOST"], int(env["MY_DB_PORT"])), ("127.0.0.1", port)
        return [fetch(address, "GET", "/").json["version"] for address in addresses]

    assert versions() == ["v1", "v1"]
    apply_file(berth, db.document("v2"))
    assert versions() == ["v2", "v2"]
    berth.node.kill()
    berth.node.start()
    assert (versions(), web.get()) == (["v2", "v2"], dependent)

    assert str(port) in apply_file(berth, Puppet(berth, "rival", tcpPort=port).document(), code=2).stderr
    berth.delete("service", "my-db")
    eventually(lambda: is_closed(port))
    assert web.get() == dependent


@pytest.mark.slow
def test_a_tcp_port_that_cannot_be_opened_shows_in_the_status_until_it_can(cluster):
    cluster.up(node_timeout="5s")
    with socket.create_server(("127.0.0.1", port := reserved_port(cluster))):
        Puppet(cluster, "db", tcpPort=port).start()
        eventually(lambda: f":{port} " in (cluster.status("service", "db")["message"] or ""))

    eventually(lambda: cluster.status("service", "db")["reason"] is None)
    assert fetch(("127.0.0.1", port), "GET", "/").json["version"] == "v1"


@pytest.mark.gvisor
@pytest.mark.shares_berth
def test_a_sandbox_reaches_its_dependency_and_the_api_but_not_the_router(berth):
    Puppet(berth, "db").start()
    command = ["python3", "-S", "-c", SANDBOXED, str(berth.router[1])]
    task = {"runtime": "gvisor", "command": command, "api": {"role": "viewer"}}

    berth.apply(document("Job", "caller", {"task": task, "dependsOn": {"db": "running"}}))

    berth.wait("job", "caller", "Succeeded")
    assert berth.logs("job", "caller").splitlines() == ["v1", "Running", "[Errno 111] Connection refused"]


@pytest.mark.slow
def test_a_door_to_another_node_works_after_a_restart_of_the_agent_with_the_server_away(cluster):
    server = cluster.server()
    near, _ = cluster.agent("near"), cluster.agent("far")
    Puppet(cluster, "db", node="far").start()
    env = Puppet(cluster, node="near", dependsOn={"db": "running"}).start().get("/env")
    door = env["DB_HOST"], int(env["DB_PORT"])
    assert fetch(door, "GET", "/").json["version"] == "v1"

    server.kill()
    near.kill()
    near.launch()
    eventually(lambda: not is_closed(door[1]))

    assert fetch(door, "GET", "/").json["version"] == "v1"
    server.start()


@pytest.mark.shares_berth
def test_a_cycle_is_refused_by_name(server):
    db, api, web = chain(server)
    server.apply(api.document(), web.document())
    assert '"db", which does not exist' in api.status["message"]

    refusal = apply_file(server, db.document(dependsOn={"web": "running"}), code=2).stderr

    assert "db -> web -> api -> db" in refusal
    assert server.names("service") == ["api", "web"]
