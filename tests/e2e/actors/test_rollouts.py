"""New code and settings for actors that exist: a template's rollout, and an actor's own `env` and `resources`."""

import pytest

from berth.model.errors import Forbidden
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually

PROGRAM = """
import http.server, json, os, pathlib, signal

def note(words):
    with open("data/diary", "a") as diary:
        print(os.environ["VERSION"], words, file=diary)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(pathlib.Path("data/diary").read_text().splitlines()).encode())

os.makedirs("data", exist_ok=True)
note("starts")
signal.signal(signal.SIGTERM, lambda *_: (note("stops"), os._exit(0)))
http.server.ThreadingHTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
"""


def revise(cluster, runtime, version, **fields):
    task = {"runtime": runtime, "command": ["python3", "-S", "app.py"], "files": {"app.py": PROGRAM}, **fields}
    cluster.apply(document("ActorTemplate", "app", {"task": task | {"env": {"VERSION": version}}}))
    cluster.wait("template", "app", "Ready")


@pytest.mark.shares_berth
def test_actors_get_new_code_with_their_volumes_and_go_back(berth, runtime):
    volumes = [{"path": "data" if runtime == "process" else "/app/data", "sparse": True}]
    revise(berth, runtime, "v1", volumes=volumes)
    awake, asleep = (berth.actor(name, "app") for name in "ab")
    awake.request()
    asleep.request()
    asleep.suspend()
    revise(berth, runtime, "v2", volumes=volumes)

    rollout = berth.meanwhile(berth.cli, "rollout", "restart", "template", "app")
    eventually(lambda: awake.request().json == ["v1 starts", "v1 stops", "v2 starts"])
    assert asleep.request().json == ["v1 starts", "v2 starts"]
    assert f"They keep {volumes[0]['path']}" in rollout.result().stdout

    asleep.suspend()
    berth.cli("rollout", "undo", "template", "app", "--no-wait")
    assert asleep.request().json[-1] == "v1 starts"
    eventually(lambda: awake.request().json[-2:] == ["v2 stops", "v1 starts"])


@pytest.mark.shares_berth
def test_an_actor_with_no_volume_is_wiped_only_when_that_is_asked(berth):
    revise(berth, "process", "v1")
    (actor := berth.actor("a", "app")).request()
    actor.suspend()
    revise(berth, "process", "v2")

    refused = berth.cli("rollout", "restart", "template", "app", code=1)
    assert "stay, as they have no volume" in refused.stdout
    assert "add --wipe" in refused.stderr
    assert (
        "lose their running commands and all their files"
        in berth.cli("rollout", "restart", "template/app", "--wipe").stdout
    )

    assert "1->2" in berth.cli("get", "actors").stdout
    assert actor.request().json == ["v2 starts"]


@pytest.mark.slow
@pytest.mark.shares_berth
def test_an_actor_has_its_own_variables_and_memory_beside_others(berth, runtime):
    berth.apply(document("Secret", "keys", {"data": {"api": "hunter2"}}))
    revise(berth, runtime, "usual")
    own = ("-e", "VERSION=own", "--secret-env", "KEY=keys/api", "--memory", "300Mi")
    berth.cli("actor", "create", "a", "--template", "app", *own)
    box, plain = berth.client.actors.named("a"), berth.client.actors.create("b", template="app")

    for _ in ("started", "restored"):
        assert [each.exec("echo $VERSION $KEY").stdout for each in (box, plain)] == ["own hunter2\n", "usual\n"]
        assert berth.status("node", "n1")["used"]["memory"] == "300Mi"
        box.suspend()
        plain.suspend()

    assert Actor(berth, "a").request().json[0] == "own starts"
    assert "hunter2" not in berth.cli("describe", "actor", "a").stdout
    assert not any(b"hunter2" in path.read_bytes() for path in berth.node.folder.glob("berth.db*"))
    if runtime == "process":
        with pytest.raises(Forbidden, match="--allow process"):
            berth.client_with(berth.token("editor")).actors.create("c", template="app", env={"A": "1"})


@pytest.mark.shares_berth
def test_a_service_is_restarted(berth):
    before = (service := berth.service("web")).attempts

    assert "restarted, as generation 2" in berth.cli("rollout", "restart", "service", "web").stdout

    assert service.get()["attempt"] not in before
