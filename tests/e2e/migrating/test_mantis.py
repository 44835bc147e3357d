"""A Mantis job cluster from its own JSON: the sine function of its tutorial, and then workers stuck in Accepted."""

import json

from berth.formats.foreign import read_files
from berth.formats.foreign.context import ReadContext
from berth.formats.foreign.converting import convert
from tests.e2e.harness.streams import Stream
from tests.e2e.harness.waiting import eventually
from tests.paths import EXAMPLES

EXAMPLE = EXAMPLES / "migrating"
CLUSTER = str(EXAMPLE / "mantis.json")
SINE = f"python3 -S {EXAMPLE / 'sine.py'}"


def impatient(name, command=SINE, **recovery):
    """The example's conversion, with timeouts that a test can outlast."""
    [document] = convert(read_files([CLUSTER], ReadContext(commands=(command,))), None)
    document["metadata"]["name"] = name
    document["spec"]["recovery"] = recovery
    return document


def test_the_tutorial_and_then_no_capacity_a_stuck_node_and_a_broken_program(cluster):
    cluster.up("--capacity", "cpu=1,memory=1Gi", name="sound")
    submit_read_scale_and_kill(cluster)
    tell_the_three_causes_of_a_late_start_apart(cluster)


def submit_read_scale_and_kill(cluster):
    assert "--command" in cluster.cli("apply", "-f", CLUSTER, code=2).stderr

    assert "warning" not in cluster.cli("apply", "-f", CLUSTER, "--command", SINE).stderr
    points = cluster.cli("tail", "sine", "--count", "2").stdout.splitlines()
    assert list(map(json.loads, points)) == [{"x": 0, "y": 0}, {"x": 1, "y": 8.415}]

    cluster.cli("scale", "stream", "sine", "--workers", "2")
    assert sorted(Stream(cluster, "sine").workers) == ["stage-1/0", "stage-1/1"]

    cluster.cli("delete", "-f", CLUSTER)
    assert not cluster.names("stream")


def tell_the_three_causes_of_a_late_start_apart(cluster):
    cluster.client.cordon("sound")
    sine = impatient("sine", acceptTimeout="1s", startTimeout="2s", maxFailures=1)
    strict = impatient("strict", acceptTimeout="1s", resubmit=False)
    broken = impatient("broken", "sh -c 'echo no main class; exit 3'", maxFailures=2)
    job = Stream(cluster, "sine")

    late = cluster.cli("apply", "-f", "-", "--timeout", "2.1s", stdin=json.dumps(sine), code=1)
    assert "Pending (NoCapacity)" in late.stderr
    stuck = cluster.agent("stuck", "--capacity", "cpu=1")
    assert (job.wait("Running")["resubmits"], job.history) == (0, [])

    cluster.delete("stream", "sine")
    with stuck.paused():
        cluster.apply(sine, strict)
        (first,) = eventually(lambda: job.status["instances"])
        cluster.client.uncordon("sound")
        assert cluster.wait("stream", "strict", "Failed")["reason"] == "AcceptTimeout"
        job.wait("Running")
    second = job.workers["stage-1/0"]
    assert (first["node"], second["node"], job.endings) == ("stuck", "sound", ["AcceptTimeout"])
    assert first["attempt"] != second["attempt"]

    cluster.apply(broken)
    assert "no main class" in cluster.wait("stream", "broken", "Failed")["message"]
    assert {cluster.status("node", name)["state"] for name in ("stuck", "sound")} == {"Ready"}
    cluster.delete("stream", "sine")
    eventually(lambda: not stuck.leftovers())
