"""Berth as a user gets it: built from this checkout, and installed in a new environment outside it.

No package index is asked. What Berth depends on is packed again, as wheels, from the environment that runs the tests,
so the installer resolves Berth's own metadata and a dependency that is not declared is not there.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from tests.e2e.harness.machine import ENDS_WITH_THE_TEST

CHECKOUT = Path(__file__).parents[3]
NOBODY = 65534
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
TIMEOUT_S = 200


class Release:
    """A git repository of the checkout as it is now, an sdist, and the wheel that is built from that sdist."""

    def __init__(self, folder):
        self.repository, self.wheelhouse = folder / "berth.git", folder / "wheelhouse"
        self.uv = Path(shutil.copy(find_uv_bin(), folder))  # The checkout may be closed to other users.
        self.files = set(_commit(CHECKOUT, self.repository))
        project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
        self.wheelhouse.mkdir()
        for name in _closure(project["project"]["dependencies"] + project["build-system"]["requires"]):
            _repack(distribution(name), self.wheelhouse)
        build = ["build", "--quiet", "--no-config", "--no-cache", "--offline", "--no-build-isolation"]
        subprocess.run([self.uv, *build, "--python", sys.executable, "--out-dir", folder, CHECKOUT], check=True)
        (self.wheel,), (self.sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")


class User:
    """Someone with an empty home, and nothing in their environment that leads to the checkout."""

    def __init__(self, home, release, *, unprivileged=False):
        self.home, self.temporary, self._release = home, home / "tmp", release
        self._prefix = ()
        self.temporary.mkdir(parents=True)
        if unprivileged and os.geteuid() == 0:
            if not shutil.which("setpriv"):
                pytest.skip("setpriv is not installed")
            self._prefix = ("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups")
            for folder in (home, self.temporary):
                os.chown(folder, NOBODY, NOBODY)

    def install(self, source):
        # Git does not read another user's repository unless it is told to.
        (self.home / ".gitconfig").write_text(f"[safe]\ndirectory = {self._release.repository}\n")
        uv = (self._release.uv, "--quiet", "--no-config", "--offline")
        self.run(*uv, "venv", "--python", self._python(), "venv")
        only_here = ("--no-index", "--find-links", self._release.wheelhouse)
        self.run(*uv, "pip", "install", "--python", "venv", *only_here, source)

    def berth(self, *arguments, code=0):
        return self.run(self.home / "venv/bin/berth", *arguments, code=code)

    def run(self, *command, code=0):
        """What a command prints, on both streams. It must end with this exit code."""
        done = self._try(*command)
        assert done.returncode == code, done.stdout
        return done.stdout

    def _try(self, *command):
        runsc = {name: value for name, value in os.environ.items() if name == "BERTH_RUNSC"}
        return subprocess.run(
            [*self._prefix, *ENDS_WITH_THE_TEST, "timeout", "--signal=INT", str(TIMEOUT_S), *command],
            cwd=self.home,
            env={"PATH": SYSTEM_PATH, "HOME": self.home, "TMPDIR": self.temporary, **runsc},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _python(self):
        """One that the wheels suit. That of the tests may lie in root's home."""
        name = "python{}.{}".format(*sys.version_info)
        for python in filter(None, (Path(sys.executable).resolve(), shutil.which(name, path=SYSTEM_PATH))):
            if self._try(python, "-c", "").returncode == 0:
                return python
        pytest.skip(f"there is no {name} that a user other than root can run")


def _commit(folder, repository):
    """Make a repository of all that git does not ignore in a folder, and return those files' paths."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", "init", "--quiet", "--bare", repository], env=env, check=True)
    git = ["git", f"--git-dir={repository}", "--work-tree=.", "-c", "user.name=test", "-c", "user.email=test@invalid"]
    for command in (["add", "--all"], ["commit", "--quiet", "--message=Release"]):
        subprocess.run([*git, *command], cwd=folder, env=env, check=True)
    return subprocess.check_output([*git, "ls-files", "-z"], cwd=folder, env=env, text=True).split("\0")[:-1]


def _closure(requirements):
    """The names of the installed distributions that these need."""
    found, pending = set(), list(requirements)
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            installed = distribution(requirement.name)
            pending += installed.requires or [] if installed.name not in found else []
            found.add(installed.name)
    return found


def _repack(installed, wheelhouse):
    tags = [line.split()[1] for line in installed.read_text("WHEEL").splitlines() if line.startswith("Tag:")]
    # The tags of one wheel go into its name as sets: py2-none-any and py3-none-any are py2.py3-none-any.
    tag = "-".join(".".join(dict.fromkeys(part)) for part in zip(*(tag.split("-") for tag in tags), strict=True))
    stem = f"{installed.name.replace('-', '_')}-{installed.version}"
    files = [file for file in installed.files if file.parts[0] != ".." and file.suffix != ".pyc"]
    with ZipFile(wheelhouse / f"{stem}-{tag}.whl", "w", strict_timestamps=False) as wheel:
        for file in files:
            if file.name == "RECORD":
                wheel.writestr(str(file), "".join(f"{each},,\n" for each in files))
            else:
                wheel.write(file.locate(), file)
