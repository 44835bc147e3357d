"""The rules for services, and for the fields of a task that depend on its runtime."""

import pytest

from berth.formats.native import write_document
from berth.model.spec.tasks import Reference
from tests.unit.formats.test_native import document, job, read, refusal, template

SECRET = {"secret": "db", "key": "password"}
PORTS = [{"host": 8080, "container": 80}]


def service(spec=None, **task):
    return {**job(spec, **task), "kind": "Service"}


def mount(path, host="/srv", **more):
    return {"host": host, "path": path, **more}


@pytest.mark.parametrize(
    ("workload", "runtime"),
    [
        (service(), "process"),
        (service(image="nginx"), "podman"),
        (job(image="oci:/images/a"), "podman"),
        (service(image="host"), "gvisor"),
        (template(image="nginx"), "gvisor"),
    ],
)
def test_the_default_runtime_follows_from_the_kind_and_the_image(workload, runtime):
    assert read(workload).spec.task.runtime == runtime


def test_a_value_is_text_or_a_reference():
    task = read(service(env={"A": 1, "B": SECRET}, files={"./c": {"config": "c", "key": "a.ini"}})).spec.task
    assert task.env == {"A": "1", "B": Reference(secret="db", key="password")}
    assert task.files == {"c": Reference(config="c", key="a.ini")}


def test_a_service_with_every_field_reads_back_as_itself():
    spec = {"nodeSelector": {"a": "b"}, "tolerations": ["gpu", "edge=far"], "spreadBy": "zone", "restart": "onfailure"}
    spec |= {"dependsOn": {"db": "Running"}, "update": "rolling", "tcpPort": 5432}
    task = {"image": "nginx", "env": {"A": SECRET}, "ports": PORTS, "user": "1000:1000", "api": {}}
    task |= {"mounts": [mount("/data/", readOnly=True)], "live": {"tcp": True}, "registrySecret": "hub"}
    manifest = read(service(spec, podmanOptions=["--init"], **task))
    assert manifest.spec.task.mounts[0].path == "/data"
    assert read(write_document(manifest)) == manifest


def test_sandboxes_on_one_node_may_all_listen_at_one_port():
    assert read(service({"node": "a", "replicas": 2}, image="host", env={"PORT": 80})).spec.replicas == 2


@pytest.mark.parametrize("task", [{"image": "host"}, {"image": "nginx", "ports": PORTS}])
def test_a_tcp_port_may_equal_a_port_in_the_tasks_own_network(task):
    assert read(service({"tcpPort": 80}, env={"PORT": 80}, **task)).spec.tcp_port == 80


def test_a_command_may_leave_a_secret_for_its_shell_to_read():
    command = ["sh", "-c", "echo $KEY $$(KEY) $(MODE)"]
    env = {"KEY": SECRET, "MODE": {"config": "c", "key": "mode"}}
    assert read(service(command=command, env=env)).spec.task.command == tuple(command)


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (service(runtime="podman"), "image: Podman needs an OCI image"),
        (service(runtime="podman", image="host"), "image: Podman needs an OCI image"),
        (template(runtime="podman", image="nginx"), "runtime: Podman cannot suspend"),
        (service(ports=PORTS), "ports: only Podman"),
        (service(image="host", podmanOptions=["--init"]), "the gvisor runtime takes no Podman options"),
        (service(image="nginx", ports=PORTS * 2), "ports[1].host: 8080 is mapped twice"),
        (service(image="nginx", ports=[{"host": 0, "container": 80}]), "Write 1 or more"),
        (service(mounts=[mount("data", host="srv")]), 'host: "srv" is not absolute'),
        (service(mounts=[mount("/data")]), 'Write "data"'),
        (service(mounts=[mount("../data")]), 'has ".." in it'),
        (service(mounts=[mount("data", readOnly=True)]), "cannot be read-only"),
        (service(mounts=[mount("data"), mount("data/more")]), "overlaps"),
        (service(mounts=[mount("a/b")], files={"a": ""}), "overlaps"),
        (service(mounts=[mount("data")], files={"data/a": ""}), "would be written to the host"),
        (service(image="host", mounts=[mount("data")]), 'Write "/data"'),
        (service(image="nginx", mounts=[mount("/")]), "all that the task has"),
        (service(image="nginx", mounts=[mount("/a"), mount("/a/")]), "overlaps"),
        (template(mounts=[mount("/data")]), "snapshot cannot hold"),
        (template(runtime="process", api={}), "api: a token ends with its attempt"),
        (service(api={"role": "admin"}), "is not a choice"),
        (job(live={"tcp": True}), "only a Service"),
        (service(live={"tcp": True, "every": "0s"}), "live.every"),
        (service(ready={"tcp": True, "timeout": 0}), "ready.timeout"),
        (service(user="--root"), "is not a user"),
        (service(image="host", registrySecret="hub"), "no image to fetch"),
        (service(env={"A": {"key": "a"}}), "comes from one place"),
        (service(env={"A": {**SECRET, "config": "c"}}), "comes from one place"),
        (service(env={"A": {"secret": "db"}}), "env.A.key: this field is missing"),
        (service(env={"A": {"secret": "db", "key": "a b"}}), "is not a key"),
        (service(env={"PORT": SECRET}), "places a task by its port"),
        (service(env={"KEY": SECRET}, command=["a", "--key=$(KEY)"]), 'command[1]: "KEY" comes from a Secret'),
        (service(env={"KEY": SECRET}, live={"exec": ["a", "$(KEY)"]}), "live.exec[1]"),
        (service({"node": "a", "nodeSelector": {"zone": "b"}}), "Remove one of the two"),
        (service({"node": "a", "replicas": 2}, env={"PORT": 80}), "cannot all have port 80"),
        (service({"node": "a", "replicas": 2}, image="nginx", ports=PORTS), "cannot all have port 8080"),
        (service({"tcpPort": 80}, env={"PORT": 80}), "tcpPort: the task itself takes port 80"),
        (service({"tcpPort": 8080}, image="nginx", ports=[{"host": 1, "container": 1}, *PORTS]), "takes port 8080"),
        (service({"dependsOn": {"TRAIN": "running"}}), "cannot wait for itself"),
        (job({"dependsOn": {"train": "succeeded"}}), "cannot wait for itself"),
        (service({"dependsOn": {"a.b": "running"}}), "is not a name"),
        (service({"dependsOn": {"a": "runing"}}), 'Did you mean "running"?'),
        (service({"dependsOn": {"my-db": "running", "my_db": "running"}}), "both set MY_DB_ADDR"),
        (service({"tolerations": ["=a"]}), "is not the name of a taint"),
        (service({"spreadBy": "a b"}), "is not the name of a label"),
        (document("Config", {"data": {"a/b": ""}}), "is not a key"),
    ],
)
def test_a_mistake_is_refused_with_its_mend(bad, words):
    assert words in refusal(bad).message
