"""An actor from an OCI image, which is built here from a static busybox."""

import shutil
import subprocess

import pytest

pytestmark = pytest.mark.gvisor

COUNTER = """#!/bin/sh
read count </count
echo $((count + 1)) >/count
printf 'Content-Type: text/plain\\r\\n\\r\\n%s %s' {edition} $((count + 1))
"""


def build_image(layout, edition):
    """Build a web server that counts in a file, and move the tag `v1` to it."""
    if missing := [tool for tool in ("busybox", "skopeo", "umoci") if not shutil.which(tool)]:
        pytest.skip(f"not installed: {', '.join(missing)}")
    root, image = layout.with_name(edition), ("--image", f"{layout}:v1")
    (root / "srv/cgi-bin").mkdir(parents=True)
    (root / "bin").mkdir()
    shutil.copy(shutil.which("busybox"), root / "bin")
    (root / "bin/sh").symlink_to("busybox")
    (root / "count").write_text("0\n")
    (root / "srv/cgi-bin/count").write_text(COUNTER.format(edition=edition))
    (root / "srv/cgi-bin/count").chmod(0o755)
    command = ("--config.cmd=/bin/sh", "--config.cmd=-c", "--config.cmd=exec /bin/busybox httpd -f -p $PORT -h /srv")
    steps = [] if layout.exists() else [("init", "--layout", layout)]
    for step in [*steps, ("new", *image), ("insert", *image, root, "/"), ("config", *image, *command)]:
        subprocess.run(["umoci", *step], check=True)
    return f"oci:{layout}:v1"


@pytest.mark.slow
def test_an_actor_keeps_its_image_when_the_tag_moves_and_the_source_goes(berth, tmp_path):
    def count(actor):
        return actor.request("GET", "/cgi-bin/count").body.decode()

    layout = tmp_path / "layout"
    task = {"image": build_image(layout, "first"), "command": [], "files": {}, "ready": {"tcp": True}}
    (old,) = berth.actors("gvisor", "old", **task)
    assert count(old) == "first 1"
    old.suspend()

    build_image(layout, "second")
    (new,) = berth.actors("gvisor", "new", env={"RELEASE": "2"}, **task)
    shutil.rmtree(layout)
    assert berth.node.interrupt() == 0
    berth.node.start()

    assert (count(old), count(new)) == ("first 2", "second 1")
