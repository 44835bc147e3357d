"""The files of Kubernetes, Kueue and CPU-Pooler, applied as they are."""

import json

import pytest
import yaml

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cpus import described, needs_cpusets, needs_two_cpus
from tests.e2e.harness.waiting import PATIENCE_S, eventually
from tests.e2e.services.test_podman import image  # noqa: F401 (a fixture)
from tests.paths import EXAMPLES

pytestmark = pytest.mark.podman

MIGRATING = EXAMPLES / "migrating"
BUSYBOX = "docker.io/library/busybox"


@pytest.fixture
def apply(cluster, image, tmp_path):  # noqa: F811
    def apply(*documents):
        (tmp_path / "file.yaml").write_text(yaml.safe_dump_all(documents))
        done = cluster.cli("apply", "-f", tmp_path / "file.yaml", "--image", f"{BUSYBOX}={image}")
        assert done.returncode == 0, done.stderr
        return [line for line in done.stderr.splitlines() if "warning" in line]

    return apply


def example(name):
    return list(yaml.safe_load_all((MIGRATING / f"{name}.yaml").read_text()))


def survey(name, pods, seconds):
    (job,) = example("kueue-job")
    job["metadata"]["name"] = name
    job["spec"] |= {"parallelism": pods, "completions": pods}
    job["spec"]["template"]["spec"]["containers"][0]["env"][0]["value"] = str(seconds)
    return job


def in_rack(rack):
    return "--capacity", "cpu=500m", "--label", "pool=batch", "--label", f"example.com/rack={rack}"


def test_kueues_quick_start_and_then_a_gang_that_loses_a_node(cluster, apply):
    """Kueue's report 3693."""
    cluster.server()
    _, n2, _ = cluster.agents(n1=in_rack("a"), n2=in_rack("a"), n3=in_rack("b"))
    assert apply(*example("kueue-job")) == []
    assert cluster.status("job", "survey")["state"] == "Pending"
    assert cluster.cli("apply", "-f", MIGRATING / "kueue-queues.yaml").stderr == ""
    cluster.wait("job", "survey", "Succeeded")
    assert [cluster.logs("job", "survey", index=index) for index in (0, 1)] == ["part 0 on n1\n", "part 1 on n2\n"]

    apply(survey("gang", pods=2, seconds=600))
    cluster.wait("job", "gang", "Running")
    cluster.delete("node", "n2")
    n2.retired = True
    assert n2.process.wait(PATIENCE_S) == 1
    apply(survey("next", pods=1, seconds=0))
    cluster.wait("job", "next", "Succeeded")
    eventually(lambda: cluster.places("job", "gang") == [])
    assert cluster.status("job", "gang")["state"] == "Pending"


@needs_two_cpus
@needs_cpusets
def test_cpu_poolers_containers_each_find_their_variables_and_cpus_in_place(cluster, apply):
    """CPU-Pooler's report 36."""
    cluster.up(*described(cluster), "--label", "role=radio")
    pools, pod = example("cpu-pooler")
    modem = "modem exclusive=1 shared=0 on=0-1"
    assert apply(pools, pod) == []
    cluster.wait("job", "baseband", "Succeeded")
    lines = sorted(cluster.logs("job", "baseband").splitlines())
    assert lines == ["janitor exclusive= shared= on=0", "meter exclusive= shared=0 on=0", modem]

    often = {"completions": 3, "template": {"spec": pod["spec"] | {"containers": pod["spec"]["containers"][:1]}}}
    apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "often"}, "spec": often})
    assert cluster.wait("job", "often", "Succeeded")["failures"] == 0
    assert [cluster.logs("job", "often", index=index) for index in range(3)] == [f"{modem}\n"] * 3


@needs_two_cpus
@needs_cpusets
@pytest.mark.slow
def test_an_annotated_containers_processes_run_beside_the_other_containers(cluster, apply):
    cluster.up(*described(cluster), "--label", "role=radio")
    pools, pod = example("cpu-pooler")
    modem, _, janitor = pod["spec"]["containers"]
    processes = [
        {"process": "sh", "args": [*modem["command"][1:], pool], "pool": pool, "cpus": cpus}
        for pool, cpus in (("exclusive-fast", 1), ("shared-slow", 300))
    ]
    pod["metadata"]["annotations"] = {"nokia.k8s.io/cpus": json.dumps([{"container": "modem", "processes": processes}])}
    pod["spec"]["containers"] = [janitor, modem]
    apply(pools, pod)
    cluster.wait("job", "baseband", "Succeeded")
    places = sorted((line.split()[0], line.split()[-1]) for line in cluster.logs("job", "baseband").splitlines())
    assert places == [("exclusive-fast", "on=1"), ("janitor", "on=0"), ("shared-slow", "on=0")]


@pytest.mark.slow
def test_the_replicas_of_a_deployment_listen_at_one_port_on_one_node(cluster, apply):
    cluster.up()
    server = {
        "name": "web",
        "image": BUSYBOX,
        "command": ["httpd", "-f", "-p", "8080", "-h", "/site"],
        "ports": [{"name": "http", "containerPort": 8080}],
        "readinessProbe": {"httpGet": {"port": "http"}},
        "volumeMounts": [{"name": "site", "mountPath": "/site"}],
        "resources": {"requests": {"cpu": "10m", "memory": "16Mi"}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {"containers": [server], "volumes": [{"name": "site", "configMap": {"name": "site"}}]}
    spec = {"replicas": 2, "template": {"spec": pod}}
    apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "site"}, "data": {"index.html": "Ahoy"}},
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec},
    )
    assert cluster.wait("service", "web", "Running")["ready"] == 2
    assert fetch(cluster.router, "GET", "/", headers={"Host": "web.default.localhost"}).body == b"Ahoy"


@pytest.mark.slow
def test_the_replicas_of_a_stateful_set_find_their_own_files_after_it_is_deleted_and_applied_again(cluster, apply):
    cluster.up()
    (diary,) = example("stateful-set")
    for _ in range(2):
        apply(diary)
        cluster.wait("service", "diary", "Running")
        pages = {fetch(cluster.router, "GET", "/", headers={"Host": "diary.default.localhost"}).body for _ in range(40)}
        cluster.cli("delete", "-f", MIGRATING / "stateful-set.yaml")

    assert pages == {b"diary-0 started\n" * 2, b"diary-1 started\n" * 2}
    assert cluster.names("volume") == ["diary-0-data", "diary-1-data"]
