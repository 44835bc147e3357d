import pytest

from tests.sim.harness.cluster import Berth


@pytest.fixture
def berth():
    """A healthy cluster with no nodes. Every story ends by deleting everything and finding nothing left."""
    berth = Berth()
    yield berth
    berth.clear_away()


@pytest.fixture
def node(berth):
    return berth.add_node("n1")
