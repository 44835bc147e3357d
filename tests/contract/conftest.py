import shutil
import subprocess
from contextlib import AsyncExitStack
from secrets import token_hex

import pytest

from berth.agent.linux import cgroups
from berth.agent.runtimes.gvisor.images.host_image import host_image
from tests.contract.layout import Layout, remove_from_podman
from tests.contract.node import Node
from tests.contract.world import world_around_this_thread

GVISOR, PODMAN = pytest.param("gvisor", marks=pytest.mark.gvisor), pytest.param("podman", marks=pytest.mark.podman)
FLAVORS = ["process", "process-no-cgroups", "process-v2", GVISOR, PODMAN]


@pytest.fixture(autouse=True)
def _eager_spares(monkeypatch):
    """A spare sandbox gives way to other work, and the tests beside this one are such work."""
    monkeypatch.setattr(cgroups, "BACKGROUND_SHARES", 1024)
    monkeypatch.setattr(cgroups, "BACKGROUND_WEIGHT", 100)


@pytest.fixture(scope="session")
def empty_image(tmp_path_factory):
    """With the host's programs mounted in it, a container runs what the other runtimes' tasks run."""
    root, mark = tmp_path_factory.mktemp("image"), token_hex(4)
    for name in ("app", "tmp"):
        (root / name).mkdir()
        (root / name).chmod(0o1777)
    root.chmod(0o755)
    for name, target in host_image().links.items():
        (link := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(target)
    archive = subprocess.run(["tar", "-C", root, "-c", "."], capture_output=True, check=True).stdout
    changes = [f"ENV PATH={host_image().environment['PATH']}", "WORKDIR /app", f"LABEL berth.test={mark}"]
    command = ["podman", "import", "--quiet", *(f"--change={change}" for change in changes), "-", f"berth-test-{mark}"]
    subprocess.run(command, input=archive, capture_output=True, check=True)
    yield f"localhost/berth-test-{mark}"
    remove_from_podman(mark)


@pytest.fixture
def layout(tmp_path):
    if missing := [tool for tool in ("busybox", "skopeo", "umoci") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    if subprocess.run(["ldd", shutil.which("busybox")], capture_output=True).returncode == 0:
        pytest.skip("this busybox is not static: install busybox-static")
    layout = Layout(tmp_path)
    layout.build("first")
    yield layout
    remove_from_podman(layout.mark)


@pytest.fixture
async def new_node(tmp_path, request):
    """Makes installations, each of which must leave the host as it found it."""
    nodes = []

    async def make(flavor):
        # Too long for a socket's path, and with the characters that mount options and image names give a sense.
        node = Node(flavor, tmp_path / f"data {len(nodes)}, with: {'long ' * 20}name")
        if flavor == "podman":
            node.image = request.getfixturevalue("empty_image")
        await node.restart()
        nodes.append(node)
        return node

    yield make
    async with AsyncExitStack() as clean_ups:
        for node in nodes:
            clean_ups.push_async_callback(node.clean_up)


@pytest.fixture(params=FLAVORS)
async def node(request, new_node):
    return await new_node(request.param)


@pytest.fixture(params=[GVISOR, PODMAN])
async def boxed(request, layout, new_node):
    """A runtime whose tasks have a root of their own. Its containers go before the layout's image does."""
    return await new_node(request.param)


@pytest.fixture
async def podman(new_node):
    return await new_node("podman")


@pytest.fixture
async def gvisor(new_node):
    return await new_node("gvisor")


@pytest.fixture
async def world(tmp_path):
    async with world_around_this_thread(tmp_path) as world:
        yield world
