"""What a node can say of the things that it holds."""

from berth.agent.executor.launches import Launches
from berth.agent.host import NodeHome
from berth.model.attempts import Attachment, Launch
from berth.model.names import Key, Kind
from berth.model.spec.tasks import Task, VolumeMount


def test_a_task_and_its_disks_are_named_for_their_workload_and_volumes(tmp_path):
    mounts = VolumeMount(path="/data", size="1Gi"), VolumeMount(path="/shared", volume="models")
    disks = tuple(Attachment(name=each.key, disk=f"disk{n}", size_bytes=None) for n, each in enumerate(mounts))
    launches, db = Launches(NodeHome("0", tmp_path), {}, None), Key.of(Kind.SERVICE, "db", "shop")
    launches["a"] = Launch(attempt="a", workload=db, task=Task(volumes=mounts), start_timeout_s=1, volumes=disks)

    assert launches.owners() == {
        "a": 'Service "shop/db"',
        "disk0": 'the volume "data" of Service "shop/db"',
        "disk1": 'Volume "shop/models"',
    }
