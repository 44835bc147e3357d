"""`make test-vm`: one machine at a time, for each release of Debian, and installations of Berth in it."""

import shutil
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

from tests.vm.image import CACHE, SUITES, image_of
from tests.vm.installation import Installation
from tests.vm.machine import Machine, Shell

# A container's whole root, for Podman.
IMAGE = """
mkdir -p /srv/busybox/bin /srv/busybox/tmp
cp /bin/busybox /srv/busybox/bin
chroot /srv/busybox /bin/busybox --install -s /bin
tar -C /srv/busybox -c . | podman import --quiet --change 'ENV PATH=/bin' - localhost/busybox
"""
# Units take a moment to go.
LEFTOVERS = """
for _ in $(seq 60); do systemctl list-units --plain --no-legend 'berth-*' | grep -q . || break; sleep 1; done
systemctl list-units --plain --no-legend 'berth-*'
find /run /run/user/* -maxdepth 1 -name 'berth-*'
find /sys/fs/cgroup -name 'berth-????????[-.]*'
nft list tables | grep berth || true
"""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(3600))


@pytest.fixture(scope="session", params=SUITES, ids="debian{}".format)
def vm(request):
    image = image_of(request.param)
    machine = Machine(Path(tempfile.mkdtemp(dir=CACHE, prefix="running-")))
    try:
        machine.boot(image)
        machine.install_berth()
        machine.run(IMAGE)
        yield machine
    finally:
        machine.power_off()
        shutil.copy(machine.folder / "console.log", CACHE / f"console-{request.param}.log")
        shutil.rmtree(machine.folder)


@pytest.fixture(scope="session")
def shells(vm):
    """The login shells of `root` and `user`."""
    with closing(Shell(vm, "root")) as root, closing(Shell(vm, "user")) as user:
        yield {"root": root, "user": user}


@contextmanager
def starting(vm, shells):
    with ExitStack() as stack:

        def start(way, **options):
            berth = Installation(vm, shells, way, **options)
            stack.callback(berth.remove)
            berth.start()
            return berth

        yield start
    assert vm.run(LEFTOVERS) == ""


@pytest.fixture
def start(vm, shells):
    """Starts Berth in one of its `WAYS`. Afterwards it is brought down, and must have left nothing."""
    with starting(vm, shells) as start:
        yield start


@pytest.fixture(scope="module")
def berth(vm, shells):
    """In root's login shell, for a whole module: a start takes most of a minute."""
    with starting(vm, shells) as start:
        yield start("login")
