"""Under systemd every mount is shared, so that one made in a helper's mount namespace can appear on the host."""

import os
import subprocess
from pathlib import Path

import pytest

from berth.model.spec.tasks import Mount
from tests.contract.world import ALLOW, CLONE_FS, CLONE_NEWNS, libc
from tests.e2e.harness.network import Network

pytestmark = pytest.mark.gvisor


@pytest.fixture
def shared_mounts():
    """For this thread, and for what it starts: a host of its own, where /tmp is a mount and all mounts are shared."""
    folder = Path.cwd()
    with Network(), Path("/proc/thread-self/ns/mnt").open() as before:
        libc("unshare", CLONE_NEWNS)
        try:
            for change in (["--make-rprivate", "/"], ["--rbind", "/tmp", "/tmp"], ["--make-rshared", "/"]):
                subprocess.run(["mount", "--no-mtab", *change], check=True)
            yield
        finally:
            libc("unshare", CLONE_FS)
            libc("setns", before.fileno(), 0)
            os.chdir(folder)


def mount_points():
    return {line.split()[0]: line.split()[4] for line in Path("/proc/thread-self/mountinfo").read_text().splitlines()}


async def test_no_helper_of_a_sandbox_mounts_anything_on_the_host(shared_mounts, layout, gvisor):
    before = mount_points()

    def added():
        return [point for number, point in mount_points().items() if number not in before]

    actor = await gvisor.actor(outbound=ALLOW)
    assert await gvisor.runtime.probe(actor, ["true"])
    assert added() == []
    await gvisor.actor("woken", await gvisor.suspend(actor), outbound=ALLOW)
    assert added() == []
    assert (await gvisor.run("cat", "index.html", image=layout.reference))[1] == "first"
    assert added() == []


async def test_a_file_in_a_read_only_mount_cannot_be_emptied(gvisor, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    for file in (files := (folder / "file", tmp_path / "alone")):
        file.write_text("kept")
    mounts = [Mount(host=str(path), path=f"/{path.name}", read_only=True) for path in (folder, files[1])]

    await gvisor.run("sh", "-c", "true >/folder/file; true >/alone", mounts=tuple(mounts))

    assert [file.read_text() for file in files] == ["kept", "kept"]
