import pytest
from e2b import Sandbox

from tests.e2e.harness.e2b import E2b

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]


def test_a_sandbox_is_an_actor_until_it_is_killed(berth, e2b):
    sandbox = Sandbox.create(envs={"TOKEN": "hidden"})

    assert berth.status("actor", sandbox.sandbox_id)["state"] == "Running"
    assert "hidden" not in str(berth.client.get("actor", sandbox.sandbox_id))
    assert Sandbox.connect(sandbox.sandbox_id).is_running()
    assert e2b.envd(sandbox, "GET", "/health", headers={"X-Access-Token": ""}).status == 401
    assert E2b(berth, "other").api("DELETE", f"/sandboxes/{sandbox.sandbox_id}").status == 404
    assert e2b.key in berth.cli("e2b", "env").stdout
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert not sandbox.kill()
