"""Every route in the adapter's tables, as a stranger calls it, and with bodies that it must refuse."""

import json
import re

import pytest
from e2b import AuthenticationException, RateLimitException, Sandbox, Volume

from berth.net.e2b import key_of
from berth.server.e2b.route import WithKey
from berth.server.e2b.routes import CONTROL_PLANE, IN_SANDBOX
from berth.server.e2b.wire import MAX_JSON_BYTES
from tests.e2e.harness.e2b import E2b
from tests.e2e.harness.manifests import document

pytestmark = pytest.mark.shares_berth

BODIES = {"timeout": {"timeout": 0}, "paused-retention": {"pausedRetentionSeconds": 3600}}
"""By a path's last word, where an empty one would be refused before anything is looked for."""


def path_of(route, name):
    return re.sub(r"{[^}]*}", name, route.path) + "?path=/note"


@pytest.mark.gvisor
def test_one_tenants_key_reaches_nothing_of_anothers(berth, e2b):
    sandbox, volume = Sandbox.create(), Volume.create("kept")
    snapshot, other = sandbox.create_snapshot("kept"), E2b(berth, "other")
    volume.write_file("/note", "mine")
    theirs = other.api("POST", "/volumes", json.dumps({"name": "theirs"})).json

    for route in (each for each in CONTROL_PLANE if "{" in each.path):
        body = json.dumps(BODIES.get(route.path.rpartition("/")[2], {}))
        for name in (sandbox.sandbox_id, snapshot.snapshot_id, volume.volume_id):
            reply = other.api(route.method, path_of(route, name), body, {"Authorization": f"Bearer {theirs['token']}"})
            assert reply.status == (404 if isinstance(route, WithKey) else 401), (route.path, reply.body)
    for route in (each for each in CONTROL_PLANE if isinstance(each, WithKey)):
        assert e2b.api(route.method, path_of(route, "kept"), headers={"X-API-Key": "e2b_" + "0" * 60}).status == 401
    assert [other.api("GET", path).json for path in ("/v2/sandboxes", "/snapshots")] == [[], []]
    assert [each["name"] for each in other.api("GET", "/volumes").json] == ["theirs"]
    for asked in ({"templateID": "kept"}, {"templateID": "base", "volumeMounts": [{"name": "kept", "path": "/v"}]}):
        assert other.api("POST", "/v2/sandboxes", json.dumps(asked)).status == 404

    traffic_pass = sandbox.traffic_access_token.partition(".")[2]
    for route in IN_SANDBOX:
        for token in ("", other.key, theirs["token"], traffic_pass):
            headers = {"X-Access-Token": token, "E2B-Traffic-Access-Token": f"x.{theirs['token']}"}
            assert e2b.envd(sandbox, route.method, path_of(route, "x"), headers=headers).status == 401, route.path
        by_traffic_token = {"X-Access-Token": "", "E2B-Traffic-Access-Token": sandbox.traffic_access_token}
        assert (
            route.by_traffic_token
            or e2b.envd(sandbox, route.method, route.path, headers=by_traffic_token).status == 401
        )
    assert (sandbox.is_running(), volume.read_file("/note")) == (True, "mine")

    revoked = berth.client.create_token("editor", namespace="default")
    borrowed = Sandbox.connect(sandbox.sandbox_id, api_key=key_of(revoked["token"]))
    assert borrowed.is_running()
    berth.client.revoke_token(revoked["id"])
    for call in (borrowed.is_running, borrowed.get_info):
        with pytest.raises(AuthenticationException, match="revoked"):
            call()
    for unfit in (berth.token("viewer", "default"), berth.token("editor")):
        assert e2b.api("GET", "/v2/sandboxes", headers={"X-API-Key": key_of(unfit)}).status == 403


@pytest.mark.gvisor
def test_a_create_over_the_quota_raises_the_clients_error_for_limits(berth, e2b):
    berth.apply(document("Quota", "limits", {"actors": 0}))

    with pytest.raises(RateLimitException, match="allows 0 actors"):
        Sandbox.create()


def test_what_is_oversized_malformed_or_unsupported_is_refused_in_words(berth, e2b):
    def refusal(method, path, body=None):
        if "/builds/x" in path:  # A build is looked for first, and ends at a refusal.
            build = e2b.api("POST", "/v3/templates", json.dumps({"name": "x"})).json["buildID"]
            path = path.replace("/builds/x", f"/builds/{build}")
        reply = e2b.api(method, path, body)
        assert reply.json["code"] == reply.status
        return f"{reply.status} {reply.json['message']}"

    for route in (each for each in CONTROL_PLANE if isinstance(each, WithKey) and each.method in ("POST", "PUT")):
        path = path_of(route, "x")
        assert refusal(route.method, path, b" " * (MAX_JSON_BYTES + 1)).startswith("413 The request is larger"), path
        for body in (b"{", b"7", b'{"\xff": 1}', b"[" * 100_000, b'{"unheardOf": 1}'):
            assert refusal(route.method, path, body).startswith("400 The request cannot be read"), path

    for asked, words in [
        ({"mcp": {}}, "does not support E2B's MCP gateway"),
        ({"iam": {"tokens": {"a": {}}}}, "does not support workload identity"),
        ({"network": {"httpsPorts": [443]}}, "does not support network.httpsPorts"),
        ({"autoResume": {"enabled": True}}, "autoResume needs autoPause"),
        ({"timeout": -1}, "timeout"),
        ({"envVars": {"A=B": ""}}, "cannot be set"),
        ({"metadata": {"a": "b" * 70_000}}, "metadata is larger than 64 KiB"),
        ({"templateID": "../x"}, "was not found"),
    ]:
        assert re.match(
            f"40[04] .*{words}", refusal("POST", "/v2/sandboxes", json.dumps({"templateID": "base"} | asked))
        )
    for query in ("state=gone", "limit=0", "metadata=a", "nextToken=%00", "startedAfter=soon", "order=up"):
        assert refusal("GET", f"/v2/sandboxes?{query}").startswith("400 ")
    assert refusal("GET", "/secrets").startswith("501 Berth does not serve GET /secrets")
    assert berth.names("actor") == []
