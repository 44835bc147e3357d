"""The ways into an actor, across two nodes: the API's tunnels to its guest, any port, and its token."""

import json
import os

import pytest

from tests.e2e.harness.actors import fetch, talk_over_websocket
from tests.e2e.harness.waiting import eventually

ACTOR = "/v1/actors/a"


def start(cluster, command_id, script, query="", **options):
    body = json.dumps({"id": command_id, "command": ["sh", "-c", script], **options})
    reply = cluster.api("POST", f"{ACTOR}/commands{query}", body)
    assert reply.status == 200, reply.body
    return reply.body


@pytest.mark.slow
def test_files_and_commands_reach_an_actor_on_whichever_node_it_wakes(cluster, runtime):
    nodes = [cluster.up("--capacity", "cpu=1"), cluster.agent("n2", "--capacity", "cpu=1")]
    (a,) = cluster.actors(runtime, "a", resources={"cpu": "1"})
    data = os.urandom(5 << 20)
    assert cluster.api("PUT", f"{ACTOR}/files?path=caf%E9", data).status == 200
    assert b"5242880" in start(cluster, "size", "wc -c < caf$(printf '\\351')")
    assert cluster.api("GET", f"{ACTOR}/files?path=nothing").json["error"]["code"] == "NotFound"

    home = a.node
    a.save()
    cluster.service("hog", node=home.name, task={"resources": {"cpu": "1"}})

    assert cluster.api("GET", f"{ACTOR}/files?path=caf%E9").body == data
    assert a.node is next(node for node in nodes if node is not home)


@pytest.mark.slow
def test_a_background_command_keeps_its_actor_awake_if_asked(berth, runtime):
    a, b = berth.actors(runtime, "a", "b", idle={"freezeAfter": "100ms", "suspendAfter": "500ms"})
    start(berth, "reader", "read line", "?keepAwake=true", background=True, stdin=True)
    attempt = a.attempt
    b.count()
    b.wait("Suspended")
    assert (a.state, a.attempt) == ("Running", attempt)

    assert berth.api("POST", f"{ACTOR}/commands/reader/stdin?close=true", b"\n").status == 200
    a.wait("Suspended")


@pytest.mark.gvisor
@pytest.mark.slow
def test_any_port_is_reached_from_any_router_but_only_with_the_token(cluster):
    nodes = [cluster.up(), cluster.agent("n2")]
    (a,) = cluster.actors("gvisor", "a", spec={"access": "token"})
    token = cluster.api("POST", f"{ACTOR}/token").json["token"]
    start(cluster, "server", "PORT=3000 exec python3 -S program.py", background=True)

    def count(node, port=3000, **headers):
        return fetch(node.router, "POST", "/count", None, {"Host": f"a.default.p{port}.localhost", **headers})

    eventually(lambda: count(a.node, Authorization=f"Bearer {token}").status == 200)
    for expected, node in enumerate(nodes * 2, start=2):
        assert count(node).status == 401
        if expected > 3:
            a.suspend()
            assert (count(node).status, a.state) == (401, "Suspended")
        assert count(node, Authorization=f"Bearer {token}").json["inMemory"] == expected
    assert b"Nothing listens on port 3001" in count(nodes[1], 3001, Authorization=f"Bearer {token}").body


@pytest.mark.gvisor
def test_a_websocket_reaches_another_port(berth):
    berth.actors("gvisor", "a")
    start(berth, "server", "PORT=3000 exec python3 -S program.py", background=True)
    assert talk_over_websocket(berth.node.router_url, "a.default.p3000", "one", "två") == ["one", "två"]


def count_runs(cluster):
    """By a command that must run exactly once for each call. The SDK would hide a failed call by trying again."""
    return int(
        start(cluster, os.urandom(4).hex(), "echo >>runs; echo runs=$(wc -l <runs).").split(b"=")[1].split(b".")[0]
    )


@pytest.mark.slow
def test_calls_go_on_through_all_that_cuts_the_connections_kept_between_them(cluster, runtime):
    server, node = cluster.server(), cluster.agent()
    (a,) = cluster.actors(runtime, "a")

    def restart(machine):
        machine.kill()
        machine.start()
        eventually(lambda: cluster.api("GET", f"{ACTOR}/commands").status == 200)

    cuts = [lambda: None, a.suspend, lambda: restart(node), lambda: restart(server)]
    for number, cut in enumerate(cuts):
        cut()
        assert [count_runs(cluster) for _ in range(2)] == [2 * number + 1, 2 * number + 2]
