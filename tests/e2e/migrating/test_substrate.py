"""Agent Substrate's counter tutorial with its own kind of manifest, and then a restore that fails."""

import pytest

from berth.model.errors import BerthError
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.waiting import PATIENCE_S
from tests.e2e.services.test_podman import image  # noqa: F401 (a fixture)
from tests.paths import EXAMPLES

pytestmark = pytest.mark.gvisor

EXAMPLE = EXAMPLES / "migrating/substrate.yaml"


def test_the_counter_tutorial_and_a_failed_restore_on_the_only_worker(cluster, runsc, image):  # noqa: F811
    def count(name):
        host = f"{name}.tally.actors.resources.substrate.ate.dev"
        return fetch(cluster.router, "POST", "/cgi-bin/count", headers={"Host": host}).body.decode().split()

    node = cluster.up(env=runsc.env)
    cluster.cli("apply", "-f", EXAMPLE, "--image", f"ko://example.com/tally={image}", env={"WORKERS": "1"})
    for name in "ab":
        cluster.cli("actor", "create", name, "-n", "tally", "--template", "tally")
    assert [count("a"), count("a")] == [["a", "1"], ["a", "2"]]
    snapshot = cluster.client.suspend("a", namespace="tally")["status"]["snapshot"]["id"]

    with runsc.before("restore", "echo 'the image is sulking' >&2; exit 128"):
        with pytest.raises(BerthError, match="After"):
            cluster.client.resume("a", namespace="tally", timeout_s=0)  # The caller leaves, and prompts nothing.
        status = cluster.client.wait("actor", "a", "Crashed", namespace="tally", timeout_s=PATIENCE_S)["status"]

    assert (status["reason"], "the image is sulking" in status["message"]) == ("RestoreFailed", True)
    assert cluster.workers("tally") == [None]
    assert count("b") == ["b", "1"]
    assert snapshot in node.snapshots()
    cluster.client.resume("a", namespace="tally")
    assert count("a") == ["a", "3"]
