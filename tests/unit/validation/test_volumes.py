"""What a manifest may say of volumes, and what its author is told otherwise."""

import pytest

from berth.formats.native import read_documents
from berth.model.errors import Invalid

OWN = {"path": "/data", "size": "1Gi"}
NAMED = {"path": "/data", "volume": "v"}


def read(kind, **spec):
    return read_documents([{"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": "x"}, "spec": spec}])[0]


def task(*volumes, **fields):
    return {"runtime": "gvisor", "command": ["app"], "volumes": list(volumes), **fields}


def companion(*volumes):
    return [{"name": "helper", "command": ["app"], "volumes": list(volumes)}]


@pytest.mark.parametrize(
    ("written", "told"),
    [
        (task({"path": "/data"}), "volumes.0.: this does not say which volume it is. Add `size: 10Gi`"),
        (task({"path": "/data", "sparse": True}), "this does not say which volume it is"),
        (task(OWN | NAMED), "size: .*names Volume .v.. Remove one"),
        (task(OWN | {"size": "10"}), "is no size for a volume. Write 1Mi to 15Ti"),
        (task(OWN | {"size": "lots"}), "size: .lots. is not a quantity"),
        (task(OWN | {"path": "data"}), "is not absolute"),
        (task(OWN | {"path": "/run"}), "holds a folder that the sandbox provides"),
        (task(OWN | {"readOnly": True}), "nothing could ever write"),
        (task(OWN, OWN | {"path": "/data/more"}), "overlaps ./data."),
        (task(OWN, mounts=[{"host": "/srv", "path": "/data/srv"}]), "overlaps ./data/srv."),
        (task(OWN | {"path": "/a/b"}, OWN | {"path": "/a-b"}), 'would both be the volume "a-b". Give each a "name"'),
        (task(OWN, companions=companion(OWN | {"size": "2Gi"})), "has another size above"),
        (task(NAMED, files={"/data/config": "x"}), "whose files are not this task's to make"),
        (task(*(OWN | {"path": f"/d{n}"} for n in range(17))), "more than 16 volumes"),
        (task(OWN, runtime="process"), "a process has only its working folder"),
        (task(NAMED | {"path": "data", "readOnly": True}, runtime="process"), "a link cannot be read-only"),
    ],
)
def test_a_mistake_is_named_with_the_next_step(written, told):
    with pytest.raises(Invalid, match=told):
        read("Service", task=written)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("Service", {"task": task(NAMED), "replicas": 2}),
        ("Job", {"task": task(NAMED), "count": 2}),
        ("Job", {"groups": [{"name": name, "task": task(NAMED)} for name in "ab"]}),
        ("Stream", {"stages": [{"name": name, "task": task(NAMED)} for name in "ab"]}),
    ],
)
def test_one_workload_cannot_bring_two_writers_to_a_volume(kind, spec):
    with pytest.raises(Invalid, match="a Volume has one writer"):
        read(kind, **spec)


def test_a_companion_shares_a_volume_by_its_name_and_files_may_seed_it():
    shared = companion({"path": "/in", "name": "data", "readOnly": True})
    service = read("Service", task=task(OWN | {"path": "/data/"}, companions=shared, files={"/data/config": "x"}))
    mounts = service.spec.task.all_volumes.values()
    assert [(each.path, each.key) for each in mounts] == [("/data", "data"), ("/in", "data")]
