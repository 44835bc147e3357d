"""Streams on nodes that are too few, do not answer, are drained or leave, and under a server that dies."""

import json

import pytest

from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.streams import Stream
from tests.e2e.harness.waiting import eventually

ONE_SEAT = {"resources": {"seat": 1}}


@pytest.mark.slow
def test_a_stream_waits_whole_for_room_past_every_timeout_and_then_starts_unaided(cluster):
    cluster.up("--capacity", "seat=3")
    recovery = {"acceptTimeout": "2s", "startTimeout": "3s", "maxFailures": 1, "resubmit": False}
    stages = {name: {"workers": 2, "task": ONE_SEAT} for name in ("parse", "sink")}
    stream = Stream(cluster, spec={"recovery": recovery}, **stages)

    late = cluster.cli("apply", "-f", "-", "--timeout", "3.5s", stdin=json.dumps(stream.document()), code=1)
    assert "Pending (NoCapacity)" in late.stderr
    assert (stream.status["instances"], cluster.node.processes()) == ([], {})

    cluster.agent("n2", "--capacity", "seat=1")
    assert (stream.wait("Running")["resubmits"], len(stream.workers), stream.history) == (0, 4, [])


@pytest.mark.slow
def test_a_worker_that_a_node_takes_and_never_starts_goes_elsewhere_or_fails_as_told(cluster):
    cluster.up(name="sound")
    stuck = cluster.agent("stuck")
    cluster.client.cordon("sound")
    with stuck.paused():
        patient = Stream(cluster, "patient", spec={"recovery": {"acceptTimeout": "2s", "maxFailures": 1}}).apply()
        strict = Stream(cluster, "strict", spec={"recovery": {"acceptTimeout": "2s", "resubmit": False}}).apply()
        (first,) = eventually(lambda: patient.status["instances"])
        eventually(lambda: strict.status["instances"])
        cluster.client.uncordon("sound")

        assert strict.wait("Failed")["reason"] == "AcceptTimeout"
        patient.wait("Running")
        second = patient.workers["main/0"]
        assert (first["node"], second["node"], patient.endings) == ("stuck", "sound", ["AcceptTimeout"])
        assert first["attempt"] != second["attempt"]
    cluster.check()
    eventually(lambda: not stuck.leftovers())


@pytest.mark.slow
def test_only_the_newer_worker_is_left_when_the_server_dies_during_a_replacement(cluster):
    server, node = cluster.server(), cluster.agent()
    stream = Stream(cluster, main={"workers": 2}).start()
    before, unmute = stream.attempts, stream.flag("mute")
    kill_each(node.processes(before["main/0"]))
    (newer,) = eventually(lambda: {each["attempt"] for each in stream.status["instances"]} - set(before.values()))

    server.kill()
    unmute()
    server.start()

    stream.wait("Running")
    assert (stream.attempts, len(node.programs())) == (before | {"main/0": newer}, 2)


@pytest.mark.slow
def test_five_drains_spend_none_of_a_budget_of_three(cluster):
    cluster.up(name="a")
    cluster.agent("b")
    stream = Stream(cluster, spec={"recovery": {"maxFailures": 3}, "drain": {"every": "100ms"}}).start()
    for _ in range(5):
        node = stream.workers["main/0"]["node"]
        cluster.client.drain(node)
        stream.wait("Running")
        assert stream.workers["main/0"]["node"] != node
        cluster.client.uncordon(node)
    assert (set(stream.endings), stream.status["resubmits"]) == ({"Drained"}, 0)


@pytest.mark.slow
def test_the_workers_of_an_interrupted_agent_are_replaced_without_waiting_for_its_lease(cluster):
    cluster.up(name="staying", node_timeout="1h")
    leaving = cluster.agent("leaving")
    stream = Stream(cluster, spec={"recovery": {"maxFailures": 1}}, main={"workers": 2}).start()
    assert cluster.places("stream", "logs") == ["leaving", "staying"]

    assert leaving.interrupt() == 0

    stream.wait("Running")
    assert (cluster.places("stream", "logs"), leaving.leftovers()) == (["staying", "staying"], [])
