"""A job that is checkpointed when it is preempted."""

import pytest

from tests.e2e.harness.manifests import document, job, until_exists
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor

COUNT = "n=0; until [ -e /results/enough ]; do n=$((n + 1)); echo $n; echo $n >&3; sleep 0.05; done 3>/results/counts"


@pytest.mark.slow
def test_a_preempted_job_goes_on_from_its_count(cluster, tmp_path):
    (results := tmp_path / "results").mkdir()

    def counts():
        return (results / "counts").read_text().split() if (results / "counts").exists() else []

    cluster.up()
    room_for_one = {"quota": [{"resources": {"cpu": {"nominal": "1"}}}], "preemption": {"withinQueue": "lowerPriority"}}
    cluster.apply(document("Queue", "team", room_for_one))
    spec, mounts = {"queue": "team", "onPreemption": "checkpoint"}, [{"host": str(results), "path": "/results"}]
    cluster.apply(job("counter", COUNT, runtime="gvisor", resources={"cpu": "1"}, mounts=mounts, spec=spec))
    cluster.wait("job", "counter", "Running")
    eventually(lambda: len(counts()) >= 3)

    spec = {"queue": "team", "priority": 10}
    cluster.apply(job("urgent", until_exists(tmp_path / "go"), resources={"cpu": "1"}, spec=spec))
    cluster.wait("job", "urgent", "Running")
    reached = len(counts())
    assert (len(cluster.node.snapshots()), cluster.node.sandboxes()) == (1, {})
    cluster.check()

    (tmp_path / "go").touch()
    eventually(lambda: len(counts()) > reached)
    (results / "enough").touch()
    status = cluster.wait("job", "counter", "Succeeded")

    assert (status["exitCode"], status["failures"], status["evictions"]) == (0, 0, 1)
    assert counts() == [str(number + 1) for number in range(len(counts()))]
    assert cluster.logs("job", "counter").split() == counts()[reached:]
    eventually(lambda: not cluster.node.snapshots())
    cluster.check()


@pytest.mark.slow
def test_a_drained_gang_goes_on_from_its_counts_on_another_node(cluster, tmp_path):
    (results := tmp_path / "results").mkdir()

    def counts():
        return [path.read_text().split() for path in sorted(results.glob("counts*"))]

    cluster.server()
    cluster.agent("old")
    spec, mounts = {"count": 2, "onPreemption": "checkpoint"}, [{"host": str(results), "path": "/results"}]
    cluster.apply(job("gang", f"{COUNT}$RANK", runtime="gvisor", mounts=mounts, spec=spec))
    eventually(lambda: len(counts()) == 2 and all(counts()))
    cluster.agent("new")

    cluster.cli("node", "drain", "old")
    assert {each["node"] for each in cluster.wait("job", "gang", "Running")["instances"]} == {"new"}
    reached = list(map(len, counts()))
    eventually(lambda: all(len(now) > before for now, before in zip(counts(), reached, strict=True)))
    (results / "enough").touch()

    assert cluster.wait("job", "gang", "Succeeded")["failures"] == 0
    assert counts() == [[str(number + 1) for number in range(len(each))] for each in counts()]
    assert all(int(cluster.logs("job", "gang", index=index).split()[0]) > 1 for index in (0, 1))
