"""Every test here runs real daemons, and ends with `berth check`, a shutdown and a look at the host.

Tests that are marked `shares_berth` take turns with one cluster, and delete everything in place of the shutdown.
"""

import os
from contextlib import closing

import pytest

from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.faults import RunscWrapper
from tests.e2e.harness.lending import Lender
from tests.servers import postgres

PASSED = pytest.StashKey[bool]()


def pytest_configure(config):
    config.addinivalue_line("markers", "shares_berth: may be given a cluster that other tests have used and cleared")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.stash[PASSED] = True
    return result


@pytest.fixture(autouse=True)
def _bytecode_cache(monkeypatch, pytestconfig):
    """Where Python may keep no bytecode beside the source, hundreds of commands would each compile Berth anew."""
    if os.environ.get("PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE")
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(pytestconfig.cache.mkdir("bytecode")))


@pytest.fixture
def cluster(tmp_path):
    """A cluster in which nothing has been started, for a test that chooses its own machines."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def lenders(tmp_path_factory):
    def lender(start):
        return closing(Lender(lambda: tmp_path_factory.mktemp("shared"), start))

    with lender(Cluster.up) as up, lender(Cluster.server) as server:
        yield {Cluster.up: up, Cluster.server: server}


def started(request, start):
    if request.node.get_closest_marker("shares_berth"):
        with request.getfixturevalue("lenders")[start].lend(lambda: PASSED in request.node.stash) as cluster:
            yield cluster
    else:
        start(cluster := request.getfixturevalue("cluster"))
        yield cluster


@pytest.fixture
def berth(request):
    """A cluster of one `berth up`, ready for work."""
    yield from started(request, Cluster.up)


@pytest.fixture
def server(request):
    """A server with no node, so that nothing changes unless the test changes it."""
    yield from started(request, Cluster.server)


@pytest.fixture(params=["process", pytest.param("gvisor", marks=pytest.mark.gvisor)])
def runtime(request):
    return request.param


@pytest.fixture
def runsc(tmp_path):
    return RunscWrapper(tmp_path / "runsc-wrapper")


@pytest.fixture
def database():
    """A PostgreSQL server. Name it before `cluster`, so that it outlasts Berth."""
    with postgres() as server:
        yield server
