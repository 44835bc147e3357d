"""E2B's real clients, with every address that they know set to a Berth on loopback."""

import pytest

from tests.e2e.harness.e2b import E2b


@pytest.fixture
def e2b(berth, monkeypatch):
    """`e2b.Sandbox.create()` in this process, and in any that it starts, now goes to the namespace `default`."""
    tenant = E2b(berth)
    tenant.point_clients_here(monkeypatch)
    return tenant
