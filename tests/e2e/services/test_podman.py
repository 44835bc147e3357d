"""Containers, from an image that the test builds."""

import json
import shutil
import subprocess
from pathlib import Path
from secrets import token_hex

import pytest
import yaml

from tests import hosts
from tests.contract.layout import Layout, remove_from_podman
from tests.contract.node import free_port
from tests.e2e.actors.test_health import slow_registry
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.puppets import apply_file
from tests.e2e.harness.waiting import eventually
from tests.paths import EXAMPLES

__all__ = ["slow_registry"]

pytestmark = pytest.mark.podman

EXAMPLE = EXAMPLES / "podman.yaml"


@pytest.fixture
def image(cluster, tmp_path):
    if missing := [tool for tool in ("busybox", "skopeo", "umoci") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    if subprocess.run(["ldd", shutil.which("busybox")], capture_output=True).returncode == 0:
        pytest.skip("this busybox is not static: install busybox-static")
    (tmp_path / "image").mkdir()
    layout = Layout(tmp_path / "image")
    cluster.clean_ups.callback(remove_from_podman, layout.mark)
    layout.build("first")
    return layout.reference


@pytest.mark.slow
def test_the_example_is_served_at_its_port_through_a_restart_and_an_update(berth, image):
    # The test's own image stands in for nginx, which would have to be pulled.
    example, port = yaml.safe_load(EXAMPLE.read_text()), free_port()
    task, page = example["spec"]["task"], "/usr/share/nginx/html/index.html"
    task |= {"image": image, "user": "0", "command": ["httpd", "-f", "-h", str(Path(page).parent)]}
    task["ports"][0]["host"] = port

    def pages():
        addresses = berth.router, ("127.0.0.1", port)
        return [fetch(each, "GET", "/", headers={"Host": "nginx.default.localhost"}).body for each in addresses]

    apply_file(berth, example)
    assert pages() == [b"<h1>Hello from a container</h1>\n"] * 2
    containers = hosts.containers(berth.node.installation)

    berth.node.kill()
    berth.node.start()
    assert pages() == [b"<h1>Hello from a container</h1>\n"] * 2
    assert hosts.containers(berth.node.installation) == containers

    task["files"][page] = "Ahoy"
    assert "removed" in apply_file(berth, example).stdout
    assert (pages(), berth.status("service", "nginx")["restarts"]) == ([b"Ahoy"] * 2, 0)


def test_a_container_has_its_mounts_secret_and_dependency_and_an_exit_code(berth, image, tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    (tmp_path / "in/note").write_text("a note")
    value, script = token_hex(12), 'wget -qO- "http://$SITE_ADDR/" >/out/page; cat /in/note; echo "$KEY" >/out/key; '
    site = {"image": image, "command": ["httpd", "-f", "-p", "127.0.0.1:$(PORT)"], "ready": {"http": "/"}}
    visitor = job(
        "visitor",
        script + "(: >/in/new) 2>/dev/null || exit 3",
        runtime="podman",
        image=image,
        user="0",
        env={"KEY": {"secret": "keys", "key": "key"}},
        mounts=[
            {"host": str(tmp_path / "in"), "path": "/in", "readOnly": True},
            {"host": str(tmp_path / "out"), "path": "/out"},
        ],
    )
    visitor["spec"]["dependsOn"] = {"site": "running"}

    berth.apply(
        document("Secret", "keys", {"data": {"key": value}}), document("Service", "site", {"task": site}), visitor
    )

    status = eventually(lambda: (now := berth.status("job", "visitor"))["state"] in ("Failed", "Succeeded") and now)
    assert (status["reason"], status["exitCode"], berth.logs("job", "visitor")) == ("Exited", 3, "a note")
    assert [(tmp_path / "out" / name).read_text() for name in ("page", "key")] == ["first", f"{value}\n"]
    assert value not in json.dumps(berth.client.describe("job", "visitor"))


@pytest.mark.slow
def test_a_pull_that_outlasts_the_start_timeout_goes_on_and_shows_its_progress(cluster, slow_registry, tmp_path):
    def pulled_mib():
        status = cluster.status("job", "slow")
        return float(status["message"].split()[-4]) if status["reason"] == "Preparing" else 0

    cluster.clean_ups.callback(subprocess.run, ["podman", "rmi", slow_registry.reference], capture_output=True)
    cluster.up(env={"HOME": tmp_path})
    spec = {"recovery": {"startTimeout": "8s"}}
    cluster.apply(job("slow", ":", runtime="podman", image=slow_registry.reference, spec=spec))

    eventually(lambda: pulled_mib() > 9)
    slow_registry.hurry.set()

    cluster.wait("job", "slow", "Succeeded")
    assert len({event["attempt"] for event in cluster.client.events(kind="job")} - {None}) == 1
