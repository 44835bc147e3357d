"""The commands, against a scripted server: what they ask, what they print and how they exit."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from berth.cli.demo.manifests import example_documents
from berth.formats.files import read_bundle
from berth.formats.native import read_documents
from berth.model.errors import BerthError, Expired, Invalid, NotFound, TimedOut, Unauthorized, Unavailable
from tests.paths import EXAMPLES

JOB = str(EXAMPLES / "job.yaml")
BERTH = [sys.executable, "-m", "berth"]


def item(name, state="Suspended", **status):
    metadata = {"name": name, "namespace": "default"}
    return {"metadata": metadata, "spec": {"template": "counter"}, "status": {"state": state, **status}}


def page(*items, more=None, revision=7):
    return {"items": list(items), "continue": more, "revision": revision}


def stores_the_job(api):
    api.reply("POST /v1/apply", {"items": [{"kind": "Job", "name": "hello", "outcome": "created"}]})


def test_a_table_has_one_header_and_no_control_characters(api, berth):
    api.reply("GET /v1/actors", page(item("c1", message="\x1b[2J\nforged"), more="1"))
    api.reply("GET /v1/actors", page(item("c2")))
    code, out, _ = berth("get", "ACTOR", "-o", "wide")
    assert code == 0
    assert [line.split()[0] for line in out.splitlines()] == ["NAME", "c1", "c2"]
    assert r"\x1b[2J\nforged" in out


@pytest.mark.parametrize("form", ["json", "yaml"])
@pytest.mark.parametrize("pages", [[[]], [["a", "b"], [], ["c"]]])
def test_pages_are_printed_as_one_list(api, berth, form, pages):
    for names in pages:
        api.reply("GET /v1/actors", page(*map(item, names), more=None if names is pages[-1] else "more"))
    out = berth("get", "actors", "-o", form)[1]
    parsed = json.loads(out) if form == "json" else yaml.safe_load(out)
    assert parsed == {"items": [item(name) for names in pages for name in names]}


def test_the_namespace_may_come_before_or_after_the_command(api, berth):
    api.reply("GET /v1/actors/c1", item("c1"))
    berth("-n", "One", "get", "actor/c1")
    berth("get", "actor", "c1", "-n", "two")
    assert [request.query["namespace"] for request in api.requests] == ["one", "two"]


def test_a_watch_that_falls_behind_lists_again(api, berth):
    gone = {"type": "DELETED", "revision": 8, "object": {"kind": "Actor", "metadata": item("c1")["metadata"]}}
    for state in ("Suspended", "Suspended", "Running"):  # Each list is preceded by a look at the revision.
        api.reply("GET /v1/actors", page(item("c1", state)))
    api.refuse("GET /v1/watch/actors", Expired("Too old."))
    api.reply("GET /v1/watch/actors", [json.dumps(gone).encode() + b"\n"])
    api.refuse("GET /v1/watch/actors", Unauthorized("Revoked."))
    code, out, _ = berth("get", "actors", "-w")
    assert [line.split()[1] for line in out.splitlines()] == ["STATE", "Suspended", "Running", "Deleted"]
    assert code == 1


def test_apply_shows_progress_until_the_job_runs(api, berth):
    stores_the_job(api)
    for _ in range(2):
        api.refuse("GET /v1/jobs/hello/wait", TimedOut("Not yet."))
    api.reply("GET /v1/jobs/hello/wait", item("hello", "Running"))
    api.reply("GET /v1/jobs/hello", item("hello", "Pending", reason="NoCapacity"))
    progress = "job/hello is Pending (NoCapacity)\n"
    assert berth("apply", "-f", JOB) == (0, "job/hello created\njob/hello is Running\n", progress)


@pytest.mark.parametrize(
    ("error", "words"), [(TimedOut("Not yet."), "still Pending (NoCapacity)"), (BerthError("Exit 3."), "Exit 3.")]
)
def test_apply_exits_1_with_the_reason(api, berth, error, words):
    stores_the_job(api)
    api.refuse("GET /v1/jobs/hello/wait", error)
    api.reply("GET /v1/jobs/hello", item("hello", "Pending", reason="NoCapacity"))
    code, _, err = berth("apply", "-f", JOB, "--timeout", "0s")
    assert code == 1
    assert words in err


@pytest.mark.parametrize("flag", ["--no-wait", "--dry-run"])
def test_apply_can_return_at_once(api, berth, flag):
    stores_the_job(api)
    assert berth("apply", "-f", JOB, flag)[0] == 0
    assert [request.query for request in api.requests] == [{"dryRun": "true"} if flag == "--dry-run" else {}]


def test_the_servers_refusal_gets_a_file_and_a_line(api, berth):
    api.refuse("POST /v1/apply", Invalid("Too many."), document=0, path=["spec", "count"])
    line = Path(JOB).read_text().splitlines().index("  count: 2") + 1
    assert berth("apply", "-f", JOB) == (2, "", f"{JOB}:{line}: Too many.\n")


def test_deleting_a_file_removes_users_first_and_goes_on_past_what_is_missing(api, berth):
    paths = ["actors/c1", "actors/c3", "actortemplates/counter", "workerpools/counters"]
    for path in paths:
        api.reply(f"DELETE /v1/{path}", {})
        api.reply(f"GET /v1/{path}/wait", {})
    api.refuse("DELETE /v1/actors/c2", NotFound("No c2."))
    code, _, err = berth("delete", "-f", str(EXAMPLES / "counter.yaml"))
    assert (code, err) == (1, "No c2.\n")
    routes = [request.route for request in api.requests]
    assert routes.index("GET /v1/actors/c3/wait") < routes.index("DELETE /v1/actortemplates/counter")
    assert routes[-1] == "GET /v1/workerpools/counters/wait"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("gett actors", 'Did you mean "get"?'),
        ("get actros", 'Did you mean "Actor"?'),
        ("get actors c1 -A", "Leave out the name"),
        ("get actors -n a.b", "is not a name"),
        ("why actor", "Which Actor?"),
        ("wait job a --for Runing", 'Did you mean "Running"?'),
        ("wait job a --for running --timeout soon", "is not a duration"),
        ("scale job a --replicas 2", "Only a Service"),
        ("scale web --replicas -1", "not in the range"),
        ("rollout undo a.b", "is not a name"),
        ("delete job a --force", "Only a node"),
        ("logs job a --since yesterday", "is not a duration or a time"),
        ("delete", "Say what to delete"),
        ("actor resume a --previous --fresh", "not both"),
        ("apply -f missing.yaml", "missing.yaml: No such file"),
    ],
)
def test_wrong_input_exits_2_and_sends_nothing(api, berth, line, words):
    code, _, err = berth(*line.split())
    assert (code, api.requests) == (2, [])
    assert words in err


def test_status_and_check_tell_the_shell_their_verdict(api, berth):
    api.reply("GET /v1/status", {"ready": False})
    api.reply("GET /v1/check", {"problems": []})
    api.reply("GET /v1/check", {"problems": [{"promise": "leaked", "subject": "a", "message": "b"}]})
    assert [berth(command, "-o", "json")[0] for command in ("status", "check", "check")] == [1, 0, 1]


def test_a_token_is_printed_alone_and_is_unscoped_unless_asked(api, berth):
    api.reply("POST /v1/tokens", {"id": "1", "token": "secret"})
    assert berth("token", "create", "--role", "viewer") == (0, "secret\n", "")
    assert api.requests[0].body == {"role": "viewer", "namespace": None}


def test_a_bug_shows_its_traceback_only_when_asked(api, berth, monkeypatch):
    api.reply("GET /v1/status", {})
    code, _, err = berth("status")
    assert (code, "BERTH_DEBUG=1" in err) == (1, True)
    monkeypatch.setenv("BERTH_DEBUG", "1")
    with pytest.raises(KeyError):
        berth("status")


def test_a_table_loads_no_heavy_library(api):
    api.reply("GET /v1/actors", page(item("c1")))
    done = subprocess.run([sys.executable, "-X", "importtime", *BERTH[1:], "get", "actors"], capture_output=True)
    loaded = {line.split()[-1] for line in done.stderr.decode().splitlines()}
    assert (done.returncode, "click" in loaded) == (0, True)
    assert not loaded & {"aiohttp", "asyncio", "h2", "msgspec", "rich", "sqlalchemy", "yaml"}


def test_a_closed_pipe_is_quiet(api):
    api.reply("GET /v1/jobs/a/logs", [b"line\n"])
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*BERTH, "logs", "job", "a"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (len(api.requests), done.stderr) == (1, b"")


def complete(line):
    words = {"_BERTH_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
    done = subprocess.run(BERTH, env=os.environ | words, capture_output=True, text=True, check=True)
    return [line.removeprefix("plain,") for line in done.stdout.split()]


def test_the_shell_completes_kinds_and_live_names_and_bears_a_missing_server(api):
    api.reply("GET /v1/actors", page(item("c1"), item("d1")))
    api.refuse("GET /v1/actors", Unavailable("Down."))
    assert complete("berth get act") == ["actors", "actortemplates"]
    assert complete("berth logs -n team actor c") == ["c1"]
    assert api.requests[0].query["namespace"] == "team"
    assert complete("berth actor resume c") == []


@pytest.mark.parametrize("example", sorted({*EXAMPLES.glob("*.yaml")} - {EXAMPLES / "plan.yaml"}), ids=lambda p: p.name)
def test_an_example_converts_to_the_same_objects(berth, tmp_path, example):
    (tmp_path / "converted.yaml").write_text(berth("convert", "-f", str(example))[1])
    assert read_bundle([str(tmp_path / "converted.yaml")]).manifests() == read_bundle([str(example)]).manifests()


@pytest.mark.parametrize(("name", "gvisor"), [("counter.yaml", True), ("counter-process.yaml", False)])
def test_the_counter_examples_are_what_the_demo_runs(name, gvisor):
    assert read_bundle([str(EXAMPLES / name)]).manifests() == read_documents(example_documents(gvisor=gvisor))
