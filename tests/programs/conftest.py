"""Each test has a `berth up` of its own, in a network namespace that leads only to the peer's."""

import pytest

from tests.e2e.conftest import _bytecode_cache  # noqa: F401
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.network import Network
from tests.programs import install


@pytest.fixture
def network():
    if not install.is_installed():
        pytest.fail("The real programs are not installed: run `make real-programs`.", pytrace=False)
    with Network() as network:
        yield network


@pytest.fixture
def berth(network, tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.up()
        yield cluster
