"""Eclipse Ankaios's quick start with its own kind of manifest, and then an update of a program that exits badly."""

import json

import pytest

from tests.contract.node import free_port
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.waiting import eventually
from tests.e2e.services.test_podman import image  # noqa: F401 (a fixture)
from tests.paths import EXAMPLES

pytestmark = pytest.mark.podman

EXAMPLE = EXAMPLES / "migrating/ankaios.yaml"


def test_the_quick_start_and_an_update_whose_old_instance_exits_slowly_and_badly(cluster, image, tmp_path):  # noqa: F811
    port, file = free_port(), tmp_path / "state.yaml"
    file.write_text(EXAMPLE.read_text().replace("8081", str(port)))
    apply = ("apply", "-f", file, "--image", f"docker.io/library/busybox={image}")

    def page():
        return eventually(lambda: _page(port))

    def status():
        return cluster.status("service", "dashboard")

    cluster.server()
    cluster.cli(*apply, "--no-wait")
    assert status()["state"] == "Pending"
    cluster.agent("agent_A")
    (old,) = (each["attempt"] for each in cluster.wait("service", "dashboard", "Running")["instances"])
    assert page() == b"<p>speed</p>\n<p>charge</p>\n"
    assert "Running" in cluster.cli("get", "services").stdout

    file.write_text(file.read_text().replace("charge", "range"))
    applied = cluster.cli(*apply)

    (new,) = (each["attempt"] for each in status()["instances"])
    assert f"(attempt {old}, generation 1) removed" in applied.stdout
    assert f"(attempt {new}, generation 2) is Running" in applied.stdout
    assert (page(), status()["restarts"]) == (b"<p>speed</p>\n<p>range</p>\n", 0)
    assert old not in json.dumps(status())
    described = cluster.client.describe("service", "dashboard")
    assert [(past["attempt"], past["reason"]) for past in described["history"]] == [(old, "Stopped")]
    assert cluster.cli("logs", "service", "dashboard", "--previous").stdout == "leaving with 3\n"

    cluster.cli("delete", "-f", file)
    events = list(cluster.client.events(kind="service", name="dashboard"))
    about = [event["attempt"] for event in events]
    assert old not in about[about.index(new) :]
    assert "Failed" not in applied.stdout + applied.stderr + json.dumps(events)
    assert cluster.names("service") == []


def _page(port):
    """Podman's forwarder takes a connection before the program listens."""
    try:
        return fetch(("127.0.0.1", port), "GET", "/").body
    except ConnectionError:
        return None
