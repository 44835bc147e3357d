"""The demo's own parts: the counter, and the measuring of memory."""

import json
import subprocess
import sys
import threading
from contextlib import closing
from http.client import HTTPConnection
from http.server import ThreadingHTTPServer
from importlib import reload

from berth.cli.demo import counter
from berth.cli.demo.memory import task_sizes


def ask_a_new_counter(*paths):
    with ThreadingHTTPServer(("127.0.0.1", 0), reload(counter).Handler) as server:
        threading.Thread(target=server.handle_request).start()
        with closing(HTTPConnection(*server.server_address)) as connection:
            for path in paths:
                connection.request("GET", path)
                yield json.load(connection.getresponse())


def test_the_counter_reads_its_name_anew_and_does_not_count_probes(tmp_path, monkeypatch):
    monkeypatch.setenv("BERTH_ACTOR_FILE", str(tmp_path / "actor"))
    replies = ask_a_new_counter("/healthz", "/", "/")
    assert next(replies) == {"ok": True}
    (tmp_path / "actor").write_text("c1")
    assert next(replies) == {"actor": "c1", "count": 1}
    (tmp_path / "actor").write_text("c2")
    assert list(replies) == [{"actor": "c2", "count": 2}]


def test_a_count_in_a_file_outlasts_the_program(tmp_path, monkeypatch):
    (tmp_path / "actor").write_text("c1")
    monkeypatch.setenv("BERTH_ACTOR_FILE", str(tmp_path / "actor"))
    monkeypatch.setenv("COUNT_FILE", str(tmp_path / "count"))
    assert [reply["count"] for _ in range(2) for reply in ask_a_new_counter("/")] == [1, 2]


def test_each_task_is_weighed_apart():
    # Below a parent of their own, since this process may have other tests' daemons below it.
    program = "held = b'x' * %d; print(flush=True); open(3).read()"
    script = 'exec 3<&0; setsid "$0" -c "$1" & setsid "$0" -c "$2" & wait'
    command = ["sh", "-c", script, sys.executable, program % 40e6, program % 80e6]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as parent:
        assert parent.stdout.read(2) == b"\n\n"
        larger, smaller = task_sizes(parent.pid)
    assert 40e6 < smaller < 80e6 < larger
