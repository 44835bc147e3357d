"""`berth demo`, which starts, checks and removes a Berth of its own."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.e2e.harness.machine import Machine

# The user `nobody`, who may read what root may, since the checkout and its Python can be in root's home.
AS_NOBODY = (
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
)


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append(process.name)
    return found


def run_demo(scratch, prefix=()):
    """What the demo prints. It must leave neither a file nor a process."""
    machine = Machine(scratch / "unused", scratch / "log", ("demo",), env={"TMPDIR": scratch}, prefix=prefix)
    output = machine.run("demo", timeout_s=220).stdout
    for claim in ("all 50 kept their own count", "c1 is Crashed (RestoreFailed)", "Nothing is stuck", "berth up"):
        assert claim in output
    assert list(scratch.iterdir()) == []
    assert processes_in(scratch) == []
    return output


@pytest.mark.gvisor
def test_the_demo_on_gvisor(tmp_path):
    output = run_demo(tmp_path)
    assert "on gVisor" in output
    assert "Memory saved" in output


@pytest.mark.slow
def test_the_demo_without_root_says_what_is_lost():
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("setpriv is not installed")
    with tempfile.TemporaryDirectory() as scratch:  # pytest's own folders are closed to other users.
        Path(scratch).chmod(0o777)
        output = run_demo(Path(scratch), AS_NOBODY if os.geteuid() == 0 else ())
    assert "What is lost" in output
    assert "To get gVisor" in output
