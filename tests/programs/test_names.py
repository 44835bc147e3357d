"""Calls by name between real programs, on two machines that reach nothing but each other and their server."""

import re
import shutil
import socketserver
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import dns.message
import dns.rrset
import pytest
import yaml

from berth.net.addresses import API_PORT
from tests.contract.layout import Layout, remove_from_podman
from tests.contract.world import FAR, entered
from tests.e2e.cluster.test_partitions import join
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.manifests import NEVER_IDLE, document, on_node
from tests.e2e.harness.network import Network
from tests.e2e.harness.waiting import eventually
from tests.paths import EXAMPLES
from tests.programs.catalog.redis import BIN

pytestmark = pytest.mark.gvisor

TOOLS = ("grep", "hostname", "ip", "nc", "nslookup", "seq", "timeout")
REDIS = ["redis-server", "--protected-mode", "no"]
OWN_NETWORK = {"podmanOptions": ["--network=slirp4netns"]}
NETWORKS = {"gvisor": {"runtime": "gvisor"}, "slirp": OWN_NETWORK, "host": {}}
ON_PODMAN = [pytest.mark.podman, pytest.mark.slow]
TRY = 'try() { timeout 5 redis-cli -h "$1" -p "${2:-6379}" ping 2>/dev/null | grep PONG || echo closed; }\n'


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """Redis, nginx and busybox, with the libraries that they need."""
    layout, root = Layout(folder := tmp_path_factory.mktemp("image")), folder / "programs"
    layout.build("first")
    for each in ("usr/bin", "etc", "run", "var/lib/nginx", "var/log/nginx"):
        (root / each).mkdir(parents=True)
    for program in (BIN / "redis-server", BIN / "redis-cli", shutil.which("nginx")):
        shutil.copy(program, root / "usr/bin")
        for library in re.findall(r"(/\S+) \(", subprocess.check_output(["ldd", program], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    for tool in TOOLS:
        (root / "usr/bin" / tool).symlink_to("busybox")
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    layout.add(root, "/", volume="/unused")
    subprocess.run(["umoci", "config", "--image", f"{layout.path}:v1", "--config.user=0"], check=True)
    yield layout.reference
    remove_from_podman(layout.mark)


@pytest.fixture(scope="module")
def machines(image, tmp_path_factory):
    with Network() as network, Cluster(tmp_path_factory.mktemp("names")) as cluster:
        cluster.server("--host", network["server"].address, "--port", API_PORT, prefix=network["server"].prefix)
        join(cluster, network, "a", "b")
        cluster.network, cluster.image = network, image
        yield cluster


@pytest.fixture
def cluster(machines):
    yield machines
    for job in machines.names("job"):  # pytest shows this only if the test has failed.
        print(machines.status("job", job), machines.cli("logs", "job", job).stdout)
    machines.clear()
    for name in "ab":
        tables = subprocess.check_output([*machines.network[name].prefix, "nft", "list", "tables"], text=True)
        assert "names" not in tables


def redis(cluster, name, network="gvisor", namespace="default", **spec):
    task = {"image": cluster.image, "command": REDIS, "env": {"PORT": "6379"}, "stopGrace": "1s"} | NETWORKS[network]
    ready = {"ready": {"exec": ["redis-cli", "ping"], "timeout": "10s"}}
    return document("Service", name, {"task": task | ready} | spec, namespace=namespace)


def script(cluster, name, text, network, spec, **task):
    task |= {"image": cluster.image, "command": ["sh", "-c", TRY + text], "stopGrace": "1s"} | NETWORKS[network]
    return document("Job", name, {"task": task, "recovery": {"maxFailures": 1}} | spec)


def output(cluster, name, **options):
    eventually(lambda: cluster.status("job", name)["state"] in ("Succeeded", "Failed"))
    return cluster.logs("job", name, **options).split()


def has_said(cluster, name, word, **options):
    eventually(
        lambda: cluster.status("job", name)["state"] != "Pending" and word in cluster.logs("job", name, **options)
    )


@pytest.mark.podman
def test_names_on_the_hosts_network_outlast_podmans_own_writing_of_the_hosts_file(cluster):
    """A newer Podman writes it after Berth has, so only Podman's own lines are there for the first call."""
    cluster.apply(redis(cluster, "db"))
    cluster.wait("service", "db", "Running")

    text = """set -- $(grep -w db.default.svc /etc/hosts | grep -v '# berth'); try "$1" """
    cluster.apply(script(cluster, "caller", text, "host", {}))

    assert output(cluster, "caller") == ["PONG"]


@pytest.mark.parametrize("network", ["gvisor", *(pytest.param(each, marks=ON_PODMAN) for each in ("slirp", "host"))])
def test_a_task_calls_a_service_that_comes_later_on_another_node_and_no_other_namespaces(cluster, network):
    text = """
        echo waiting
        until redis-cli -h db ping >/dev/null 2>&1; do sleep 0.1; done
        for name in db DB.default db.default.svc.cluster.local open.other.svc shut.other.svc shut; do try $name; done
    """
    cluster.apply(script(cluster, "caller", text, network, on_node("a")))
    has_said(cluster, "caller", "waiting")
    others = redis(cluster, "open", namespace="other", allowFrom=["default"]), redis(cluster, "shut", namespace="other")
    cluster.apply(*others, redis(cluster, "db", network, node="b"))

    assert output(cluster, "caller") == ["waiting", "PONG", "PONG", "PONG", "PONG", "closed", "closed"]


def test_an_actor_calls_only_what_it_lists_and_keeps_its_addresses_through_a_fork_and_a_move(cluster):
    def template(name, spec, **task):
        return document("ActorTemplate", name, {"task": task, "idle": NEVER_IDLE, "warm": 0} | spec)

    def ask(actor, command):
        return cluster.client.actors.get(actor).exec(["sh", "-c", command]).stdout.split()

    cluster.apply(
        redis(cluster, "db"),
        document("ServiceAlias", "unlisted", {"to": "db"}),
        template("vault", {"access": "token"}, image=cluster.image, command=REDIS, env={"PORT": "6379"}),
        template("box", {}, passive=True, calls=["db", "vault"]),
        document("Actor", "vault", {"template": "vault"}),
        document("Actor", "box", {"template": "box"}),
    )
    ping = f"timeout 60 {BIN}/redis-cli -h $name ping 2>/dev/null || echo closed"
    assert cluster.status("actor", "vault")["state"] == "Suspended"
    assert ask("box", f"for name in db vault unlisted; do {ping}; done") == ["PONG", "PONG", "closed"]
    addresses = " ".join(ask("box", "getent ahostsv4 db vault | grep STREAM")[::3])

    first = cluster.status("actor", "box")["instances"][0]["node"]
    cluster.cli("node", "cordon", first)
    cluster.cli("actor", "suspend", "box")
    cluster.cli("actor", "fork", "box", "twin")
    for actor in ("box", "twin"):
        assert ask(actor, f"for name in {addresses}; do {ping}; done") == ["PONG", "PONG"]
        assert cluster.places("actor", actor) != [first]
    cluster.cli("node", "uncordon", first)


@pytest.mark.parametrize("network", ["gvisor", *(pytest.param(each, marks=ON_PODMAN) for each in ("slirp", "host"))])
def test_a_gangs_members_reach_each_other_at_any_port_and_again_after_a_retry(cluster, network):
    # Each tells the other the address of its own host name, as collective libraries do.
    text = """
        peer=pair-$((1 - RANK)) port=$((7000 + RANK)) peers_port=$((7001 - RANK))
        redis-server --protected-mode no --port $port >/dev/null &
        own=$(ip -o -4 address | grep -v ' lo ' | grep -o 'inet [0-9.]*') && own=${own#inet }
        [ "$(hostname)" = $BERTH_MEMBER ] && grep -q "^$own.* *$BERTH_MEMBER" /etc/hosts && echo named
        redis-cli -h $peer -p $peers_port set peer $own
        until theirs=$(redis-cli -p $port get peer 2>/dev/null) && [ "$theirs" ]; do sleep 0.1; done
        try $theirs $peers_port; try $peer.pair $peers_port; try $MASTER_ADDR 7000
        echo done
        [ $RANK = 0 ] && redis-cli -p 7000 rpush finished 0 >/dev/null
        [ $RANK = 1 ] && [ "$(redis-cli -h $peer -p 7000 incr runs)" = 1 ] &&
            redis-cli -h $peer -p 7000 blpop finished 0 && exit 1
        while :; do redis-cli -h $peer -p $peers_port set peer $own >/dev/null 2>&1; sleep 0.2; done
    """
    groups = [
        {"name": node, "task": script(cluster, "pair", text, network, {})["spec"]["task"]} | on_node(node)
        for node in "ab"
    ]
    cluster.apply(document("Job", "pair", {"groups": groups}))

    eventually(lambda: cluster.status("job", "pair")["failures"] and len(cluster.places("job", "pair")) == 2)
    for index in (0, 1):
        has_said(cluster, "pair", "done", index=index)
        said = cluster.logs("job", "pair", index=index).split()
        assert said[: said.index("done")] == ["named"] * (network != "host") + ["OK", "PONG", "PONG", "PONG"]


@pytest.mark.parametrize("runtime", ["gvisor", pytest.param("runc", marks=pytest.mark.podman)])
@pytest.mark.slow
def test_kubernetes_files_with_services_work_unchanged_even_with_the_server_away(cluster, runtime, tmp_path):
    documents = list(yaml.safe_load_all((EXAMPLES / "migrating/services.yaml").read_text()))
    for each in documents:
        each.get("spec", {}).get("template", {}).get("spec", {})["runtimeClassName"] = runtime
    (file := tmp_path / "file.yaml").write_text(yaml.safe_dump_all(documents))
    images = (f"--image=docker.io/library/{name}={cluster.image}" for name in ("nginx", "redis"))
    cluster.cli("apply", "-f", file, *images)
    server, *nodes = cluster.machines

    def pages():
        return {fetch(nodes[0].router, "GET", "/", headers={"Host": "front.default"}).body for _ in range(4)}

    assert pages() == {b"blue\n", b"green\n"}
    text = """
        wget -qO- green:9090; wget -qO- green:8080 2>/dev/null || echo closed
        redis-cli -h store-0.stores set word copied
        until redis-cli -h store-1.stores.default.svc.cluster.local get word | grep copied; do sleep 0.1; done
        nslookup -type=a stores | grep -c ^Name
    """
    cluster.apply(script(cluster, "caller", text, "gvisor" if runtime == "gvisor" else "slirp", {}))
    assert output(cluster, "caller") == ["green's", "status", "closed", "OK", "copied", "2"]

    cluster.cli("apply", "-f", EXAMPLES / "migrating/ingress.yaml")

    def through_the_ingress():
        asked = [(node, path) for node in nodes for path in ("/", "/green", "/status")]
        return [fetch(node.router, "GET", path, headers={"Host": "pages.example.com"}).body for node, path in asked]

    routed = [b"blue\n", b"green\n", b"green's status\n"] * 2
    assert through_the_ingress() == routed

    server.kill()
    for node in nodes:
        node.kill()
        node.launch()

    def pages_again():
        try:
            return through_the_ingress() == routed
        except OSError:
            return False

    eventually(pages_again)
    assert fetch(nodes[0].router, "GET", "/", headers={"Host": "front.default"}).status == 401  # It has no Ingress.
    server.start()


@pytest.mark.parametrize("network", ["gvisor", pytest.param("slirp", marks=pytest.mark.podman)])
@pytest.mark.slow
def test_no_door_of_a_node_leads_to_another_namespace(cluster, network):
    a, b = (cluster.network[name].address for name in "ab")
    cluster.apply(redis(cluster, "db"), redis(cluster, "shut", "host", "other", tcpPort=6400, node="a"))
    cluster.client.wait("service", "shut", "Running", namespace="other")
    eventually(lambda: subprocess.run([BIN / "redis-cli", "-h", b, "-p", "6400", "ping"]).returncode == 0)
    text = f"""
        try $DB_HOST $DB_PORT
        try {a} 6400; try {b} 6400; try {a} 6379; try $DB_HOST 6379
        nc -w 5 {b} 7401 </dev/null 2>/dev/null || echo closed
    """
    spec = on_node("a") | {"dependsOn": {"db": "running"}}
    cluster.apply(
        script(cluster, "caller", text, network, spec, **({"outbound": "allow"} if network == "gvisor" else {}))
    )

    assert output(cluster, "caller") == ["PONG", *["closed"] * 5]


@contextmanager
def resolver_at(site):
    """It stands in for the machine's own, at that one's address within the site. Every name is at `FAR`."""
    address, asked = re.findall(r"^nameserver +([0-9.]+)", Path("/etc/resolv.conf").read_text(), re.MULTILINE)[0], []

    class Answering(socketserver.BaseRequestHandler):
        def handle(self):
            response = dns.message.make_response(query := dns.message.from_wire(self.request[0]))
            asked.append(name := query.question[0].name.to_text())
            response.answer.append(dns.rrset.from_text(name, 0, "IN", "A", FAR))
            self.request[1].sendto(response.to_wire(), self.client_address)

    site.ip(f"address replace {address}/32 dev lo")
    with entered(site.path):
        server = socketserver.UDPServer((address, 53), Answering)
    with server, ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever)
        try:
            yield asked
        finally:
            server.shutdown()


@pytest.mark.parametrize("network", ["gvisor", *(pytest.param(each, marks=ON_PODMAN) for each in ("slirp", "host"))])
@pytest.mark.slow
def test_with_its_agent_down_a_task_resolves_outside_names_and_its_calls_reach_nobody_else(cluster, network):
    text = f"""
        outside() {{ nslookup -type=a $1 | grep -o {FAR}; }}
        redis-server --protected-mode no >/dev/null &
        until redis-cli ping >/dev/null 2>&1 && redis-cli -h db ping >/dev/null 2>&1; do sleep 0.1; done
        found=$(grep -m1 db.default /etc/hosts || nslookup -type=a db)
        address=$(echo "$found" | grep -oE '(127|24[89]|25[01])[.][0-9.]+')
        outside up.test
        redis-cli -h $address blpop never 0 >/dev/null 2>&1
        try $address; outside down.test
        until redis-cli -h $address ping 2>/dev/null | grep PONG; do sleep 0.1; done
    """
    node, rule = cluster.machines[1], {"outbound": "allow"} if network == "gvisor" else {}
    with resolver_at(cluster.network["a"]) as asked:
        cluster.apply(redis(cluster, "db", node="b"))
        cluster.wait("service", "db", "Running")
        cluster.apply(script(cluster, "caller", text, network, on_node("a"), **rule))
        has_said(cluster, "caller", FAR)
        node.kill()
        eventually(lambda: "down.test." in asked)
        node.start()

        assert output(cluster, "caller") == [FAR, "closed", FAR, "PONG"]


@pytest.mark.slow
def test_a_namespace_that_is_no_longer_allowed_loses_its_connections(cluster):
    cluster.apply(redis(cluster, "db", namespace="other", allowFrom=["default"]))
    cluster.client.wait("service", "db", "Running", namespace="other")
    text = (
        """{ printf 'PING\\r\\n'; sleep 600; } | { nc db.other.svc 6379 2>/dev/null; try db.other.svc; echo over; }"""
    )
    cluster.apply(script(cluster, "caller", text, "gvisor", {}))
    has_said(cluster, "caller", "PONG")

    cluster.apply(redis(cluster, "db", namespace="other"))

    has_said(cluster, "caller", "over")
    assert cluster.logs("job", "caller").split() == ["+PONG", "closed", "over"]


@pytest.mark.slow
def test_the_example(cluster):
    cluster.cli("apply", "-f", EXAMPLES / "names.yaml")
    asked = cluster.cli("actor", "exec", "clerk", "--", "curl", "--silent", "localhost:8080")

    assert output(cluster, "visitor") == ["Open", "until", "six."]
    assert asked.stdout == "The archive says: Founded in 1911.\n"


@pytest.mark.slow
def test_replicas_have_their_own_host_names_and_a_wrong_target_port_shows_in_why(cluster):
    db = redis(cluster, "db", replicas=2)
    db["spec"]["task"]["command"] = ["sh", "-c", f"hostname; exec {' '.join(REDIS)} >/dev/null"]
    cluster.apply(db, document("ServiceAlias", "front", {"to": "db", "ports": [{"port": 6379, "targetPort": 6380}]}))
    eventually(lambda: sorted(cluster.logs("service", "db").split()) == ["db-0", "db-1"])
    cluster.wait("service", "db", "Running")

    cluster.apply(script(cluster, "caller", "redis-cli -h front ping; redis-cli -h front -p 1 ping", "gvisor", {}))

    for port in (6380, 1):
        eventually(lambda port=port: f"port {port} was refused" in cluster.cli("why", "servicealias", "front").stdout)
