"""The README's own commands and Python, run as they are written. It has a network of its own, for the usual ports."""

import subprocess
import sys

import pytest

from tests.e2e.harness.machine import Machine, environment
from tests.e2e.harness.network import Network
from tests.e2e.harness.waiting import PATIENCE_S
from tests.manual import README, ROOT

# What the README's comments say that its lines print, in order.
PRINTED = [
    "user",
    '{"actor": "c1", "count": 1}',
    '{"actor": "c1", "count": 2}',
    "42",
    "kept",
    "Nothing is stuck, leaked or stale.",
]


def as_one_script():
    """All but the `make` lines, of which one has led here."""
    for language, text in README.blocks("sh", "python"):
        if language == "python":
            yield f"python - <<'END'\n{text}END"
        else:
            yield from (line for line in text.splitlines() if not line.startswith("make "))


@pytest.mark.gvisor
def test_the_readme_does_what_it_says(tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    machine = Machine(tmp_path / "data", tmp_path / "log", ("up",))
    env = environment(**machine.env, BROWSER="false")  # So that `berth ui` opens none.
    script = ["bash", "-e", "-c", "\n".join([*as_one_script(), "wait $!"])]

    with Network(), (tmp_path / "log").open("w") as log:
        try:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "timeout": 3 * PATIENCE_S}
            code = subprocess.run(script, cwd=tmp_path, env=env, **options).returncode
            leftovers = machine.leftovers()
        finally:
            print(machine.output)
            machine.run("down")

    assert (code, leftovers) == (0, [])
    assert [line for line in machine.output.splitlines() if line in PRINTED] == PRINTED
    assert all(f"# {line}\n" in README.text for line in PRINTED)
    assert "http://127.0.0.1:7400/ui/" in machine.output
    assert "Traceback" not in machine.output
