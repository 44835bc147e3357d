"""The HTTP API of a real server."""

import json
import re
import socket
from itertools import islice
from pathlib import Path

import pytest

from berth.model.errors import Expired, Forbidden, Invalid, NotFound
from berth.server.api.route import MAX_BODY_BYTES
from tests.e2e.harness import manifests
from tests.e2e.harness.manifests import actor, job, pool

pytestmark = pytest.mark.shares_berth

# As /proc/net writes them.
IPV4_LOOPBACK, IPV6_LOOPBACK = "0100007F", "00000000000000000000000001000000"


def operations(cluster):
    """Each route in the OpenAPI document that takes a token, with its blanks filled in."""
    blanks = {"kind": "jobs", "name": "j", "id": "x", "snapshot": "s", "alarm": "a"}
    for path, methods in cluster.api("GET", "/v1/openapi.json", token="").json["paths"].items():
        guarded = (method for method, operation in methods.items() if "security" not in operation)
        yield from ((method.upper(), path.format_map(blanks)) for method in guarded)


def test_every_route_needs_a_token(server):
    routes = list(operations(server))
    assert {("POST", "/v1/apply"), ("GET", "/v1/jobs/j/logs"), ("GET", "/v1/link")} <= set(routes)
    for method, path in routes:
        for token in ("", "berth_not_a_token"):
            reply = server.api(method, path, token=token)
            assert (reply.status, reply.json["error"]["code"]) == (401, "Unauthorized"), path


def test_a_role_allows_what_it_says_and_no_more(server):
    deeds = {
        "read": lambda client: list(client.objects("job")),
        "write": lambda client: client.apply([job("j", "true", runtime="gvisor")]),
        "size pools": lambda client: client.apply([pool("p", 1)]),
        "make tokens": lambda client: client.create_token("viewer"),
    }

    def may(client, deed):
        try:
            deeds[deed](client)
        except Forbidden:
            return False
        return True

    for role, allowed in {"agent": [], "viewer": ["read"], "editor": ["read", "write"], "admin": [*deeds]}.items():
        client = server.client_with(server.token(role))
        assert [deed for deed in deeds if may(client, deed)] == allowed


def test_a_token_for_one_namespace_sees_no_other(server):
    server.apply(job("secret", "true"))
    team = server.client_with(server.token("editor", "team"))
    team.apply([job("ours", "true", runtime="gvisor", namespace="team")])

    for trespass in (
        lambda: team.get("job", "secret", namespace="default"),
        lambda: team.delete("job", "secret", namespace="default"),
        lambda: list(team.logs("job", "secret", namespace="default")),
        lambda: list(team.objects("job", namespace="*")),
        lambda: list(team.events(namespace="*")),
        lambda: next(team.watch("job", 0, namespace="default")),
        lambda: team.apply([job("too", "true", runtime="gvisor", namespace=each) for each in ("team", "default")]),
        team.check,
    ):
        with pytest.raises(Forbidden):
            trespass()
    assert [each["metadata"]["name"] for each in team.objects("job", namespace="team")] == ["ours"]


def test_a_token_outlives_the_server_and_is_not_in_its_database(server):
    machine, token = server.machines[0], server.token("viewer")
    machine.kill()
    assert not any(token.encode() in file.read_bytes() for file in machine.folder.glob("berth.db*"))
    machine.start()
    assert server.client_with(token).status()["ready"]
    assert {file.stat().st_mode & 0o077 for file in (machine.folder, *machine.folder.iterdir())} == {0}


@pytest.mark.slow
def test_an_agent_with_the_wrong_token_is_told_so(server, tmp_path):
    env = {"BERTH_DATA_DIR": tmp_path / "n1", "BERTH_SERVER": server.api_url, "BERTH_TOKEN": server.token("viewer")}
    assert "needs the role agent" in server.cli("agent", "--router-port", 0, env=env, code=1).stderr
    assert server.names("node") == []


def test_a_malformed_body_is_refused_and_changes_nothing(server):
    good = job("good", "true")
    bodies = [
        *(b"", b"{", b"null", b"[]", b"\xff\xfe", b'{"items": 3}', b'{"items": [3]}', b'{"items": ["\\ud800"]}'),
        b'{"items": [' + b"[" * 100_000 + b"]" * 100_000 + b"]}",
        b" " * (MAX_BODY_BYTES + 1),
        *(
            json.dumps({"items": [good, bad]})
            for bad in (good, good | {"kind": "Jbo"}, job("a/b", "true"), job("j", "\0"), job("j", "", count=10**30))
        ),
    ]
    for body in bodies:
        reply = server.api("POST", "/v1/apply", body)
        assert (reply.status, reply.json["error"]["code"]) == (400, "Invalid"), body[:200]
    assert server.names("job") == []


def test_a_malformed_query_or_path_is_refused_in_json(server):
    server.apply(job("j", "true"))
    statuses = {
        "/v1/jobs?limit=0": 400,
        "/v1/jobs?limit=many": 400,
        "/v1/jobs?selector=oops": 400,
        "/v1/jobs?namespace=a.b": 400,
        "/v1/jobs/%00": 400,
        "/v1/jobs/j/wait": 400,
        "/v1/jobs/j/wait?for=Happy": 400,
        "/v1/jobs/j/wait?for=Running&timeout=nan": 400,
        "/v1/jobs/j/wait?for=Running&timeout=0": 504,
        "/v1/jobs/j/logs?tail=-1": 400,
        "/v1/jobs/j/logs?index=1": 404,
        "/v1/events?after=99999999999999999999": 400,
        "/v1/events?kind=teapots": 400,
        "/v1/jobs/absent": 404,
        "/v1/teapots": 404,
        "/elsewhere": 404,
    }
    replies = {path: server.api("GET", path) for path in statuses}
    assert {path: reply.status for path, reply in replies.items()} == statuses
    assert all(reply.json["error"]["message"] for reply in replies.values())


def test_what_is_not_http_is_refused_without_a_traceback(server):
    host, port = server.api_url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"\x00\x03\x01 hello\r\n\r\n")
        assert b" 400 " in connection.recv(100)


def test_a_refusal_says_which_document_and_field_is_wrong(server):
    with pytest.raises(Invalid, match="does not exist") as refusal:
        server.apply(job("good", "true"), actor("orphan", "absent"))
    assert (refusal.value.document, refusal.value.path) == (1, ("spec", "template"))
    with pytest.raises(NotFound):
        server.client.get("job", "good")


def test_pages_hold_every_object_once_while_others_come_and_go(server):
    names = [f"a{number:03}" for number in range(95)]
    server.apply(manifests.template("process"), *(actor(name, labels={"last": name[-1]}) for name in names))

    listed = []
    for number, page in enumerate(server.client.pages("actor", limit=10)):
        assert len(page["items"]) <= 10
        listed += [each["metadata"]["name"] for each in page["items"]]
        server.apply(actor(f"a-behind{number}"))
        server.delete("actor", listed[-1])

    assert listed == names
    chosen = server.client.objects("actor", selector="last=7")
    assert [each["metadata"]["name"] for each in chosen] == names[7::10]


def test_a_watch_goes_on_from_where_it_was_left(server):
    def news(change):
        return change["type"], change["object"]["metadata"]["name"]

    server.apply(job("old", "true"))
    watch = server.client.watch("job", next(server.client.pages("job"))["revision"])
    server.apply(job("seen", "true"))
    seen = next(watch)
    assert news(seen) == ("CHANGED", "seen")
    watch.close()

    server.apply(job("missed", "true"))
    server.delete("job", "old")
    resumed = server.client.watch("job", seen["revision"])
    assert [news(change) for change in islice(resumed, 2)] == [("CHANGED", "missed"), ("DELETED", "old")]

    server.machines[0].kill()
    server.machines[0].start()
    with pytest.raises(Expired):
        next(server.client.watch("job", seen["revision"]))


def test_events_come_in_order_and_can_be_watched_from_any_one(berth):
    last = list(berth.client.events())[-1]["seq"]
    watch = berth.client.events(kind="job", after=last, watch=True)
    berth.apply(job("brief", "true"))

    watched = list(islice(watch, 4))

    assert [event["reason"] for event in watched] == ["Created", "Started", "Completed", "Succeeded"]
    assert list(berth.client.events(after=watched[1]["seq"])) == watched[2:]
    assert [
        json.loads(line) for line in berth.cli("events", "job", "brief", "-o", "json").stdout.splitlines()
    ] == watched


def test_the_openapi_document_refers_only_to_what_it_defines(server):
    reply = server.api("GET", "/v1/openapi.json", token="")
    referred = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', reply.body.decode()))
    assert reply.json["openapi"].startswith("3.")
    assert "Object" in referred
    assert referred <= reply.json["components"]["schemas"].keys()


def test_berth_listens_on_loopback_only(berth):
    process = Path(f"/proc/{berth.node.process.pid}")
    held = {str(link.readlink()) for link in (process / "fd").iterdir()}
    rows = [line.split() for table in process.glob("net/tcp*") for line in table.read_text().splitlines()[1:]]
    listening = [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
    assert set(listening) - {IPV6_LOOPBACK} == {IPV4_LOOPBACK}
