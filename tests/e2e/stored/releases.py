"""Every release of Berth, and its own code out of the git history.

`python -m tests.e2e.stored.releases` installs the gVisor of each, beside the current one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from berth.agent.runtimes.gvisor.releases import runsc
from tests.e2e.harness.machine import BERTH, environment
from tests.e2e.harness.waiting import PATIENCE_S
from tests.paths import REPOSITORY

MANIFESTS = ("examples/counter-process.yaml", "examples/job.yaml", "tests/e2e/stored/applied.yaml")
"""Each release has in these an object of every kind that it knows."""


class Release(NamedTuple):
    version: str
    commit: str
    gvisor: str
    """The release of gVisor that its users had."""
    stored_types: tuple[str, str]
    """Where it defined the database's rows and the journal's entries."""


RELEASES = [
    Release("0.1.0", "b0cba69", "20240729.0", ("berth.core.records:AnyRow", "berth.agent.machine.entries:Entry")),
]


class Installed:
    """A release as a user had it installed, but for its dependencies, which are today's."""

    def __init__(self, release, folder):
        self.folder = folder
        self.env = {"PYTHONPATH": folder / "src", "BERTH_RUNSC": _runsc(release.gvisor)}
        """With these, `python -m berth` and `import berth` are that release."""
        unpack(release, folder)
        self.manifests = "---\n".join((folder / name).read_text() for name in MANIFESTS)

    def run(self, machine, *arguments):
        """Run `work.py` with this release's SDK against a machine, and return what it prints."""
        command = [sys.executable, "-P", Path(__file__).with_name("work.py"), self.folder, *arguments]
        env = environment(**machine.env | self.env)
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True, timeout=3 * PATIENCE_S).stdout

    def upgrade(self, *machines):
        """From now on they have today's code, and today's choice of gVisor."""
        for machine in machines:
            machine.env = {name: value for name, value in machine.env.items() if name not in self.env}
        shutil.rmtree(self.folder)


def stored_names(release, folder):
    unpack(release, folder)
    command = [sys.executable, "-P", Path(__file__).with_name("names.py"), *release.stored_types]
    return set(subprocess.check_output(command, env={"PYTHONPATH": folder / "src"}, text=True).splitlines())


def unpack(release, folder):
    folder.mkdir()
    subprocess.run(["tar", "--extract", "--directory", folder], input=_archive(release), check=True)


def _archive(release):
    command = ["git", "-C", REPOSITORY, "archive", release.commit, "src", *MANIFESTS]
    if not shutil.which("git") or (result := subprocess.run(command, capture_output=True)).returncode:
        _lacking(f"Release {release.version} is commit {release.commit}, and this is no clone that has it.")
    return result.stdout


def _runsc(gvisor):
    found = next((each.path for each in runsc.installed() if gvisor.startswith(f"{each.date}.")), None)
    return found or _lacking(f"gVisor {gvisor} is not installed: run `berth setup --release {gvisor}`.")


def _lacking(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


if __name__ == "__main__":
    for gvisor in sorted({release.gvisor for release in RELEASES}):
        subprocess.run([*BERTH, "setup", "--release", gvisor], check=False)  # Without it, its tests are skipped.
