"""Kubernetes' StatefulSets, claims and host paths."""

import pytest

from berth.model.errors import Invalid
from berth.model.spec.tasks import VolumeMount
from tests.unit.formats.foreign.test_kubernetes import KUEUE, container, document, pod, read, spec_of

REQUEST = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
NAMED = {"persistentVolumeClaim": {"claimName": "my.data"}}
READ_ONLY = {"persistentVolumeClaim": {"claimName": "my.data", "readOnly": True}}
EPHEMERAL = {"ephemeral": {"volumeClaimTemplate": {"spec": REQUEST}}}


def claim(name="data", **spec):
    return document("PersistentVolumeClaim", name, spec=REQUEST | spec)


def mounting(*parts, source=None, **mount):
    """A Pod's spec, with the volume `data` mounted whole, or once for each part."""
    mounts = [{"name": "data", "mountPath": f"/m{n}", "subPath": part} | mount for n, part in enumerate(parts or [""])]
    return {"containers": [container(volumeMounts=mounts)], "volumes": [{"name": "data"} | source] if source else None}


def controller(kind, inner, name="it", **spec):
    return document(kind, name, spec={"template": {"spec": inner}} | spec)


def stateful_set(inner=None, **spec):
    templates = [{"metadata": {"name": "data"}, "spec": REQUEST}]
    return controller("StatefulSet", inner or mounting(), **{"volumeClaimTemplates": templates} | spec)


def test_each_replica_of_a_stateful_set_has_its_name_its_index_and_a_volume():
    inner = mounting()
    labels = {"INDEX": "apps.kubernetes.io/pod-index", "NAME": "statefulset.kubernetes.io/pod-name"}
    inner["containers"][0]["env"] = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{key}']"}}}
        for name, key in labels.items()
    ]
    inner["initContainers"] = [container("look", volumeMounts=[{"name": "data", "mountPath": "/d", "readOnly": True}])]

    spec = spec_of(stateful_set(inner, serviceName="it"))

    assert spec.task.volumes == (VolumeMount(path="/m0", name="data", size="1Gi"),)
    assert spec.task.init[0].volumes == (VolumeMount(path="/d", name="data", size="1Gi", read_only=True),)
    assert spec.task.env == {"HOSTNAME": "it-$(BERTH_INDEX)", "INDEX": "$(BERTH_INDEX)", "NAME": "it-$(BERTH_INDEX)"}
    assert spec.update == "rolling"


def test_a_claim_template_hides_a_volume_of_its_name():
    (service,), _ = read(stateful_set(mounting(source={"emptyDir": {}})))
    assert (len(service.spec.task.volumes), service.spec.task.scratch) == (1, {})


def test_what_kubectl_spells_out_gives_no_warning():
    template = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "status": {"phase": "Pending"}}
    template |= {"metadata": {"name": "data"}, "spec": REQUEST | {"volumeMode": "Filesystem"}}
    defaults = {
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Retain", "whenScaled": "Retain"},
        "podManagementPolicy": "OrderedReady",
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 0}},
    }
    assert spec_of(stateful_set(volumeClaimTemplates=[template], **defaults)).replicas == 1


def test_a_claim_is_a_volume_which_pods_of_any_file_find_by_name():
    (volume,), _ = read(claim("my.data"))
    (mount,) = spec_of(pod(mounting(source=NAMED))).task.volumes
    assert (volume.kind, volume.spec.size) == ("Volume", "1Gi")
    assert mount == VolumeMount(path="/m0", volume=volume.key.name)


@pytest.mark.parametrize("inner", [mounting(source=READ_ONLY), mounting(source=NAMED, readOnly=True)])
def test_many_may_read_a_claim_beside_its_writer(inner):
    readers = controller("Deployment", inner, "readers", replicas=3)
    assert spec_of(readers, pod(mounting(source=NAMED))).task.volumes[0].read_only


@pytest.mark.parametrize("source", [NAMED, None])
def test_folders_at_the_top_of_a_claim_are_mounted_as_they_are(source):
    inner = mounting("", "Db", "./wal/", source=source)
    volumes = spec_of(pod(inner) if source else stateful_set(inner)).task.volumes
    assert [each.sub_path for each in volumes] == [None, "Db", "wal"]
    assert len({each.key for each in volumes}) == 1


def test_other_parts_of_a_claim_stay_apart():
    parts = ("a/b", "a.b", "a-b", "A/b", "a/c", "x" * 70, "x" * 71)
    assert len({each.sub_path for each in read(stateful_set(mounting(*parts)))[0][0].spec.task.volumes}) == len(parts)


def test_a_socket_keeps_no_replica_on_its_node_and_a_node_that_is_named_needs_no_warning():
    socket = pod(mounting(source={"hostPath": {"path": "/run/d.sock", "type": "Socket"}}))
    assert spec_of(socket).task.mounts[0].shared
    assert not spec_of(pod(mounting(source={"hostPath": {"path": "/d"}}) | {"nodeName": "a"})).task.mounts[0].shared


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([claim(storageClassName="fast")], "no storage classes"),
        ([claim(storageClassName="")], "makes an empty one"),
        ([claim(accessModes=["ReadWriteMany"])], "one writer at a time"),
        ([claim(), document("StorageClass") | {"apiVersion": "storage.k8s.io/v1"}], "has no effect"),
        ([stateful_set(replicas=2)], "start together"),
        ([stateful_set(persistentVolumeClaimRetentionPolicy={"whenDeleted": "Delete"})], "service --volumes"),
        ([stateful_set(persistentVolumeClaimRetentionPolicy={"whenScaled": "Delete"})], "delete volume"),
        ([stateful_set(mounting("db/data"))], "so this is the folder"),
        ([stateful_set(mounting() | {"securityContext": {"fsGroup": 999}})], "fsGroup: Berth does not give"),
        ([controller("StatefulSet", pod()["spec"])], "before the old one has ended"),
        ([pod(mounting(source=EPHEMERAL))], "outlive the Pod"),
        ([controller("Job", mounting(source=EPHEMERAL), parallelism=2)], "through retries"),
        ([controller("Job", mounting(source=NAMED), name) for name in "ab"], "take turns"),
        ([pod(mounting(source={"hostPath": {"path": "/d"}}))], "stays on the node"),
    ],
)
def test_what_is_not_kept_gives_a_warning(documents, words):
    (warning,) = read(*documents)[1]
    assert words in warning


def test_replicas_that_were_to_start_in_order_are_warned_of():
    assert any("start together" in each for each in read(stateful_set(replicas=2))[1])


def test_a_config_file_inside_a_claim_is_refused_since_it_would_go_stale():
    inner = mounting() | {"volumes": [{"name": "conf", "configMap": {"name": "conf"}}]}
    inner["containers"][0]["volumeMounts"].append({"name": "conf", "mountPath": "/m0/a.conf", "subPath": "a"})
    with pytest.raises(Invalid, match="lies in a claim"):
        read(stateful_set(inner), document("ConfigMap", "conf", data={"a": "1"}))


GROUP = {"labels": {f"{KUEUE}pod-group-name": "crew"}, "annotations": {f"{KUEUE}pod-group-total-count": 2}}


@pytest.mark.parametrize(
    ("documents", "words"),
    [
        ([claim(volumeName="old")], "volumeName: .*would be empty"),
        ([claim(selector={"matchLabels": {"a": "b"}})], "selector: .*would be empty"),
        ([claim(dataSource={"kind": "VolumeSnapshot", "name": "s"})], "dataSource: .*would be empty"),
        ([claim(volumeMode="Block")], "not a device"),
        ([claim(accessModes=["ReadWriteOne"])], "not a choice"),
        ([claim(resources={})], "storage: this field is missing"),
        ([claim(resources={"requests": {"storage": "lots"}})], "storage: .*not a quantity"),
        ([document("PersistentVolume")], "berth volume cp"),
        ([stateful_set(), claim("data-it-0")], "would not take this claim"),
        ([stateful_set(ordinals={"start": 1})], "from 0"),
        ([stateful_set(updateStrategy={"type": "OnDelete"})], "updates every replica"),
        ([stateful_set(updateStrategy={"rollingUpdate": {"partition": 2}})], "updates every replica"),
        ([stateful_set(mounting("", "db.conf"))], "would not lie inside"),
        ([stateful_set(mounting("db/wal", "db"))], "would not lie inside"),
        ([controller("Deployment", mounting(source=NAMED), replicas=2)], "several Pods would write"),
        ([controller("Job", mounting(source=NAMED), parallelism=2)], "several Pods would write"),
        ([pod(mounting(source=NAMED) | {"restartPolicy": "Never"}, GROUP)] * 2, "several Pods would write"),
        ([pod(mounting(source=NAMED)), controller("Job", mounting(source=NAMED))], "another Pod writes"),
    ],
)
def test_what_would_lose_data_or_wait_for_ever_is_refused(documents, words):
    with pytest.raises(Invalid, match=words):
        read(*documents)
