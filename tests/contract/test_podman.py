"""What is particular to Podman: published ports, options passed through, and the way back to the node."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from berth.agent.host import HostError
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.delegation import own_cgroup_for_tasks
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common.ports import Ports
from berth.agent.runtimes.podman import tool
from berth.agent.runtimes.podman.runtime import PodmanRuntime
from berth.model.api.status import Reason
from berth.model.attempts import Address
from berth.model.names import Key, Kind
from berth.model.spec.tasks import OWN_NETWORK, Companion, Mount, PortMapping
from tests import hosts
from tests.contract.node import free_port
from tests.contract.test_images import registry

__all__ = ["registry"]

pytestmark = pytest.mark.podman

SERVE = 'echo "$PORT" >port; exec python3 -S -m http.server "$PORT"'
CALL = """
import os, socket, urllib.parse
server = urllib.parse.urlsplit(os.environ["BERTH_SERVER"]).netloc
for address in (os.environ["MY_DB_ADDR"], os.environ["MY_DB_HOST"] + ":" + os.environ["MY_DB_PORT"], server):
    print(socket.create_connection(address.split(":")).makefile().read(), end=" ")
print(os.environ["OTHER_HOST"])
"""


@pytest.fixture
def podman(layout, podman):
    """Its containers go before the layout's image does."""
    return podman


@pytest.fixture(params=["podman", "berth"])
def slirp(request, monkeypatch):
    """Who starts slirp4netns. For Podman 6 Berth does, in a way that every Podman can join."""
    if request.param == "berth":
        monkeypatch.setattr(tool, "version", lambda: (6, 0))
        monkeypatch.setattr(tool, "unsuitable", lambda _: None)


async def test_a_service_with_ports_is_reached_at_the_first_and_across_a_restart(slirp, podman):
    ports = (PortMapping(host=free_port(), container=80), PortMapping(host=free_port(), container=81))
    attempt = await podman.start(podman.launch("sh", "-c", SERVE, ports=ports, service=True))
    assert podman.addresses[attempt] == Address("127.0.0.1", ports[0].host)
    await podman.restart()
    assert await podman.runtime.adopt(podman.launches[attempt]) == podman.addresses[attempt]
    assert await podman.get(attempt, "/port") == "80\n"
    await podman.runtime.destroy(attempt)
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", ports[0].host)


@pytest.mark.slow
async def test_a_port_that_is_taken_is_refused_in_podmans_words(slirp, podman):
    async with await asyncio.start_server(print, "127.0.0.1", port := free_port()):
        error = await podman.refusal(podman.launch("true", ports=(PortMapping(host=port, container=80),)))
    assert (error.reason, "in use" in str(error)) == (Reason.START_FAILED, True)


async def test_a_port_published_by_an_option_is_published(slirp, podman):
    options = ("-p", f"127.0.0.1:{(port := free_port())}:80")
    attempt = await podman.start(podman.launch("sh", "-c", SERVE, env={"PORT": "80"}, podman_options=options))
    assert await podman.get(attempt, "/port") == "80\n"
    podman.addresses[attempt] = Address("127.0.0.1", port)
    assert await podman.get(attempt, "/port") == "80\n"


@pytest.mark.parametrize(
    ("slirp", "network"),
    [("podman", "host"), ("podman", "ports"), ("podman", "option"), ("berth", "ports")],
    indirect=["slirp"],
)
async def test_dependencies_and_the_api_can_be_reached_from_inside(slirp, podman, network):
    def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1", port := free_port()):
        env = {"MY_DB_HOST": "127.0.0.1", "MY_DB_PORT": str(port), "MY_DB_ADDR": f"127.0.0.1:{port}"}
        env |= {"BERTH_SERVER": f"http://127.0.0.1:{port}", "OTHER_HOST": "127.0.0.1"}
        ports = (PortMapping(host=free_port(), container=80),) if network == "ports" else ()
        options, after = (OWN_NETWORK,) if network == "option" else (), (Key.of(Kind.SERVICE, "my-db"),)
        ending = await podman.run(
            "python3", "-S", "-c", CALL, env=env, ports=ports, podman_options=options, after=after
        )
    assert ending == (Exit(0), "hello hello hello 127.0.0.1\n")


async def test_an_own_network_is_shared_by_companions_and_closed_to_the_nodes_loopback(slirp, podman):
    async with await asyncio.start_server(print, "127.0.0.1", port := free_port()):
        script = f"import socket; print(socket.socket().connect_ex(('10.0.2.2', {port})) > 0, end=' ')"
        look = f'python3 -S -c "{script}"; grep -c 10.0.2.3 /etc/resolv.conf; echo ready; exec sleep 600'
        web = Companion(name="web", image=podman.image, command=("sh", "-c", SERVE), mounts=podman.launch().task.mounts)
        attempt = await podman.script(look, ports=(PortMapping(host=free_port(), container=80),), companions=(web,))
        assert "True 1\n" in podman.log(attempt)
    assert await podman.get(attempt, "/port") == "80\n"


async def test_options_override_the_defaults(podman):
    name = f"mine-{podman.home.installation}"
    options = ("--network", "none", "--hostname=box", "--name", name, "-w", "/tmp", "--init=false")
    script = "ls /sys/class/net | grep -c '^eth'; uname -n; cat /tmp/note; echo $$"
    ending = await podman.run("sh", "-c", script, files={"note": "pid "}, podman_options=options)
    assert ending == (Exit(0), "0\nbox\npid 1\n")
    assert hosts.containers(podman.home.installation) == [name]


async def test_a_container_that_removes_itself_still_has_its_exit_code(podman):
    assert (await podman.run("sh", "-c", "sleep 1; exit 3", podman_options=("--rm",)))[0] == Exit(3)


async def test_an_unknown_option_is_refused_in_podmans_words(podman):
    error = await podman.refusal(podman.launch("true", podman_options=("--no-such-flag",)))
    assert (error.reason, "unknown flag: --no-such-flag" in str(error)) == (Reason.START_FAILED, True)


async def test_a_bad_image_is_the_tasks_fault(podman, layout):
    for image, sign in (
        ("Not An Image", "Podman says"),
        ("--help", "Podman says"),
        (f"oci:{layout.path}:v2", "Its tags are: v1"),
    ):
        error = await podman.refusal(podman.launch("true", image=image))
        assert (error.reason, sign in str(error)) == (Reason.START_FAILED, True)
    error = await podman.refusal(podman.launch("true", image="localhost/absent", podman_options=("--pull=never",)))
    assert "image not known" in str(error)


async def test_a_short_name_is_docker_hubs_and_no_other_registrys(podman, layout, registry):
    """The registry on loopback stands in for Docker Hub."""
    place, name = registry.reference.partition("/")[0], f"app-{podman.home.installation}"
    with (Path.home() / ".config/containers/registries.conf").open("a") as settings:
        print(f'[[registry]]\nprefix = "docker.io"\nlocation = "{place}"\ninsecure = true', file=settings)
    namesake = f"elsewhere.example/{name}:v1"
    await asyncio.to_thread(subprocess.run, ("podman", "tag", podman.image, namesake), check=True)

    for _ in range(2):
        assert await podman.run("cat", "index.html", image=f"{name}:v1") == (Exit(0), "first")

    assert registry.requests.count(f"/v2/library/{name}/manifests/v1") == 1


async def words_of(podman, launch):
    """Those with which Podman was asked for its container."""
    name = f"berth-{podman.home.installation}-podman-{await podman.start(launch)}"
    inspect = ("podman", "container", "inspect", "--format={{json .Config.CreateCommand}}", name)
    return json.loads(await asyncio.to_thread(subprocess.check_output, inspect))


async def test_mounts_are_labelled_for_selinux_but_the_systems_files_are_not(podman, layout, tmp_path):
    async def labels(*folders):
        mounts = tuple(Mount(host=str(each), path=f"/mounted{index}") for index, each in enumerate(folders))
        words = await words_of(podman, podman.launch("true", image=layout.reference, mounts=mounts))
        relabelled = ["relabel=shared" in word for word in words if "/mounted" in word]
        return relabelled, "--security-opt=label=disable" in words

    (data := tmp_path / "data").mkdir()
    assert await labels(data) == ([True], False)
    assert await labels(data, "/usr/share") == ([True, False], True)


async def test_podmans_limit_on_processes_is_lifted_only_where_there_is_no_controller_for_it(podman):
    assert "--pids-limit=0" not in await words_of(podman, podman.launch("true"))
    await podman.runtime.destroy("attempt0")
    await podman.runtime.close()
    cgroups = CgroupTree(own_cgroup_for_tasks().without("pids"), podman.home.installation)
    podman.runtime = PodmanRuntime(
        podman.home, cgroups, Ports(), podman.assigner, podman.disks, ClusterNames(podman.home.folder)
    )
    assert "--pids-limit=0" in await words_of(podman, podman.launch("true"))


async def test_opening_dev_stderr_loses_no_output_whoever_the_user(podman):
    script = "echo one; echo two >/dev/stderr; echo three >/dev/stdout"
    assert await podman.run("sh", "-c", script, user="4321") == (Exit(0), "one\ntwo\nthree\n")


async def test_the_agents_proxies_stay_outside(podman, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://me:secret@127.0.0.1:1")
    assert "secret" not in (await podman.run("env"))[1]


async def test_a_container_is_below_the_agents_cgroup_in_every_hierarchy(podman):
    await podman.script("echo ready; exec sleep 600")
    (pid,) = (pid for pid, command in podman.processes().items() if command.startswith("sleep"))
    own, its = (
        dict(line.split(":")[::2] for line in Path(f"/proc/{each}/cgroup").read_text().split())
        for each in ("self", pid)
    )
    for hierarchy, place in own.items():
        below = place.removesuffix("/berth-agent").rstrip("/")
        name = f"berth-{podman.home.installation}"
        assert its[hierarchy].startswith((f"{below}/{name}-podman-", f"{below}/{name}-tasks/ns-default/{name}-podman-"))


async def test_a_container_with_no_attempt_is_a_leak(podman):
    await podman.run("true")
    labels = (f"--label=berth.installation={podman.home.installation}", "--label=berth.attempt=lost")
    create = ("podman", "create", "--network=none", *labels, podman.image, "true")
    stray = (await asyncio.to_thread(subprocess.check_output, create, text=True)).strip()
    try:
        assert (await podman.runtime.inventory())[""] == [f"container berth-{podman.home.installation}-podman-lost"]
    finally:
        await asyncio.to_thread(subprocess.check_output, ("podman", "rm", stray))


async def test_there_are_no_checkpoints(podman):
    with pytest.raises(HostError, match="no snapshots"):
        await podman.runtime.checkpoint("attempt0", "snapshot")
