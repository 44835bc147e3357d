"""Streams of plain programs on one node: their workers, versions, sizes and ends."""

import json

import pytest

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.streams import BROKEN, Stream
from tests.e2e.harness.waiting import eventually
from tests.paths import EXAMPLES

pytestmark = pytest.mark.shares_berth

EXAMPLE = EXAMPLES / "stream.yaml"


def read_until(subscriber, **wanted):
    while not wanted.items() <= json.loads(subscriber.stdout.readline()).items():
        pass


def test_the_example_runs_as_it_says(berth):
    assert "stream/clock is Running" in berth.cli("apply", "-f", EXAMPLE).stdout
    assert json.loads(berth.cli("tail", "clock", "--count", 1).stdout)["greeting"] == "hello"
    assert berth.cli("logs", "stream", "clock", "--stage", "log").stdout.startswith("hello from worker 0\n")
    assert berth.cli("delete", "-f", EXAMPLE).stdout == "stream/clock deleted\n"


def test_workers_know_their_place_and_are_scaled_and_resubmitted_one_by_one(berth):
    stream = Stream(berth, parse={"workers": 2}, sink={}).start()
    before = stream.attempts
    told = fetch(berth.router, "GET", "/env", headers={"Host": "logs.default"}).json
    places = [told[f"BERTH_{name}"] for name in ("STREAM", "NAMESPACE", "GENERATION", "STAGE", "INDEX", "NODE", "HOST")]
    assert places == ["logs", "default", "1", "sink", "0", "n1", "127.0.0.1"]
    assert (json.loads(told["BERTH_PARAMETERS"]), len(told["BERTH_STREAM_KEY"])) == ({"version": "v1"}, 64)

    assert "worker parse/2" in berth.cli("scale", "stream", "logs", "--stage", "parse", "--workers", 3).stdout
    berth.cli("stream", "resubmit", "logs", "--stage", "parse", "--index", 1)
    after = stream.attempts
    assert {worker for worker in after if after[worker] != before.get(worker)} == {"parse/1", "parse/2"}
    assert stream.endings == ["Resubmitted"]

    listed = berth.cli("stream", "workers", "logs").stdout
    assert all(attempt in listed for attempt in after.values())
    assert berth.cli("logs", "stream", "logs", "--stage", "parse", "--index", 2).stdout == "parse/2 starts\n"
    eventually(lambda: stream.status["stages"][0]["counters"]["dropped"] == 4 * 3)
    assert "3/3" in berth.cli("get", "streams", "-o", "wide").stdout
    assert "lag=0" in berth.cli("describe", "stream", "logs").stdout
    assert "several stages" in berth.cli("scale", "stream", "logs", "--workers", 1, code=2).stderr


def test_a_subscriber_outlasts_a_death_an_upgrade_and_its_undoing(berth):
    stream = Stream(berth).start()
    subscriber, first = berth.follow("tail", "logs"), stream.attempts["main/0"]
    read_until(subscriber, attempt=first)

    kill_each(berth.node.processes(first))
    eventually(lambda: stream.attempts.get("main/0", first) != first)
    read_until(subscriber, attempt=stream.attempts["main/0"])

    stream.apply("v2")
    read_until(subscriber, version="v2")
    berth.cli("rollout", "status", "stream/logs")
    assert "version=v1" in berth.cli("rollout", "history", "stream/logs").stdout
    berth.cli("rollout", "undo", "stream/logs")
    read_until(subscriber, version="v1")

    berth.delete("stream", "logs")
    subscriber.stdout.read()
    assert subscriber.wait() == 0


@pytest.mark.slow
def test_a_program_that_cannot_start_fails_with_its_output_and_no_node_is_blamed(berth):
    streams = [Stream(berth, name, spec={"recovery": {"maxFailures": 3}}).apply(**BROKEN) for name in "abc"]
    for stream in streams:
        assert "cannot find my model" in stream.wait("Failed")["message"]
        assert len(stream.history) == 3
    assert "cannot find my model" in berth.cli("tail", "a", code=1).stderr
    assert berth.status("node", "n1")["reason"] is None
    eventually(lambda: not berth.node.leftovers())


@pytest.mark.slow
def test_a_late_first_heartbeat_is_waited_for_and_a_worker_that_gives_no_more_is_replaced(berth):
    stream = Stream(berth, main={"heartbeat": {"every": "100ms", "timeout": "1s"}})
    unmute = stream.flag("mute")
    stream.apply()
    # A worker with no port takes a second to start, so by its second the first has been mute past its timeout.
    clock = Stream(berth, "clock", main={"heartbeat": None, "task": {"command": ["sleep", "600"]}})
    clock.start("v1").start("v2")
    assert stream.status["state"] == "Starting"
    unmute()
    assert (stream.wait("Running")["resubmits"], stream.history) == (0, [])

    stream.flag("mute", stream.attempts["main/0"])
    assert eventually(lambda: stream.endings) == ["Unhealthy"]
    assert stream.wait("Running")["resubmits"] == 1


@pytest.mark.slow
def test_twenty_bad_versions_leave_the_good_one_serving(berth):
    stream = Stream(berth, spec={"recovery": {"maxFailures": 2}}, main={"workers": 2}).start()
    good = set(stream.attempts.values())
    for number in range(20):
        stream.apply(f"bad{number}", **BROKEN if number % 2 else {"resources": {"cpu": 10_000}})
        assert len(next(berth.client.discover("logs"))["versions"]) <= 2
        assert len(stream.status["instances"]) <= 4

    assert stream.wait("Failed")["servingGeneration"] == 1
    assert json.loads(berth.cli("tail", "logs", "--count", 1).stdout)["attempt"] in good
    berth.cli("rollout", "undo", "stream", "logs")
    assert set(stream.attempts.values()) == good


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "rule"),
    [
        ("behind", {"metric": "custom", "name": "lag", "above": 50, "below": 10}),
        ("busy", {"metric": "cpu", "above": 8, "below": 6}),
    ],
    ids=["custom", "cpu"],
)
def test_a_stage_grows_and_shrinks_with_its_load(berth, flag, rule):
    autoscale = {"max": 3, "stepUp": 5, "every": "200ms", "coolDown": "200ms", "rules": [rule]}
    stream = Stream(berth, main={"autoscale": autoscale}).start()
    first, relieve = stream.attempts, stream.flag(flag)
    eventually(lambda: len(stream.workers) == 3)
    relieve()
    eventually(lambda: stream.attempts == first)


@pytest.mark.slow
def test_a_transient_stream_ends_when_its_last_subscriber_has_left(berth):
    stream = Stream(berth, spec={"endWhenUnwatched": "3s"}).apply()
    berth.cli("tail", "logs", "--count", 80)  # They take four seconds.
    assert stream.status["state"] == "Running"
    assert stream.wait("Succeeded")["reason"] == "Unwatched"
    assert "has ended" in berth.cli("tail", "logs").stderr


def test_scaling_an_autoscaled_stage_never_claims_a_size_that_it_does_not_get(berth):
    rule = {"metric": "custom", "name": "lag", "above": "-1", "count": 1, "of": 1}
    stream = Stream(berth, main={"autoscale": {"max": 2, "every": "200ms", "rules": [rule]}}).start()
    eventually(lambda: len(stream.workers) == 2)
    assert "outside the bounds" in berth.cli("scale", "stream", "logs", "--workers", 3, code=2).stderr
    assert "taken it to 2" in berth.cli("scale", "stream", "logs", "--workers", 1, code=1).stderr
    berth.cli("scale", "stream", "logs", "--workers", 2)


@pytest.mark.gvisor
def test_a_worker_on_gvisor_is_listed_with_no_port_of_its_node(berth):
    stream = Stream(berth, main={"heartbeat": None}).apply(runtime="gvisor", command=["sleep", "600"])
    eventually(lambda: any(stage.get("memoryBytes") is not None for stage in stream.status["stages"]))
    (version,) = json.loads(berth.cli("stream", "workers", "logs", "-o", "json").stdout)["versions"]
    assert [worker["port"] for worker in version["stages"][0]["workers"]] == [None]


def test_a_watch_of_the_workers_ends_well_when_the_stream_is_deleted(berth):
    Stream(berth).start()
    watch = berth.follow("stream", "workers", "logs", "-w", "-o", "json")
    assert json.loads(watch.stdout.readline())["versions"]
    berth.delete("stream", "logs")
    watch.stdout.read()
    assert watch.wait() == 0
