"""The commands for streams, against a scripted server and a scripted router."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from berth.model.errors import NotFound
from tests.unit.cli.test_commands import item, page

ROUTE = "GET /v1/streams/logs"
STAGES = [
    {"name": "parse", "workers": 3, "running": 2, "rate": 1200.4, "counters": {"received": 9, "dropped": 7}},
    {"name": "sink", "workers": 1, "running": 1, "metrics": {"lag": 0.5}, "lastError": "Traceback\n\x1b[2JKeyError"},
]
PIPELINE = """
from berth.stream import source
pipeline = source(range(3)).map(lambda n: {"n": n}).sink()
"""


def logs(state="Running", attempt="a1", serving=1):
    worker = {"stage": "parse", "index": 0, "attempt": attempt, "generation": 1, "node": "n", "state": "Running"}
    instances = [worker | {"since": None}]
    return item("logs", state, stages=STAGES, servingGeneration=serving, instances=instances)


class Sink(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Host"], self.headers["Authorization"]))
        status, body = self.server.replies.pop(0)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if isinstance(body, bytes) else "application/json")
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def router(api):
    with HTTPServer(("127.0.0.1", 0), Sink) as server:
        server.url, server.requests, server.replies = f"http://127.0.0.1:{server.server_port}", [], []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        api.reply("GET /v1/nodes", page(item("gone", "Unknown"), item("n", "Ready", router=server.url)))
        api.reply(ROUTE, logs())
        yield server
        server.shutdown()


def test_a_table_has_a_line_for_each_stage(api, berth):
    api.reply("GET /v1/streams", page(logs()))
    _, first, second = berth("get", "streams")[1].splitlines()
    assert (first.split()[3:7], second.split()) == (["parse", "2/3", "1200/s", "7"], ["sink", "1/1", "-", "-"])


def test_describe_shows_counters_errors_and_each_workers_stage(api, berth):
    api.reply(f"{ROUTE}/describe", {"object": logs(), "history": [], "events": []})
    out = berth("describe", "stream", "logs")[1]
    assert all(words in out for words in ("MALFORMED", "lag=0.5", "Last error in sink:", "STAGE   INDEX"))
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "verb", "query"),
    [
        ("scale stream logs --stage parse --workers 4", "scale", {"stage": "parse", "workers": "4"}),
        ("scale stream/logs --replicas 4", "scale", {"workers": "4"}),
        ("stream resubmit logs --stage parse --index 0", "resubmit", {"stage": "parse", "index": "0"}),
    ],
)
def test_a_change_is_followed_worker_by_worker(api, berth, line, verb, query):
    api.reply(ROUTE, logs())
    for route in (ROUTE, f"{ROUTE}/wait", f"POST /v1/streams/logs/{verb}"):
        api.reply(route, logs(attempt="a2"))
    code, out, _ = berth(*line.split())
    assert [each.query for each in api.requests if "POST" in each.route] == [{"namespace": "default", **query}]
    assert (code, out.splitlines()[1]) == (0, "stream/logs: worker parse/0 (attempt a1, generation 1) removed")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("scale web --stage a --replicas 1", "no stages"),
        ("logs job a --stage b", "Only a Stream"),
        ("tail job/a", "for streams"),
        ("tail a --router ftp://127.0.0.1", "not a router's address"),
        (f"stream run {__file__} -p nothing", "is not K=V"),
        (f"stream run {__file__} --workers a=0", "not in the range"),
        (f"stream run {__file__} --local --dry-run", "makes no stream"),
    ],
)
def test_wrong_input_is_refused(berth, line, words):
    code, _, err = berth(*line.split())
    assert (code, words in err) == (2, True)


def test_a_pipeline_runs_or_becomes_a_manifest_with_no_server(api, berth, tmp_path):
    (file := tmp_path / "numbers.py").write_text(PIPELINE)
    code, out, _ = berth("stream", "run", str(file), "--local")
    assert (code, [json.loads(line)["n"] for line in out.splitlines()]) == (0, [0, 1, 2])
    document = yaml.safe_load(berth("stream", "run", str(file), "--dry-run", "--name", "n", "-n", "ops")[1])
    assert (document["kind"], document["metadata"]["namespace"], api.requests) == ("Stream", "ops", [])


def test_a_missing_extra_is_named(tmp_path):
    (file := tmp_path / "numbers.py").write_text("from berth.stream import *\np = follow('a', query='select b').sink()")
    script = "import sys; sys.modules.update(zmq=None, lark=None, re2=None); from berth.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", script, "stream", "run", file, "--dry-run"], capture_output=True)
    assert (done.returncode, b"berth-orchestrator[stream]" in done.stderr) == (1, True)


def test_tail_outlasts_connections_and_ends_with_the_stream(api, berth, router):
    for state in ("Running", "Running", "Succeeded"):
        api.reply(ROUTE, logs(state))
    router.replies += [
        (200, b': ping\n\ndata: {"a":\r\ndata: 1}\r\n\r\nevent: lost\ndata: {"count": 12}\n\ndata: {"cut'),
        (503, {"reason": "WaitTimeout", "message": "Not yet."}),
        (200, 'data: "\x1b[2J\x9b"\n\n'.encode()),
    ]
    code, out, err = berth("tail", "logs", "--query", "select a")
    assert (code, [json.loads(line) for line in out.splitlines()]) == (0, [{"a": 1}, "\x1b[2J\x9b"])
    assert out.replace("\n", "").isprintable()
    assert "12 events were lost" in err
    assert router.requests == [("/?query=select+a", "logs.default", None)] * 3


def test_tail_counts_and_needs_no_server_when_given_a_router(berth, router, tmp_path):
    (tmp_path / "server.json").unlink()
    router.replies.append((200, b"data: 1\n\ndata: 2\n\ndata: 3\n\n"))
    assert berth("tail", "logs", "--count", "2", "--router", router.url) == (0, "1\n2\n", "")


def test_tail_points_at_the_fault_in_a_query(berth, router):
    router.replies.append((400, {"reason": "BadQuery", "message": "Expected a name.", "position": 15}))
    assert berth("tail", "logs", "-q", "select *\nwhere ?") == (2, "", "Expected a name.\n  where ?\n        ^\n")


def test_tail_goes_on_while_an_old_version_serves_and_fails_when_none_does(api, berth, router):
    api.replies[ROUTE] = [(200, logs("Failed")), (200, logs("Failed", serving=None))]
    router.replies.append((200, b"data: 1\n\n"))
    assert berth("tail", "logs")[:2] == (1, "1\n")


def test_tail_ends_when_the_stream_is_deleted(api, berth, router):
    api.refuse(ROUTE, NotFound("There is no such stream."))
    router.replies.append((200, b""))
    assert berth("tail", "logs")[0] == 0
    assert berth("tail", "logs") == (1, "", "There is no such stream.\n")
