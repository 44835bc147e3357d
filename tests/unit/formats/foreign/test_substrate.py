import pytest
import yaml

from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.formats.native import read_documents, write_document
from berth.model.errors import Invalid
from berth.model.spec.tasks import Reference, VolumeMount

DURABLE = {"volumes": [{"name": "data", "durableDir": {}}]}
MOUNTED = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}

LATER = """\
metadata: {atespace: shop, name: cart}
workerSelector: {matchLabels: {tier: gold}}
containers:
- name: cart
  image: example.com/cart:${TAG}
${MORE_FIELDS}
  wakeupProbe: {httpGet: {port: 80}, timeoutSeconds: 300}
  volumeMounts: [{name: data, mountPath: /data}, {name: about, mountPath: /about}]
resources:
  limits: [{name: cpu, quantity: "1"}, {name: memory, quantity: 512Mi}]
snapshotsConfig: {onCommit: SNAPSHOT_CONTENT_SCOPE_DATA}
sandboxConfig: {sandboxClass: SANDBOX_CLASS_GVISOR}
volumes:
- {name: data, type: DurableDir, durableDir: {}}
- name: about
  systemInfo:
    dataSources:
    - actorMetadata:
        items: [{field: ACTOR_METADATA_FIELD_NAME, path: name}, {field: atespace, path: space}]
"""


def resource(kind, name, spec, **metadata):
    return {"apiVersion": "ate.dev/v1alpha1", "kind": kind, "metadata": {"name": name, **metadata}, "spec": spec}


def pool(name="gold", spec=None, **metadata):
    return resource("WorkerPool", name, {"replicas": 2, **(spec or {})}, labels={"tier": name}, **metadata)


def container(name="app", **fields):
    return {"name": name, "image": f"example.com/{name}:1", **fields}


def template(*containers, **spec):
    return resource("ActorTemplate", "app", {"containers": list(containers) or [container()], **spec}, namespace="shop")


def read(*documents, verb="apply", **options):
    """The manifests, which their conversion must give too, and the warnings."""
    context = ReadContext(verb=verb, **options)
    text = "---\n".join(each if isinstance(each, str) else yaml.safe_dump(each) for each in documents)
    manifests = read_data("ate.yaml", text.encode(), context).manifests()
    assert read_documents([write_document(each) for each in manifests]) == manifests
    return manifests, context.warnings


@pytest.mark.parametrize("field", ["externalVolumeTemplate", "external_volume_template"])
def test_an_external_volume_is_the_actors_own_which_its_containers_share(field):
    volumes = [{"name": "data", field: {"capacity": "1Gi", "storageClassName": "standard"}}]
    (made,), (warning,) = read(template(container(**MOUNTED), container("sync", **MOUNTED), volumes=volumes))
    task = made.spec.task
    assert task.volumes == task.companions[0].volumes == (VolumeMount(path="/data", name="data", size="1Gi"),)
    assert "no storage classes" in warning


def test_a_template_runs_as_substrate_runs_it():
    env = [{"name": "KEY", "valueFrom": {"secretKeyRef": {"name": "keys", "key": "api"}}}]
    app = container(command=["serve", "$(KEY)"], env=env, readyz={"httpGet": {"port": 80}})
    (_, gold, made), warnings = read(
        pool("tin"), pool(), template(app, workerSelector={"matchLabels": {"tier": "gold"}}, pauseImage="pause")
    )
    task = made.spec.task
    assert (gold.spec.workers, made.spec.pool, made.metadata.namespace) == (2, "gold", "shop")
    assert task.env == {"KEY": Reference(secret="keys", key="api"), "PORT": "80"}
    assert (task.command, task.ready.http, task.user) == (("serve", "$$(KEY)"), "/readyz", "0")
    assert (task.actor_file, task.outbound.allow) == ("/run/ate/actor-id", ("0.0.0.0/0",))
    assert made.spec.idle.freeze_after == "never"
    assert ["spec.pauseImage" in each for each in warnings] == [True]


def test_the_later_format_is_read_with_its_variables_and_without_its_pool():
    (made,), warnings = read(LATER, environment={"TAG": "7"})
    task = made.spec.task
    assert (task.image, task.durable, task.resources) == (
        "example.com/cart:7",
        "/data",
        {"cpu": "1", "memory": "512Mi"},
    )
    assert (task.actor_file, task.files) == ("/about/name", {"/about/space": "shop"})
    assert (made.spec.pool, made.spec.recovery.start_timeout) == ("default", "300s")
    assert ["ate.yaml:6: warning: ${MORE_FIELDS}" in warnings[0], "workerSelector" in warnings[1]] == [True, True]

    (_, made), _ = read(pool(), LATER, environment={"TAG": "7", "MORE_FIELDS": "  args: [-v]"})
    assert (made.spec.pool, made.spec.task.args) == ("gold", ("-v",))


def test_the_container_on_port_80_takes_the_requests_and_shares_its_folder():
    web = container("web", readyz={"httpGet": {"path": "/up", "port": 80}}, **MOUNTED)
    (made,), _ = read(template(container("sync", **MOUNTED), web, **DURABLE))
    task, (sync,) = made.spec.task, made.spec.task.companions
    assert (task.image, task.ready.http, sync.name) == ("example.com/web:1", "/up", "sync")
    assert task.scratch == sync.scratch == {"data": "/data"}


def test_pools_of_one_name_are_told_apart_and_pass_on_their_placement_and_limit():
    workers = {
        "nodeSelector": {"disk": "ssd"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
        "resources": {"limits": {"memory": "1Gi"}},
    }
    (lab, shop, made), _ = read(pool(namespace="lab"), pool(spec={"template": workers}, namespace="shop"), template())
    assert (lab.metadata.name, made.spec.pool, made.spec.task.limits.memory) == ("lab-gold", "shop-gold", "1Gi")
    assert (shop.spec.node_selector, shop.spec.tolerations) == ({"disk": "ssd"}, ("spot",))


@pytest.mark.parametrize(
    "choice",
    [
        {"workerPoolRef": {"name": "gold"}},
        {"workerSelector": {"matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["tin"]}]}},
    ],
)
def test_a_pool_is_also_chosen_by_reference_or_by_expression(choice):
    assert read(pool("tin"), pool(), template(**choice))[0][-1].spec.pool == "gold"


def test_convert_leaves_a_variable_and_a_ko_image_that_apply_refuses():
    documents = pool(spec={"replicas": "${N}"}), template(container(image="ko://example.com/app"))
    context = ReadContext()
    sources = read_data("ate.yaml", yaml.safe_dump_all(documents).encode(), context).sources
    assert (sources[0].value["spec"]["workers"], len(context.warnings)) == ("${N}", 2)
    with pytest.raises(Invalid, match=r"spec.replicas: \$\{N\} is not set"):
        read(*documents)
    with pytest.raises(Invalid, match=r"--image ko://example\.com/app="):
        read(*documents, environment={"N": "3"})
    (gold, made), _ = read(*documents, environment={"N": "3"}, images={"ko://example.com/app": "app:2"})
    assert (gold.spec.workers, made.spec.task.image) == (3, "app:2")


def test_only_substrates_documents_have_their_variables_filled_in():
    job = {"apiVersion": "berth/v1", "kind": "Job", "metadata": {"name": "j"}, "spec": {"task": {"command": ["${N}"]}}}
    (_, made), _ = read(pool(spec={"replicas": "${N}"}), job, environment={"N": "3"})
    assert made.spec.task.command == ("${N}",)


def test_a_secret_beside_them_needs_its_variable():
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"api": "${KEY}"}}
    with pytest.raises(Invalid, match=r"stringData.api: \$\{KEY\} is not set"):
        read(secret, pool())
    assert read(secret, pool(), environment={"KEY": "k"})[0][0].spec.data == {"api": "k"}


def test_a_gvisor_sandbox_config_gives_one_warning():
    config = resource("SandboxConfig", "gvisor", {"sandboxClass": "gvisor", "default": True, "assets": {"amd64": {}}})
    manifests, warnings = read(config)
    assert (manifests, len(warnings)) == ([], 1)


@pytest.mark.parametrize(
    ("documents", "cause"),
    [
        ([resource("SandboxConfig", "vm", {"sandboxClass": "microvm"})], "sandboxClass: Berth has no microVM"),
        ([pool(spec={"sandboxClass": "microvm"})], "microVM"),
        ([template(sandboxClass="microvm")], "microVM"),
        ([template(sandbox_config={"sandbox_class": "SANDBOX_CLASS_MICROVM"})], "microVM"),
        ([pool(spec={"template": {"resources": {"limits": {"nvidia.com/gpu": 1}}}})], "no device"),
        ([pool(), template(workerSelector={"matchLabels": {"tier": "tin"}})], "no WorkerPool"),
        ([template(snapshotsConfig={"onCommit": "Data"})], "one durableDir"),
        ([template(container(**MOUNTED), volumes=[{"name": "data", "image": {"reference": "a"}}])], "no such volume"),
        ([template(container(**MOUNTED), volumes=[{"name": "data", "externalVolumeTemplate": {}}])], "capacity"),
        ([template(container(securityContext={"capabilities": {"drop": ["ALL"]}}))], "securityContext"),
        ([template(egressPolicy={"deny": "all"})], "outbound"),
        ([resource("Atespace", "shop", {})], 'nothing would act on "Atespace"'),
    ],
)
def test_what_would_change_behaviour_is_refused(documents, cause):
    with pytest.raises(Invalid, match=cause):
        read(*documents)


def test_an_unset_variable_between_brackets_is_named():
    text = """\
metadata: {atespace: shop, name: cart}
containers:
- name: cart
  image: example.com/cart:1
  command: [run, it's ${MODE}, "${MODE}"]
snapshotsConfig: {location: gs://${BUCKET}/cart}
"""
    with pytest.raises(Invalid, match=r"ate.yaml:5: .*\$\{MODE\} is not set"):
        read(text)
    (left,), _ = read(text, verb="convert")
    assert left.spec.task.command == ("run", "it's ${MODE}", "${MODE}")
    (filled,), _ = read(text, environment={"MODE": "on"})
    assert filled.spec.task.command == ("run", "it's on", "on")
