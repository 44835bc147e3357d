import pytest
import yaml

from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.formats.native import read_documents, write_document
from berth.model.errors import Invalid
from berth.model.spec.tasks import PortMapping

CONTROL = {"allowRules": [{"type": "StateRule", "operation": "Read", "filterMasks": ["*"]}]}


def workload(config=None, **fields):
    text = yaml.safe_dump({"image": "app:1", **(config or {})})
    return {"runtime": "podman", "agent": "agent_A", "runtimeConfig": text, **fields}


def state(configs=None, **workloads):
    return {"apiVersion": "v1", "workloads": workloads, "configs": configs}


def read(*documents, verb="apply", encoding="utf-8", **options):
    """The manifests by name, which their conversion must give too, and the warnings."""
    context = ReadContext(verb=verb, **options)
    manifests = read_data("ank.yaml", yaml.safe_dump_all(documents).encode(encoding), context).manifests()
    assert read_documents([write_document(each) for each in manifests]) == manifests
    return {each.metadata.name: each for each in manifests}, context.warnings


def task_with(*options, args=()):
    made, warnings = read(state(app=workload({"commandOptions": list(options), "commandArgs": list(args)})))
    return made["app"].spec.task, warnings


def test_a_workload_is_a_service_on_its_agent():
    app = workload(restartPolicy="ON_FAILURE", dependencies={"setup": "ADD_COND_SUCCEEDED"}, tags={"team": "A B"})
    made, warnings = read(state(app=app, setup=workload(runtime="containerd")))
    spec = made["app"].spec
    assert (spec.node, spec.restart, spec.depends_on) == ("agent_A", "onFailure", {"setup": "succeeded"})
    assert (made["app"].metadata.labels, made["setup"].spec.restart, warnings) == ({"team": "A B"}, "never", [])
    assert made["setup"].spec.task.runtime == "podman"


def test_the_old_version_under_desired_state_in_utf_16_reads_the_same():
    old = state(app=workload(tags=[{"key": "team", "value": "a"}])) | {"apiVersion": "v0.1"}
    assert read({"desiredState": old}, encoding="utf-16") == read(state(app=workload(tags={"team": "a"})))


def test_options_become_fields_or_go_to_podman():
    options = ("-p", "81:80", "-p53:53/udp", "--env=A=b=c", "-e", "PORT=9", "-v", "/a:/b", "--entrypoint", "sh")
    task, warnings = task_with(*options, "--rm", args=["-c", "echo $(A)"])
    assert (task.ports, task.env) == ((PortMapping(host=81, container=80),), {"A": "b=c"})
    assert task.podman_options == ("-p53:53/udp", "-e", "PORT=9", "-v", "/a:/b")
    assert (task.command, task.args) == (("sh", "-c", "echo $$(A)"), ())
    assert ["--rm has no effect" in each for each in warnings] == [True]


def test_arguments_follow_the_images_entrypoint():
    assert (task_with(args=["a"])[0].command, task_with(args=["a"])[0].args) == ((), ("a",))
    assert task_with('--entrypoint=["a", "b"]', args=["c"])[0].command == ("a", "b", "c")


def test_a_container_is_on_the_hosts_network_only_if_it_asks():
    assert task_with()[0].podman_options == ("--network=slirp4netns",)
    assert task_with("--net=host")[0].podman_options == ("--net=host",)


def test_node_overrides_the_agent_and_an_empty_agent_runs_nothing():
    document = state(idle=workload(agent=""), loose=workload(agent=None), app=workload())
    made, warnings = read(document)
    assert (made["idle"].spec.replicas, made["loose"].spec.node, len(warnings)) == (0, None, 1)
    assert {(each.spec.node, each.spec.replicas) for each in read(document, node="n2")[0].values()} == {("n2", 1)}


def test_configs_of_any_file_are_rendered_only_into_workloads_that_name_some():
    files = [{"mountPoint": "/a", "data": "{{c.text}}"}, {"mountPoint": "/b", "binaryData": "{{c.bytes}}"}]
    app = workload({"image": "app:{{c.tag}}"}, agent="{{c.node}}", configs={"c": "car"}, files=files)
    configs = {"car": {"text": "<hi>", "bytes": "AAE=", "tag": 2, "node": "n1"}, "spare": "x"}
    made, warnings = read(state(app=app, plain=workload(files=files[:1])), state(configs), images={"app:2": "new:2"})
    task = made["app"].spec.task
    assert (made["app"].spec.node, task.image) == ("n1", "new:2")
    assert (task.files, task.binary_files) == ({"/a": "<hi>"}, {"/b": "AAE="})
    assert made["plain"].spec.task.files == {"/a": "{{c.text}}"}
    assert ["configs.spare" in each for each in warnings] == [True]


KUBE = """\
manifest: |
  apiVersion: v1
  kind: ConfigMap
  metadata: {name: site}
  data:
    page: |
      {{> indent content=page}}
  ---
  apiVersion: v1
  kind: Pod
  metadata: {name: front}
  spec:
    restartPolicy: Never
    containers:
    - {name: web, image: web:1, volumeMounts: [{name: site, mountPath: /www}]}
    - {name: side_car, image: side:1}
    volumes: [{name: site, configMap: {name: site}}]
  ---
  apiVersion: apps/v1
  kind: Deployment
  metadata: {name: back}
  spec: {template: {spec: {containers: [{name: db, image: db:1}]}}}
"""


def test_each_pod_of_a_kube_workload_is_a_service_and_dependents_wait_for_all():
    site = workload(runtime="podman-kube", runtimeConfig=KUBE, configs={"page": "page"}, restartPolicy="ON_FAILURE")
    made, warnings = read(state({"page": "a\nb\n"}, shop=site, app=workload(dependencies={"shop": "ADD_COND_RUNNING"})))
    front, back = made["shop"].spec, made["shop-back"].spec
    assert (made["site"].spec.data, list(front.task.files)) == ({"page": "a\nb\n"}, ["/www/page"])
    assert (front.node, front.restart, front.task.companions[0].image) == ("agent_A", "onFailure", "side:1")
    assert (back.node, back.restart, len(warnings)) == ("agent_A", "always", 1)
    assert made["app"].spec.depends_on == {"shop": "running", "shop-back": "running"}


def test_each_field_without_effect_gives_one_warning():
    config = {"generalOptions": ["--log-level", "debug"], "colour": "red"}
    app = workload(config, restart=True, tags={"a": "b,c"}, controlInterfaceAccess={"denyRules": CONTROL["allowRules"]})
    _, warnings = read(state(app=app))
    fields = ["controlInterfaceAccess", "restart", "runtimeConfig.colour", "runtimeConfig.generalOptions", "tags.a"]
    assert sorted(each.split(": ")[3].removeprefix("workloads.app.") for each in warnings) == fields


def test_a_workload_with_control_access_converts_with_one_warning():
    made, (warning,) = read(state(app=workload(controlInterfaceAccess=CONTROL)), verb="convert")
    assert made["app"].spec.task.api is None
    assert "controlInterfaceAccess: Berth has no" in warning


def test_a_workload_with_control_access_can_still_be_deleted():
    assert list(read(state(app=workload(controlInterfaceAccess=CONTROL)), verb="delete")[0]) == ["app"]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (state() | {"apiVersion": "v0.2"}, 'version "v0.2"'),
        ({"desiredState": {"workloads": {}}}, "apiVersion: the version is missing"),
        (state(**{"a.b": workload()}), '"a.b" is not a name'),
        (state(a=workload(agent="x.y")), 'agent: "x.y" is not a name'),
        (state(a=workload(runtime="docker")), '"docker" is not a choice'),
        (state(**{a: workload(dependencies={b: "ADD_COND_RUNNING"}) for a, b in ("ab", "ba")}), "cycle: a -> b -> a"),
        (state(a=workload(configs={"c": "gone"})), 'no config "gone"'),
        (state({"c": "x"}, a=workload({"image": "{{#if c}}"}, configs={"c": "c"})), "runtimeConfig: the template"),
        (state(a=workload(controlInterfaceAccess=CONTROL)), "controlInterfaceAccess: Berth has no"),
        (state(a=workload({"generalOptions": ["--runtime", "kata"]})), '"--runtime"'),
        (state(a=workload({"commandOptions": ["--restart=always"]})), "restartPolicy"),
        (state(a=workload({"commandOptions": ["-e", "HOME"]})), "from the agent"),
        (state(a=workload(files=[{"mountPoint": "a", "data": ""}])), "absolute"),
        (state(a=workload(files=[{"mountPoint": "/a", "binaryData": "!"}])), "Base64"),
    ],
)
def test_a_faulty_manifest_is_refused_with_its_cause_and_line(document, cause):
    with pytest.raises(Invalid, match=rf"^ank.yaml:\d+: .*{cause}"):
        read(document)
