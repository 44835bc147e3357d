"""Keeping the release that a sandbox runs. A copy of `sleep` stands in for gVisor's kernel."""

import shutil
import subprocess
from contextlib import contextmanager

import pytest

from berth.agent.runtimes.gvisor.releases.runsc import Releases
from tests.unit.agent.runtimes.gvisor.test_install import DEBIANS, PINNED, files_in, lib, pretend_runsc  # noqa: F401

pytestmark = pytest.mark.usefixtures("lib")

WHOLE = ["gvisor-bin/checkpointgofer", "gvisor-bin/gvisor_sentry", "runsc"]


@contextmanager
def sandbox_of(folder):
    pretend_runsc(folder / "runsc", PINNED)
    (folder / "gvisor-bin").mkdir()
    (folder / "gvisor-bin/checkpointgofer").touch()
    kernel = shutil.copy("/bin/sleep", folder / "gvisor-bin/gvisor_sentry")
    with subprocess.Popen(["sleep", "60"], executable=kernel) as process:
        try:
            yield process.pid
        finally:
            process.kill()


@pytest.mark.parametrize("configured", ["release/runsc", "wrapper"])
async def test_a_release_is_kept_whole_and_outlasts_an_upgrade_in_place(tmp_path, configured):
    pretend_runsc(tmp_path / "wrapper", PINNED)
    releases = Releases(tmp_path / configured, tmp_path / "kept")
    with sandbox_of(tmp_path / "release") as pid:
        await releases.keep(PINNED, pid)
    pretend_runsc(tmp_path / configured, "release-20990101.0")

    assert files_in(releases.matching(PINNED).path.parent) == WHOLE


async def test_a_kernel_that_an_earlier_berth_kept_alone_gives_way_to_its_whole_release(tmp_path):
    pretend_runsc(tmp_path / "kept" / PINNED, PINNED)
    with sandbox_of(tmp_path / "release") as pid:
        await Releases(tmp_path / "release/runsc", tmp_path / "kept").keep(PINNED, pid)

    assert files_in(tmp_path / "kept" / PINNED) == WHOLE


async def test_a_kernel_is_not_kept_with_the_runsc_of_another_release(tmp_path, caplog):
    with sandbox_of(tmp_path / "release") as pid:
        shutil.rmtree(tmp_path / "release")
        with sandbox_of(tmp_path / "release"):
            await Releases(tmp_path / "release/runsc", tmp_path / "kept").keep(PINNED, pid)

    assert (files_in(tmp_path / "kept"), "was not kept" in caplog.text) == ([], True)


def test_a_bare_copy_serves_and_is_retained_under_either_name_of_its_release(tmp_path):
    bare = pretend_runsc(tmp_path / "kept" / DEBIANS)
    pretend_runsc(tmp_path / "kept/release-20250106.0/runsc", "release-20250106.0")
    releases = Releases(pretend_runsc(tmp_path / "runsc", PINNED), tmp_path / "kept")

    releases.retain({"release-20240729.0"})
    assert (files_in(tmp_path / "kept"), releases.matching("release-20240729.0").path) == ([DEBIANS], bare)

    releases.retain(set())
    assert (files_in(tmp_path / "kept"), releases.matching(DEBIANS)) == ([], None)
