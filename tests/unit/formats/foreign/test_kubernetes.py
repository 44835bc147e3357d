import base64
import json

import pytest
import yaml

from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.model.errors import Invalid
from berth.model.spec.tasks import OWN_NETWORK, Mount, Reference

KUEUE = "kueue.x-k8s.io/"
VERSIONS = {"Job": "batch/v1", "CronJob": "batch/v1", "Deployment": "apps/v1", "StatefulSet": "apps/v1"}
VERSIONS |= dict.fromkeys(("ClusterQueue", "Cohort", "LocalQueue", "ResourceFlavor"), f"{KUEUE}v1beta1")
QUEUED = {"labels": {f"{KUEUE}queue-name": "team"}}
POOLS = {"limits": {"nokia.k8s.io/exclusive-a": 2, "nokia.k8s.io/shared-b": "1k"}}


def document(kind, name="it", metadata=None, **fields):
    return {
        "apiVersion": VERSIONS.get(kind, "v1"),
        "kind": kind,
        "metadata": {"name": name} | (metadata or {}),
    } | fields


def container(name="app", **fields):
    return {"name": name, "image": "app:1"} | fields


def pod(spec=None, metadata=None, **fields):
    return document("Pod", metadata=metadata, spec={"containers": [container(**fields)]} | (spec or {}))


def job(metadata=None, **spec):
    return document("Job", metadata=metadata, spec={"template": {"spec": pod()["spec"]}} | spec)


def queue(**spec):
    return document("ClusterQueue", spec={"namespaceSelector": {}} | spec)


def group(flavor, **quotas):
    resources = [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]
    return {"coveredResources": list(quotas), "flavors": [{"name": flavor, "resources": resources}]}


def annotated(*processes, name="app"):
    listed = [{"process": "/run", "args": ['"a"'], "pool": pool, "cpus": cpus} for pool, cpus in processes]
    annotation = json.dumps([{"container": name, "processes": listed}])
    return pod(metadata={"annotations": {"nokia.k8s.io/cpus": annotation}}, resources=POOLS)


def read(*documents):
    context = ReadContext("apply")
    return read_data("f.yaml", yaml.safe_dump_all(documents).encode(), context).manifests(), context.warnings


def spec_of(*documents):
    """Of the first, which must be read without a warning."""
    manifests, warnings = read(*documents)
    assert warnings == []
    return manifests[0].spec


@pytest.mark.parametrize(("policy", "kind"), [(None, "Service"), ("OnFailure", "Job"), ("Never", "Job")])
def test_a_pod_that_may_end_is_a_job(policy, kind):
    assert read(pod({"restartPolicy": policy}))[0][0].kind == kind


def test_containers_add_up_and_an_init_container_counts_only_if_it_is_larger():
    def asking(name, cpu, memory, **fields):
        return container(name, resources={"limits": {"cpu": cpu, "memory": memory}}, **fields)

    init = [asking("setup", 3, "1Mi"), asking("proxy", "500m", "16Mi", restartPolicy="Always")]
    task = spec_of(pod({"containers": [asking("a", 1, "32Mi"), asking("b", 1, "16Mi")], "initContainers": init})).task
    assert task.resources == {"cpu": "3", "memory": "64Mi"}
    others = [(each.name, each.sidecar) for each in task.others.values()]
    assert others == [("setup", False), ("proxy", True), ("b", False)]


def test_a_request_is_no_limit_and_a_pod_has_its_own_network():
    task = spec_of(pod(resources={"requests": {"cpu": "100m", "memory": "1Gi"}}, ports=[{"containerPort": 80}])).task
    assert (task.memory_limit, task.podman_options, task.env) == ("1Pi", ("--cpus=0", OWN_NETWORK), {"PORT": "80"})


def test_variables_come_from_documents_the_pod_and_each_other():
    env = [
        {"name": "URL", "value": "http://$(C_host)/$$(C_host)/$(UNKNOWN)"},
        {"name": "NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        {"name": "MIB", "valueFrom": {"resourceFieldRef": {"resource": "limits.memory", "divisor": "1Mi"}}},
        {"name": "ABSENT", "valueFrom": {"configMapKeyRef": {"name": "conf", "key": "no", "optional": True}}},
    ]
    whole = [{"prefix": "C_", "configMapRef": {"name": "conf"}}]
    user = pod(env=env, envFrom=whole, resources={"limits": {"memory": "1Gi"}})
    assert spec_of(user, document("ConfigMap", "conf", data={"host": "db"})).task.env == {
        "C_host": Reference(config="conf", key="host"),
        "URL": "http://db/$(C_host)/$(UNKNOWN)",
        "NAME": "it",
        "MIB": "1024",
    }


def test_volumes_become_files_scratch_and_mounts():
    volumes = {
        "keys": {"secret": {"secretName": "keys"}},
        "tmp": {"emptyDir": {}},
        "data": {"hostPath": {"path": "/d"}},
    }
    mounts = [{"name": name, "mountPath": f"/{name}", "readOnly": name == "data"} for name in volumes]
    mounts.append({"name": "keys", "mountPath": "/etc/one", "subPath": "a"})
    user = pod({"volumes": [{"name": name} | source for name, source in volumes.items()]}, volumeMounts=mounts)
    (service, secret), warnings = read(user, document("Secret", "keys", data={"a": base64.b64encode(b"x").decode()}))
    task = service.spec.task
    assert task.files == dict.fromkeys(("/keys/a", "/etc/one"), Reference(secret="keys", key="a"))
    assert (task.scratch, task.mounts) == ({"tmp": "/tmp"}, (Mount(host="/d", path="/data", read_only=True),))
    assert (secret.spec.data, warnings) == ({"a": "x"}, [])


def test_a_slow_starter_is_not_ended_by_its_liveness_probe():
    spec = spec_of(pod(livenessProbe={"httpGet": {"path": "ok", "port": 81}, "initialDelaySeconds": 300}))
    assert (spec.task.ready, spec.task.live.http, spec.recovery.start_timeout) == (spec.task.live, "/ok", "330s")


def test_names_that_berth_cannot_have_stay_apart():
    manifests, warnings = read(*(document("ConfigMap", name) for name in ("a.b", "a-b", "x" * 70, "x" * 71)))
    assert (len({each.key for each in manifests}), manifests[0].key.name, len(warnings)) == (4, "a_b", 3)


def test_only_a_job_without_a_queue_stays_suspended():
    assert (spec_of(job(suspend=True)).suspend, spec_of(job(QUEUED, suspend=True)).suspend) == (True, False)


@pytest.mark.parametrize(
    ("parallelism", "completions", "least", "counts"),
    [(3, None, None, (3, None, None)), (5, 2, None, (2, None, None)), (2, 9, None, (2, None, 9)), (4, 4, 2, (4, 2, 4))],
)
def test_a_jobs_counts(parallelism, completions, least, counts):
    notes = {"annotations": {f"{KUEUE}job-min-parallelism": least}}
    spec = spec_of(job(notes, parallelism=parallelism, completions=completions))
    assert (spec.count, spec.min_count, spec.completions) == counts


def test_a_cron_job_has_its_jobs_queue_and_limits():
    inner = job(backoffLimit=0, activeDeadlineSeconds=60, ttlSecondsAfterFinished=0)["spec"]
    outer = {"schedule": "CRON_TZ=Asia/Tokyo @daily", "jobTemplate": {"metadata": QUEUED, "spec": inner}}
    spec = spec_of(document("CronJob", spec=outer))
    assert (spec.schedule, spec.time_zone, spec.overlap, spec.job.queue) == ("0 0 * * *", "Asia/Tokyo", "allow", "team")
    assert (spec.job.recovery.max_failures, spec.job.time_limit, spec.job.delete_after) == (1, "60s", "0s")


def test_a_group_of_pods_is_one_job():
    marks = {"labels": {f"{KUEUE}pod-group-name": "crew"}, "annotations": {f"{KUEUE}pod-group-total-count": 3}}
    pods = [pod(metadata=marks, args=[role]) for role in ("lead", "work", "work")]
    assert [each.count for each in spec_of(*pods).groups] == [1, 2]
    with pytest.raises(Invalid, match="Apply all of them together"):
        read(pods[0])


def test_a_cluster_queue_in_the_older_spelling():
    spec = spec_of(
        queue(
            cohort="all",
            resourceGroups=[group("plain", cpu=9, pods=5), group("fast", **{"nokia.k8s.io/shared-b": 500})],
            preemption={"reclaimWithinCohort": "Any"},
            fairSharing={"weight": "500m"},
            flavorFungibility={"whenCanBorrow": "Borrow"},
            namespaceSelector={"matchLabels": {"kubernetes.io/metadata.name": "lab"}},
        )
    )
    assert (spec.parent, spec.weight, spec.preemption.reclaim, spec.namespaces) == ("all", "0.5", "fairShare", ("lab",))
    quota = [{name: limits.nominal for name, limits in each.resources.items()} for each in spec.quota]
    assert quota == [{"cpu": "9", "tasks": "5"}, {"cpupool/shared-b": "500m"}]


def test_a_queue_without_a_selector_admits_nothing():
    (held,), (warning,) = read(queue(namespaceSelector=None))
    assert (held.spec.stop, "namespaceSelector: {}" in warning) == ("hold", True)


def test_any_one_label_selects_a_pool_config():
    config = {"nodeSelector": {"a": 1, "b": 2}, "pools": {"sharedpool": {"cpus": 1}, "rest": {"cpus": 0}}}
    wrapped, _ = read(document("ConfigMap", data={"poolconfig-f.yaml": yaml.safe_dump(config)}))
    assert wrapped == read(config)[0]
    assert [each.spec.node_selector for each in wrapped] == [{"a": "1"}, {"b": "2"}]
    assert {name: pool.type for name, pool in wrapped[0].spec.pools.items()} == {
        "sharedpool": "shared",
        "rest": "default",
    }


def test_the_annotation_divides_a_containers_cpus():
    task = read(annotated(("exclusive-a", 2), ("shared-b", 400), ("shared-b", 600)))[0][0].spec.task
    assert task.cpu_pools == {"exclusive-a": "2", "shared-b": "1"}
    assert [(each.command, each.cpus) for each in task.processes] == [
        (("/run", '"a"'), n) for n in ("2", "400m", "600m")
    ]


@pytest.mark.parametrize(
    ("written", "field"),
    [
        (pod({"dnsConfig": {"searches": ["a"]}}), "spec.dnsConfig"),
        (pod(lifecycle={"preStop": {"sleep": {"seconds": 1}}}), "preStop"),
        (pod(metadata={"labels": {f"{KUEUE}novel": "1"}}), "novel"),
        (queue(admissionScope={"admissionMode": "UsageBasedAdmissionFairSharing"}), "admissionScope"),
        (document("ServiceAccount", secrets=[]), "ServiceAccount"),
        (document("Service", spec={"ports": [{"port": 80}]}), "Service"),
    ],
)
def test_what_has_no_effect_gives_one_warning(written, field):
    (warning,) = read(written, document("ConfigMap"))[1]
    assert field in warning


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (document("DaemonSet"), "Write a Deployment"),
        (document("Job") | {"kind": "JOB"}, 'Did you mean "Job"'),
        (document("Deployment") | {"kind": "Deploymnet"}, 'Did you mean "Deployment"'),
        (document("Deployment") | {"kind": "ReplicationController"}, "Write what it runs"),
        (pod({"runtimeClassName": "kata"}), "runtimeClassName"),
        (pod({"nodeSelector": {"kubernetes.io/os": "windows"}}), "run Linux"),
        (pod({"containers": [container(securityContext={"privileged": True}), container("b")]}), "privileged"),
        (pod({"volumes": [{"name": "v", "nfs": {}}]}, volumeMounts=[{"name": "v", "mountPath": "/v"}]), "nfs"),
        (pod(envFrom=[{"secretRef": {"name": "elsewhere"}}]), "Add its file"),
        (job(podFailurePolicy={"rules": []}), "podFailurePolicy"),
        (document("Secret", data={"a": "not base64!"}), "data.a: this value is not base64"),
        (queue(admissionChecks=["budget"]), "admissionChecks"),
        (queue(namespaceSelector={"matchLabels": {"team": "a"}}), "no Namespace"),
        (queue(resourceGroups=[group("a", cpu=1), group("b", cpu=1)]), "an earlier group covers"),
        (queue(resourceGroups=[group("a", cpu=-1)]), "negative"),
        (pod(resources={"limits": {"nokia.k8s.io/shared-b": "500m"}}), "not a whole number"),
        (annotated(), "there is no process"),
        (annotated(("exclusive-a", 0)), "needs some CPU"),
        (annotated(("exclusive-a", 3)), "Count whole cores"),
        (annotated(("shared-b", 999)), "Make the two equal"),
        (annotated(("exclusive-z", 1)), "does not ask for this pool"),
        (annotated(("exclusive-a", 1), name="other"), "has no container"),
        ({"pools": {"exclusive": {"cpus": 1, "hyperThreadingPolicy": "multiThread"}}}, "multiThreaded"),
    ],
)
def test_what_would_change_behaviour_is_refused(written, words):
    with pytest.raises(Invalid, match=words):
        read(written)


def test_a_pod_keeps_resolvers_of_its_own():
    options = [{"name": "ndots", "value": "2"}, {"name": "edns0"}]
    config = {"nameservers": ["192.0.2.53"], "searches": ["lab.example"], "options": options}
    task = spec_of(pod({"dnsPolicy": "None", "dnsConfig": config})).task
    wanted = ("--dns=192.0.2.53", "--dns-search=lab.example", "--dns-option=ndots:2", "--dns-option=edns0")
    assert task.podman_options == (OWN_NETWORK, *wanted)


def test_containers_that_must_see_each_others_processes_are_refused():
    assert len(read(pod({"shareProcessNamespace": True}))[1]) == 1
    with pytest.raises(Invalid, match="shareProcessNamespace: in Berth a container does not see"):
        read(pod({"shareProcessNamespace": True, "containers": [container("a"), container("b")]}))
