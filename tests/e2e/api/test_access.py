"""Who may do what: roles, powers over the host, revocation, and the tokens of workloads."""

import json
import sys
from secrets import token_hex

import pytest

from berth.model.errors import Forbidden, NotFound, Unauthorized, Unavailable
from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.puppets import Puppet, apply_file

SCALER = """
import berth
from berth.model.errors import Forbidden

with berth.connect() as client:
    client.scale("web", 2)
    for overreach in (lambda: list(client.objects("job", namespace="other")), client.tokens):
        try:
            overreach()
        except Forbidden:
            print("refused")
"""


def idle(name, *, namespace="shop", spec=None, **task):
    """A sandboxed service with no replicas, so that nothing runs."""
    task = {"runtime": "gvisor", "command": ["true"]} | task
    return document("Service", name, {"replicas": 0, "task": task} | (spec or {}), namespace=namespace)


@pytest.mark.shares_berth
def test_an_editor_has_only_the_powers_that_it_was_given(server, tmp_path):
    editor = server.client_with(server.token("editor", "shop"))
    needing = {
        "process": idle("a", runtime="process"),
        "podman": idle("b", runtime="podman", image="app"),
        "mounts": idle("c", mounts=[{"host": str(tmp_path), "path": "/data"}]),
        "oci": idle("d", image=f"oci:{tmp_path}"),
        "ports": idle("e", spec={"tcpPort": 5432}),
    }

    for power, service in needing.items():
        with pytest.raises(Forbidden, match=f"--allow {power}"):
            editor.apply([idle("plain"), service])
    assert list(editor.objects("service", namespace="shop")) == []
    editor.apply([idle("plain")])
    for power, service in needing.items():
        token = server.client.create_token("editor", namespace="shop", allow=[power])["token"]
        assert server.client_with(token).apply([service])[0]["outcome"] == "created"

    # Nor can it steer a host's process by way of a Config, or of `scale`.
    settings = document("Config", "settings", {"data": {"mode": "safe"}}, namespace="shop")
    server.apply(settings, idle("a", runtime="process", env={"MODE": {"config": "settings", "key": "mode"}}))
    with pytest.raises(Forbidden, match="process"):
        editor.apply([settings | {"spec": {"data": {"mode": "other"}}}])
    with pytest.raises(Forbidden, match="process"):
        editor.scale("a", 1, namespace="shop")


@pytest.mark.shares_berth
def test_a_token_for_one_namespace_need_not_name_it(server):
    token = server.token("editor", "shop")
    remote, editor = {"BERTH_SERVER": server.api_url, "BERTH_TOKEN": token}, server.client_with(token)
    unplaced = [idle(name) | {"metadata": {"name": name}} for name in ("web", "api")]

    apply_file(server, unplaced[0], env=remote)
    assert editor.apply(unplaced[1:])[0]["namespace"] == "shop"
    assert [each["metadata"]["name"] for each in editor.list("service")] == ["api", "web"]
    assert editor.actors.named("box").namespace == editor.volume("data").namespace == "shop"
    for command in ("usage", "events", "get services", "token get service web", "delete service api"):
        assert server.cli(*command.split(), env=remote).stdout
    assert "This needs one for all" in server.cli("check", env=remote, code=1).stderr

    # As 0.1.0 spelt it, a token does not say whose it is, and the server supplies that.
    earlier = server.client_with(token.replace("-shop.", "."))
    assert earlier.get("service", "web")["metadata"]["namespace"] == "shop"


def test_a_token_acts_under_its_name_and_within_its_role_until_it_is_revoked(cluster):
    cluster.server()
    token = cluster.cli("token", "create", "--role", "editor", "-n", "shop", "--name", "deployer").stdout.strip()
    remote = {"BERTH_SERVER": cluster.api_url, "BERTH_TOKEN": token, "BERTH_DATA_DIR": cluster.folder / "elsewhere"}
    editor, viewer = cluster.client_with(token), cluster.client_with(cluster.token("viewer", "shop"))

    apply_file(cluster, idle("web"), env=remote)
    editor.scale("web", 1, namespace="shop")
    assert 'namespace "shop" only' in apply_file(cluster, idle("web", namespace="bank"), env=remote, code=1).stderr
    assert viewer.get("service", "web", namespace="shop")["spec"]["replicas"] == 1
    for change in (
        lambda: viewer.scale("web", 2, namespace="shop"),
        lambda: viewer.undo("web", namespace="shop"),
        lambda: viewer.delete("service", "web", namespace="shop"),
        lambda: editor.cordon("n1"),
        lambda: editor.create_token("viewer", namespace="shop"),
    ):
        with pytest.raises(Forbidden):
            change()
    editor.delete("service", "web", namespace="shop")

    watch = editor.events(namespace="shop", watch=True)
    next(watch)
    listed = cluster.cli("token", "list").stdout
    assert token not in listed
    (token_id,) = (line.split()[0] for line in listed.splitlines() if "deployer" in line)
    assert [event["by"] for event in viewer.events(namespace="shop") if event["by"]] == [f"deployer#{token_id}"] * 3
    cluster.cli("token", "revoke", token_id)
    assert f"deployer#{token_id} was revoked by admin#" in cluster.machines[0].output

    with pytest.raises(Unauthorized):
        editor.status()
    with pytest.raises(Unavailable, match="broke the connection"):
        list(watch)
    with pytest.raises(NotFound):
        cluster.client.revoke_token(token_id)


def test_a_task_has_a_token_of_its_own_only_if_it_asks_and_nothing_of_its_agents(cluster):
    cluster.server()
    private = token_hex(8)
    agent = cluster.agent(env={"AGENTS_OWN": private})
    plain = Puppet(cluster, "plain").start()
    watcher = Puppet(cluster, "watcher", task={"api": {"role": "viewer"}}).start()

    usual = {"PATH", "HOME", "PORT", "BERTH_INDEX", "BERTH_ATTEMPT", "BERTH_NODE", "NAME", "VERSION", "STAGE"}
    # A shell sets PWD, Python sets LC_CTYPE, and a node with GPUs says which of them a task has.
    assert set(plain.get("/env")) - {"PWD", "LC_CTYPE", "CUDA_VISIBLE_DEVICES"} == usual
    env = watcher.get("/env")
    assert (env["BERTH_SERVER"], private in json.dumps(env)) == (cluster.api_url, False)
    assert env["BERTH_TOKEN"] != agent.env["BERTH_TOKEN"]

    inside = cluster.client_with(env["BERTH_TOKEN"])
    assert inside.get("service", "plain")["status"]["state"] == "Running"
    with pytest.raises(Forbidden):
        inside.delete("service", "plain")
    cluster.delete("service", "watcher")
    with pytest.raises(Unauthorized):
        inside.get("service", "plain")

    cluster.apply(idle("web", namespace="default", spec={"node": "nowhere"}))
    cluster.apply(job("scaler", "", command=[sys.executable, "-B", "-c", SCALER], api={"role": "editor"}))
    cluster.wait("job", "scaler", "Succeeded")
    assert cluster.logs("job", "scaler") == "refused\nrefused\n"
    assert Puppet(cluster).status["replicas"] == 2
    assert [event["by"] for event in Puppet(cluster).events if event["by"]][-1] == "job/scaler"
