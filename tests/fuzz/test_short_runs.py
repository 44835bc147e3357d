"""A short run of each target, from a fixed seed."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("atheris"), reason="atheris has no wheel for this platform")
@pytest.mark.parametrize(
    ("target", "runs"), [("fuzz_queries", 3000), ("fuzz_templates", 2000), ("fuzz_files", 400), ("fuzz_connect", 3000)]
)
def test_a_short_run_finds_nothing(target, runs, tmp_path):
    command = [sys.executable, "-m", f"tests.fuzz.{target}", "-seed=1", f"-runs={runs}"]
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, check=False)
    assert done.returncode == 0, (done.stdout + done.stderr[-4000:]).decode(errors="replace")
