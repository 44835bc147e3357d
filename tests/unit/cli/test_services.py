"""The commands for services and nodes, against a scripted server."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from berth.model.errors import BerthError, NotFound, TimedOut
from tests.unit.cli.test_commands import EXAMPLES, item, page

WEB = str(EXAMPLES / "web.yaml")
OLD = "service/web: replica 0 (attempt old, generation 1)"
NEW = "service/web: replica 0 (attempt new, generation 2)"


def web(ready=1, updated=1, reason=None, **states):
    generations = {"old": 1, "new": 2}
    instances = [
        {"index": 0, "attempt": attempt, "generation": generations[attempt], "node": "a", "state": state}
        for attempt, state in states.items()
    ]
    shown = item("web", "Running", reason=reason, instances=instances, replicas=1, ready=ready, updated=updated)
    return shown | {"metadata": shown["metadata"] | {"generation": 2}}


def applied(kind, name, **more):
    return {"kind": kind, "namespace": "default", "name": name, "outcome": "configured", **more}


def passes_through(api, before, *meanwhile, settled):
    """Each look at the service finds the next of these, and the last verdict is `settled`."""
    api.reply("GET /v1/services/web", before)
    for each in meanwhile:
        api.reply("GET /v1/services/web", each)
        api.refuse("GET /v1/services/web/wait", TimedOut("Not yet."))
    api.reply("GET /v1/services/web", settled)
    api.reply("GET /v1/services/web/wait", settled)
    api.reply("GET /v1/services", page())
    api.reply("GET /v1/watch/services", [json.dumps({"object": before}).encode() + b"\n"])


def test_apply_shows_the_old_instance_go_and_never_shows_it_again(api, berth):
    api.reply("POST /v1/apply", {"items": [applied("Service", "web")]})
    stale = web(old="Stopping", new="Starting")
    passes_through(api, web(old="Running"), web(new="Starting"), stale, settled=web(new="Running"))
    code, out, err = berth("apply", "-f", WEB)
    lines = ["service/web configured", f"{OLD} removed", f"{NEW} is Running on a", "service/web is Running"]
    assert (code, out.splitlines()) == (0, lines)
    assert OLD not in err


def test_apply_of_a_config_waits_for_what_it_restarts(api, berth, tmp_path):
    (tmp_path / "c.yaml").write_text("{apiVersion: berth/v1, kind: Config, metadata: {name: c}, spec: {}}")
    api.reply("POST /v1/apply", {"items": [applied("Config", "c", restarts=["service/web"])]})
    passes_through(api, web(old="Running"), settled=web(new="Running"))
    lines = berth("apply", "-f", str(tmp_path / "c.yaml"))[1].splitlines()
    assert lines[1:4] == ["  restarts service/web", f"{OLD} removed", f"{NEW} is Running on a"]


def test_one_object_that_hangs_hides_no_other(api, berth):
    api.reply("POST /v1/apply", {"items": []})
    for name in ("store", "shop"):
        api.refuse(f"GET /v1/services/{name}", NotFound("New."))
        api.reply(f"GET /v1/services/{name}", web(ready=0, updated=0, reason="NotReady"))
        api.refuse(f"GET /v1/services/{name}/wait", TimedOut("Not yet."))
    api.refuse("GET /v1/jobs/stock/wait", BerthError("Exit 3."))
    api.reply("GET /v1/services/shop/wait", item("shop", "Running", instances=[]))
    code, out, err = berth("apply", "-f", str(EXAMPLES / "dependencies.yaml"), "--timeout", "200ms")
    assert (code, out) == (1, "service/shop is Running\n")
    assert "Exit 3." in err
    assert 'Service "store" is still Running (NotReady) [0/1 ready, 0 updated]' in err


def test_a_dry_run_reads_as_a_diff(api, berth):
    changes = [("replicas", 2, 3), ("env.A", None, "b"), ("node", "a", None), ("files.a", "x\ny", "x\n\x1b")]
    differences = [{"path": path, "old": old, "new": new} for path, old, new in changes]
    hidden = [{"path": "data.key", "old": "(secret)", "new": "(secret)"}]
    secret = applied("Secret", "web-keys", differences=hidden, restarts=["service/web"])
    api.reply("POST /v1/apply", {"items": [applied("Service", "web", differences=differences), secret]})
    assert berth("apply", "-f", WEB, "--dry-run")[1].splitlines() == [
        "service/web configured (dry run)",
        "  ~ replicas: 2 -> 3",
        '  + env.A: "b"',
        '  - node: "a"',
        "  ~ files.a:",
        "      @@ -1,2 +1,2 @@",
        "       x",
        "      -y",
        r"      +\x1b",
        "secret/web-keys configured (dry run)",
        "  ~ data.key: (secret)",
        "  would restart service/web",
    ]


@pytest.mark.parametrize("subject", ["web", "service web", "svc/web"])
def test_scale_takes_any_spelling_and_may_skip_the_wait(api, berth, subject):
    api.reply("POST /v1/services/web/scale", web())
    assert berth("scale", *subject.split(), "--replicas", "0", "--no-wait") == (0, "service/web scaled to 0\n", "")
    assert [request.query for request in api.requests] == [{"namespace": "default", "replicas": "0"}]


def test_undo_waits_for_the_version_to_run(api, berth):
    api.reply("POST /v1/services/web/undo", web())
    passes_through(api, web(old="Running"), settled=web(new="Running"))
    code, out, _ = berth("rollout", "undo", "web", "--to-generation", "1")
    assert (code, api.requests[1].query["generation"]) == (0, "1")
    assert f"{OLD} removed" in out


def test_rollout_status_counts_the_replicas_until_all_are_updated(api, berth):
    updating = web(updated=0, reason="Updating", old="Running")
    passes_through(api, updating, updating, settled=web(new="Running"))
    code, _, err = berth("rollout", "status", "service", "web")
    assert (code, err) == (0, "service/web is Running (Updating) [1/1 ready, 0 updated]\n")


def test_progress_keeps_its_lines_and_is_not_repeated_for_a_countdown(api, berth):
    def retrying(when):
        shown = web(ready=0, reason="Exited")
        return shown | {"status": shown["status"] | {"message": f"It said:\noops\nTrying again{when}."}}

    passes_through(api, web(), retrying(" in 2s"), retrying(" in 250ms"), retrying(""), settled=web())
    assert berth("rollout", "status", "web")[2].splitlines() == [
        "service/web is Running (Exited): It said:",
        "  oops",
        "  Trying again in 2s [0/1 ready, 1 updated]",
    ]


@pytest.mark.parametrize("subjects", ["actors a gone b a", "actor/a actor/gone actor/b"])
def test_get_shows_each_of_several_names_and_says_which_is_missing(api, berth, subjects):
    for name in "ab":
        api.reply(f"GET /v1/actors/{name}", item(name))
    api.refuse("GET /v1/actors/gone", NotFound("It does not exist."))
    code, out, err = berth("get", *subjects.split())
    assert (code, [line.split()[0] for line in out.splitlines()], err) == (
        1,
        ["NAME", "a", "b"],
        "It does not exist.\n",
    )
    assert len(json.loads(berth("get", *subjects.split(), "-o", "json")[1])["items"]) == 2


def test_history_marks_the_current_version(api, berth):
    version = {"createdAt": None, "spec": {"task": {"command": ["a", "b c"]}}}
    versions = [{**version, "generation": n, "current": n == 2, "proven": n == 1} for n in (1, 2)]
    api.reply("GET /v1/services/web/versions", {"items": versions})
    rows = [line.split()[:3] for line in berth("rollout", "history", "web")[1].splitlines()[1:]]
    assert rows == [["1", "-", "yes"], ["2", "yes", "no"]]


def test_deleting_files_goes_from_dependents_to_configs(api, berth):
    paths = [
        "services/web",
        "services/shop",
        "jobs/stock",
        "services/store",
        "configs/web-settings",
        "secrets/web-keys",
    ]
    for path in paths:
        api.reply(f"DELETE /v1/{path}", {})
    assert berth("delete", "-f", WEB, "-f", str(EXAMPLES / "dependencies.yaml"), "--no-wait")[0] == 0
    assert [request.route for request in api.requests] == [f"DELETE /v1/{path}" for path in paths]


@pytest.mark.parametrize("verb", ["cordon", "uncordon", "drain"])
def test_a_node_is_taken_out_of_service_and_put_back(api, berth, verb):
    api.reply(f"POST /v1/nodes/a/{verb}", item("a"))
    assert berth("node", verb, "a") == (0, f"node/a {verb}ed\n", "")


def test_a_node_is_deleted_by_force_only_when_asked(api, berth):
    api.refuse("DELETE /v1/nodes/a", BerthError("It has an only copy."))
    api.reply("DELETE /v1/nodes/a", {})
    assert [berth("delete", "node", "a", "--no-wait", *flag)[0] for flag in ([], ["--force"])] == [1, 0]
    assert [request.query.get("force") for request in api.requests] == [None, "true"]


def test_a_deletion_says_what_it_loses(api, berth):
    api.reply("DELETE /v1/nodes/a", {"items": ["It loses much."]})
    assert berth("delete", "node", "a", "--force", "--no-wait")[1] == "It loses much.\nnode/a is being deleted\n"


def test_an_actors_volume_is_explained_by_the_name_that_is_printed(api, berth):
    files = {"name": "actor/tw/files", "node": "n1", "unsavedSince": None, "copiedAt": None}
    for _ in range(2):
        api.reply("GET /v1/actors/tw", {"status": {"volumes": [files]}})
    api.reply("GET /v1/actors/tw/why", {"state": "Suspended", "reason": None, "lines": [], "advice": None})

    assert 'Volume "actor/tw/files" is on node "n1". Its copy is current.' in berth("why", "volume", files["name"])[1]
    assert "Use one of: actor/tw/files." in berth("why", "volume", "actor/tw/other")[2]


def test_the_list_of_volumes_dates_their_use_and_says_where_the_others_are(api, berth):
    volume, then = item("v") | {"kind": "Volume", "spec": {"size": "1Gi"}}, "2020-01-01T00:00:00Z"
    volume["status"] |= {"usedBytes": 2**20, "copiedAt": then, "unsavedSince": then, "users": []}
    api.reply("GET /v1/volumes", {"items": [volume], "continue": None})

    _, out, err = berth("get", "volumes")

    assert " ago)" in out
    assert "`berth describe actor NAME`" in err


def test_logs_start_at_a_duration_ago_or_at_a_time(api, berth):
    api.reply("GET /v1/services/web/logs", [])
    for since in ("1h", f"{datetime.now(UTC) - timedelta(hours=1):%FT%TZ}"):
        berth("logs", "service", "web", "--since", since)
    assert [float(request.query["since"]) for request in api.requests] == [3600, pytest.approx(3600, abs=240)]


def test_check_names_the_nodes_that_it_could_not_ask(api, berth):
    api.reply("GET /v1/check", {"problems": [], "unchecked": ["b", "c"]})
    assert "b, c" in berth("check")[1]
    assert json.loads(berth("check", "-o", "json")[1])["unchecked"] == ["b", "c"]


@pytest.mark.parametrize(
    ("kind", "shown", "cells"),
    [
        ("services", web(ready=0), {"READY": "0/1", "UPDATED": "1"}),
        ("secrets", item("s", "Ready") | {"spec": {"keys": ["a", "b"]}}, {"KEYS": "2", "NAMES": "a,b"}),
        ("configs", item("c", "Ready") | {"spec": {"data": {"a": "b"}}}, {"KEYS": "1"}),
        ("nodes", item("a", runtimes=[], cordoned=True, taints={"a": "", "b": "c"}), {"TAINTS": "a,b=c"}),
    ],
)
def test_each_kind_has_its_columns(api, berth, kind, shown, cells):
    api.reply(f"GET /v1/{kind}", page(shown))
    headers, row = map(str.split, berth("get", kind, "-o", "wide")[1].splitlines())
    assert cells.items() <= dict(zip(headers, row, strict=True)).items()
