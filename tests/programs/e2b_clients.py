"""The E2B clients that the tests' own environment cannot hold. `tests.programs.install` installs them."""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from tests import packages

PREFIX = Path("/usr/local/lib/berth-test-e2b")
OLD_PYTHON = PREFIX / "python/bin/python"
"""It has the releases that the OpenAI Agents SDK pins."""
NODE_MODULES = PREFIX / "node_modules"

FROM_PYPI = ("e2b==2.31.0", "e2b-code-interpreter==2.8.1")
FROM_NPM = ("e2b@2.52.0", "@e2b/code-interpreter@2.8.0")

_STAMP = PREFIX / "installed"


def is_installed():
    return _STAMP.exists() and _STAMP.read_text() == _fingerprint()


def install():
    print("Installing E2B's other clients.", flush=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    packages.python_environment(PREFIX / "python", *FROM_PYPI)
    quietly = ("--silent", "--no-audit", "--no-fund", "--no-update-notifier")
    _run("npm", "install", "--prefix", PREFIX, "--ignore-scripts", *quietly, *FROM_NPM)
    _STAMP.write_text(_fingerprint())


def _run(*command):
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)


def _fingerprint():
    return hashlib.sha256(repr((FROM_PYPI, FROM_NPM, sys.base_prefix)).encode()).hexdigest()
