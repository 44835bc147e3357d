"""Pipelines of `berth.stream`, deployed with the command line and read through the router."""

import json
import os
import random
import re
import signal
from http.client import HTTPConnection
from itertools import islice
from urllib.parse import urlencode

import pytest
import zmq

from berth.stream import Run, load
from berth.stream.worker.transport.messages import Fetch
from berth.stream.worker.transport.sockets import _encode, _key_pair
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.streams import Stream
from tests.e2e.harness.waiting import PATIENCE_S, eventually
from tests.paths import EXAMPLES

EXAMPLE = EXAMPLES / "error_rate.py"


class Pipeline(Stream):
    def __init__(self, cluster, name, text=None):
        super().__init__(cluster, name)
        self.file = cluster.folder / f"{name}.py" if text else EXAMPLE
        self._host = {"Host": f"{name}.default.localhost"}
        if text:
            self.file.write_text(f"import os, threading\nfrom berth.stream import *\npipeline = {text}\n")

    def run(self, *options):
        self._cluster.cli("stream", "run", self.file, "--name", self.name, *options)
        return self

    def request(self, method, path, body=None):
        return fetch(self._cluster.router, method, path, body, self._host)

    def push(self, *events):
        assert self.request("POST", "/events", json.dumps(events)).json["accepted"] == len(events)

    def subscribe(self, **query):
        """The events from now on, on one connection."""
        connection = HTTPConnection(*self._cluster.router, timeout=PATIENCE_S)
        self._cluster.clean_ups.callback(connection.close)
        connection.request("GET", f"/?{urlencode(query)}", headers=self._host)
        response = connection.getresponse()
        assert response.readline() == b": subscribed\n"
        return (json.loads(line[5:]) for line in response if line.startswith(b"data:"))

    def counters(self, stage):
        return next(each["counters"] for each in self.status["stages"] if each["name"] == stage)

    def kill(self, worker):
        instance = self.workers[worker]
        (node,) = (machine for machine in self._cluster.machines if machine.name == instance["node"])
        processes = node.processes(instance["attempt"])
        (pid,) = (pid for pid, command in processes.items() if re.match(r"\S*python3 -m berth.stream", command))
        os.kill(pid, signal.SIGKILL)


def access_log(seed):
    """Somewhat out of order, with a few lines that are far too late, and a few that are not of a log."""
    rng = random.Random(seed)
    for number in range(20_000):
        at = 1_767_225_600 + number / 100 - rng.choice([0] * 200 + [0.5] * 50 + [30])
        line = f"{at:.2f} service-{rng.randrange(12)} GET / {rng.choice([200] * 9 + [503])}\n"
        yield "-- rotated --\n" if number % 5000 == 0 else line


def in_order(reports):
    return sorted(reports, key=lambda report: (report["service"], report["start"]))


@pytest.mark.slow
def test_the_example_gives_one_answer_in_a_process_and_on_three_nodes_and_outlives_its_workers(cluster, tmp_path):
    cluster.server()
    cluster.agents(n1=(), n2=(), n3=())
    for number in range(2):
        (tmp_path / f"{number}.access").write_text("".join(access_log(number)))
        os.mkfifo(tmp_path / f"{number}.pipe")  # So that the sources wait for the subscriber.
    alone = Run(load(EXAMPLE, {"logs": f"{tmp_path}/*.access"}))
    expected = in_order(alone)

    finite = Pipeline(cluster, "finite").run("--parameter", f"logs={tmp_path}/*.pipe")
    assert {worker["node"] for worker in finite.workers.values()} == {"n1", "n2", "n3"}
    reports = finite.subscribe()
    for number in range(2):
        (tmp_path / f"{number}.pipe").write_text((tmp_path / f"{number}.access").read_text())
    assert in_order(reports) == expected
    assert len(expected) > 400
    finite.wait("Succeeded")
    assert finite.counters("parse")["malformed"] == alone.counters["parse"].malformed == 8
    assert finite.counters("parse")["late"] == alone.counters["parse"].late > 0

    endless = Pipeline(cluster, "endless").run("--parameter", "window=0.2", "--parameter", "lateness=0")
    before = endless.attempts
    endless.kill("parse/0")
    endless.kill("count/1")
    eventually(lambda: len(set(endless.attempts.values()) - set(before.values())) == 2)
    reports, services = endless.subscribe(), set()
    while len(services) < 4:
        services.add(next(reports)["service"])


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_subscriber_stays_connected_while_the_last_stage_grows_from_2_to_20(berth):
    flow = "pushed().key_by(int, stage='out', workers=2).events().map(lambda n: [n, os.environ['BERTH_INDEX']])"
    stream = Pipeline(berth, "wide", f"{flow}.sink()").run()
    events = stream.subscribe()

    def all_listed_have_started():
        listed = next(berth.client.discover("wide"))["versions"][0]["stages"][-1]["workers"]
        assert {worker["attempt"] for worker in listed} <= set(stream.attempts.values())
        return sum(bool(worker["dataPort"]) for worker in listed) == 20

    berth.client.scale_stage("wide", 20, stage="out")
    eventually(all_listed_have_started)
    stream.push(*range(1000))
    numbers, workers = zip(*islice(events, 1000), strict=True)
    assert sorted(numbers) == list(range(1000))
    assert len(set(workers)) == 20


@pytest.mark.shares_berth
def test_an_upgrade_loses_nothing_that_was_accepted_and_a_chained_stream_follows_it(berth):
    counting = "pushed().key_by(str, workers=2).window(ByCount(1000)).reduce(lambda n, _: n + 1, int).sink()"
    first = Pipeline(berth, "first", counting).run()
    events = Pipeline(berth, "second", "follow('first', query='select key, value').sink()").run().subscribe()
    eventually(lambda: first.status["subscribers"] == 1)
    first.push(*"aab")

    Pipeline(berth, "first", "pushed().map(lambda key: {'key': key, 'value': 'new'}).sink()").run()
    first.push("c")
    assert {event["key"]: event["value"] for event in islice(events, 3)} == {"a": 2, "b": 1, "c": "new"}


@pytest.mark.shares_berth
def test_bad_events_bad_code_and_bad_queries_are_told_of_and_stop_nothing(berth):
    stream = Pipeline(berth, "divide", "pushed().map(lambda n: {'share': 6 // n}).sink()").run()
    events = stream.subscribe(query="select * where share > 1")
    assert stream.request("POST", "/events", "0\n{oops\n6\n3\n").json == {"accepted": 3, "dropped": 0, "malformed": 1}
    assert next(events) == {"share": 2}

    eventually(lambda: stream.counters("source").get("errors") == stream.counters("source").get("malformed") == 1)
    for command in ("logs", "why"):
        told = berth.machines[0].run(command, "stream", "divide").stdout
        assert 'pipeline.py", line 3' in told
        assert "ZeroDivisionError" in told
    refusal = stream.request("GET", f"/?{urlencode({'query': 'select * where share > > 1'})}")
    assert (refusal.status, refusal.json["reason"], refusal.json["position"]) == (400, "BadQuery", 23)
    assert stream.request("GET", "/berth/heartbeat").status == 404


@pytest.mark.shares_berth
@pytest.mark.slow
def test_a_worker_whose_code_hangs_is_replaced_and_one_that_waits_for_it_is_not(berth):
    quick = "heartbeat={'every': '200ms', 'timeout': '2s'}"
    hanging = "filter(lambda word: word != 'hang' or threading.Event().wait())"
    text = f"pushed({quick}).stage('work', {quick}).{hanging}.stage('out', {quick}).sink()"
    stream = Pipeline(berth, "hanging", text).run()
    before, events = stream.attempts, stream.subscribe()
    stream.push("hang")
    eventually(lambda: stream.attempts.get("work/0") not in (None, before["work/0"]))
    stream.push("go on")
    assert next(events) == "go on"
    assert len(stream.endings) == 1


@pytest.mark.shares_berth
@pytest.mark.parametrize("key", [None, "0" * 64])
def test_a_peer_without_the_key_gets_nothing(berth, key):
    stream = Pipeline(berth, "private", "pushed().sink()").run()
    events = stream.subscribe()
    (worker,) = next(berth.client.discover("private"))["versions"][0]["stages"][0]["workers"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer:
        peer.linger = 0
        if key:
            peer.curve_serverkey = _key_pair(key, b"server")[0]
            peer.curve_publickey, peer.curve_secretkey = _key_pair(key, b"client")
        with peer.get_monitor_socket(zmq.EVENT_DISCONNECTED) as turned_away:
            peer.connect(f"tcp://{worker['host']}:{worker['dataPort']}")
            peer.send(_encode(Fetch(worker["attempt"], b"link", None, True, True, True)))
            assert turned_away.poll(PATIENCE_S * 1000)
        stream.push("secret")
        assert next(events) == "secret"
        assert not peer.poll(0)
